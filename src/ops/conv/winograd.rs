//! 3x3 convolution by Winograd's F(4x4, 3x3): 36 multiplications for a patch of 16 outputs, instead of 144.
//!
//! Each 6x6 patch of input and each kernel is transformed. The 36 positions are then 36 independent matrix
//! products, whose columns are patches. The interpolation points are 0, 1, -1, 2, -2 and infinity.

use std::array::from_fn;
use std::ops::Range;

use fearless_simd::dispatch;
use fearless_simd::prelude::*;

use super::Geometry;
use super::direct::packed_index;
use super::output::{Output, runs};
use crate::Result;
use crate::cpu::Cpu;
use crate::cpu::gemm::{self, BAND, Row, TILE};
use crate::cpu::panel::RowPlans;
use crate::cpu::simd::{MAX_LANES, lanes, load, prefetch, store};
use crate::cpu::tiling::{Tiling, Work};
use crate::memory::host::zeros;

const POSITIONS: usize = 36;

/// Patches whose four columns fill one [`Row`].
const STRIP: usize = TILE / 4;

/// What transforming one channel costs, as a number of channels to multiply it by. Measured.
const TRANSFORM_COST: usize = 16;

fn patch_grid(geometry: &Geometry) -> [usize; 2] {
    geometry.pixels.map(|size| size.div_ceil(4))
}

pub fn is_faster(cpu: &Cpu, geometry: &Geometry) -> bool {
    let Geometry { images, channels, rows, kernel, axes, pixels, .. } = *geometry;
    // Under two vectors of columns, a product waits for its weights to arrive from memory.
    let vectors =
        |[down, across]: [usize; 2]| (images * down * across).div_ceil(lanes(cpu.level)).max(2) as f64;
    let (channels, rows) = (channels as f64, rows as f64);
    let own =
        4.0 * vectors(patch_grid(geometry)) * (channels * rows + TRANSFORM_COST as f64 * (channels + rows));
    let direct = vectors(pixels) * channels * (rows + 8.0);
    kernel == [3, 3] && axes.iter().all(|axis| axis.stride == 1 && axis.dilation == 1) && own < direct
}

/// One packed matrix for each position, from a weight that is packed for the direct product.
pub fn transform_weight(geometry: &Geometry, weight: &[f32]) -> Result<Vec<f32>> {
    let Geometry { rows, channels, .. } = *geometry;
    let transform = |[a, b, c]: [f64; 3]| {
        let (far, odd) = ((a + 4.0 * c) / 24.0, b / 12.0);
        [a / 4.0, -(a + c + b) / 6.0, -(a + c - b) / 6.0, far + odd, far - odd, c]
    };
    let mut transformed = zeros(POSITIONS * rows * channels)?;
    let (mut band, mut start) = (zeros(POSITIONS * BAND.min(rows) * channels)?, 0);
    for first in (0..rows).step_by(BAND) {
        let len = BAND.min(rows - first) * channels;
        for (index, (channel, row)) in
            (0..channels).flat_map(|c| (first..rows.min(first + BAND)).map(move |r| (c, r))).enumerate()
        {
            let tap = |tap| f64::from(weight[packed_index([rows, 9 * channels], row, 9 * channel + tap)]);
            let columns: [_; 3] = from_fn(|j| transform(from_fn(|i| tap(3 * i + j))));
            for (position, value) in
                (0..6).flat_map(|i| transform(columns.map(|column| column[i]))).enumerate()
            {
                band[index * POSITIONS + position] = value as f32;
            }
        }
        for (position, matrix) in transformed.chunks_mut(rows * channels).enumerate() {
            let values = band[position..].iter().step_by(POSITIONS);
            matrix[start..start + len].iter_mut().zip(values).for_each(|(to, &from)| *to = from);
        }
        start += len;
    }
    Ok(transformed)
}

