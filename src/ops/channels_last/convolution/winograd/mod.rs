//! 3x3 convolution by Winograd's F(4x4, 3x3) or F(6x6, 3x3): 2.25 or 1.78 multiplications an output, not 9.
//!
//! Each 6x6 or 8x8 patch of input and each kernel is transformed. The positions are then independent matrix
//! products, whose rows are patches.
//!
//! Kernels are transformed as they are needed, into the cache. Kept, they would take four times the memory,
//! and on a small map longer to fetch than to compute.

mod transforms;

use std::ops::Range;

use fearless_simd::prelude::*;
use fearless_simd::{Level, dispatch, f32x16};

use super::{Filter, Layer, Source};
use crate::Result;
use crate::cpu::matmul::{Ahead, Cuts, Packed, Precision, Product, Work};
use crate::cpu::rows::{Rows, RowsMut, spread_stride};
use crate::cpu::simd::{MAX_LANES, covering, lanes, read, write};
use crate::cpu::{Cpu, Scratch};

/// The output channels that are transformed together.
const PASS_WIDTH: usize = 64;
/// The kernels that are transformed at once. They and a line of positions stay in the L2 cache.
const MOST_KERNELS: usize = 8192;

/// What each of these costs for a vector of channels, in multiplications of vectors. Measured.
const PATCH_POSITION_COST: usize = 8;
const KERNEL_POSITION_COST: usize = 3;
const WINDOW_COST: usize = 50;

/// The output is cut into patches whose pixels are a dilation apart, so that neighbouring patches interleave.
#[derive(Clone, Copy)]
pub struct Grid {
    /// The side of a patch's outputs.
    step: usize,
    size: [usize; 2],
    dilations: [usize; 2],
    patches: [usize; 2],
}

impl Grid {
    fn new(filter: &Filter, size: [usize; 2], step: usize) -> Self {
        let dilations = filter.axes.map(|axis| axis.dilation);
        let count = |(size, dilation): (usize, usize)| {
            size / (step * dilation) * dilation + (size % (step * dilation)).min(dilation)
        };
        Self { step, size, dilations, patches: [0, 1].map(|axis| count((size[axis], dilations[axis]))) }
    }

    fn count(&self, images: usize) -> usize {
        images * self.patches[0] * self.patches[1]
    }

    /// Those that share a transform of the kernels.
    fn most_patches(&self) -> usize {
        if self.step == 4 { 72 } else { 48 }
    }

    /// A patch's image, and its first output's line and column.
    fn corner(&self, patch: usize) -> [usize; 3] {
        let start =
            |index: usize, dilation: usize| index / dilation * self.step * dilation + index % dilation;
        let (line, column) = (patch / self.patches[1], patch % self.patches[1]);
        let [down, across] = self.dilations;
        [line / self.patches[0], start(line % self.patches[0], down), start(column, across)]
    }
}

/// The cheapest cut of an output of this `size`, unless so many of its `pixels` cost less directly.
pub fn plan(level: Level, filter: &Filter, source: &Source, size: [usize; 2], pixels: usize) -> Option<Grid> {
    filter.suits_winograd(level).then_some(())?;
    let (Filter { groups, inputs, outputs, .. }, lanes) = (*filter, lanes(level));
    let mut pieces = (0..groups).flat_map(|group| source.pieces(group * inputs..(group + 1) * inputs));
    let (reads, writes) = (inputs.div_ceil(lanes), outputs.div_ceil(lanes));
    let cost = |grid: &Grid| {
        let patches = grid.count(source.images);
        let of_position = patches * (inputs * writes + PATCH_POSITION_COST * (reads + writes))
            + patches.div_ceil(grid.most_patches()) * KERNEL_POSITION_COST * inputs * writes;
        (grid.step + 2).pow(2) * of_position
    };
    let direct = pixels * (9 * inputs * writes + WINDOW_COST * reads);
    // The larger patches have four times the rounding error.
    let steps: &[usize] = if filter.precision == Precision::Fast { &[4, 6] } else { &[4] };
    let best = steps.iter().map(|&step| Grid::new(filter, size, step)).min_by_key(cost);
    best.filter(|grid| cost(grid) < direct && pieces.all(|(_, place)| place.len() >= lanes))
}

