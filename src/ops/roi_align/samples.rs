//! A vector of a RoI's samples on the CPU: where they lie, and how they join their bins.

use bytemuck::Zeroable;
use fearless_simd::prelude::*;

use super::region::Region;
use crate::cpu::pixels::Pixels;
use crate::cpu::simd::{MAX_LANES, Square};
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

/// The interleaved window of a band.
#[derive(Clone, Copy)]
pub struct Source<'a, S> {
    pub window: Window,
    pub pixels: Pixels<'a, S, 1>,
}

pub struct Sampler<'a, S> {
    pub source: Source<'a, S>,
    pub region: Region,
    pub plane: [usize; 2],
    pub takes_max: bool,
    pub compares_corners: bool,
}

impl<S: Simd> Sampler<'_, S> {
    /// Samples the live lanes of a vector of the RoI's points, each into the bin of its lane.
    #[inline(always)]
    pub fn add(
        &self,
        [v, u]: [S::f32s; 2],
        is_live: S::mask32s,
        bin_of: impl Fn(usize) -> usize,
        pooled: &mut Square<S>,
    ) {
        let Region { pivot, cos, sin, .. } = self.region;
        let point = [v * cos - u * sin + pivot[0], v * sin + u * cos + pivot[1]];
        let mut corners = [Tap::zeroed(); 4];
        self.source.window.write_clamped::<S>(self.plane, point, &mut corners);
        let mut lanes = is_live.to_bitmask();
        while lanes != 0 {
            let lane = lanes.trailing_zeros() as usize % MAX_LANES;
            lanes &= lanes - 1;
            if self.compares_corners {
                let pooled = &mut pooled[bin_of(lane)];
                for corner in &corners {
                    let mut term = [S::f32s::splat(v.token(), 0.0)];
                    self.source.pixels.add(corner.pixels[lane], corner.weights[lane], &mut term);
                    *pooled = term[0].simd_gt(*pooled).select(term[0], *pooled);
                }
                continue;
            }
            let mut sample = [S::f32s::splat(v.token(), 0.0)];
            for corner in &corners {
                self.source.pixels.add(corner.pixels[lane], corner.weights[lane], &mut sample);
            }
            let (pooled, [sample]) = (&mut pooled[bin_of(lane)], sample);
            *pooled = if self.takes_max {
                sample.simd_gt(*pooled).select(sample, *pooled)
            } else {
                *pooled + sample
            };
        }
    }
}
