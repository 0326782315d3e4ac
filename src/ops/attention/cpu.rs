//! Attention on the CPU.
//!
//! A task owns a tile of queries, and vectors run along them. Keys and values are then the packed weights of two
//! products, and the softmax needs no sums across a vector.

use std::ops::Range;

use fearless_simd::dispatch;
use fearless_simd::prelude::*;

use super::Sizes;
use crate::Result;
use crate::cpu::gemm::{self, BAND, Row, TILE};
use crate::cpu::math::exp;
use crate::cpu::simd::{load, load_partial, store, store_partial, transpose, zero_square};
use crate::cpu::{Cpu, SharedSlice};

/// Keys whose scores stay in the L1 cache together. It is whole bands, and whole vectors.
const KEY_BLOCK: usize = 16 * BAND;

pub struct Operands<'a> {
    pub query: &'a [f32],
    pub key: &'a [f32],
    pub value: &'a [f32],
    pub mask: Option<&'a [f32]>,
}

/// One task's work.
struct Tile<'a> {
    head: usize,
    queries: Range<usize>,
    packed_keys: &'a [f32],
    packed_values: &'a [f32],
}

pub fn attend(
    cpu: &Cpu,
    sizes: &Sizes,
    operands: &Operands,
    output: &mut [f32],
    weights: Option<&mut [f32]>,
) -> Result<()> {
    let Sizes { batch, queries, keys, depth, value_depth, .. } = *sizes;
    if batch == 0 || queries == 0 || keys == 0 {
        output.fill(0.0);
        return Ok(());
    }
    let head_len = keys * (depth + value_depth);
    let mut packed = cpu.scratch(&[batch, head_len])?;
    cpu.for_each_chunk(&mut packed, head_len, |head, packed| {
        let (packed_keys, packed_values) = packed.split_at_mut(keys * depth);
        gemm::pack(packed_keys, depth, |key| &operands.key[(head * keys + key) * depth..][..depth]);
        pack_values(&operands.value[head * keys * value_depth..], value_depth, packed_values);
        Ok(())
    })?;

    let (tiles, output, weights) =
        (queries.div_ceil(TILE), SharedSlice::new(output), weights.map(SharedSlice::new));
    cpu.for_each(batch * tiles, |task| {
        let (head, first) = (task / tiles, task % tiles * TILE);
        let (packed_keys, packed_values) = packed[head * head_len..][..head_len].split_at(keys * depth);
        let tile = Tile { head, queries: first..queries.min(first + TILE), packed_keys, packed_values };
        let part =
            |width: usize| (head * queries + first) * width..(head * queries + tile.queries.end) * width;
        // SAFETY: no other task has these queries of this head.
        let (output, weights) = unsafe {
            (output.part(part(value_depth)), weights.as_ref().map(|weights| weights.part(part(keys))))
        };

        let mut rows = cpu.scratch::<Row>(&[keys + depth + value_depth])?;
        let (scores, rest) = rows.split_at_mut(keys);
        let (panel, sums) = rest.split_at_mut(depth);
        dispatch!(cpu.level, simd => {
            let highest = score(simd, sizes, operands, &tile, panel, scores);
            let factors = blend(simd, &tile, &highest, scores, sums);
            write_rows(simd, sums, &factors, output);
            if let Some(weights) = weights {
                write_rows(simd, scores, &factors, weights);
            }
        });
        Ok(())
    })
}

/// Packs the transpose of each block of values, as [`gemm::pack`] would.
fn pack_values(values: &[f32], depth: usize, packed: &mut [f32]) {
    let block_len = (KEY_BLOCK * depth).max(1);
    for (packed, values) in packed.chunks_mut(block_len).zip(values.chunks(block_len)) {
        let keys = packed.len() / depth;
        for (band, packed) in packed.chunks_mut(BAND * keys).enumerate() {
            let rows = packed.len() / keys;
            for (column, value) in packed.chunks_exact_mut(rows).zip(values.chunks_exact(depth)) {
                match <&mut [f32; BAND]>::try_from(&mut *column) {
                    Ok(column) => column.copy_from_slice(&value[band * BAND..][..BAND]),
                    Err(_) => column.copy_from_slice(&value[band * BAND..][..rows]),
                }
            }
        }
    }
}

