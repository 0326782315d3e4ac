//! 3x3 convolution by Winograd's F(4x4, 3x3): 36 multiplications for a patch of 16 outputs, instead of 144.
//!
//! Each 6x6 patch of input and each kernel is transformed. The 36 positions are then 36 independent matrix
//! products, whose rows are patches. The interpolation points are 0, 1, -1, 2, -2 and infinity.
//!
//! Kernels are transformed as they are needed, into the cache. Kept, they would take four times the memory,
//! and on a small map longer to fetch than to compute.

use std::ops::Range;

use fearless_simd::prelude::*;
use fearless_simd::{Level, dispatch, f32x16};

use super::{Filter, Layer};
use crate::Result;
use crate::cpu::matmul::{Ahead, Cuts, Packed, Product, Work};
use crate::cpu::rows::{Rows, RowsMut};
use crate::cpu::simd::{MAX_LANES, covering, lanes, read, write};
use crate::cpu::{Cpu, Scratch};

const POSITIONS: usize = 36;

/// The patches that share a transform of the kernels.
const MOST_PATCHES: usize = 72;
/// The output channels that are transformed together.
const PASS_WIDTH: usize = 64;
/// The kernels that are transformed at once. They and their six positions stay in the L2 cache.
const MOST_KERNELS: usize = 8192;

/// What each of these costs for a vector of channels, in multiplications of vectors. Measured.
const PATCH_COST: usize = 300;
const KERNEL_COST: usize = 100;
const WINDOW_COST: usize = 50;

/// The output is cut into patches whose pixels are a dilation apart, so that neighbouring patches interleave.
#[derive(Clone, Copy)]
struct Grid {
    size: [usize; 2],
    dilations: [usize; 2],
    patches: [usize; 2],
}

impl Grid {
    fn new(layer: &Layer) -> Self {
        let (size, dilations) = (layer.size, layer.filter.axes.map(|axis| axis.dilation));
        let count = |(size, dilation): (usize, usize)| {
            size / (4 * dilation) * dilation + (size % (4 * dilation)).min(dilation)
        };
        Self { size, dilations, patches: [0, 1].map(|axis| count((size[axis], dilations[axis]))) }
    }

    fn count(&self, images: usize) -> usize {
        images * self.patches[0] * self.patches[1]
    }

    /// A patch's image, and its first output's line and column.
    fn corner(&self, patch: usize) -> [usize; 3] {
        let start = |index: usize, dilation: usize| index / dilation * 4 * dilation + index % dilation;
        let (line, column) = (patch / self.patches[1], patch % self.patches[1]);
        let [down, across] = self.dilations;
        [line / self.patches[0], start(line % self.patches[0], down), start(column, across)]
    }
}

pub fn is_faster(level: Level, layer: &Layer) -> bool {
    let (Filter { groups, inputs, outputs, .. }, lanes) = (layer.filter, lanes(level));
    let mut pieces = (0..groups).flat_map(|group| layer.source.pieces(group * inputs..(group + 1) * inputs));
    let (reads, writes) = (inputs.div_ceil(lanes), outputs.div_ceil(lanes));
    let patches = Grid::new(layer).count(layer.source.images);
    let own = patches * (POSITIONS * inputs * writes + PATCH_COST * (reads + writes))
        + patches.div_ceil(MOST_PATCHES) * KERNEL_COST * inputs * writes;
    let direct =
        layer.source.images * layer.size[0] * layer.size[1] * (9 * inputs * writes + WINDOW_COST * reads);
    own < direct && pieces.all(|(_, place)| place.len() >= lanes)
}

