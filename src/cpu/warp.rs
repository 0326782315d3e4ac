//! Samples every channel of channels-first images at a list of points.
//!
//! With few channels or few points, a vector holds one channel of many points, gathered from the input.
//! Otherwise the input is interleaved first, and a vector holds many channels of one point.

use std::ops::Range;

use bytemuck::Zeroable;
use fearless_simd::dispatch;
use fearless_simd::prelude::*;

use super::pixels::{Pixels, Planes, gather, interleave_run};
use super::simd::{MAX_LANES, lanes, load, store_partial, transpose, zero_square};
use super::taps::Tap;
use super::{Cpu, SharedSlice};
use crate::Result;

pub const MAX_TAPS: usize = 21;

/// Points that one task samples, or pixels that it interleaves: some tens of microseconds of work.
const RUN: usize = 4096;

/// Interleaved values for each thread at a time, which stay in its L2 cache until they are sampled.
const CACHED: usize = 1 << 17;

/// Says where the points lie.
pub trait Locator: Sync {
    /// At most [`MAX_TAPS`].
    fn taps(&self) -> usize;

    /// Writes the taps of a vector of points from `start` on, counted across all images.
    /// It may return false instead, if they all miss the image.
    fn locate<S: Simd>(&self, simd: S, start: usize, taps: &mut [Tap]) -> bool;
}

/// The input is [images, channels, area], and the output [images, channels, points].
#[derive(Clone, Copy, Debug)]
pub struct Sizes {
    pub images: usize,
    pub channels: usize,
    pub area: usize,
    pub points: usize,
}

/// One task's part of the output.
struct Part {
    image: usize,
    channels: Range<usize>,
    points: Range<usize>,
}

struct Warp<'a, L> {
    sizes: Sizes,
    locator: &'a L,
    input: &'a [f32],
    output: SharedSlice<'a, f32>,
    lanes: usize,
}

pub fn warp(
    cpu: &Cpu,
    sizes: Sizes,
    locator: &impl Locator,
    input: &[f32],
    output: &mut [f32],
) -> Result<()> {
    if output.is_empty() || input.is_empty() {
        output.fill(0.0);
        return Ok(());
    }
    let warp = Warp { sizes, locator, input, output: SharedSlice::new(output), lanes: lanes(cpu.level) };
    if warp.repays_interleaving() { warp.interleaved(cpu) } else { warp.gathered(cpu) }
}

