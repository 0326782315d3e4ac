//! Packed weights times a panel of pixels.
//!
//! Vectors run along the pixels, and weights are broadcast. So the product is already channels-first,
//! and a narrow group of channels wastes no lanes.

use fearless_simd::prelude::*;
use fearless_simd::{Level, dispatch};

use super::simd::{load, prefetch, store};

/// Pixels in a panel: four AVX-512 vectors.
pub const TILE: usize = 64;

/// Weight rows multiplied at once. Their sums take 24 of 32 registers, or 12 of 16.
pub const BAND: usize = 6;

/// Weights ahead to fetch. A whole network's do not fit in any cache.
const WEIGHTS_AHEAD: usize = 1024;

/// One channel's values at the pixels of a tile.
pub type Row = [f32; TILE];

/// Writes a matrix of `depth` columns in the order that [`multiply`] reads it, taking each row from `row`.
///
/// The packed form is as long as the matrix, and can be cut at any multiple of [`BAND`] rows.
pub fn pack<'a>(packed: &mut [f32], depth: usize, row: impl Fn(usize) -> &'a [f32]) {
    for (band, packed) in packed.chunks_mut(BAND * depth).enumerate() {
        let rows = packed.len() / depth;
        for index in 0..rows {
            for (column, &value) in packed.chunks_exact_mut(rows).zip(row(band * BAND + index)) {
                column[index] = value;
            }
        }
    }
}

/// `sums += weights x panel`, for at least the first `pixels` columns.
///
/// `weights` is packed, with one row for each of `sums` and one column for each of `panel`.
pub fn multiply(level: Level, weights: &[f32], panel: &[Row], sums: &mut [Row], pixels: usize) {
    multiply_with(level, weights, panel, sums, Columns { count: pixels, accumulate: true });
}

/// As [`multiply`], but replaces `sums`. The panel must have a row.
pub fn product(level: Level, weights: &[f32], panel: &[Row], sums: &mut [Row], pixels: usize) {
    multiply_with(level, weights, panel, sums, Columns { count: pixels, accumulate: false });
}

/// The vectors of pixels that fit in the registers beside a band's weights.
#[inline(always)]
pub fn widest_strip<S: Simd>() -> usize {
    let has_32_registers = S::f32s::LEN == 16 || cfg!(target_arch = "aarch64");
    if has_32_registers { 4 } else { 2 }
}

#[derive(Clone, Copy)]
struct Columns {
    count: usize,
    accumulate: bool,
}

#[inline(never)]
fn multiply_with(level: Level, weights: &[f32], panel: &[Row], sums: &mut [Row], columns: Columns) {
    assert_eq!(weights.len(), sums.len() * panel.len());
    if !weights.is_empty() {
        dispatch!(level, simd => multiply_bands(simd, weights, panel, sums, columns));
    }
}

#[inline(always)]
fn multiply_bands<S: Simd>(simd: S, weights: &[f32], panel: &[Row], sums: &mut [Row], columns: Columns) {
    for (weights, sums) in weights.chunks(BAND * panel.len()).zip(sums.chunks_mut(BAND)) {
        match sums.len() {
            1 => multiply_band::<S, 1>(simd, weights, panel, sums, columns),
            2 => multiply_band::<S, 2>(simd, weights, panel, sums, columns),
            3 => multiply_band::<S, 3>(simd, weights, panel, sums, columns),
            4 => multiply_band::<S, 4>(simd, weights, panel, sums, columns),
            5 => multiply_band::<S, 5>(simd, weights, panel, sums, columns),
            _ => multiply_band::<S, BAND>(simd, weights, panel, sums, columns),
        }
    }
}

#[inline(always)]
fn multiply_band<S: Simd, const ROWS: usize>(
    simd: S,
    weights: &[f32],
    panel: &[Row],
    sums: &mut [Row],
    columns: Columns,
) {
    let (lanes, widest, Columns { count: pixels, accumulate }) = (S::f32s::LEN, widest_strip::<S>(), columns);
    let (weights, _) = weights.as_chunks::<ROWS>();
    for start in (0..pixels).step_by(widest * lanes) {
        match (pixels - start).div_ceil(lanes).min(widest) {
            1 => multiply_strip::<S, ROWS, 1>(simd, weights, panel, sums, start, accumulate),
            2 => multiply_strip::<S, ROWS, 2>(simd, weights, panel, sums, start, accumulate),
            3 => multiply_strip::<S, ROWS, 3>(simd, weights, panel, sums, start, accumulate),
            _ => multiply_strip::<S, ROWS, 4>(simd, weights, panel, sums, start, accumulate),
        }
    }
}

#[inline(always)]
fn multiply_strip<S: Simd, const ROWS: usize, const VECTORS: usize>(
    simd: S,
    weights: &[[f32; ROWS]],
    panel: &[Row],
    sums: &mut [Row],
    start: usize,
    accumulate: bool,
) {
    let lanes = S::f32s::LEN;
    assert!(start <= TILE - VECTORS * lanes && sums.len() == ROWS);
    let zeros = [S::f32s::splat(simd, 0.0); VECTORS];
    let mut products = [zeros; ROWS];
    for (weights, values) in weights.iter().zip(panel) {
        prefetch(weights, WEIGHTS_AHEAD);
        let mut vectors = zeros;
        for vector in 0..VECTORS {
            vectors[vector] = load(simd, &values[start + vector * lanes..]);
        }
        for row in 0..ROWS {
            let weight = S::f32s::splat(simd, weights[row]);
            for vector in 0..VECTORS {
                products[row][vector] = weight.mul_add(vectors[vector], products[row][vector]);
            }
        }
    }
    for row in 0..ROWS {
        for vector in 0..VECTORS {
            let sums = &mut sums[row][start + vector * lanes..];
            let product = products[row][vector];
            store::<S>(if accumulate { load(simd, sums) + product } else { product }, sums);
        }
    }
}
