//! Resize, in the modes that PyTorch's `interpolate` exports.

use fearless_simd::dispatch;
use fearless_simd::prelude::*;

use super::{INPUT, Output, declare, dims_of, for_each_line, is_wide, with_maps};
use crate::cpu::Cpu;
use crate::cpu::lists::ScratchList;
use crate::cpu::rows::Rows;
use crate::cpu::simd::{copy, covering, load, store};
use crate::cuda::{Floats, Gpu, twin};
use crate::ops::standalone::Case;
use crate::ops::{Attribute, Attributes, Call, Declaration, Dim, Op, OutputSizes, Port, Shapes};
use crate::tensor::{DType, HostTensor};
use crate::{Result, bail, ensure};

const SIZES: usize = 1;

/// It takes ONNX's attributes. The output's size is ONNX's `sizes`, with the channels second, or else follows
/// from the attribute `scales`, for the height and the width.
pub const RESIZE: Declaration = Declaration {
    host_inputs: &[SIZES],
    output_sizes: OutputSizes::FromInputs(&[SIZES]),
    ..declare(
        "ChannelsLastResize",
        &[Port::main("input"), Port::fixed("sizes", DType::I64).optional()],
        Resize::build,
        |rng| {
            let case = Case::default().attribute("mode", Attribute::Text("linear".into()));
            with_maps(case, &[&[2, 3, 5, 8]], rng).input(HostTensor::new(&[4], &[2i64, 8, 7, 4]))
        },
    )
};

#[derive(Clone, Copy, PartialEq, Eq)]
enum Coordinates {
    Asymmetric,
    HalfPixel,
    /// The same, but an output of one pixel takes the first.
    TorchHalfPixel,
    AlignCorners,
}

struct Resize {
    is_linear: bool,
    coordinates: Coordinates,
    scales: Option<[f32; 2]>,
}

twin! {
    "channels_last.cu": Mapping;
    /// Where an output's index lies in the input.
    #[derive(Clone, Copy)]
    struct Mapping {
        input: i32,
        shift: f32,
        factor: f32,
        divisor: f32,
    }
}

impl Mapping {
    fn position(self, index: usize) -> f32 {
        ((index as f32 + self.shift) * self.factor / self.divisor - self.shift).max(0.0)
    }

    /// The two places between which an index lies, and how far it is past the first.
    fn neighbours(self, index: usize) -> ([usize; 2], f32) {
        let position = self.position(index);
        ([0, 1].map(|step| (position as usize + step).min(self.input as usize - 1)), position.fract())
    }

    fn nearest(self, index: usize) -> usize {
        self.neighbours(index).0[0]
    }
}

#[inline(always)]
fn mix<S: Simd>(simd: S, [first, second]: [&[f32]; 2], fraction: f32, mixed: &mut [f32]) {
    let (first, second) = (&first[..mixed.len()], &second[..mixed.len()]);
    if mixed.len() < S::f32s::LEN {
        let pairs = mixed.iter_mut().zip(first.iter().zip(second));
        return pairs.for_each(|(mixed, (first, second))| *mixed = first + (second - first) * fraction);
    }
    for start in covering::<S>(mixed.len()) {
        let first = load(simd, &first[start..]);
        store::<S>((load(simd, &second[start..]) - first).mul_add(fraction, first), &mut mixed[start..]);
    }
}

twin! {
    "channels_last.cu": Resize;
    struct Parameters {
        output: Output,
        input: Floats,
        images: Mapping,
        y: Mapping,
        x: Mapping,
        channels: Mapping,
        is_linear: bool,
    }
}

impl Resize {
    fn build(attributes: &Attributes) -> Result<Box<dyn Op>> {
        let coordinates =
            match attributes.text("coordinate_transformation_mode", Some("half_pixel"))?.as_str() {
                "asymmetric" => Coordinates::Asymmetric,
                "half_pixel" => Coordinates::HalfPixel,
                "pytorch_half_pixel" => Coordinates::TorchHalfPixel,
                "align_corners" => Coordinates::AlignCorners,
                other => bail!("coordinates cannot be '{other}'"),
            };
        let mode = attributes.text("mode", Some("nearest"))?;
        let floors = attributes.text("nearest_mode", Some("round_prefer_floor"))? == "floor";
        let is_nearest = mode == "nearest" && floors && coordinates == Coordinates::Asymmetric;
        ensure!(is_nearest || mode == "linear", "this mode '{mode}' is not supported");
        let scales = match attributes.floats("scales")?.as_deref() {
            None => None,
            Some(&[height, width]) if height > 0.0 && width > 0.0 => Some([height, width]),
            Some(other) => bail!("attribute 'scales' cannot be {other:?}"),
        };
        Ok(Box::new(Self { is_linear: !is_nearest, coordinates, scales }))
    }

