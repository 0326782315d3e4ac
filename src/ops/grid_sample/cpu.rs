//! Turns a grid's coordinates into taps.

use fearless_simd::prelude::*;

use super::{Geometry, GridSample, Interpolation, PLANAR_UNIT, Padding};
use crate::Result;
use crate::cpu::Cpu;
use crate::cpu::gather::Gathers;

use crate::cpu::simd::{MAX_LANES, load, load_partial, prefetch};
use crate::cpu::taps::{AxisTap, Tap, cubic_weights, load_pairs};
use crate::cpu::warp::{Locator, warp};

/// Stands in for any coordinate further out, so that border and reflection padding never see an infinity.
const FARTHEST: f32 = (1 << 30) as f32;

pub struct Grid<'a> {
    mode: GridSample,
    geometry: Geometry,
    axes: [Axis; 3],
    coordinates: &'a [f32],
}

/// A grid value `g` lies at `(g + 1) * scale - shift`.
#[derive(Clone, Copy)]
struct Axis {
    size: f32,
    scale: f32,
    shift: f32,
    stride: i32,
}

/// A grid whose interpolation reads `SPAN` pixels along each axis.
struct Spanning<'a, const SPAN: usize>(&'a Grid<'a>);

/// A bilinear grid on an image of at least 2 x 2, which is what models use, and can be located faster.
struct Bilinear<'a>(&'a Grid<'a>);

impl<'a> Grid<'a> {
    pub fn new(mode: GridSample, geometry: Geometry, coordinates: &'a [f32]) -> Self {
        let axes = [0, 1, 2].map(|axis| {
            let size = geometry.extent[axis] as f32;
            let (scale, shift) =
                if mode.align_corners { ((size - 1.0) / 2.0, 0.0) } else { (size / 2.0, 0.5) };
            Axis { size, scale, shift, stride: geometry.extent[..axis].iter().product::<usize>() as i32 }
        });
        Self { mode, geometry, axes, coordinates }
    }

    pub fn sample(&self, cpu: &Cpu, input: &[f32], output: &mut [f32]) -> Result<()> {
        let sizes = self.geometry.sizes;
        match self.mode.interpolation {
            Interpolation::Nearest => warp(cpu, sizes, &Spanning::<1>(self), input, output),
            Interpolation::Linear
                if !self.geometry.is_volume && self.axes[0].size.min(self.axes[1].size) >= 2.0 =>
            {
                warp(cpu, sizes, &Bilinear(self), input, output)
            }
            Interpolation::Linear => warp(cpu, sizes, &Spanning::<2>(self), input, output),
            Interpolation::Cubic => warp(cpu, sizes, &Spanning::<4>(self), input, output),
        }
    }

    #[inline(always)]
    fn image_points<S: Simd>(&self, simd: S, start: usize) -> [S::f32s; 2] {
        /// Points are located in bursts, between which the processor stops fetching ahead by itself.
        const AHEAD: usize = 1024;
        if self.mode.has_planar_grid {
            return [self.read_plane(simd, start, 0), self.read_plane(simd, start, 1)];
        }
        prefetch(self.coordinates, 2 * start + AHEAD);
        prefetch(self.coordinates, 2 * start + AHEAD + MAX_LANES);
        load_pairs(simd, &self.coordinates[2 * start..])
    }

    #[inline(always)]
    fn volume_points<S: Simd>(&self, simd: S, start: usize) -> [S::f32s; 3] {
        if !self.mode.has_planar_grid {
            return load_triples(simd, &self.coordinates[3 * start..]);
        }
        [self.read_plane(simd, start, 0), self.read_plane(simd, start, 1), self.read_plane(simd, start, 2)]
    }

    #[inline(always)]
    fn read_plane<S: Simd>(&self, simd: S, start: usize, axis: usize) -> S::f32s {
        let (points, axes) = (self.geometry.sizes.points, 2 + usize::from(self.geometry.is_volume));
        let first = (start / points * axes + axis) * points + start % points;
        load_partial(simd, &self.coordinates[first..]) / PLANAR_UNIT
    }

