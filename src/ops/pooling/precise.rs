//! Precise RoI pooling: each bin is the exact mean of the bilinear surface over it.
//!
//! That surface is a sum of each pixel times a tent along each axis, so a pixel's weight is a product of two
//! integrals.

use std::ops::Range;

use fearless_simd::dispatch;
use fearless_simd::prelude::*;

use super::interleaved::Interleaved;
use crate::cpu::Cpu;
use crate::cpu::lists::ScratchList;
use crate::cpu::simd::{MAX_LANES, store_partial, transpose, zero_square};
use crate::cuda::{Fault, Floats, Gpu, Grid, twin};
use crate::ops::limits::SAMPLES;
use crate::ops::roi_align::bad_image;
use crate::ops::shape::map_size;
use crate::ops::standalone::Case;
use crate::ops::{Attributes, Call, Declaration, Dim, Op, Port, Shapes};
use crate::tensor::HostTensor;
use crate::{Result, ensure};

const INPUT: usize = 0;
const ROIS: usize = 1;
const ROI_LEN: usize = 5;

/// A bin reads at most this many pixels more than it is long.
const MARGIN: usize = 3;

pub const PRECISE_POOL: Declaration = Declaration {
    inputs: &[Port::main("input"), Port::any("rois")],
    outputs: &[Port::main("output")],
    cuda_example: Some(|rng| {
        let case = Case::default().int("pooled_height", 2).int("pooled_width", 3).float("spatial_scale", 0.5);
        let rois = [1.0f32, 2.5, 3.0, 9.0, 8.25, 0.0, -4.0, 0.5, 24.0, 17.0];
        case.input(HostTensor::random(&[2, 11, 6, 9], -1.0..1.0, rng))
            .input(HostTensor::new(&[2, ROI_LEN], &rois))
    }),
    ..Declaration::new("PrRoIPool", PrecisePool::build)
};

twin! {
    "pooling.cu": Integrals;
    struct Integrals {
        input: Floats,
        rois: Floats,
        output: Floats,
        bad_image: Fault,
        images: i32,
        channels: i32,
        roi_count: i32,
        map: [i32; 2],
        bins: [i32; 2],
        scale: f32,
    }
}

/// Pairs are (height, width).
struct PrecisePool {
    bins: [usize; 2],
    scale: f32,
}

/// A call's sizes, checked against each other.
#[derive(Clone, Copy)]
struct Sizes {
    images: usize,
    channels: usize,
    map: [usize; 2],
    rois: usize,
}

/// Along one axis of a RoI, the pixels that each bin reads, and their weights.
struct AxisWeights<'a> {
    terms: ScratchList<'a, (i32, f32)>,
    of_bin: ScratchList<'a, Range<usize>>,
}

/// The integral from `start` to `end` of a tent that is 1 at 0, and 0 from a pixel away.
fn tent_integral(start: f32, end: f32) -> f32 {
    let slope =
        |low: f32, high: f32| if high > low { (high - low) * (1.0 - (low + high).abs() / 2.0) } else { 0.0 };
    slope(start.max(-1.0), end.min(0.0)) + slope(start.max(0.0), end.min(1.0))
}

impl PrecisePool {
    fn build(attributes: &Attributes) -> Result<Box<dyn Op>> {
        let bins = [attributes.size("pooled_height", 1, None)?, attributes.size("pooled_width", 1, None)?];
        Ok(Box::new(Self { bins, scale: attributes.float("spatial_scale", None)? }))
    }

    fn sizes<Device>(&self, call: &Call<Device>) -> Result<Sizes> {
        let ([images, channels, height, width], [rois, len]) = (call.dims(INPUT)?, call.dims(ROIS)?);
        ensure!(len == ROI_LEN, "{} must have {ROI_LEN} values for each RoI", call.describe(ROIS));
        let map = map_size(height, width);
        let [down, across] = [0, 1].map(|axis| map[axis] + MARGIN * self.bins[axis]);
        call.limit(SAMPLES).check(&[rois, channels.next_multiple_of(MAX_LANES), down, across])?;
        Ok(Sizes { images, channels, map, rois })
    }

