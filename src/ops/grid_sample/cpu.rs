//! Turns a grid's coordinates into taps.

use fearless_simd::prelude::*;

use super::{Geometry, GridSample, Interpolation, Padding};
use crate::Result;
use crate::cpu::Cpu;
use crate::cpu::simd::{MAX_LANES, load};
use crate::cpu::taps::{AxisTap, Tap, cubic_weights, load_pairs};
use crate::cpu::warp::{Locator, warp};

/// Stands in for any coordinate further out, so that border and reflection padding never see an infinity.
const FARTHEST: f32 = (1 << 30) as f32;

pub struct Grid<'a> {
    pub mode: GridSample,
    pub geometry: Geometry,
    pub coordinates: &'a [f32],
}

/// A grid whose interpolation reads `SPAN` pixels along each axis.
struct Spanning<'a, const SPAN: usize>(&'a Grid<'a>);

impl Grid<'_> {
    pub fn sample(&self, cpu: &Cpu, input: &[f32], output: &mut [f32]) -> Result<()> {
        let sizes = self.geometry.sizes;
        match self.mode.interpolation {
            Interpolation::Nearest => warp(cpu, sizes, &Spanning::<1>(self), input, output),
            Interpolation::Linear => warp(cpu, sizes, &Spanning::<2>(self), input, output),
            Interpolation::Cubic => warp(cpu, sizes, &Spanning::<4>(self), input, output),
        }
    }

    #[inline(always)]
    fn to_pixels<S: Simd>(&self, axis: usize, value: S::f32s) -> S::f32s {
        let size = self.geometry.extent[axis] as f32;
        let pixels = if self.mode.align_corners {
            (value + 1.0) * ((size - 1.0) / 2.0)
        } else {
            (value + 1.0) * (size / 2.0) - 0.5
        };
        match self.mode.padding {
            Padding::Zeros => pixels,
            _ => pixels
                .is_nan()
                .select(S::f32s::splat(value.token(), 0.0), pixels.max(-FARTHEST).min(FARTHEST)),
        }
    }

    #[inline(always)]
    fn pad<S: Simd>(&self, axis: usize, coordinate: S::f32s) -> S::f32s {
        let size = self.geometry.extent[axis] as f32;
        let folded = match self.mode.padding {
            Padding::Zeros => return coordinate,
            Padding::Border => coordinate,
            Padding::Reflection => {
                let (edge, length) = if self.mode.align_corners { (0.0, size - 1.0) } else { (-0.5, size) };
                // Any period will do for a single pixel, which the clamp below finds.
                let period = 2.0 * length.max(1.0);
                let distance = (coordinate - edge).abs();
                let phase = (distance / period).floor().mul_add(-period, distance);
                phase.min(-phase + period) + edge
            }
        };
        folded.max(0.0).min(size - 1.0)
    }

    #[inline(always)]
    fn axis_taps<S: Simd, const SPAN: usize>(&self, axis: usize, coordinate: S::f32s) -> [AxisTap<S>; SPAN] {
        let (simd, extent) = (coordinate.token(), self.geometry.extent);
        let size = S::f32s::splat(simd, extent[axis] as f32);
        let padded = self.pad::<S>(axis, coordinate);
        let mut taps = [AxisTap::new(padded.round_ties_even(), size, S::f32s::splat(simd, 1.0)); SPAN];
        if SPAN == 2 {
            taps.copy_from_slice(&AxisTap::linear(padded, size));
        } else if SPAN == 4 {
            let floor = coordinate.floor();
            let weights = cubic_weights::<S>(coordinate - floor);
            for (index, tap) in taps.iter_mut().enumerate() {
                *tap = AxisTap::new(self.pad::<S>(axis, floor + (index as f32 - 1.0)), size, weights[index]);
            }
        }
        let stride = S::i32s::splat(simd, extent[..axis].iter().product::<usize>() as i32);
        for tap in &mut taps {
            *tap = tap.spaced(stride, S::i32s::splat(simd, 0));
        }
        taps
    }

    /// False where no interpolation reaches the input from this coordinate.
    #[inline(always)]
    fn is_near<S: Simd>(&self, axis: usize, coordinate: S::f32s) -> S::mask32s {
        coordinate.simd_gt(-2.0) & coordinate.simd_lt(self.geometry.extent[axis] as f32 + 1.0)
    }
}

impl<const SPAN: usize> Locator for Spanning<'_, SPAN> {
    #[inline(always)]
    fn taps(&self) -> usize {
        SPAN * SPAN * if self.0.geometry.is_volume { SPAN } else { 1 }
    }

    #[inline(always)]
    fn locate<S: Simd>(&self, simd: S, start: usize, taps: &mut [Tap]) -> bool {
        let grid = self.0;
        let is_volume = SPAN < 4 && grid.geometry.is_volume;
        let [x, y, z] = if is_volume {
            load_triples(simd, &grid.coordinates[3 * start..])
        } else {
            let [x, y] = load_pairs(simd, &grid.coordinates[2 * start..]);
            [x, y, x]
        };
        let (x, y) = (grid.to_pixels::<S>(0, x), grid.to_pixels::<S>(1, y));
        // Most of the grid that pastes a mask lies outside it.
        let is_near = grid.is_near::<S>(0, x) & grid.is_near::<S>(1, y);
        if grid.mode.padding == Padding::Zeros && is_near.all_false() {
            return false;
        }
        let (columns, rows) = (grid.axis_taps::<S, SPAN>(0, x), grid.axis_taps::<S, SPAN>(1, y));
        if is_volume {
            let slices = grid.axis_taps::<S, SPAN>(2, grid.to_pixels::<S>(2, z));
            for (slice, taps) in slices.into_iter().zip(taps.chunks_exact_mut(SPAN * SPAN)) {
                for (row, taps) in rows.into_iter().zip(taps.chunks_exact_mut(SPAN)) {
                    write_row(slice.cross(row), columns, taps);
                }
            }
        } else {
            for row in 0..SPAN {
                write_row(rows[row], columns, &mut taps[row * SPAN..]);
            }
        }
        true
    }
}

#[inline(always)]
fn write_row<S: Simd, const SPAN: usize>(row: AxisTap<S>, columns: [AxisTap<S>; SPAN], taps: &mut [Tap]) {
    for column in 0..SPAN {
        row.cross(columns[column]).write(&mut taps[column]);
    }
}

#[inline(always)]
fn load_triples<S: Simd>(simd: S, values: &[f32]) -> [S::f32s; 3] {
    let mut axes = [[0.0; MAX_LANES]; 3];
    for (lane, triple) in values.as_chunks::<3>().0.iter().take(S::f32s::LEN).enumerate() {
        [axes[0][lane], axes[1][lane], axes[2][lane]] = *triple;
    }
    [load(simd, &axes[0]), load(simd, &axes[1]), load(simd, &axes[2])]
}
