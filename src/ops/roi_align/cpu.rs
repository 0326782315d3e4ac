//! RoIAlign on the CPU.
//!
//! A task owns a vector's worth of channels, and a band of RoIs that lie near each other on one map.
//! It interleaves the window that they cover, which then stays in cache while they are pooled.
//! Where the channels come last already, a task owns all channels of a few RoIs, and reads the map as it is.

use std::ops::Range;

use fearless_simd::dispatch;
use fearless_simd::prelude::*;

use super::region::{FEW_SAMPLES, Region};
use super::samples::{Bins, NarrowBins, Sampler, Steps, WideBins, empty_bin};
use super::{Geometry, RoiAlign, bad_image};
use crate::cpu::floats::Floats;
use crate::cpu::lists::ScratchList;
use crate::cpu::pixels::Pixels;
use crate::cpu::planes::{Planes, interleave_run};
use crate::cpu::rows::{Rows, RowsMut};
use crate::cpu::simd::{MAX_LANES, lanes, load, load_partial, store_partial, transpose};
use crate::cpu::taps::Window;
use crate::cpu::transpose::transpose_block;
use crate::cpu::{Cpu, SharedSlice};
use crate::{Result, ensure};

/// RoIs differ much in their samples, so each thread takes several shares of them.
const TASKS_PER_THREAD: usize = 8;

pub struct Operands<'a> {
    pub rois: &'a [f32],
    pub levels: &'a [Floats<'a>],
    pub offset: Option<&'a [f32]>,
    /// Each RoI's image and level, where they are inputs of their own.
    pub images: Option<&'a [i64]>,
    pub routes: Option<&'a [i64]>,
}

struct Roi {
    index: usize,
    level: usize,
    image: usize,
    region: Region,
    window: Window,
}

/// A range of the sorted RoIs, all on one map.
struct Band {
    rois: Range<usize>,
    window: Window,
}

struct Pooling<'a> {
    op: &'a RoiAlign,
    geometry: &'a Geometry,
    operands: &'a Operands<'a>,
    bins: usize,
    /// The row and the column of each bin.
    positions: [&'a [f32]; 2],
    output: SharedSlice<'a, f32>,
}

pub fn pool(
    cpu: &Cpu,
    op: &RoiAlign,
    geometry: &Geometry,
    operands: &Operands,
    output: &mut [f32],
) -> Result<()> {
    let rois = sorted_rois(cpu, op, geometry, operands)?;
    if output.is_empty() {
        return Ok(());
    }
    if rois.len() < geometry.rois {
        output.fill(0.0);
    }
    let (bins, lanes) = (op.bins[0] * op.bins[1], lanes(cpu.level));
    let mut positions = cpu.scratch::<f32>(&[2, bins.next_multiple_of(lanes)])?;
    let (rows, columns) = positions.split_at_mut(bins.next_multiple_of(lanes));
    for (bin, (row, column)) in rows.iter_mut().zip(&mut *columns).enumerate() {
        (*row, *column) = ((bin / op.bins[1]) as f32, (bin % op.bins[1]) as f32);
    }
    let output = SharedSlice::new(output);
    let pooling = Pooling { op, geometry, operands, bins, positions: [rows, columns], output };
    if op.is_channels_last {
        let share = rois.len().div_ceil(TASKS_PER_THREAD * cpu.threads).max(1);
        return cpu.for_each(rois.len().div_ceil(share), |task| {
            pooling.pool_whole(cpu, &rois[task * share..rois.len().min((task + 1) * share)])
        });
    }

    let blocks = geometry.channels.div_ceil(lanes);
    let bands = bands(cpu, &rois, rois.len().div_ceil((2 * cpu.threads - 1).div_ceil(blocks)))?;
    cpu.for_each(bands.len() * blocks, |task| {
        let (Band { rois: range, window }, first) = (&bands[task / blocks], task % blocks * lanes);
        let channels = first..geometry.channels.min(first + lanes);
        let mut block = cpu.scratch(&[window.size(0) * window.size(1) * channels.len() + MAX_LANES])?;
        let rois = &rois[range.clone()];
        dispatch!(cpu.level, simd => pooling.pool_band(simd, rois, *window, channels, &mut block));
        Ok(())
    })
}

