//! Which pixels a vector of points reads, and what they weigh. Every sampler is a weighted sum of taps.

use bytemuck::{Pod, Zeroable};
use fearless_simd::prelude::*;

use super::simd::{MAX_LANES, load_partial, store};

/// One pixel for each point of a vector.
#[derive(Clone, Copy)]
#[repr(C, align(64))]
pub struct Tap {
    /// Flat positions. One that is off the map is negative, and reads zero.
    pub pixels: [i32; MAX_LANES],
    pub weights: [f32; MAX_LANES],
}

// SAFETY: two arrays of numbers, with no padding.
unsafe impl Zeroable for Tap {}
// SAFETY: as above.
unsafe impl Pod for Tap {}

/// A tap along one axis, or along several once they are crossed.
#[derive(Clone, Copy)]
pub struct AxisTap<S: Simd> {
    pixel: S::i32s,
    weight: S::f32s,
    inside: S::mask32s,
}

impl<S: Simd> AxisTap<S> {
    /// The pixel at a whole `position` on an axis of `size`. NaN is off the axis.
    #[inline(always)]
    pub fn new(position: S::f32s, size: S::f32s, weight: S::f32s) -> Self {
        let inside = position.simd_ge(0.0) & position.simd_lt(size);
        let weight = inside.select(weight, S::f32s::splat(size.token(), 0.0));
        Self { pixel: position.to_int(), weight, inside }
    }

    #[inline(always)]
    pub fn linear(coordinate: S::f32s, size: S::f32s) -> [Self; 2] {
        let floor = coordinate.floor();
        let fraction = coordinate - floor;
        [Self::new(floor, size, -fraction + 1.0), Self::new(floor + 1.0, size, fraction)]
    }

    /// The same tap with its pixel at `pixel * stride + first`.
    #[inline(always)]
    pub fn spaced(self, stride: S::i32s, first: S::i32s) -> Self {
        Self { pixel: self.pixel * stride + first, ..self }
    }

    #[inline(always)]
    pub fn scaled(self, factor: S::f32s) -> Self {
        Self { weight: self.weight * factor, ..self }
    }

    /// Joins taps on different axes, whose pixels are already spaced.
    #[inline(always)]
    pub fn cross(self, other: Self) -> Self {
        Self {
            pixel: self.pixel + other.pixel,
            weight: self.weight * other.weight,
            inside: self.inside & other.inside,
        }
    }

    #[inline(always)]
    pub fn write(self, tap: &mut Tap) {
        let pixel = self.inside.select(self.pixel, S::i32s::splat(self.pixel.token(), -1));
        pixel.store_slice(&mut tap.pixels[..S::f32s::LEN]);
        store::<S>(self.weight, &mut tap.weights);
    }
}

/// Writes the four corners of a bilinear sample.
#[inline(always)]
pub fn write_corners<S: Simd>(rows: [AxisTap<S>; 2], columns: [AxisTap<S>; 2], taps: &mut [Tap]) {
    for corner in 0..4 {
        rows[corner / 2].cross(columns[corner % 2]).write(&mut taps[corner]);
    }
}

/// A rectangle of a plane, whose pixels are numbered row by row from its own corner. Pairs are (y, x).
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Window {
    pub start: [usize; 2],
    pub end: [usize; 2],
}

impl Window {
    #[inline(always)]
    pub fn size(self, axis: usize) -> usize {
        self.end[axis] - self.start[axis]
    }

    pub fn union(self, other: Self) -> Self {
        Self {
            start: [0, 1].map(|axis| self.start[axis].min(other.start[axis])),
            end: [0, 1].map(|axis| self.end[axis].max(other.end[axis])),
        }
    }

    /// Writes the corners of RoIAlign's sample, for which the edge of `plane` reaches one pixel further.
    #[inline(always)]
    pub fn write_clamped<S: Simd>(self, plane: [usize; 2], point: [S::f32s; 2], taps: &mut [Tap]) {
        let simd = point[0].token();
        let [top, bottom] = self.clamped_taps::<S>(0, plane[0], point[0]);
        let (stride, zero) = (S::i32s::splat(simd, self.size(1) as i32), S::i32s::splat(simd, 0));
        let rows = [top.spaced(stride, zero), bottom.spaced(stride, zero)];
        write_corners(rows, self.clamped_taps(1, plane[1], point[1]), taps);
    }

    #[inline(always)]
    fn clamped_taps<S: Simd>(self, axis: usize, size: usize, coordinate: S::f32s) -> [AxisTap<S>; 2] {
        let (simd, size) = (coordinate.token(), size as f32);
        let is_near = coordinate.simd_ge(-1.0) & coordinate.simd_le(size);
        let clamped = coordinate.max(0.0).min(size - 1.0) - self.start[axis] as f32;
        let coordinate = is_near.select(clamped, S::f32s::splat(simd, f32::NAN));
        AxisTap::linear(coordinate, S::f32s::splat(simd, self.size(axis) as f32))
    }
}

/// The weights of the four pixels around a point that lies `fraction` past the second.
#[inline(always)]
pub fn cubic_weights<S: Simd>(fraction: S::f32s) -> [S::f32s; 4] {
    /// PyTorch's choice of Keys' parameter.
    const A: f32 = -0.75;
    let (t, rest) = (fraction, -fraction + 1.0);
    [
        t * rest * rest * A,
        (t * (A + 2.0) - (A + 3.0)) * t * t + 1.0,
        (rest * (A + 2.0) - (A + 3.0)) * rest * rest + 1.0,
        rest * t * t * A,
    ]
}

/// The first and the second members of a vector of pairs, with zeros past the end of `values`.
#[inline(always)]
pub fn load_pairs<S: Simd>(simd: S, values: &[f32]) -> [S::f32s; 2] {
    let later = values.get(S::f32s::LEN..).unwrap_or_default();
    load_partial(simd, values).deinterleave(load_partial(simd, later)).into()
}
