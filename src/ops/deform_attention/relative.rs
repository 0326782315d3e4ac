//! BEVFormer's form of the attention: offsets in pixels from reference points, and logits for weights.

use fearless_simd::prelude::*;

use super::cuda::Sums;
use super::{OUTPUT, SHAPES, Sizes, VALUE, bad_level, cpu};
use crate::cpu::math::exp_without_overflow;
use crate::cpu::simd::{load_partial, store_partial};
use crate::cpu::{Cpu, Scratch};
use crate::cuda::{Fault, Floats, Gpu, Ints, twin};
use crate::ops::limits::SAMPLES;
use crate::ops::standalone::Case;
use crate::ops::{Call, Declaration, Dim, Op, Port, Shapes};
use crate::tensor::HostTensor;
use crate::{Result, ensure};

const REFERENCES: usize = 2;
const OFFSETS: usize = 3;
const LOGITS: usize = 4;

pub const RELATIVE: Declaration = Declaration {
    inputs: &[
        Port::main("value"),
        Port::any("spatial_shapes"),
        Port::any("reference_points"),
        Port::any("sampling_offsets"),
        Port::any("attention_weights"),
    ],
    outputs: OUTPUT,
    cuda_example: Some(|rng| {
        Case::default()
            .input(HostTensor::random(&[2, 41, 3, 16], -1.0..1.0, rng))
            .input(HostTensor::new(&[2, 2], &[5i64, 7, 2, 3]))
            .input(HostTensor::random(&[2, 5, 1, 4], 0.0..1.0, rng))
            .input(HostTensor::random(&[2, 5, 3, 16], -2.0..2.0, rng))
            .input(HostTensor::random(&[2, 5, 3, 8], -2.0..2.0, rng))
    }),
    ..Declaration::new("MultiScaleDeformableAttnTRT", |_| Ok(Box::new(Relative)))
};

twin! {
    "deform_attention.cu": Relative;
    struct Parameters {
        sums: Sums,
        shapes: Ints,
        references: Floats,
        bad_level: Fault,
        levels: i32,
        reference_count: i32,
    }
}

/// Turns one query's offsets and logits at a time into locations and weights, so that these stay in cache.
pub struct References<'a> {
    sizes: Sizes,
    /// A query's points take its `count` reference points in turn.
    points: &'a [f32],
    count: usize,
    /// For each of a head's points, a pixel's width and height as shares of its map.
    pixel_sizes: &'a [f32],
}

impl References<'_> {
    /// For [`resolve`](Self::resolve).
    pub fn scratch<'c>(&self, cpu: &Cpu<'c>) -> Result<Scratch<'c, f32>> {
        cpu.scratch(&[3 * self.sizes.heads + 2, self.sizes.points])
    }

    #[inline(always)]
    pub fn resolve<'s, S: Simd>(
        &self,
        simd: S,
        query: usize,
        [offsets, logits]: [&[f32]; 2],
        scratch: &'s mut [f32],
    ) -> [&'s [f32]; 2] {
        let Sizes { heads, points, .. } = self.sizes;
        let (origins, rest) = scratch.split_at_mut(2 * points);
        let (locations, weights) = rest.split_at_mut(2 * heads * points);
        let own = &self.points[2 * query * self.count..][..2 * self.count];
        origins.iter_mut().zip(own.iter().cycle()).for_each(|(origin, own)| *origin = *own);
        for (locations, offsets) in
            locations.chunks_exact_mut(2 * points).zip(offsets.chunks_exact(2 * points))
        {
            let terms = offsets.iter().zip(self.pixel_sizes).zip(&*origins);
            for (location, ((offset, size), origin)) in locations.iter_mut().zip(terms) {
                *location = offset * size + origin;
            }
        }

        for (weights, logits) in weights.chunks_exact_mut(points).zip(logits.chunks_exact(points)) {
            let most =
                logits.iter().fold(f32::NEG_INFINITY, |most, &logit| if logit > most { logit } else { most });
            weights.iter_mut().zip(logits).for_each(|(weight, logit)| *weight = logit - most);
        }
        for weights in weights.chunks_mut(S::f32s::LEN) {
            store_partial::<S>(exp_without_overflow(simd, load_partial(simd, weights)), weights);
        }
        for weights in weights.chunks_exact_mut(points) {
            let scale = weights.iter().sum::<f32>().recip();
            weights.iter_mut().for_each(|weight| *weight *= scale);
        }
        [locations, weights]
    }
}

