//! Attention on the CPU, a band of queries at a time, whose scores never leave the cache.

use fearless_simd::dispatch;
use fearless_simd::prelude::*;

use super::Sizes;
use super::product::{Product, multiply, strip_width};
use crate::Result;
use crate::cpu::gemm::BAND;
use crate::cpu::math::exp_without_overflow;
use crate::cpu::simd::{MAX_LANES, load, load_partial, store, store_partial, transpose, zero_square};
use crate::cpu::{Cpu, SharedSlice};

pub struct Operands<'a> {
    pub query: &'a [f32],
    pub key: &'a [f32],
    pub value: &'a [f32],
    pub mask: Option<&'a [f32]>,
}

/// One head's right-hand factors: the keys scaled and transposed, and the values.
///
/// Each is padded to whole vectors, and cut into strips of columns that are stored one after another.
struct Factors<'a> {
    keys: &'a [f32],
    values: &'a [f32],
}

fn padded(len: usize) -> usize {
    len.next_multiple_of(MAX_LANES)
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
    let (output, weights) = (SharedSlice::new(output), weights.map(SharedSlice::new));
    let task_queries = queries_per_task(sizes, cpu.threads);
    let cuts = queries.div_ceil(task_queries);
    cpu.for_each(batch * cuts, |task| {
        let (head, start) = (task / cuts, task % cuts * task_queries);
        let mut strips = cpu.scratch(&[depth * padded(keys) + keys * padded(value_depth)])?;
        let (key_strips, value_strips) = strips.split_at_mut(depth * padded(keys));
        dispatch!(cpu.level, simd => {
            lay_out_keys(simd, sizes, &operands.key[head * keys * depth..], key_strips);
            lay_out_values(simd, sizes, &operands.value[head * keys * value_depth..], value_strips);
        });
        let factors = Factors { keys: key_strips, values: value_strips };
        let mut band = cpu.scratch(&[BAND, padded(keys) + padded(value_depth)])?;
        for first in (start..queries.min(start + task_queries)).step_by(BAND) {
            let rows = head * queries + first..head * queries + queries.min(first + BAND);
            let part = |width: usize| rows.start * width..rows.end * width;
            let mask_start = head * sizes.mask_strides[0] + first * sizes.mask_strides[1];
            let rows = Rows {
                query: &operands.query[part(depth)],
                mask: operands.mask.map(|mask| &mask[mask_start..]),
                // SAFETY: no other task has these queries of this head.
                output: unsafe { output.part(part(value_depth)) },
                // SAFETY: as above.
                weights: weights.as_ref().map(|weights| unsafe { weights.part(part(keys)) }),
            };
            dispatch!(cpu.level, simd => attend_band(simd, sizes, &factors, rows, &mut band));
        }
        Ok(())
    })
}

/// A whole head, unless there are too few heads to keep the threads busy. A cut repeats the laying out.
fn queries_per_task(sizes: &Sizes, threads: usize) -> usize {
    /// With fewer, a task would spend over a fifth of its time laying out.
    const FEWEST: usize = 60;
    let cuts = if threads == 1 { 1 } else { (4 * threads).div_ceil(sizes.batch) };
    sizes.queries.div_ceil(cuts).max(FEWEST).next_multiple_of(BAND)
}

#[inline(always)]
fn lay_out_keys<S: Simd>(simd: S, sizes: &Sizes, keys: &[f32], strips: &mut [f32]) {
    let (lanes, depth, scale) = (S::f32s::LEN, sizes.depth, sizes.scale());
    for (index, strip) in strips.chunks_mut(depth * strip_width::<S>()).enumerate() {
        let width = strip.len() / depth;
        for column in (0..width).step_by(lanes) {
            for (group, rows) in strip.chunks_mut(lanes * width).enumerate() {
                let mut square = zero_square(simd);
                for (lane, vector) in square[..lanes].iter_mut().enumerate() {
                    let key = (index * strip_width::<S>() + column + lane).min(sizes.keys - 1);
                    *vector = load_partial(simd, &keys[key * depth + group * lanes..]) * scale;
                }
                let square = transpose::<S>(square);
                for (row, &vector) in rows.chunks_exact_mut(width).zip(&square) {
                    store::<S>(vector, &mut row[column..]);
                }
            }
        }
    }
}

#[inline(always)]
fn lay_out_values<S: Simd>(simd: S, sizes: &Sizes, values: &[f32], strips: &mut [f32]) {
    for (index, strip) in strips.chunks_mut(sizes.keys * strip_width::<S>()).enumerate() {
        let width = strip.len() / sizes.keys;
        for (key, row) in strip.chunks_exact_mut(width).enumerate() {
            let start = key * sizes.value_depth + index * strip_width::<S>();
            // The padding takes whatever follows. Its sums are never stored.
            for (vector, row) in row.chunks_exact_mut(S::f32s::LEN).enumerate() {
                store::<S>(
                    load_partial(simd, values.get(start + vector * S::f32s::LEN..).unwrap_or(&[])),
                    row,
                );
            }
        }
    }
}