/// Those that have a map: by map, and then from top to bottom.
fn sorted_rois<'a>(
    cpu: &Cpu<'a>,
    op: &RoiAlign,
    geometry: &Geometry,
    operands: &Operands,
) -> Result<ScratchList<'a, Roi>> {
    let (mut rois, mut points) = (ScratchList::new(cpu, &[geometry.rois])?, 0usize);
    for (index, roi) in operands.rois.chunks_exact(op.roi_len()).enumerate() {
        let (image, roi) = match operands.images {
            Some(images) => (images[index], roi),
            None => (if roi[0] > -1.0 { roi[0] as i64 } else { -1 }, &roi[1..]),
        };
        // A negative level wraps round to one that has no map.
        let level = operands.routes.map_or_else(|| op.level(roi), |routes| routes[index] as usize);
        if level >= op.scales.len() {
            continue;
        }
        ensure!((0..geometry.images as i64).contains(&image), "{}", bad_image(index, geometry.images));
        let region = op.region(roi, level);
        if op.sampling_ratio == 0 {
            points = points.saturating_add(op.adaptive_points(geometry, index, &region, level)? as usize);
        }
        let movement = op.gamma.zip(operands.offset).map_or(0.0, |(gamma, offset)| {
            let len = offset.len() / geometry.rois;
            offset[index * len..][..len].iter().fold(0.0, |most, value| (value * gamma).abs().max(most))
        });
        let window = region.window(geometry.levels[level], movement);
        rois.push(Roi { index, level, image: image as usize, region, window });
    }
    geometry.limit.check(&[points, geometry.samples_per_point()])?;
    rois.sort_unstable_by_key(|roi| (roi.level, roi.image, roi.window.start));
    Ok(rois)
}

/// A band ends with its map, at rows that no RoI covers, or when it has `longest` RoIs.
fn bands<'a>(cpu: &Cpu<'a>, rois: &[Roi], longest: usize) -> Result<ScratchList<'a, Band>> {
    let mut bands = ScratchList::<Band>::new(cpu, &[rois.len()])?;
    for (index, roi) in rois.iter().enumerate() {
        match bands.last_mut() {
            Some(band)
                if (rois[index - 1].level, rois[index - 1].image) == (roi.level, roi.image)
                    && roi.window.start[0] < band.window.end[0]
                    && band.rois.len() < longest =>
            {
                *band = Band { rois: band.rois.start..index + 1, window: band.window.union(roi.window) };
            }
            _ => bands.push(Band { rois: index..index + 1, window: roi.window }),
        }
    }
    Ok(bands)
}

