//! Multi-scale deformable attention, and DCNv3, which is the same sum with its points laid out as a kernel.

mod cpu;
mod cuda;
mod dcnv3;
mod relative;
mod traced;

use super::limits::SAMPLES;
use super::{Call, Declaration, Dim, Op, Port, Shapes};
use crate::cpu::Cpu;
use crate::cuda::Gpu;
use crate::{Result, ensure};

const INPUTS: &[Port] = &[
    Port::main("value"),
    Port::any("spatial_shapes"),
    Port::any("level_start_index"),
    Port::any("sampling_locations"),
    Port::any("attention_weights"),
];
const OUTPUT: &[Port] = &[Port::main("output")];

pub const OPS: &[Declaration] = &[
    Declaration {
        inputs: INPUTS,
        outputs: OUTPUT,
        cuda_example: Some(cuda::example),
        ..Declaration::new("MMCVMultiScaleDeformableAttention", |_| {
            Ok(Box::new(Attention { merges_heads: true }))
        })
    },
    Declaration {
        inputs: INPUTS,
        outputs: OUTPUT,
        cuda_example: Some(cuda::example),
        ..Declaration::new("MultiscaleDeformableAttnPlugin_TRT", |_| {
            Ok(Box::new(Attention { merges_heads: false }))
        })
    },
    Declaration {
        inputs: &[Port::main("input"), Port::any("offset"), Port::any("mask")],
        outputs: OUTPUT,
        cuda_example: Some(dcnv3::example),
        ..Declaration::new("TRTDCNv3", dcnv3::Dcnv3::build)
    },
    relative::RELATIVE,
];

pub const PRIVATE: &[Declaration] = &[traced::TRACED];

const VALUE: usize = 0;
const SHAPES: usize = 1;
const STARTS: usize = 2;
const LOCATIONS: usize = 3;
const WEIGHTS: usize = 4;

/// The value is [images, pixels, heads, channels], and the weights are [images, queries, heads, points].
#[derive(Clone, Copy, Debug)]
struct Sizes {
    pixels: usize,
    heads: usize,
    channels: usize,
    queries: usize,
    points: usize,
}

struct Attention {
    /// Whether the output's last two axes are one.
    merges_heads: bool,
}

impl Sizes {
    /// The sizes, and the number of levels that share the points. `inputs` numbers the value, the
    /// locations and the weights.
    fn of_levels<Device>(
        call: &Call<Device>,
        [value, locations, weights]: [usize; 3],
    ) -> Result<(Self, usize)> {
        let [images, pixels, heads, channels] = call.dims(value)?;
        let [_, queries, _, levels, points, _] = call.dims(locations)?;
        call.expect_shape(locations, &[images, queries, heads, levels, points, 2], value)?;
        call.expect_shape(weights, &[images, queries, heads, levels, points], locations)?;
        // A level with no points is still looked at.
        call.limit(SAMPLES).check(&[images, queries, heads, channels, levels, points.max(1)])?;
        Ok((Self { pixels, heads, channels, queries, points: levels * points }, levels))
    }

    /// A level is its height, its width and its first pixel.
    fn check_level(&self, number: usize, [height, width, start]: [i64; 3]) -> Result<()> {
        let end = i128::from(start) + i128::from(height) * i128::from(width);
        ensure!(
            start.min(height).min(width) >= 0 && end <= self.pixels as i128,
            "{}",
            bad_level(number, self.pixels)
        );
        Ok(())
    }

    /// Where a point is measured from, given each of `levels` levels.
    fn anchor(&self, point: usize, levels: usize, level: impl Fn(usize) -> [i64; 3]) -> cpu::Anchor {
        let [height, width, first] = level(point / (self.points / levels)).map(|size| size as usize);
        cpu::Anchor { map: [height, width], first, scale: [height as f32, width as f32], shift: [-0.5; 2] }
    }
}

impl Attention {
    fn sizes<Device>(call: &Call<Device>) -> Result<(Sizes, usize)> {
        let (sizes, levels) = Sizes::of_levels(call, [VALUE, LOCATIONS, WEIGHTS])?;
        call.expect_shape(SHAPES, &[levels, 2], LOCATIONS)?;
        call.expect_shape(STARTS, &[levels], LOCATIONS)?;
        Ok((sizes, levels))
    }
}

fn bad_level(level: usize, pixels: usize) -> String {
    format!("by its shape and start index, level {level} does not lie in the {pixels} pixels of the value")
}

impl Op for Attention {
    fn output_shapes(&self, inputs: &Shapes) -> Vec<Option<Vec<Dim>>> {
        let (heads, channels) = (inputs.dim(VALUE, 2), inputs.dim(VALUE, 3));
        let mut shape = vec![inputs.dim(VALUE, 0), inputs.dim(LOCATIONS, 1)];
        shape.extend(if self.merges_heads { vec![heads.times(channels)] } else { vec![heads, channels] });
        vec![Some(shape)]
    }

    fn batched_inputs(&self, _: &Shapes) -> &'static [usize] {
        &[VALUE, LOCATIONS, WEIGHTS]
    }

    fn run_cpu(&self, call: &Call<Cpu>) -> Result<()> {
        let (sizes, levels) = Self::sizes(call)?;
        let (shapes, starts) = (call.ints(SHAPES)?, call.ints(STARTS)?);
        let level = |number: usize| [shapes[2 * number], shapes[2 * number + 1], starts[number]];
        (0..levels).try_for_each(|number| sizes.check_level(number, level(number)))?;
        let anchor = |point| sizes.anchor(point, levels, level);
        cpu::attend(call, sizes, [VALUE, LOCATIONS, WEIGHTS], None, anchor, |_| [0.0; 2])
    }

    fn run_cuda(&self, call: &Call<Gpu>) -> Result<()> {
        cuda::attend(call)
    }
}