/// Each tensor's rows for up to [`BAND`] queries.
struct Rows<'a> {
    query: &'a [f32],
    mask: Option<&'a [f32]>,
    output: &'a mut [f32],
    weights: Option<&'a mut [f32]>,
}

#[inline(always)]
fn attend_band<S: Simd>(simd: S, sizes: &Sizes, factors: &Factors, rows: Rows, scratch: &mut [f32]) {
    let Sizes { keys, depth, value_depth, mask_strides: [_, query_stride, key_stride], .. } = *sizes;
    let (count, stride) = (rows.query.len() / depth, padded(keys));
    let (scores, sums) = scratch.split_at_mut(BAND * stride);
    // A band that is not full repeats its last row.
    let left = std::array::from_fn(|row| &rows.query[row.min(count - 1) * depth..][..depth]);
    let ahead = rows.weights.as_deref().unwrap_or_default();
    multiply(simd.level(), &Product { left, strips: factors.keys, ahead }, scores);

    // Each step goes over all the rows, so that short ones overlap their chains of latency.
    let (mut highest, mut shares) = ([0.0; BAND], [0.0; BAND]);
    for (row, scores) in scores.chunks_exact_mut(stride).take(count).enumerate() {
        let mask = rows.mask.map(|mask| &mask[row * query_stride..]);
        highest[row] = match mask {
            Some(mask) if key_stride == 1 => apply_mask(
                simd,
                scores,
                keys,
                #[inline(always)]
                |start| load_partial(simd, &mask[start..]),
            ),
            _ => {
                let offset = S::f32s::splat(simd, mask.map_or(0.0, |mask| mask[0]));
                apply_mask(
                    simd,
                    scores,
                    keys,
                    #[inline(always)]
                    |_| offset,
                )
            }
        };
    }
    for (row, scores) in scores.chunks_exact_mut(stride).take(count).enumerate() {
        shares[row] =
            1.0 / exponentiate(simd, &mut scores[..keys.next_multiple_of(S::f32s::LEN)], highest[row]);
    }
    for (row, weights) in rows.weights.unwrap_or_default().chunks_exact_mut(keys).enumerate() {
        scale(simd, &scores[row * stride..], shares[row], weights);
    }

    let left = std::array::from_fn(|row| &scores[row.min(count - 1) * stride..][..keys]);
    let next_masks = rows.mask.and_then(|mask| mask.get(BAND * query_stride..2 * BAND * query_stride));
    multiply(
        simd.level(),
        &Product { left, strips: factors.values, ahead: next_masks.unwrap_or_default() },
        sums,
    );
    for (row, share) in shares.into_iter().enumerate().take(count) {
        scale(
            simd,
            &sums[row * padded(value_depth)..],
            share,
            &mut rows.output[row * value_depth..][..value_depth],
        );
    }
}

/// Adds the mask to the first `len` scores, hides the rest of their last vector, and returns the highest.
#[inline(always)]
fn apply_mask<S: Simd>(simd: S, scores: &mut [f32], len: usize, mask: impl Fn(usize) -> S::f32s) -> f32 {
    let (lanes, nothing) = (S::f32s::LEN, S::f32s::splat(simd, f32::NEG_INFINITY));
    let (whole, rest) = scores.split_at_mut((len - 1) / lanes * lanes);
    let is_score = S::mask32s::from_bitmask(simd, (1 << (len - whole.len())) - 1);
    let mut highest = is_score.select(load(simd, rest) + mask(whole.len()), nothing);
    store::<S>(highest, rest);
    for (index, scores) in whole.chunks_exact_mut(lanes).enumerate() {
        let masked = load(simd, scores) + mask(index * lanes);
        store::<S>(masked, scores);
        highest = highest.max(masked);
    }
    highest.reduce_max()
}

/// Replaces each score by e to its distance below the highest, and returns their sum.
#[inline(always)]
fn exponentiate<S: Simd>(simd: S, scores: &mut [f32], highest: f32) -> f32 {
    let mut total = S::f32s::splat(simd, 0.0);
    for scores in scores.chunks_exact_mut(S::f32s::LEN) {
        let weights = exp_without_overflow(simd, load(simd, scores) - highest);
        store::<S>(weights, scores);
        total += weights;
    }
    total.reduce_sum()
}

/// `values` is padded to whole vectors.
#[inline(always)]
fn scale<S: Simd>(simd: S, values: &[f32], factor: f32, scaled: &mut [f32]) {
    for (scaled, values) in scaled.chunks_mut(S::f32s::LEN).zip(values.chunks_exact(S::f32s::LEN)) {
        store_partial::<S>(load(simd, values) * factor, scaled);
    }
}