pub fn convolve(
    cpu: &Cpu,
    geometry: &Geometry,
    input: &[f32],
    weight: &[f32],
    output: &Output,
) -> Result<()> {
    let Geometry { images, channels, rows, .. } = *geometry;
    let [down, across] = patch_grid(geometry);
    let work = Work { unit: BAND, fill_cost: TRANSFORM_COST, rows_per_tile: usize::MAX };
    let tiling = Tiling::new([1, rows, images * down * across], work, cpu.threads);
    cpu.for_each(tiling.count(), |index| {
        let task = tiling.task(index);
        let strips = || task.pixels.clone().step_by(STRIP).map(|start| start..task.pixels.end.min(start + STRIP));
        // An odd number of rows from one position to the next spreads the 36 over the cache's sets.
        let mut panels = cpu.scratch::<Row>(&[POSITIONS, channels | 1])?;
        let mut sums = cpu.scratch::<Row>(&[POSITIONS, task.channels.len() | 1])?;

        let mut plans = RowPlans::new(cpu, 1, [12 * strips().len(), STRIP])?;
        strips().for_each(|strip| plan_rows(geometry, strip, &mut plans));
        dispatch!(cpu.level, simd => transform_input(simd, geometry, input, &plans, strips().len(), &mut panels));
        let products = panels.chunks(channels | 1).zip(sums.chunks_mut(task.channels.len() | 1));
        for (weight, (panel, sums)) in weight.chunks(rows * channels).zip(products) {
            let weight = &weight[task.channels.start * channels..task.channels.end * channels];
            gemm::product(cpu.level, weight, &panel[..channels], &mut sums[..task.channels.len()], task.pixels.len());
        }
        let writes: Vec<_> = strips().map(|strip| plan_writes(geometry, output, strip)).collect();
        dispatch!(cpu.level, simd => transform_output(simd, &sums, &writes, task.channels.clone(), output));
        Ok(())
    })
}

/// Twelve plans: for each of a patch's six rows, its first four columns and the four after them.
fn plan_rows(geometry: &Geometry, strip: Range<usize>, plans: &mut RowPlans) {
    let Geometry { channels, input: [height, width], axes, .. } = *geometry;
    let [down, across] = patch_grid(geometry);
    let runs: Vec<_> = runs(strip, across).map(|run| (run.line / down, run.line % down, run)).collect();
    for (row, shift) in (0..6).flat_map(|row| [(row, 0), (row, 4)]) {
        for &(image, line, run) in &runs {
            let y = (4 * line + row).wrapping_sub(axes[0].padding);
            // Counted from the start of the padding.
            let left = 4 * run.position + shift;
            let (first, end) = (left.max(axes[1].padding), (left + 4 * run.len).min(width + axes[1].padding));
            if y < height && first < end {
                let column = 4 * run.column + first - left;
                plans.push(
                    column..column + end - first,
                    (image * channels * height + y) * width + first - axes[1].padding,
                );
            }
        }
        plans.finish_plan();
    }
}

#[inline(always)]
fn transform_input<S: Simd>(
    simd: S,
    geometry: &Geometry,
    input: &[f32],
    plans: &RowPlans,
    strips: usize,
    panels: &mut [Row],
) {
    let (lanes, area, pitch) =
        (S::f32s::LEN, geometry.input[0] * geometry.input[1], panels.len() / POSITIONS);
    let mut lines = [[0.0; TILE]; 12];
    for channel in 0..geometry.channels {
        for strip in 0..strips {
            for (index, line) in lines.iter_mut().enumerate() {
                // Each of a row's two plans fetches half of it, two channels ahead.
                let upcoming = ((channel + 2) * area).wrapping_add(plans.origin(12 * strip + index));
                for line in 0..2 {
                    prefetch(input, upcoming.wrapping_add((index % 2 * 2 + line) * MAX_LANES));
                }
                plans.read(simd, 12 * strip + index, input, channel * area, line);
            }
            for patch in (0..STRIP).step_by(lanes) {
                let mut rows = [[S::f32s::splat(simd, 0.0); 6]; 6];
                for (row, lines) in rows.iter_mut().zip(lines.chunks_exact(2)) {
                    let ([a, b, c, d], [e, f, ..]) =
                        (split(simd, &lines[0][4 * patch..]), split(simd, &lines[1][4 * patch..]));
                    *row = forward::<S>([a, b, c, d, e, f]);
                }
                for j in 0..6 {
                    let column = forward::<S>([
                        rows[0][j], rows[1][j], rows[2][j], rows[3][j], rows[4][j], rows[5][j],
                    ]);
                    for (i, value) in column.into_iter().enumerate() {
                        store::<S>(
                            value,
                            &mut panels[(6 * i + j) * pitch + channel][strip * STRIP + patch..],
                        );
                    }
                }
            }
        }
    }
}