    /// The output's shape, and each axis's mapping.
    fn geometry<Device>(
        &self,
        call: &Call<Device>,
        sizes: Option<&[i64]>,
    ) -> Result<([usize; 4], [Mapping; 4])> {
        let input: [usize; 4] = call.dims(INPUT)?;
        let shape = match (self.scales, sizes) {
            (Some([y, x]), None) => [input[0], scaled(input[1], y), scaled(input[2], x), input[3]],
            (
                None,
                Some(
                    &[
                        images @ 0..=i64::MAX,
                        channels @ 0..=i64::MAX,
                        height @ 0..=i64::MAX,
                        width @ 0..=i64::MAX,
                    ],
                ),
            ) => [images, height, width, channels].map(|size| size as usize),
            _ => bail!("the sizes {:?} must be four, and not negative", sizes.unwrap_or_default()),
        };
        let keeps_planes = shape[0] == input[0] && shape[3] == input[3];
        ensure!(keeps_planes || !self.is_linear, "a linear resize keeps the images and the channels");
        ensure!(shape.contains(&0) || !input.contains(&0), "an empty map cannot be enlarged");
        let mapping = |axis: usize| {
            let (from, to) = (input[axis] as f32, shape[axis] as f32);
            let given = self.scales.and_then(|scales| scales.get(axis.checked_sub(1)?).copied());
            let scale = given.unwrap_or(to / from);
            let (shift, factor, divisor) = match self.coordinates {
                _ if scale == 1.0 => (0.0, 1.0, 1.0),
                Coordinates::TorchHalfPixel | Coordinates::AlignCorners if shape[axis] == 1 => {
                    (0.0, 0.0, 1.0)
                }
                Coordinates::Asymmetric => (0.0, 1.0, scale),
                Coordinates::HalfPixel | Coordinates::TorchHalfPixel => (0.5, 1.0, scale),
                Coordinates::AlignCorners => (0.0, from - 1.0, to - 1.0),
            };
            Mapping { input: input[axis] as i32, shift, factor, divisor }
        };
        Ok((shape, [0, 1, 2, 3].map(mapping)))
    }

    fn resize(
        &self,
        cpu: &Cpu,
        (values, [_, height, width, channels]): (&[f32], [usize; 4]),
        [images, down, across, along]: [Mapping; 4],
        (output, shape): (&mut [f32], [usize; 4]),
    ) -> Result<()> {
        if output.is_empty() {
            return Ok(());
        }
        let mut columns = ScratchList::new(cpu, &[shape[2]])?;
        columns.extend((0..shape[2]).map(|column| across.neighbours(column)));
        let lines = Rows::dense(values, width * channels);
        for_each_line(cpu, (output, shape), width * channels, |[image, row], line, halfway| {
            let (rows, fraction) = down.neighbours(row);
            let sources = rows.map(|row| lines.row(images.nearest(image) * height + row));
            let pixels = line.chunks_exact_mut(shape[3]).zip(&*columns);
            dispatch!(cpu.level, simd => if self.is_linear {
                mix(simd, sources, fraction, halfway);
                for (pixel, &([left, right], fraction)) in pixels {
                    mix(simd, [&halfway[left * channels..], &halfway[right * channels..]], fraction, pixel);
                }
            } else {
                for (pixel, &([left, _], _)) in pixels {
                    let source = &sources[0][left * channels..][..channels];
                    if shape[3] == channels {
                        copy(simd, source, pixel);
                    } else {
                        for (channel, value) in pixel.iter_mut().enumerate() {
                            *value = source[along.nearest(channel)];
                        }
                    }
                }
            });
        })
    }
}

fn scaled(size: usize, scale: f32) -> usize {
    (size as f32 * scale) as usize
}

impl Op for Resize {
    fn output_shapes(&self, inputs: &Shapes) -> Vec<Option<Vec<Dim>>> {
        let dims = dims_of(inputs, INPUT);
        let side = |at: usize, scale| dims[at].map(|size| Some(scaled(size, scale)));
        vec![Some(
            self.scales
                .map_or(vec![Dim::Unknown; 4], |[y, x]| vec![dims[0], side(1, y), side(2, x), dims[3]]),
        )]
    }

    fn run_cpu(&self, call: &Call<Cpu>) -> Result<()> {
        let sizes = call.optional(SIZES).map(|_| call.ints(SIZES)).transpose()?;
        let (shape, mappings) = self.geometry(call, sizes.as_deref())?;
        let (values, input) = (call.floats(INPUT)?, call.dims(INPUT)?);
        call.settle_shape(0, &shape);
        call.fill_floats(0, None, |output| {
            self.resize(&call.device, (&values, input), mappings, (output, shape))
        })
    }

    fn run_cuda(&self, call: &Call<Gpu>) -> Result<()> {
        let sizes = call.optional(SIZES).map(|_| call.host_input(SIZES)).transpose()?;
        let (shape, mappings) = self.geometry(call, sizes.as_ref().map(HostTensor::values))?;
        let (input, channels) = (call.floats(INPUT)?, mappings[3].input as usize);
        call.settle_shape(0, &shape);
        let output = Output::new(
            call.output_floats(0, None)?,
            shape,
            channels == shape[3] && is_wide(input, channels),
        );
        let [images, y, x, channels] = mappings;
        let parameters = Parameters { output, input, images, y, x, channels, is_linear: self.is_linear };
        // SAFETY: the kernel keeps each position inside the input, which is empty only if the output is.
        unsafe { call.device.launch("channels_last_resize", output.grid(), &parameters) }
    }
}