pub fn convolve(cpu: &Cpu, layer: &Layer, output: &mut RowsMut) -> Result<()> {
    let (Filter { groups, inputs, outputs, .. }, grid) = (layer.filter, Grid::new(layer));
    let packing = layer.filter.packing(cpu.level);
    let work = Work {
        rows: grid.count(layer.source.images),
        columns: outputs,
        depth: POSITIONS * inputs,
        unit: packing.panel_width(),
        most_rows: MOST_PATCHES,
        row_cost: PATCH_COST / POSITIONS,
        column_cost: 2 * KERNEL_COST / POSITIONS,
    }
    .grouped(groups * outputs);
    let (cuts, output) = (Cuts::new(work, cpu.threads), &*output);
    let mut zeros = cpu.scratch(&[inputs])?;
    zeros.fill(0.0);
    cpu.for_each(cuts.bands * work.columns.div_ceil(cuts.width), |task| {
        let (band, first) = (task % cuts.bands, task / cuts.bands * cuts.width);
        let mut corners = cpu.scratch(&[cuts.bound(band + 1) - cuts.bound(band)])?;
        corners.iter_mut().zip(cuts.bound(band)..).for_each(|(corner, patch)| *corner = grid.corner(patch));
        // The input of the next band, and the output of this one, each to the end of a line of patches.
        let share = |whole: Rows, first: usize| {
            let first = first + grid.patches[1];
            Ahead::of(whole).shares(first..first + corners.len(), work.rows)
        };
        let upcoming = [
            share(layer.source.parts[0], cuts.bound(band + 1)),
            share(output.view(), cuts.bound(band)),
            layer.epilogue.residual.map_or(Ahead::NOTHING, |residual| share(residual, cuts.bound(band))),
        ];
        let task = Task { cpu, layer, grid, corners: &corners, zeros: &zeros, upcoming };
        // SAFETY: no other task has these channels of these patches.
        unsafe { task.run(first..work.columns.min(first + cuts.width), output) }
    })
}

/// A matrix for each of several positions.
struct Stack<'a> {
    values: Scratch<'a, f32>,
    rows: usize,
    stride: usize,
    /// An odd number of cache lines, which spreads the positions over the cache's sets.
    pitch: usize,
}

impl<'a> Stack<'a> {
    fn new(cpu: &Cpu<'a>, positions: usize, [rows, stride]: [usize; 2]) -> Result<Self> {
        let pitch = ((rows * stride).div_ceil(MAX_LANES) | 1) * MAX_LANES;
        Ok(Self { values: cpu.scratch(&[positions, pitch])?, rows, stride, pitch })
    }

    fn matrix(&self, position: usize) -> &[f32] {
        &self.values[position * self.pitch..][..self.rows * self.stride]
    }
}

struct Task<'a> {
    cpu: &'a Cpu<'a>,
    layer: &'a Layer<'a>,
    grid: Grid,
    corners: &'a [[usize; 3]],
    zeros: &'a [f32],
    upcoming: [Ahead; 3],
}