/// Writes a row of masked scores for each key, and returns each query's highest.
#[inline(always)]
fn score<S: Simd>(
    simd: S,
    sizes: &Sizes,
    operands: &Operands,
    tile: &Tile,
    panel: &mut [Row],
    scores: &mut [Row],
) -> Row {
    let (depth, count, [head_stride, query_stride, key_stride]) =
        (sizes.depth, tile.queries.len(), sizes.mask_strides);
    read_rows(
        simd,
        &operands.query[(tile.head * sizes.queries + tile.queries.start) * depth..],
        depth,
        count,
        panel,
    );
    let scale = sizes.scale();
    panel.as_flattened_mut().iter_mut().for_each(|value| *value *= scale);

    let mask = operands.mask.map(|mask| &mask[tile.head * head_stride + tile.queries.start * query_stride..]);
    let mut highest = [f32::NEG_INFINITY; TILE];
    let blocks = scores.chunks_mut(KEY_BLOCK).zip(tile.packed_keys.chunks(KEY_BLOCK * depth));
    for (block, (scores, keys)) in blocks.enumerate() {
        match mask {
            None => scores.fill([0.0; TILE]),
            Some(mask) if key_stride == 0 => {
                scores.fill(std::array::from_fn(|query| mask[query.min(count - 1) * query_stride]));
            }
            Some(mask) => read_rows(simd, &mask[block * KEY_BLOCK..], query_stride, count, scores),
        }
        gemm::multiply(simd.level(), keys, panel, scores, count);
        for row in scores.iter() {
            for start in (0..TILE).step_by(S::f32s::LEN) {
                store::<S>(
                    load(simd, &highest[start..]).max(load(simd, &row[start..])),
                    &mut highest[start..],
                );
            }
        }
    }
    highest
}

/// Turns the scores into weights and sums the values by them. Returns the factors that normalise both.
#[inline(always)]
fn blend<S: Simd>(simd: S, tile: &Tile, highest: &Row, scores: &mut [Row], sums: &mut [Row]) -> Row {
    let mut totals = [0.0; TILE];
    sums.fill([0.0; TILE]);
    for (block, weights) in scores.chunks_mut(KEY_BLOCK).enumerate() {
        for start in (0..tile.queries.len()).step_by(S::f32s::LEN) {
            let (highest, mut total) = (load(simd, &highest[start..]), S::f32s::splat(simd, 0.0));
            for row in weights.iter_mut() {
                let weight = exp(simd, load(simd, &row[start..]) - highest);
                store::<S>(weight, &mut row[start..]);
                total += weight;
            }
            store::<S>(load(simd, &totals[start..]) + total, &mut totals[start..]);
        }
        let values = &tile.packed_values[block * KEY_BLOCK * sums.len()..][..weights.len() * sums.len()];
        gemm::multiply(simd.level(), values, weights, sums, tile.queries.len());
    }
    totals.iter_mut().for_each(|total| *total = 1.0 / *total);
    totals
}

/// Transposes `count` rows of `matrix`, which are `stride` apart, into a row for each of their first columns.
#[inline(always)]
fn read_rows<S: Simd>(simd: S, matrix: &[f32], stride: usize, count: usize, columns: &mut [Row]) {
    let lanes = S::f32s::LEN;
    for start in (0..count).step_by(lanes) {
        for (group, columns) in columns.chunks_mut(lanes).enumerate() {
            let mut square = zero_square(simd);
            for (row, vector) in square[..lanes].iter_mut().enumerate() {
                *vector =
                    load_partial(simd, &matrix[(start + row).min(count - 1) * stride + group * lanes..]);
            }
            for (column, vector) in columns.iter_mut().zip(transpose::<S>(square)) {
                store::<S>(vector, &mut column[start..]);
            }
        }
    }
}

/// The reverse of [`read_rows`] for a dense matrix, with each row multiplied by its factor.
#[inline(always)]
fn write_rows<S: Simd>(simd: S, columns: &[Row], factors: &Row, matrix: &mut [f32]) {
    let (lanes, width) = (S::f32s::LEN, columns.len());
    for (strip, matrix) in matrix.chunks_mut((lanes * width).max(1)).enumerate() {
        let factors = load(simd, &factors[strip * lanes..]);
        for first in (0..width).step_by(lanes) {
            let mut square = zero_square(simd);
            for (column, vector) in square[..lanes].iter_mut().enumerate() {
                *vector = load(simd, &columns[(first + column).min(width - 1)][strip * lanes..]) * factors;
            }
            for (row, vector) in matrix.chunks_exact_mut(width).zip(transpose::<S>(square)) {
                store_partial::<S>(vector, &mut row[first..]);
            }
        }
    }
}