    #[inline(always)]
    fn to_pixels<S: Simd>(&self, axis: usize, value: S::f32s) -> S::f32s {
        let pixels = (value + 1.0) * self.axes[axis].scale - self.axes[axis].shift;
        match self.mode.padding {
            Padding::Zeros => pixels,
            _ => pixels
                .is_nan()
                .select(S::f32s::splat(value.token(), 0.0), pixels.max(-FARTHEST).min(FARTHEST)),
        }
    }

    #[inline(always)]
    fn pad<S: Simd>(&self, axis: usize, coordinate: S::f32s) -> S::f32s {
        let Axis { size, scale, shift, .. } = self.axes[axis];
        let folded = match self.mode.padding {
            Padding::Zeros => return coordinate,
            Padding::Border => coordinate,
            Padding::Reflection => {
                // Any period will do for a single pixel, which the clamp below finds.
                let period = (4.0 * scale).max(2.0);
                let distance = (coordinate + shift).abs();
                let phase = (distance / period).floor().mul_add(-period, distance);
                phase.min(-phase + period) - shift
            }
        };
        folded.max(0.0).min(size - 1.0)
    }

    #[inline(always)]
    fn axis_taps<S: Simd, const SPAN: usize>(&self, axis: usize, coordinate: S::f32s) -> [AxisTap<S>; SPAN] {
        let simd = coordinate.token();
        let size = S::f32s::splat(simd, self.axes[axis].size);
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
        let stride = S::i32s::splat(simd, if axis == 0 { 1 } else { self.axes[axis].stride });
        for tap in &mut taps {
            *tap = tap.spaced(stride, S::i32s::splat(simd, 0));
        }
        taps
    }

    /// Whether no interpolation reaches the input from these points, as in most of the grid that pastes a mask.
    #[inline(always)]
    fn all_miss<S: Simd>(&self, x: S::f32s, y: S::f32s) -> bool {
        let is_near = x.simd_gt(-2.0)
            & x.simd_lt(self.axes[0].size + 1.0)
            & y.simd_gt(-2.0)
            & y.simd_lt(self.axes[1].size + 1.0);
        self.mode.padding == Padding::Zeros && is_near.all_false()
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
            grid.volume_points(simd, start)
        } else {
            let [x, y] = grid.image_points(simd, start);
            [x, y, x]
        };
        let (x, y) = (grid.to_pixels::<S>(0, x), grid.to_pixels::<S>(1, y));
        if grid.all_miss::<S>(x, y) {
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

impl Bilinear<'_> {
    /// The first of two pixels that are both on the axis, and their weights, which fade to zero away from them.
    #[inline(always)]
    fn pair<S: Simd>(&self, axis: usize, coordinate: S::f32s) -> (S::i32s, [S::f32s; 2]) {
        let coordinate = self.0.pad::<S>(axis, coordinate);
        let first = coordinate.max(0.0).min(self.0.axes[axis].size - 2.0).floor();
        let past = coordinate - first;
        (first.to_int(), [(-past.abs() + 1.0).max_precise(0.0), (-(past - 1.0).abs() + 1.0).max_precise(0.0)])
    }
}

impl Locator for Bilinear<'_> {
    #[inline(always)]
    fn taps(&self) -> usize {
        4
    }

    #[inline(always)]
    fn locate<S: Simd>(&self, simd: S, start: usize, taps: &mut [Tap]) -> bool {
        Spanning::<2>(self.0).locate(simd, start, taps)
    }

    #[inline(always)]
    fn locate_pairs<S: Simd>(&self, simd: S, start: usize, _: &mut [Tap], gathers: &mut Gathers<S>) -> bool {
        let (grid, [x, y]) = (self.0, self.0.image_points(simd, start));
        let (x, y) = (grid.to_pixels::<S>(0, x), grid.to_pixels::<S>(1, y));
        if grid.all_miss::<S>(x, y) {
            return false;
        }
        let ((column, across), (row, down)) = (self.pair::<S>(0, x), self.pair::<S>(1, y));
        let first = row * grid.axes[1].stride + column;
        for (first, down) in [(first, down[0]), (first + grid.axes[1].stride, down[1])] {
            gathers.push_pair(first.bitcast(), [across[0] * down, across[1] * down]);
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