struct Relative;

/// The sizes, the number of levels, and that of each query's reference points.
fn sizes<Device>(call: &Call<Device>) -> Result<(Sizes, usize, usize)> {
    let ([images, pixels, heads, channels], [levels, _]) = (call.dims(VALUE)?, call.dims(SHAPES)?);
    let ([_, queries, _, points], [.., coordinates]) = (call.dims(LOGITS)?, call.dims::<4>(REFERENCES)?);
    let count = (coordinates / 2).max(1);
    call.expect_shape(SHAPES, &[levels.max(1), 2], VALUE)?;
    call.expect_shape(LOGITS, &[images, queries, heads, points], VALUE)?;
    call.expect_shape(OFFSETS, &[images, queries, heads, 2 * points], LOGITS)?;
    call.expect_shape(REFERENCES, &[images, queries, 1, 2 * count], LOGITS)?;
    ensure!(
        points > 0 && points.is_multiple_of(levels * count),
        "the points of {} do not divide among {levels} levels and {count} reference points",
        call.describe(LOGITS)
    );
    call.limit(SAMPLES).check(&[images, queries, heads, channels, points])?;
    Ok((Sizes { pixels, heads, channels, queries, points }, levels, count))
}

impl Op for Relative {
    fn output_shapes(&self, inputs: &Shapes) -> Vec<Option<Vec<Dim>>> {
        vec![Some(vec![
            inputs.dim(VALUE, 0),
            inputs.dim(OFFSETS, 1),
            inputs.dim(VALUE, 2),
            inputs.dim(VALUE, 3),
        ])]
    }

    fn batched_inputs(&self, _: &Shapes) -> &'static [usize] {
        &[VALUE, REFERENCES, OFFSETS, LOGITS]
    }

    fn run_cpu(&self, call: &Call<Cpu>) -> Result<()> {
        let (sizes, levels, count) = sizes(call)?;
        let (mut table, mut start) = (call.device.scratch::<[i64; 3]>(&[levels])?, 0);
        for (number, (level, shape)) in table.iter_mut().zip(call.ints(SHAPES)?.chunks(2)).enumerate() {
            *level = [shape[0], shape[1], start];
            sizes.check_level(number, *level)?;
            start += shape[0] * shape[1];
        }
        // Only real points are worth a table.
        let points = if call.input(LOGITS)?.is_empty() { 0 } else { sizes.points };
        let mut pixel_sizes = call.device.scratch::<[f32; 2]>(&[points])?;
        for (point, size) in pixel_sizes.iter_mut().enumerate() {
            let [height, width, _] = table[point / (points / levels)];
            *size = [width, height].map(|side| (side as f32).recip());
        }
        let points = call.floats(REFERENCES)?;
        let references =
            References { sizes, points: &points, count, pixel_sizes: pixel_sizes.as_flattened() };
        let anchor = |point| sizes.anchor(point, levels, |number| table[number]);
        cpu::attend(call, sizes, [VALUE, OFFSETS, LOGITS], Some(&references), anchor, |_| [0.0; 2])
    }

    fn run_cuda(&self, call: &Call<Gpu>) -> Result<()> {
        let (sizes, levels, count) = sizes(call)?;
        let (sums, grid) = Sums::new(call, sizes, [VALUE, OFFSETS, LOGITS])?;
        let parameters = Parameters {
            sums,
            shapes: call.ints(SHAPES)?,
            references: call.floats(REFERENCES)?,
            bad_level: call.device.fault(move |level| bad_level(level as usize, sizes.pixels))?,
            levels: levels as i32,
            reference_count: count as i32,
        };
        // SAFETY: `sizes` checked the shapes, and the kernel checks each level and coordinate.
        unsafe { call.device.launch("deform_attention_relative", grid, &parameters) }
    }
}