impl Task<'_> {
    /// # Safety
    /// Nothing else uses these channels of the task's patches.
    unsafe fn run(&self, channels: Range<usize>, output: &RowsMut) -> Result<()> {
        let (cpu, Filter { inputs, outputs, .. }) = (self.cpu, self.layer.filter);
        let (packing, count) = (self.layer.filter.packing(cpu.level), self.corners.len());
        let width = packing.panel(0).1;
        let pass_width = PASS_WIDTH.next_multiple_of(width).min(outputs.next_multiple_of(width));
        let depth = inputs.div_ceil(inputs.div_ceil(MOST_KERNELS / width));
        let mut patches = Stack::new(cpu, POSITIONS, [count, inputs])?;
        let mut kernels = Stack::new(cpu, 6, [depth, width])?;
        let mut sums = Stack::new(cpu, POSITIONS, [count, pass_width])?;
        for group in channels.start / outputs..channels.end.div_ceil(outputs) {
            let (weight, base) = (self.layer.packed(cpu.level).group(group), group * outputs);
            dispatch!(cpu.level, simd => self.transform_input(simd, group, &mut patches));
            let end = (channels.end - base).min(outputs);
            for first in (channels.start.saturating_sub(base)..end).step_by(pass_width) {
                let pass = first..end.min(first + pass_width);
                for columns in packing.panels(pass.clone()) {
                    let share = base + columns.start - channels.start..base + columns.end - channels.start;
                    let upcoming =
                        self.upcoming.map(|upcoming| upcoming.shares(share.clone(), channels.len()));
                    let place = (&mut sums, columns.start - first);
                    self.multiply(&patches, (weight, columns.start), &mut kernels, place, upcoming);
                }
                let channels = base + pass.start..base + pass.end;
                // SAFETY: as the caller promises.
                dispatch!(cpu.level, simd => unsafe { self.transform_output(simd, &sums, channels, output) });
            }
        }
        Ok(())
    }

    #[inline(always)]
    fn transform_input<S: Simd>(&self, simd: S, group: usize, patches: &mut Stack) {
        let Filter { inputs, axes: [down, across], .. } = self.layer.filter;
        let pitch = patches.pitch;
        let zero = S::f32s::splat(simd, 0.0);
        for (piece, place) in self.layer.source.pieces(group * inputs..(group + 1) * inputs) {
            for (patch, &[image, top, left]) in self.corners.iter().enumerate() {
                let mut pixels = [[self.zeros.as_ptr(); 6]; 6];
                let [top, left] = [top.wrapping_sub(down.padding), left.wrapping_sub(across.padding)];
                for (i, pixels) in pixels.iter_mut().enumerate() {
                    self.layer.source.point_along(
                        piece,
                        [image, top.wrapping_add(i * down.dilation), left],
                        across.dilation,
                        pixels,
                    );
                }
                let first = patch * patches.stride + place.start;
                let target = patches.values[first..][..(POSITIONS - 1) * pitch + place.len()].as_mut_ptr();
                for channel in covering::<S>(place.len()) {
                    let mut lines = [[zero; 6]; 6];
                    for (line, pixels) in lines.iter_mut().zip(&pixels) {
                        for (value, pixel) in line.iter_mut().zip(pixels) {
                            // SAFETY: each pixel has all the piece's channels.
                            *value = unsafe { read(simd, pixel.add(channel)) };
                        }
                        *line = forward::<S>(*line);
                    }
                    for j in 0..6 {
                        for (i, &value) in forward::<S>(column(&lines, j)).iter().enumerate() {
                            // SAFETY: the target reaches those channels of the last position.
                            unsafe { write::<S>(value, target.add((6 * i + j) * pitch + channel)) };
                        }
                    }
                }
            }
        }
    }

    /// Multiplies by the panel of the weight that starts at a column, into the sums from a column on.
    fn multiply(
        &self,
        patches: &Stack,
        (weight, column): (Packed, usize),
        kernels: &mut Stack,
        (sums, sums_column): (&mut Stack, usize),
        upcoming: [Ahead; 3],
    ) {
        let (level, inputs, (place, width)) = (self.cpu.level, patches.stride, weight.packing.panel(column));
        let (panel, blocks) = (&weight.words[place], inputs.div_ceil(kernels.rows));
        let (next_panel, turns) = (Ahead::new(panel.as_ptr_range().end, panel.len()), blocks * POSITIONS);
        for first in (0..inputs).step_by(kernels.rows) {
            let depth = first..inputs.min(first + kernels.rows);
            let taps = Rows::dense(panel, inputs * width).columns(depth.start * width..depth.end * width);
            for i in 0..6 {
                dispatch!(level, simd => transform_kernels(simd, taps, i, kernels));
                for (j, position) in (6 * i..6 * i + 6).enumerate() {
                    let left = Rows::dense(patches.matrix(position), inputs).columns(depth.clone());
                    let turn = first / kernels.rows * POSITIONS + position;
                    let next = patches.matrix((position + 1) % POSITIONS);
                    let ahead = [
                        next_panel.shares(turn..turn + 1, turns),
                        if blocks == 1 { Ahead::new(next.as_ptr(), next.len()) } else { Ahead::NOTHING },
                        upcoming[turn % 3].shares(turn / 3..turn / 3 + 1, turns / 3),
                    ];
                    let product =
                        Product { accumulates: first > 0, ahead, ..Product::plain(left, kernels.matrix(j)) };
                    let values = &mut sums.values[position * sums.pitch + sums_column..];
                    product.write(level, &mut RowsMut::new(values, [sums.rows, width], sums.stride));
                }
            }
        }
    }

    #[inline(always)]
    unsafe fn transform_output<S: Simd>(
        &self,
        simd: S,
        sums: &Stack,
        channels: Range<usize>,
        output: &RowsMut,
    ) {
        let Grid { size: [height, width], dilations: [down, across], .. } = self.grid;
        let mut epilogue = self.layer.epilogue.part(0..output.shape()[0], channels.clone());
        let residual = epilogue.residual;
        let (zero, lanes) = (S::f32s::splat(simd, 0.0), S::f32s::LEN);
        let mut halfway = [[[zero; 6]; 4]; 16];
        let halfway = &mut halfway[..channels.len().div_ceil(lanes)];
        for (patch, &[image, top, left]) in self.corners.iter().enumerate() {
            let reach = (POSITIONS - 1) * sums.pitch + halfway.len() * lanes;
            let source = sums.values[patch * sums.stride..][..reach].as_ptr();
            for (vector, lines) in halfway.iter_mut().enumerate() {
                #[allow(clippy::needless_range_loop)]
                for j in 0..6 {
                    let mut column = [zero; 6];
                    for (i, value) in column.iter_mut().enumerate() {
                        // SAFETY: the source reaches that vector of the last position.
                        *value = unsafe { read(simd, source.add((6 * i + j) * sums.pitch + vector * lanes)) };
                    }
                    [lines[0][j], lines[1][j], lines[2][j], lines[3][j]] = backward::<S>(column);
                }
            }
            let count = (0..4).filter(|j| left + j * across < width).count();
            for i in (0..4).filter(|i| top + i * down < height) {
                let first = (image * height + top + i * down) * width + left;
                epilogue.residual = residual.map(|residual| residual.stepped(first, count, across));
                // SAFETY: they are pixels of one of the task's patches.
                let mut output = unsafe { output.share([first, count, across], channels.clone()) };
                for (vector, lines) in halfway.iter().enumerate() {
                    epilogue.store(simd, backward::<S>(lines[i]), vector * lanes, &mut output);
                }
                epilogue.finish_rest(self.cpu.level, &mut output);
            }
        }
    }
}

