//! A vector of a RoI's samples on the CPU: where they lie, and how they join their bins.

use bytemuck::Zeroable;
use fearless_simd::prelude::*;

use super::region::Region;
use crate::cpu::pixels::Pixels;
use crate::cpu::simd::{MAX_LANES, Square, load, load_partial, store, store_partial};
use crate::cpu::taps::{Tap, Window};

/// The samples of a vector of bins along one axis of the RoI. Only `count`, from `first` on, need be taken.
pub struct Steps<S: Simd> {
    pub origin: S::f32s,
    pub step: f32,
    pub first: S::f32s,
    pub count: S::f32s,
    pub longest: usize,
}

impl<S: Simd> Steps<S> {
    #[inline(always)]
    pub fn at(&self, index: S::f32s) -> S::f32s {
        self.origin + (self.first + (index + 0.5)) * self.step
    }

    /// One bin's steps in every lane.
    #[inline(always)]
    pub fn of_bin(&self, bin: usize) -> Self {
        let (simd, count) = (self.origin.token(), self.count.as_slice()[bin]);
        Self {
            origin: S::f32s::splat(simd, self.origin.as_slice()[bin]),
            step: self.step,
            first: S::f32s::splat(simd, self.first.as_slice()[bin]),
            count: S::f32s::splat(simd, count),
            longest: count as usize,
        }
    }
}

/// A vector of bins, and the pixels that they are pooled from.
pub trait Bins<S: Simd> {
    /// Takes the sample in one lane of the corners into a bin.
    fn add(&mut self, simd: S, corners: &[Tap; 4], lane: usize, bin: usize);
}

/// What a bin holds before its first sample.
pub fn empty_bin(takes_max: bool) -> f32 {
    if takes_max { f32::MIN } else { 0.0 }
}

#[inline(always)]
fn joined<S: Simd>(pooled: S::f32s, sample: S::f32s, takes_max: bool) -> S::f32s {
    if takes_max { sample.simd_gt(pooled).select(sample, pooled) } else { pooled + sample }
}

/// Bins of one vector of channels.
pub struct NarrowBins<'a, S: Simd> {
    pub pixels: Pixels<'a, S, 1>,
    pub pooled: Square<S>,
    pub takes_max: bool,
    pub compares_corners: bool,
}

impl<S: Simd> Bins<S> for NarrowBins<'_, S> {
    #[inline(always)]
    fn add(&mut self, simd: S, corners: &[Tap; 4], lane: usize, bin: usize) {
        if self.compares_corners {
            for corner in corners {
                let mut term = [S::f32s::splat(simd, 0.0)];
                self.pixels.add(corner.pixels[lane], corner.weights[lane], &mut term);
                self.pooled[bin] = joined::<S>(self.pooled[bin], term[0], true);
            }
            return;
        }
        let mut sample = [S::f32s::splat(simd, 0.0)];
        for corner in corners {
            self.pixels.add(corner.pixels[lane], corner.weights[lane], &mut sample);
        }
        self.pooled[bin] = joined::<S>(self.pooled[bin], sample[0], self.takes_max);
    }
}

/// Bins of all channels, on a map that has them last.
pub struct WideBins<'a> {
    pub map: &'a [f32],
    /// The pixel that lies off the map.
    pub zeros: &'a [f32],
    pub pooled: &'a mut [f32],
    pub takes_max: bool,
}

impl<S: Simd> Bins<S> for WideBins<'_> {
    #[inline(always)]
    fn add(&mut self, simd: S, corners: &[Tap; 4], lane: usize, bin: usize) {
        let (channels, lanes) = (self.zeros.len(), S::f32s::LEN);
        let (mut pixels, mut weights) = ([self.zeros; 4], [0.0; 4]);
        for corner in 0..4 {
            let start = corners[corner].pixels[lane] as u32 as usize * channels;
            pixels[corner] = self.map.get(start..start + channels).unwrap_or(self.zeros);
            weights[corner] = corners[corner].weights[lane];
        }
        let pooled = &mut self.pooled[bin * channels..][..channels];
        let [a, b, c, d] = pixels.map(|pixel| pixel.chunks_exact(lanes));
        for ((pooled, (a, b)), (c, d)) in pooled.chunks_exact_mut(lanes).zip(a.zip(b)).zip(c.zip(d)) {
            let sample = weighted::<S>([load(simd, a), load(simd, b), load(simd, c), load(simd, d)], weights);
            store::<S>(joined::<S>(load(simd, pooled), sample, self.takes_max), pooled);
        }
        let done = channels / lanes * lanes;
        if done < channels {
            let mut rest = [S::f32s::splat(simd, 0.0); 4];
            for corner in 0..4 {
                rest[corner] = load_partial(simd, &pixels[corner][done..]);
            }
            let (pooled, sample) = (&mut pooled[done..], weighted::<S>(rest, weights));
            store_partial::<S>(joined::<S>(load_partial(simd, pooled), sample, self.takes_max), pooled);
        }
    }
}

#[inline(always)]
fn weighted<S: Simd>([a, b, c, d]: [S::f32s; 4], weights: [f32; 4]) -> S::f32s {
    d.mul_add(weights[3], c.mul_add(weights[2], b.mul_add(weights[1], a * weights[0])))
}

pub struct Sampler {
    /// The part of the plane that the bins' pixels cover.
    pub window: Window,
    pub region: Region,
    pub plane: [usize; 2],
}

impl Sampler {
    /// Samples the live lanes of a vector of the RoI's points, each into the bin of its lane.
    #[inline(always)]
    pub fn add<S: Simd>(
        &self,
        [v, u]: [S::f32s; 2],
        is_live: S::mask32s,
        bin_of: impl Fn(usize) -> usize,
        bins: &mut impl Bins<S>,
    ) {
        let Region { pivot, cos, sin, .. } = self.region;
        let point = [v * cos - u * sin + pivot[0], v * sin + u * cos + pivot[1]];
        let mut corners = [Tap::zeroed(); 4];
        self.window.write_clamped::<S>(self.plane, point, &mut corners);
        let mut lanes = is_live.to_bitmask();
        while lanes != 0 {
            let lane = lanes.trailing_zeros() as usize % MAX_LANES;
            lanes &= lanes - 1;
            bins.add(v.token(), &corners, lane, bin_of(lane));
        }
    }
}
