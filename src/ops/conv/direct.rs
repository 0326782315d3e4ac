//! Convolution as one matrix product, for any kernel.
//!
//! A task plans its pixels' inputs into panels that stay in the L2 cache. It then finishes one band of output
//! channels after another, so that each is written as a long run.

use std::ops::Range;

use fearless_simd::dispatch;
use fearless_simd::prelude::*;

use super::Geometry;
use super::output::{Output, runs};
use crate::Result;
use crate::cpu::Cpu;
use crate::cpu::gemm::{self, BAND, Row, TILE};
use crate::cpu::lists::ScratchList;
use crate::cpu::panel::RowPlans;
use crate::cpu::simd::{MAX_LANES, load, prefetch, store};
use crate::cpu::tiling::{Task, Tiling, Work};

/// The most weight columns that one pass takes. A tile's panel is then 288 KiB.
const DEPTH: usize = 1152;

/// Panel rows ahead to fetch, while gathering.
const PREFETCH_ROWS: usize = 32;

/// A weight's `rows`, in the order that [`convolve`] reads them.
pub fn pack_weight(weight: &[f32], rows: usize) -> Vec<f32> {
    let depth = weight.len() / rows;
    let mut packed = vec![0.0; weight.len()];
    for (pass, packed) in packed.chunks_mut(rows * DEPTH).enumerate() {
        let len = packed.len() / rows;
        gemm::pack(packed, len, |row| &weight[row * depth + pass * DEPTH..][..len]);
    }
    packed
}

/// The same for ConvTranspose's weight, which has its input `channels` first.
pub fn pack_transposed_weight(weight: &[f32], channels: usize) -> Vec<f32> {
    let rows = weight.len() / channels;
    let transposed: Vec<_> =
        (0..weight.len()).map(|index| weight[index % channels * rows + index / channels]).collect();
    pack_weight(&transposed, rows)
}

/// Where a packed weight keeps the value of this row and column.
pub fn packed_index([rows, depth]: [usize; 2], row: usize, column: usize) -> usize {
    let (first_column, first_row) = (column - column % DEPTH, row - row % BAND);
    let (len, band) = (DEPTH.min(depth - first_column), BAND.min(rows - first_row));
    first_column * rows + first_row * len + (column - first_column) * band + row - first_row
}

pub fn convolve(
    cpu: &Cpu,
    geometry: &Geometry,
    input: &[f32],
    weight: &[f32],
    output: &Output,
) -> Result<()> {
    let (rows, depth) = (geometry.rows, weight.len() / geometry.rows);
    // Tiles run on from one image into the next, so that small maps waste few lanes.
    let pixels = geometry.images * geometry.pixels[0] * geometry.pixels[1];
    let rows_per_tile = if depth > DEPTH { DEPTH + rows } else { depth };
    let tiling =
        Tiling::new([1, rows, pixels], Work { unit: BAND, fill_cost: 8, rows_per_tile }, cpu.threads);
    cpu.for_each(tiling.count(), |index| run_task(cpu, geometry, input, weight, output, &tiling.task(index)))
}

fn run_task(
    cpu: &Cpu,
    geometry: &Geometry,
    input: &[f32],
    weight: &[f32],
    output: &Output,
    task: &Task,
) -> Result<()> {
    let depth = weight.len() / geometry.rows;
    let (tiles, bands) = (task.tiles().len(), task.channels.len().div_ceil(BAND));
    let (plans, writes) = (plan_rows(cpu, geometry, task)?, plan_writes(geometry, output, task));
    let mut panels = cpu.scratch::<Row>(&[tiles, depth.min(DEPTH)])?;
    // With one pass, every band's sums can use the same memory.
    let kept_bands = if depth > DEPTH { bands } else { 1 };
    let mut sums = cpu.scratch::<Row>(&[kept_bands, tiles, BAND])?;
    for start in (0..depth).step_by(DEPTH) {
        let columns = start..depth.min(start + DEPTH);
        let panels = &mut panels[..tiles * columns.len()];
        dispatch!(cpu.level, simd => gather(simd, geometry, input, &plans, columns.clone(), panels));
        let multiply = if start == 0 { gemm::product } else { gemm::multiply };
        let is_last = columns.end == depth;
        for (band, first) in task.channels.clone().step_by(BAND).enumerate() {
            let rows = first..task.channels.end.min(first + BAND);
            let weight =
                &weight[packed_index([geometry.rows, depth], first, start)..][..rows.len() * columns.len()];
            let sums = sums[band % kept_bands * tiles * BAND..].chunks_mut(BAND);
            let tiles = task.tiles().zip(panels.chunks(columns.len())).zip(sums).zip(&writes);
            dispatch!(cpu.level, simd => for (((pixels, panel), sums), writes) in tiles {
                if is_last {
                    prefetch_output(geometry, output, rows.clone(), writes);
                }
                multiply(cpu.level, weight, panel, &mut sums[..rows.len()], pixels.len());
                if is_last {
                    write(simd, geometry, output, first, writes, &sums[..rows.len()]);
                }
            });
        }
    }
    Ok(())
}

#[inline(always)]
fn prefetch_tile(values: &[f32], start: usize) {
    (0..TILE).step_by(MAX_LANES).for_each(|line| prefetch(values, start.wrapping_add(line)));
}