pub fn convolve(cpu: &Cpu, layer: &Layer, grid: Grid, output: &mut RowsMut) -> Result<()> {
    let convolve = if grid.step == 4 { convolve_by::<6, 4> } else { convolve_by::<8, 6> };
    convolve(cpu, layer, grid, output)
}

fn convolve_by<const SIDE: usize, const STEP: usize>(
    cpu: &Cpu,
    layer: &Layer,
    grid: Grid,
    output: &mut RowsMut,
) -> Result<()> {
    let Filter { groups, inputs, outputs, .. } = layer.filter;
    let packing = layer.filter.packing(cpu.level);
    let work = Work {
        rows: grid.count(layer.source.images),
        columns: outputs,
        depth: SIDE * SIDE * inputs,
        unit: packing.panel_width(),
        most_rows: grid.most_patches(),
        row_cost: PATCH_POSITION_COST,
        column_cost: 2 * KERNEL_POSITION_COST,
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
        let task = Task::<SIDE, STEP> { cpu, layer, grid, corners: &corners, zeros: &zeros, upcoming };
        // SAFETY: no other task has these channels of these patches.
        unsafe { task.run(first..work.columns.min(first + cuts.width), output) }
    })
}

/// A matrix for each of several positions.
struct Stack<'a> {
    values: Scratch<'a, f32>,
    rows: usize,
    stride: usize,
    pitch: usize,
}

impl<'a> Stack<'a> {
    fn new(cpu: &Cpu<'a>, positions: usize, [rows, stride]: [usize; 2]) -> Result<Self> {
        let pitch = spread_stride(rows * stride);
        Ok(Self { values: cpu.scratch(&[positions, pitch])?, rows, stride, pitch })
    }

    fn matrix(&self, position: usize) -> &[f32] {
        &self.values[position * self.pitch..][..self.rows * self.stride]
    }
}

struct Task<'a, const SIDE: usize, const STEP: usize> {
    cpu: &'a Cpu<'a>,
    layer: &'a Layer<'a>,
    grid: Grid,
    corners: &'a [[usize; 3]],
    zeros: &'a [f32],
    upcoming: [Ahead; 3],
}