impl<L: Locator> Warp<'_, L> {
    fn repays_interleaving(&self) -> bool {
        /// What it costs to transpose a vector, counted in reads of a tap.
        const TRANSPOSE: usize = 4;
        let (Sizes { channels, area, points, .. }, taps) = (self.sizes, self.locator.taps());
        TRANSPOSE * (area + points) + points * taps < points * taps * channels.min(self.lanes)
    }

    /// A block is a vector's worth of one image's channels.
    fn blocks(&self) -> usize {
        self.sizes.images * self.sizes.channels.div_ceil(self.lanes)
    }

    fn part(&self, block: usize, run: usize) -> Part {
        let Sizes { channels, points, .. } = self.sizes;
        let blocks = channels.div_ceil(self.lanes);
        let channel = block % blocks * self.lanes;
        Part {
            image: block / blocks,
            channels: channel..channels.min(channel + self.lanes),
            points: run * RUN..points.min((run + 1) * RUN),
        }
    }

    fn planes(&self, part: &Part) -> Planes<'_> {
        let Sizes { channels, area, .. } = self.sizes;
        let values = &self.input[(part.image * channels + part.channels.start) * area..];
        Planes { values, area, channels: part.channels.len() }
    }

    /// Writes one channel of a vector of points.
    #[inline(always)]
    fn write<S: Simd>(&self, part: &Part, channel: usize, start: usize, values: S::f32s) {
        let plane = (part.image * self.sizes.channels + part.channels.start + channel) * self.sizes.points;
        // SAFETY: no other task has these points of this channel.
        store_partial::<S>(values, unsafe { self.output.part(plane + start..plane + part.points.end) });
    }

    fn gathered(&self, cpu: &Cpu) -> Result<()> {
        let runs = self.sizes.points.div_ceil(RUN);
        cpu.for_each(self.blocks() * runs, |task| {
            let part = self.part(task / runs, task % runs);
            dispatch!(cpu.level, simd => self.gather_part(simd, &part));
            Ok(())
        })
    }

    #[inline(always)]
    fn gather_part<S: Simd>(&self, simd: S, part: &Part) {
        let Planes { values, area, channels } = self.planes(part);
        let taps = &mut [Tap::zeroed(); MAX_TAPS][..self.locator.taps()];
        for start in part.points.clone().step_by(S::f32s::LEN) {
            let hits = self.locator.locate(simd, part.image * self.sizes.points + start, taps);
            for channel in 0..channels {
                let mut sum = S::f32s::splat(simd, 0.0);
                if hits {
                    let plane = &values[channel * area..][..area];
                    for tap in &*taps {
                        sum = gather(simd, plane, &tap.pixels).mul_add(load(simd, &tap.weights), sum);
                    }
                }
                self.write::<S>(part, channel, start, sum);
            }
        }
    }

    fn interleaved(&self, cpu: &Cpu) -> Result<()> {
        let Sizes { channels, area, points, .. } = self.sizes;
        let block_len = (area * channels.min(self.lanes)).next_multiple_of(MAX_LANES);
        let wave = (CACHED * cpu.threads / block_len).clamp(1, self.blocks());
        let mut blocks = cpu.scratch::<f32>(&[wave * block_len + MAX_LANES])?;
        for first in (0..self.blocks()).step_by(wave) {
            let count = wave.min(self.blocks() - first);
            let (shared, runs) = (SharedSlice::new(&mut blocks), area.div_ceil(RUN));
            cpu.for_each(count * runs, |task| {
                let (block, pixel) = (task / runs, task % runs * RUN);
                let planes = self.planes(&self.part(first + block, 0)).skip(pixel);
                let (start, pixels) = (block * block_len + pixel * planes.channels, RUN.min(area - pixel));
                // SAFETY: no other task has these pixels of this block.
                let run = unsafe { shared.part(start..start + pixels * planes.channels) };
                dispatch!(cpu.level, simd => interleave_run(simd, planes, pixels, run));
                Ok(())
            })?;
            let runs = points.div_ceil(RUN);
            cpu.for_each(count * runs, |task| {
                let part = self.part(first + task / runs, task % runs);
                dispatch!(cpu.level, simd => self.sample_part(simd, &part, &blocks[task / runs * block_len..]));
                Ok(())
            })?;
        }
        Ok(())
    }

    #[inline(always)]
    #[expect(clippy::needless_range_loop, reason = "constant bounds keep the square in registers")]
    fn sample_part<S: Simd>(&self, simd: S, part: &Part, block: &[f32]) {
        let (lanes, channels) = (S::f32s::LEN, part.channels.len());
        let pixels = Pixels::<S, 1>::new(simd, block, channels, self.sizes.area);
        let taps = &mut [Tap::zeroed(); MAX_TAPS][..self.locator.taps()];
        for start in part.points.clone().step_by(lanes) {
            let mut square = zero_square(simd);
            if self.locator.locate(simd, part.image * self.sizes.points + start, taps) {
                for tap in &*taps {
                    for point in 0..lanes {
                        let sum = std::array::from_mut(&mut square[point]);
                        pixels.add(tap.pixels[point], tap.weights[point], sum);
                    }
                }
                square = transpose::<S>(square);
            }
            for channel in 0..lanes {
                if channel < channels {
                    self.write::<S>(part, channel, start, square[channel]);
                }
            }
        }
    }
}