    /// `stride` spaces the pixels' numbers.
    fn weights<'a>(
        &self,
        cpu: &Cpu<'a>,
        roi: &[f32],
        axis: usize,
        [size, stride]: [usize; 2],
    ) -> Result<AxisWeights<'a>> {
        let bins = self.bins[axis];
        let (mut terms, mut of_bin) =
            (ScratchList::new(cpu, &[size + MARGIN * bins])?, ScratchList::new(cpu, &[bins])?);
        let (low, high) = (roi[2 - axis] * self.scale, roi[4 - axis] * self.scale);
        let edge = |bin: usize| low + (high - low) / bins as f32 * bin as f32;
        for bin in 0..bins {
            let (start, end, first) = (edge(bin), edge(bin + 1), terms.len());
            if end > start {
                let pixels = start.floor() as usize..size.min((end.ceil() + 1.0) as usize);
                let weight =
                    |pixel: usize| tent_integral(start - pixel as f32, end - pixel as f32) / (end - start);
                terms.extend(pixels.map(|pixel| ((pixel * stride) as i32, weight(pixel))));
            }
            of_bin.push(first..terms.len());
        }
        Ok(AxisWeights { terms, of_bin })
    }

    /// Writes all channels of one RoI.
    #[inline(always)]
    fn pool<S: Simd>(
        &self,
        simd: S,
        maps: &Interleaved,
        image: usize,
        axes: &[AxisWeights; 2],
        output: &mut [f32],
    ) {
        let (lanes, bins, [down, across]) = (S::f32s::LEN, self.bins[0] * self.bins[1], axes);
        for (block, output) in output.chunks_mut(lanes * bins).enumerate() {
            let pixels = maps.pixels(simd, image, block);
            // Backwards, so that what the last vector spills into the next channel is overwritten.
            for first in (0..bins).step_by(lanes).rev() {
                let (mut means, mut row, mut column) =
                    (zero_square(simd), first / self.bins[1], first % self.bins[1]);
                for mean in &mut means[..lanes.min(bins - first)] {
                    let columns = &across.terms[across.of_bin[column].clone()];
                    for &(start, row_weight) in &down.terms[down.of_bin[row].clone()] {
                        let mut sum = [S::f32s::splat(simd, 0.0)];
                        for &(offset, weight) in columns {
                            pixels.add(start + offset, weight, &mut sum);
                        }
                        *mean = sum[0].mul_add(row_weight, *mean);
                    }
                    (row, column) = if column + 1 == self.bins[1] { (row + 1, 0) } else { (row, column + 1) };
                }
                let means = transpose::<S>(means);
                for (channel, &means) in means[..output.len() / bins].iter().enumerate() {
                    store_partial::<S>(means, &mut output[channel * bins + first..]);
                }
            }
        }
    }
}

impl Op for PrecisePool {
    fn output_shapes(&self, inputs: &Shapes) -> Vec<Option<Vec<Dim>>> {
        let [height, width] = self.bins.map(Dim::Fixed);
        vec![Some(vec![inputs.dim(ROIS, 0), inputs.dim(INPUT, 1), height, width])]
    }

    fn batched_inputs(&self, _: &Shapes) -> &'static [usize] {
        &[INPUT]
    }

    fn addressing_input(&self) -> Option<usize> {
        Some(ROIS)
    }

    fn run_cpu(&self, call: &Call<Cpu>) -> Result<()> {
        let (cpu, Sizes { images, channels, map: [height, width], .. }) = (&call.device, self.sizes(call)?);
        let (input, rois) = (call.floats(INPUT)?, call.floats(ROIS)?);
        call.fill_floats(0, None, |output| {
            if output.is_empty() {
                return Ok(());
            }
            let maps = Interleaved::new(cpu, &input, [images, channels, height * width])?;
            cpu.for_each_chunk(output, channels * self.bins[0] * self.bins[1], |index, output| {
                let roi = &rois[index * ROI_LEN..][..ROI_LEN];
                ensure!(roi[0] > -1.0 && (roi[0] as usize) < images, "{}", bad_image(index, images));
                let axes =
                    [self.weights(cpu, roi, 0, [height, width])?, self.weights(cpu, roi, 1, [width, 1])?];
                dispatch!(cpu.level, simd => self.pool(simd, &maps, roi[0] as usize, &axes, output));
                Ok(())
            })
        })
    }

    fn run_cuda(&self, call: &Call<Gpu>) -> Result<()> {
        let Sizes { images, channels, map, rois } = self.sizes(call)?;
        let integrals = Integrals {
            input: call.floats(INPUT)?,
            rois: call.floats(ROIS)?,
            output: call.output_floats(0, None)?,
            bad_image: call.device.fault(move |roi| bad_image(roi as usize, images))?,
            images: images as i32,
            channels: channels as i32,
            roi_count: rois as i32,
            map: map.map(|side| side as i32),
            bins: self.bins.map(|side| side as i32),
            scale: self.scale,
        };
        let grid = Grid::channel_runs([rois, channels, self.bins[0] * self.bins[1]]);
        // SAFETY: `sizes` checked the shapes, and the kernel checks each image index and coordinate.
        unsafe { call.device.launch("pooling_integrals", grid, &integrals) }
    }
}