impl<const SIDE: usize, const STEP: usize> Task<'_, SIDE, STEP> {
    const POSITIONS: usize = SIDE * SIDE;

    /// # Safety
    /// Nothing else uses these channels of the task's patches.
    unsafe fn run(&self, channels: Range<usize>, output: &RowsMut) -> Result<()> {
        let (cpu, Filter { inputs, outputs, .. }) = (self.cpu, self.layer.filter);
        let (packing, count) = (self.layer.filter.packing(cpu.level), self.corners.len());
        let width = packing.panel(0).1;
        let pass_width = PASS_WIDTH.next_multiple_of(width).min(outputs.next_multiple_of(width));
        let depth = inputs.div_ceil(inputs.div_ceil(MOST_KERNELS / width));
        let mut patches = Stack::new(cpu, Self::POSITIONS, [count, inputs])?;
        let mut kernels = Stack::new(cpu, SIDE, [depth, width])?;
        let mut sums = Stack::new(cpu, Self::POSITIONS, [count, pass_width])?;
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
                let mut pixels = [[self.zeros.as_ptr(); SIDE]; SIDE];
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
                let target =
                    patches.values[first..][..(Self::POSITIONS - 1) * pitch + place.len()].as_mut_ptr();
                for channel in covering::<S>(place.len()) {
                    let mut lines = [[zero; SIDE]; SIDE];
                    for (line, pixels) in lines.iter_mut().zip(&pixels) {
                        for (value, pixel) in line.iter_mut().zip(pixels) {
                            // SAFETY: each pixel has all the piece's channels.
                            *value = unsafe { read(simd, pixel.add(channel)) };
                        }
                        *line = transforms::input::<S, SIDE>(*line);
                    }
                    for j in 0..SIDE {
                        let mut column = [zero; SIDE];
                        for (value, line) in column.iter_mut().zip(&lines) {
                            *value = line[j];
                        }
                        for (i, &value) in transforms::input::<S, SIDE>(column).iter().enumerate() {
                            // SAFETY: the target reaches those channels of the last position.
                            unsafe { write::<S>(value, target.add((SIDE * i + j) * pitch + channel)) };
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
        let (next_panel, turns) =
            (Ahead::new(panel.as_ptr_range().end, panel.len()), blocks * Self::POSITIONS);
        for first in (0..inputs).step_by(kernels.rows) {
            let depth = first..inputs.min(first + kernels.rows);
            let taps = Rows::dense(panel, inputs * width).columns(depth.start * width..depth.end * width);
            for i in 0..SIDE {
                dispatch!(level, simd => transform_kernels::<_, SIDE>(simd, taps, i, kernels));
                for (j, position) in (SIDE * i..SIDE * (i + 1)).enumerate() {
                    let left = Rows::dense(patches.matrix(position), inputs).columns(depth.clone());
                    let turn = first / kernels.rows * Self::POSITIONS + position;
                    let next = patches.matrix((position + 1) % Self::POSITIONS);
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
        let mut halfway = [[[zero; SIDE]; STEP]; 16];
        let halfway = &mut halfway[..channels.len().div_ceil(lanes)];
        for (patch, &[image, top, left]) in self.corners.iter().enumerate() {
            let reach = (Self::POSITIONS - 1) * sums.pitch + halfway.len() * lanes;
            let source = sums.values[patch * sums.stride..][..reach].as_ptr();
            for (vector, lines) in halfway.iter_mut().enumerate() {
                #[allow(clippy::needless_range_loop)]
                for j in 0..SIDE {
                    let mut column = [zero; SIDE];
                    for (i, value) in column.iter_mut().enumerate() {
                        // SAFETY: the source reaches that vector of the last position.
                        *value =
                            unsafe { read(simd, source.add((SIDE * i + j) * sums.pitch + vector * lanes)) };
                    }
                    for (line, &value) in lines.iter_mut().zip(&transforms::output::<S, SIDE, STEP>(column)) {
                        line[j] = value;
                    }
                }
            }
            let count = (0..STEP).filter(|j| left + j * across < width).count();
            for i in (0..STEP).filter(|i| top + i * down < height) {
                let first = (image * height + top + i * down) * width + left;
                epilogue.residual = residual.map(|residual| residual.stepped(first, count, across));
                // SAFETY: they are pixels of one of the task's patches.
                let mut output = unsafe { output.share([first, count, across], channels.clone()) };
                for (vector, lines) in halfway.iter().enumerate() {
                    epilogue.store(
                        simd,
                        transforms::output::<S, SIDE, STEP>(lines[i]),
                        vector * lanes,
                        &mut output,
                    );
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
fn transform_kernels<S: Simd, const SIDE: usize>(simd: S, taps: Rows, i: usize, kernels: &mut Stack) {
    let ([count, len], pitch) = (taps.shape(), kernels.pitch);
    assert!(count == 9 && len >= MAX_LANES);
    let target = kernels.values[..(SIDE - 1) * pitch + len].as_mut_ptr();
    let point = transforms::point::<SIDE>(i);
    let source = taps.row(if i == SIDE - 1 { 6 } else { 0 }).as_ptr();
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
        for (j, value) in transforms::kernel::<S, _, SIDE>(line).iter().enumerate() {
            // SAFETY: the target reaches those values of the last position.
            value.store_array(unsafe { &mut *target.add(j * pitch + start).cast() });
        }
    }
}