/// Every fourth value, from each of the first four.
#[inline(always)]
fn split<S: Simd>(simd: S, values: &[f32]) -> [S::f32s; 4] {
    let lanes = S::f32s::LEN;
    let (even_low, odd_low) = load(simd, values).deinterleave(load(simd, &values[lanes..]));
    let (even_high, odd_high) =
        load(simd, &values[2 * lanes..]).deinterleave(load(simd, &values[3 * lanes..]));
    let ((a, c), (b, d)) = (even_low.deinterleave(even_high), odd_low.deinterleave(odd_high));
    [a, b, c, d]
}

/// Undoes [`split`].
#[inline(always)]
fn join<S: Simd>([a, b, c, d]: [S::f32s; 4], values: &mut [f32]) {
    let ((even_low, even_high), (odd_low, odd_high)) = (a.interleave(c), b.interleave(d));
    let ((first, second), (third, fourth)) = (even_low.interleave(odd_low), even_high.interleave(odd_high));
    for (index, vector) in [first, second, third, fourth].into_iter().enumerate() {
        store::<S>(vector, &mut values[index * S::f32s::LEN..]);
    }
}

#[inline(always)]
fn forward<S: Simd>([a, b, c, d, e, f]: [S::f32s; 6]) -> [S::f32s; 6] {
    let (even, odd) = (c.mul_add(-4.0, e), b.mul_add(-4.0, d));
    let (far_even, far_odd) = (e - c, d - b);
    let (first, last) = (a.mul_add(4.0, c.mul_add(-5.0, e)), b.mul_add(4.0, d.mul_add(-5.0, f)));
    [first, even + odd, even - odd, far_odd.mul_add(2.0, far_even), far_odd.mul_add(-2.0, far_even), last]
}

#[inline(always)]
fn backward<S: Simd>([a, b, c, d, e, f]: [S::f32s; 6]) -> [S::f32s; 4] {
    let (even, odd, far_even, far_odd) = (b + c, b - c, d + e, d - e);
    [
        a + even + far_even,
        far_odd.mul_add(2.0, odd),
        far_even.mul_add(4.0, even),
        far_odd.mul_add(8.0, odd) + f,
    ]
}

/// Outputs of a strip that are neighbours: which of a patch's four rows, its columns, and their offset.
type Write = (usize, Range<usize>, usize);

fn plan_writes(geometry: &Geometry, output: &Output, strip: Range<usize>) -> Vec<Write> {
    let ([down, across], [height, width]) = (patch_grid(geometry), geometry.pixels);
    let rows = runs(strip, across).flat_map(|run| {
        let (top, left, column) = (4 * (run.line % down), 4 * run.position, 4 * run.column);
        let columns = column..column + (4 * run.len).min(width - left);
        (0..4.min(height - top)).map(move |row| {
            (row, columns.clone(), output.offset(run.line / down, (top + row) * width + left))
        })
    });
    rows.collect()
}

#[inline(always)]
fn transform_output<S: Simd>(
    simd: S,
    sums: &[Row],
    strips: &[Vec<Write>],
    channels: Range<usize>,
    output: &Output,
) {
    let pitch = sums.len() / POSITIONS;
    let mut lines = [[0.0; TILE]; 4];
    for (index, channel) in channels.enumerate() {
        for (strip, writes) in strips.iter().enumerate() {
            for patch in (0..STRIP).step_by(S::f32s::LEN) {
                let mut columns = [[S::f32s::splat(simd, 0.0); 4]; 6];
                for (j, column) in columns.iter_mut().enumerate() {
                    let mut values = [S::f32s::splat(simd, 0.0); 6];
                    for (i, value) in values.iter_mut().enumerate() {
                        let row = (6 * i + j) * pitch + index;
                        prefetch(sums.as_flattened(), (row + 1) * TILE + strip * STRIP);
                        *value = load(simd, &sums[row][strip * STRIP + patch..]);
                    }
                    *column = backward::<S>(values);
                }
                for (i, line) in lines.iter_mut().enumerate() {
                    let row = [
                        columns[0][i],
                        columns[1][i],
                        columns[2][i],
                        columns[3][i],
                        columns[4][i],
                        columns[5][i],
                    ];
                    join::<S>(backward::<S>(row), &mut line[4 * patch..]);
                }
            }
            for (row, columns, offset) in writes {
                output.prefetch(channel + 2, *offset, columns.len());
                // SAFETY: no other task has these patches of this channel.
                unsafe { output.write(simd, channel, *offset, &lines[*row][columns.clone()]) };
            }
        }
    }
}