/// Makes line `i` of the transformed kernels, from a row for each of the nine taps.
///
/// Those rows often compete for one set of the cache, so each cache line is read whole, and once.
#[inline(always)]
fn transform_kernels<S: Simd>(simd: S, taps: Rows, i: usize, kernels: &mut Stack) {
    let ([count, len], pitch) = (taps.shape(), kernels.pitch);
    assert!(count == 9 && len >= MAX_LANES);
    let target = kernels.values[..5 * pitch + len].as_mut_ptr();
    let point = [None, Some(1.0), Some(-1.0), Some(2.0), Some(-2.0), None][i];
    let source = taps.row(if i == 5 { 6 } else { 0 }).as_ptr();
    for start in (0..len.div_ceil(MAX_LANES)).map(|line| (line * MAX_LANES).min(len - MAX_LANES)) {
        // SAFETY: all nine taps have those values.
        let tap = |tap: usize| unsafe { &*source.add(tap * taps.stride() + start).cast() };
        let mut line = [f32x16::splat(simd, 0.0); 3];
        for (j, value) in line.iter_mut().enumerate() {
            *value = f32x16::load_array_ref(simd, tap(j));
            if let Some(point) = point {
                *value = f32x16::load_array_ref(simd, tap(3 + j)).mul_add(point, *value);
                *value = f32x16::load_array_ref(simd, tap(6 + j)).mul_add(point * point, *value);
            }
        }
        let [a, b, c] = line;
        let (near, far) = (a + c, c.mul_add(4.0, a));
        for (j, value) in
            [a, near + b, near - b, b.mul_add(2.0, far), b.mul_add(-2.0, far), c].iter().enumerate()
        {
            // SAFETY: the target reaches those values of the last position.
            value.store_array(unsafe { &mut *target.add(j * pitch + start).cast() });
        }
    }
}

#[inline(always)]
fn column<T: Copy>([a, b, c, d, e, f]: &[[T; 6]; 6], j: usize) -> [T; 6] {
    [a[j], b[j], c[j], d[j], e[j], f[j]]
}

#[inline(always)]
fn forward<S: Simd>([a, b, c, d, e, f]: [S::f32s; 6]) -> [S::f32s; 6] {
    let (even, odd) = (c.mul_add(-4.0, e), b.mul_add(-4.0, d));
    let (far_even, far_odd) = (e - c, d - b);
    let (first, last) = (a.mul_add(4.0, c.mul_add(-5.0, e)), b.mul_add(4.0, d.mul_add(-5.0, f)));
    [first, even + odd, even - odd, far_odd.mul_add(2.0, far_even), far_odd.mul_add(-2.0, far_even), last]
}

/// It holds the interpolation's divisors, which spares the kernels' transform its multiplications.
#[inline(always)]
fn backward<S: Simd>([a, b, c, d, e, f]: [S::f32s; 6]) -> [S::f32s; 4] {
    let (even, odd, far_even, far_odd) = ((b + c) * (-1.0 / 6.0), (b - c) * (-1.0 / 6.0), d + e, d - e);
    [
        far_even.mul_add(1.0 / 24.0, a.mul_add(0.25, even)),
        far_odd.mul_add(1.0 / 12.0, odd),
        far_even.mul_add(1.0 / 6.0, even),
        far_odd.mul_add(1.0 / 3.0, odd) + f,
    ]
}