impl Pooling<'_> {
    /// All channels of each RoI, from maps that have them last.
    fn pool_whole(&self, cpu: &Cpu, rois: &[Roi]) -> Result<()> {
        let (channels, takes_max) = (self.geometry.channels, self.op.takes_max);
        let (mut pooled, mut zeros) = (cpu.scratch(&[self.bins, channels])?, cpu.scratch(&[channels])?);
        zeros.fill(0.0);
        for roi in rois {
            let plane @ [height, width] = self.geometry.levels[roi.level];
            let (len, window) = (height * width * channels, Window { start: [0; 2], end: plane });
            let map = &self.operands.levels[roi.level][roi.image * len..][..len];
            let (lanes, scale) = (lanes(cpu.level), self.scale(roi));
            dispatch!(cpu.level, simd => for (vector, pooled) in pooled.chunks_mut(lanes * channels).enumerate() {
                pooled.fill(empty_bin(takes_max));
                let mut bins = WideBins { map, zeros: &zeros, pooled, takes_max };
                self.pool_bins(simd, roi, vector * lanes, window, &mut bins);
                pooled.iter_mut().for_each(|value| *value *= scale);
            });
            // SAFETY: no other task has this RoI.
            let output =
                unsafe { self.output.part(roi.index * pooled.len()..(roi.index + 1) * pooled.len()) };
            transpose_block(
                cpu.level,
                Rows::dense(&pooled, channels),
                &mut RowsMut::dense(output, self.bins),
            );
        }
        Ok(())
    }

    /// What turns a bin's sum into its mean.
    #[inline(always)]
    fn scale(&self, roi: &Roi) -> f32 {
        let samples = roi.region.samples[0] * roi.region.samples[1];
        if self.op.takes_max { 1.0 } else { samples.max(1.0).recip() }
    }

    #[inline(always)]
    fn pool_band<S: Simd>(
        &self,
        simd: S,
        rois: &[Roi],
        window: Window,
        channels: Range<usize>,
        block: &mut [f32],
    ) {
        let (lanes, Roi { level, image, .. }) = (S::f32s::LEN, &rois[0]);
        let [height, width] = self.geometry.levels[*level];
        let first_plane = image * self.geometry.channels + channels.start;
        let values = &self.operands.levels[*level][first_plane * height * width..];
        let planes = Planes { values, area: height * width, channels: channels.len() };
        for row in 0..window.size(0) {
            let planes = planes.skip((window.start[0] + row) * width + window.start[1]);
            interleave_run(simd, planes, window.size(1), &mut block[row * window.size(1) * channels.len()..]);
        }
        let pixels = Pixels::new(simd, block, channels.len(), window.size(0) * window.size(1));
        for roi in rois {
            let start = (roi.index * self.geometry.channels + channels.start) * self.bins;
            // SAFETY: no other task has these channels of this RoI.
            let output = unsafe { self.output.part(start..start + channels.len() * self.bins) };
            // Backwards, so that what the last vector spills into the next channel is overwritten.
            for first_bin in (0..self.bins).step_by(lanes).rev() {
                let &RoiAlign { takes_max, compares_corners, .. } = self.op;
                let has_no_samples = compares_corners && roi.region.samples.contains(&0.0);
                let pooled = [S::f32s::splat(simd, empty_bin(takes_max && !has_no_samples)); MAX_LANES];
                let mut bins = NarrowBins { pixels, pooled, takes_max, compares_corners };
                self.pool_bins(simd, roi, first_bin, window, &mut bins);
                let (square, scale) = (transpose::<S>(bins.pooled), self.scale(roi));
                for channel in 0..lanes {
                    if channel < channels.len() {
                        store_partial::<S>(
                            square[channel] * scale,
                            &mut output[channel * self.bins + first_bin..],
                        );
                    }
                }
            }
        }
    }

    /// The sum or the maximum of the samples, for each of a vector of bins.
    #[inline(always)]
    fn pool_bins<S: Simd>(
        &self,
        simd: S,
        roi: &Roi,
        first_bin: usize,
        window: Window,
        pooled: &mut impl Bins<S>,
    ) {
        let (lanes, plane, takes_max) = (S::f32s::LEN, self.geometry.levels[roi.level], self.op.takes_max);
        if !takes_max && roi.region.averages_to_zero_on(plane) {
            return;
        }
        let sampler = Sampler { window, region: roi.region, plane };
        let (down, across) = (self.steps(simd, roi, first_bin, 0), self.steps(simd, roi, first_bin, 1));
        let lane_numbers = S::f32s::from_fn(simd, |lane| lane as f32);
        let bins = lanes.min(self.bins - first_bin);
        if across.longest < lanes {
            // Each lane is a bin.
            for i in 0..down.longest {
                let (v, is_live) = (
                    down.at(S::f32s::splat(simd, i as f32)),
                    lane_numbers.simd_lt(bins as f32) & down.count.simd_gt(i as f32),
                );
                for j in 0..across.longest {
                    let u = across.at(S::f32s::splat(simd, j as f32));
                    sampler.add::<S>([v, u], is_live & across.count.simd_gt(j as f32), |lane| lane, pooled);
                }
            }
            return;
        }
        // Each lane is a sample of one bin, because the map may lie under only a few of them.
        for bin in 0..bins {
            let (down, across) = (down.of_bin(bin), across.of_bin(bin));
            for i in 0..down.longest {
                let v = down.at(S::f32s::splat(simd, i as f32));
                for j in (0..across.longest).step_by(lanes) {
                    let j = lane_numbers + j as f32;
                    sampler.add::<S>([v, across.at(j)], j.simd_lt(across.count), |_| bin, pooled);
                }
            }
        }
    }

    #[inline(always)]
    fn steps<S: Simd>(&self, simd: S, roi: &Roi, first_bin: usize, axis: usize) -> Steps<S> {
        let (size, samples) = (roi.region.size[axis], roi.region.samples[axis]);
        let bin = size / self.op.bins[axis] as f32;
        let mut origin = load(simd, &self.positions[axis][first_bin..]) * bin + roi.region.start[axis];
        if let Some((gamma, offset)) = self.op.gamma.zip(self.operands.offset) {
            // Offsets come as x, then y.
            origin += load_partial(simd, &offset[(2 * roi.index + 1 - axis) * self.bins + first_bin..])
                * (gamma * size);
        }
        let (step, all) = (bin / samples, S::f32s::splat(simd, samples));
        if samples <= FEW_SAMPLES || self.op.sampling_ratio > 0 {
            return Steps {
                origin,
                step,
                first: S::f32s::splat(simd, 0.0),
                count: all,
                longest: samples as usize,
            };
        }
        // One sample beyond each end is kept, because its zero counts towards a maximum.
        let plane = self.geometry.levels[roi.level];
        let [low, high] = roi.region.shadow(plane)[axis];
        let first = (((-origin + low) / step).floor() - 1.0).max_precise(0.0).min_precise(samples - 1.0);
        let end = (((-origin + high) / step).ceil() + 1.0).max_precise(0.0).min_precise(all);
        // This bound holds even where rounding has made nonsense of the ends.
        let most = roi.region.most_steps(plane)[axis].min(samples);
        let count = (end - first).max_precise(1.0).min(most);
        Steps { origin, step, first, count, longest: count.reduce_max() as usize }
    }
}