#[inline(always)]
fn prefetch_output(geometry: &Geometry, output: &Output, rows: Range<usize>, writes: &[Write]) {
    for Write { columns, offset } in writes {
        if geometry.doubles {
            for pair in rows.start / 2..rows.end / 2 {
                output.prefetch(pair / 2, offset + pair % 2 * output.shape[3], 2 * columns.len());
            }
        } else {
            for row in rows.clone() {
                output.prefetch(row, *offset, TILE);
            }
        }
    }
}

/// One plan for each tile and tap, in that order.
fn plan_rows<'a>(cpu: &Cpu<'a>, geometry: &Geometry, task: &Task) -> Result<RowPlans<'a>> {
    let Geometry { input: [height, width], kernel, axes: [down, across], pixels, .. } = *geometry;
    // For each column of the kernel, the outputs at which it lies inside the image.
    let inside_at = |tap: usize| {
        let first_at =
            |x: usize| (x + across.padding).saturating_sub(tap * across.dilation).div_ceil(across.stride);
        first_at(0)..first_at(width)
    };
    let mut inside = ScratchList::new(cpu, &[kernel[1]])?;
    inside.extend((0..kernel[1]).map(inside_at));
    let room = [task.tiles().len() * kernel[0] * kernel[1], TILE / pixels[1] + 2];
    let mut plans = RowPlans::new(cpu, across.stride, room)?;
    for tile in task.tiles() {
        let runs: Vec<_> =
            runs(tile, pixels[1]).map(|run| (run.line / pixels[0], run.line % pixels[0], run)).collect();
        for (i, (j, inside)) in (0..kernel[0]).flat_map(|i| inside.iter().enumerate().map(move |j| (i, j))) {
            for &(image, row, run) in &runs {
                let y = (row * down.stride + i * down.dilation).wrapping_sub(down.padding);
                let (first, end) = (run.position.max(inside.start), (run.position + run.len).min(inside.end));
                if y < height && first < end {
                    let x = first * across.stride + j * across.dilation - across.padding;
                    let column = run.column + first - run.position;
                    plans.push(
                        column..column + end - first,
                        (image * geometry.channels * height + y) * width + x,
                    );
                }
            }
            plans.finish_plan();
        }
    }
    Ok(plans)
}

#[inline(always)]
fn gather<S: Simd>(
    simd: S,
    geometry: &Geometry,
    input: &[f32],
    plans: &RowPlans,
    columns: Range<usize>,
    panels: &mut [Row],
) {
    let (taps, area) = (geometry.kernel[0] * geometry.kernel[1], geometry.input[0] * geometry.input[1]);
    let (depth, tiles) = (columns.len(), panels.len() / columns.len());
    let ahead = PREFETCH_ROWS.div_ceil(tiles * taps) * area;
    let (mut plane, mut tap) = (columns.start / taps * area, columns.start % taps);
    for row in 0..depth {
        let column = tap % geometry.kernel[1];
        for tile in 0..tiles {
            // The taps of one kernel row read the same cache lines.
            if column == 0 {
                let upcoming = (plane + ahead).wrapping_add(plans.origin(tile * taps + tap));
                for part in 0..geometry.axes[1].stride.min(2) {
                    prefetch_tile(input, upcoming.wrapping_add(part * TILE));
                }
            }
            plans.read(simd, tile * taps + tap, input, plane, &mut panels[tile * depth + row]);
        }
        (plane, tap) = if tap + 1 == taps { (plane + area, 0) } else { (plane, tap + 1) };
    }
}

/// Columns of a tile that are neighbours in the output.
struct Write {
    columns: Range<usize>,
    offset: usize,
}

fn plan_writes(geometry: &Geometry, output: &Output, task: &Task) -> Vec<Vec<Write>> {
    let [height, width] = geometry.pixels;
    let plan = |tile| {
        let writes = runs(tile, if geometry.doubles { width } else { height * width }).map(|run| Write {
            columns: run.column..run.column + run.len,
            offset: match geometry.doubles {
                true => output.offset(run.line / height, 4 * (run.line % height) * width + 2 * run.position),
                false => output.offset(run.line, run.position),
            },
        });
        writes.collect()
    };
    task.tiles().map(plan).collect()
}

#[inline(always)]
fn write<S: Simd>(
    simd: S,
    geometry: &Geometry,
    output: &Output,
    first_row: usize,
    writes: &[Write],
    sums: &[Row],
) {
    if !geometry.doubles {
        for (row, sums) in (first_row..).zip(sums) {
            for Write { columns, offset } in writes {
                // SAFETY: no other task has this row of this tile.
                unsafe {
                    // The same call, but with a length that the compiler knows.
                    if columns.len() == TILE {
                        output.write(simd, row, *offset, sums)
                    } else {
                        output.write(simd, row, *offset, &sums[columns.clone()])
                    }
                }
            }
        }
        return;
    }
    // Rows count through (channel, y, x) of the 2x2 kernel, so each pair interleaves into one line.
    for (pair, sums) in (first_row / 2..).zip(sums.chunks_exact(2)) {
        let mut line = [0.0; 2 * TILE];
        for column in (0..TILE).step_by(S::f32s::LEN) {
            let (low, high) = load(simd, &sums[0][column..]).interleave(load(simd, &sums[1][column..]));
            store::<S>(low, &mut line[2 * column..]);
            store::<S>(high, &mut line[2 * column + S::f32s::LEN..]);
        }
        for Write { columns, offset } in writes {
            let offset = offset + pair % 2 * output.shape[3];
            // SAFETY: as above.
            unsafe { output.write(simd, pair / 2, offset, &line[2 * columns.start..2 * columns.end]) };
        }
    }
}
