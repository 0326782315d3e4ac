//! Samples every channel of channels-first images at a list of points.
//!
//! With few channels or few points, a vector holds one channel of many points, gathered from the input.
//! Otherwise the input is interleaved first, and a vector holds many channels of one point.

use std::ops::Range;

use bytemuck::Zeroable;
use fearless_simd::dispatch;
use fearless_simd::prelude::*;

use super::gather::{Gathers, LEAST_AREA};
use super::pixels::Pixels;
use super::planes::{Planes, interleave_run};
use super::simd::{MAX_LANES, lanes, prefetch, store_partial, transpose, zero_square};
use super::taps::Tap;
use super::{Cpu, SharedSlice};
use crate::Result;

pub const MAX_TAPS: usize = 21;

/// Points that one task samples, or pixels that it interleaves: some tens of microseconds of work.
const RUN: usize = 4096;

/// Points that are located at a time, for up to [`FEW_CHANNELS`]. Their taps stay in the L1 cache.
const TILE: usize = 256;
const FEW_CHANNELS: usize = 4;

/// Output values to fetch ahead. There are more channels to write than the processor follows by itself.
const AHEAD: usize = 64;

const MIN_LANES: usize = 4;

/// Interleaved values for each thread at a time, which stay in its L2 cache until they are sampled.
const CACHED: usize = 1 << 17;

/// Says where the points lie.
pub trait Locator: Sync {
    /// At most [`MAX_TAPS`].
    fn taps(&self) -> usize;

    /// Writes the taps of a vector of points from `start` on, counted across all images.
    /// It may return false instead, if they all miss the image.
    fn locate<S: Simd>(&self, simd: S, start: usize, taps: &mut [Tap]) -> bool;

    /// As `locate`, but pushes a pair for each two taps. `taps` is there to work in.
    #[inline(always)]
    fn locate_pairs<S: Simd>(
        &self,
        simd: S,
        start: usize,
        taps: &mut [Tap],
        gathers: &mut Gathers<S>,
    ) -> bool {
        let hits = self.locate(simd, start, taps);
        if hits {
            gathers.push_taps(taps);
        }
        hits
    }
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
        /// What it costs to transpose a vector, measured in reads of a tap or of a pair.
        const TRANSPOSE: usize = 6;
        let (Sizes { channels, area, points, .. }, taps) = (self.sizes, self.locator.taps());
        let gathering = points * taps.div_ceil(2) * channels.min(self.lanes);
        area < LEAST_AREA || TRANSPOSE * (area + points) + points * taps < gathering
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

    /// The part's points in each of its channels.
    #[expect(clippy::mut_from_ref, reason = "parts do not overlap")]
    fn outputs(&self, part: &Part) -> [&mut [f32]; MAX_LANES] {
        let mut outputs: [&mut [f32]; MAX_LANES] = Default::default();
        for (output, channel) in outputs.iter_mut().zip(part.channels.clone()) {
            let plane = (part.image * self.sizes.channels + channel) * self.sizes.points;
            // SAFETY: only one task has this part, and it asks once.
            *output = unsafe { self.output.part(plane + part.points.start..plane + part.points.end) };
        }
        outputs
    }

    fn gathered(&self, cpu: &Cpu) -> Result<()> {
        let runs = self.sizes.points.div_ceil(RUN);
        cpu.for_each(self.blocks() * runs, |task| {
            let part = self.part(task / runs, task % runs);
            dispatch!(cpu.level, simd => self.gather_part(simd, cpu, &part))
        })
    }

    #[inline(always)]
    fn gather_part<S: Simd>(&self, simd: S, cpu: &Cpu, part: &Part) -> Result<()> {
        let (Planes { values, area, channels }, lanes) = (self.planes(part), S::f32s::LEN);
        let taps = &mut [Tap::zeroed(); MAX_TAPS][..self.locator.taps()];
        // Many planes are read one after the other, because together they would not stay in cache.
        let tile = if channels > FEW_CHANNELS { RUN } else { TILE };
        let pairs = taps.len().div_ceil(2);
        let mut gathers = Gathers::new(simd, cpu, tile.min(part.points.len()).div_ceil(lanes) * pairs, area)?;
        let mut hits = [false; RUN / MIN_LANES];
        let mut outputs = self.outputs(part);
        for start in (0..part.points.len()).step_by(tile) {
            let first = part.image * self.sizes.points + part.points.start + start;
            let hits = &mut hits[..tile.min(part.points.len() - start).div_ceil(lanes)];
            gathers.clear();
            for (vector, hit) in hits.iter_mut().enumerate() {
                *hit = self.locator.locate_pairs(simd, first + vector * lanes, taps, &mut gathers);
            }
            // Scattered points that will meet most cache lines of the next plane may as well fetch it in order.
            let lines = (area / MAX_LANES).div_ceil(hits.len());
            let is_scattered = channels > FEW_CHANNELS && 2 * self.sizes.points < area;
            let lines = if is_scattered && lines <= lanes * pairs { lines } else { 0 };
            for (channel, output) in outputs[..channels].iter_mut().enumerate() {
                let (plane, mut next) = (&values[channel * area..], area);
                let mut reader = gathers.read(plane);
                for (&hit, output) in hits.iter().zip(output[start..].chunks_mut(lanes)) {
                    for _ in 0..lines {
                        prefetch(plane, next);
                        next += MAX_LANES;
                    }
                    store_partial::<S>(
                        if hit { reader.sum(pairs) } else { S::f32s::splat(simd, 0.0) },
                        output,
                    );
                }
            }
        }
        Ok(())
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
        let outputs = self.outputs(part);
        for start in (0..part.points.len()).step_by(lanes) {
            let mut square = zero_square(simd);
            if self.locator.locate(simd, part.image * self.sizes.points + part.points.start + start, taps) {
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
                    prefetch(outputs[channel], start + AHEAD);
                    store_partial::<S>(square[channel], &mut outputs[channel][start..]);
                }
            }
        }
    }
}
