//! Attention on the CPU, a band of queries at a time, whose scores never leave the cache.

use std::ops::Range;

use fearless_simd::dispatch;
use fearless_simd::prelude::*;

use super::Sizes;
use crate::Result;
use crate::cpu::Cpu;
use crate::cpu::math::exp_without_overflow;
use crate::cpu::matmul::{Left, Packed, Packing, Precision, TILE_ROWS, multiply};
use crate::cpu::rows::{Rows, RowsMut};
use crate::cpu::simd::{lanes, load, load_partial, store};

/// The scores of a band, unless its fewest rows have more.
const BAND_SCORES: usize = 6 << 10;
const BAND_ROWS: Range<usize> = 4 * TILE_ROWS..10 * TILE_ROWS;

/// Each matrix has a row for each token of the batch, in which the heads lie side by side.
pub struct Operands<'a> {
    pub heads: usize,
    pub scale: f32,
    pub query: Rows<'a>,
    pub key: Rows<'a>,
    pub value: Rows<'a>,
    pub masks: &'a [Mask<'a>],
}

/// Something to add to the scores. It repeats along any axis on which it is shorter than they are.
pub struct Mask<'a> {
    values: &'a [f32],
    shape: [usize; 4],
}

impl<'a> Mask<'a> {
    /// For scores of `[batch, heads, queries, keys]`, unless it does not fit them.
    pub fn new(values: &'a [f32], own: &[usize], full: [usize; 4]) -> Option<Self> {
        let mut shape = [1; 4];
        shape[4usize.checked_sub(own.len())?..].copy_from_slice(own);
        let fits = (1..4).all(|axis| shape[axis] == 1 || shape[axis] == full[axis]);
        (fits && full[0].is_multiple_of(shape[0])).then_some(Self { values, shape })
    }

    /// From the row of one query on. A row has a value for each key, or one for all.
    fn rows(&self, [entry, head]: [usize; 2], queries: Range<usize>) -> Rows<'a> {
        let [entries, heads, rows, width] = self.shape;
        let matrix = &self.values[(entry % entries * heads + head % heads) * rows * width..][..rows * width];
        if rows == 1 {
            Rows::repeated(matrix, queries.len())
        } else {
            Rows::dense(matrix, width).rows(queries)
        }
    }
}

/// `weights` takes the softmax itself, as `[batch, heads, queries, keys]`.
pub fn attend(
    cpu: &Cpu,
    sizes: &Sizes,
    operands: &Operands,
    output: &mut [f32],
    weights: Option<&mut [f32]>,
) -> Result<()> {
    let (Sizes { batch, queries, keys, depth, value_depth, .. }, heads) = (*sizes, operands.heads);
    if batch == 0 || queries == 0 || keys == 0 {
        output.fill(0.0);
        return Ok(());
    }
    let output = RowsMut::new(output, [batch * queries, heads * value_depth], heads * value_depth);
    let weights = weights.map(|weights| RowsMut::dense(weights, keys));
    let [by_keys, by_values] =
        [[depth, keys], [keys, value_depth]].map(|shape| Packing::new(cpu.level, Precision::Exact, shape));
    let stride = keys.next_multiple_of(lanes(cpu.level));
    let band = (BAND_SCORES / stride / TILE_ROWS * TILE_ROWS).clamp(BAND_ROWS.start, BAND_ROWS.end);
    let task_queries = queries_per_task(batch * heads, queries, cpu.threads);
    let cuts = queries.div_ceil(task_queries);
    cpu.for_each(batch * heads * cuts, |task| {
        let (entry, head, start) = (task / cuts / heads, task / cuts % heads, task % cuts * task_queries);
        let [channels, value_channels] = [depth, value_depth].map(|depth| head * depth..(head + 1) * depth);
        let tokens = entry * keys..(entry + 1) * keys;
        let mut scratch = cpu.scratch(&[by_keys.words() + by_values.words() + band * stride])?;
        let (key_words, rest) = scratch.split_at_mut(by_keys.words());
        let (value_words, scores) = rest.split_at_mut(by_values.words());
        by_keys.pack_transposed(
            cpu,
            operands.key.rows(tokens.clone()).columns(channels.clone()),
            key_words,
        )?;
        by_values.pack(cpu.level, operands.value.rows(tokens).columns(value_channels.clone()), value_words);
        let key = Packed { packing: by_keys, words: key_words };
        let value = Packed { packing: by_values, words: value_words };

        let end = queries.min(start + task_queries);
        for own in (start..end).step_by(band).map(|first| first..end.min(first + band)) {
            let (first, count) = (entry * queries + own.start, own.len());
            let query = operands.query.rows(first..first + count).columns(channels.clone());
            // The padding's columns are multiplied too, since whole vectors are quicker.
            let mut scores = RowsMut::new(scores, [count, stride], stride);
            multiply(cpu, Left::Stored(query), key, &mut scores)?;
            let mask = |index: usize| Some(operands.masks.get(index)?.rows([entry, head], own.clone()));
            let masks = [mask(0), mask(1)];
            let mut shares = [0.0; BAND_ROWS.end];
            let shares = &mut shares[..count];
            dispatch!(cpu.level, simd => soften(simd, &mut scores, (operands.scale, masks, keys), shares));

            // SAFETY: no other task has these queries of this head.
            let mut output = unsafe { output.share([first, count, 1], value_channels.clone()) };
            multiply(cpu, Left::Stored(scores.view().columns(0..keys)), value, &mut output)?;
            let place = [(entry * heads + head) * queries + own.start, count, 1];
            // SAFETY: as above.
            let mut weights = weights.as_ref().map(|weights| unsafe { weights.share(place, 0..keys) });
            dispatch!(cpu.level, _ => for (row, share) in shares.iter().copied().enumerate() {
                output.row(row).iter_mut().for_each(|value| *value *= share);
                if let Some(weights) = &mut weights {
                    let pairs = weights.row(row).iter_mut().zip(scores.row(row));
                    pairs.for_each(|(weight, score)| *weight = *score * share);
                }
            });
        }
        Ok(())
    })
}

/// A whole head, unless there are too few heads to keep the threads busy. A cut repeats the packing.
fn queries_per_task(heads: usize, queries: usize, threads: usize) -> usize {
    /// With fewer, a task would spend over a fifth of its time packing.
    const FEWEST: usize = 60;
    let cuts = if threads == 1 { 1 } else { (4 * threads).div_ceil(heads) };
    queries.div_ceil(cuts).max(FEWEST).next_multiple_of(TILE_ROWS)
}

/// Scales and masks the first `keys` scores of each row, and makes them a softmax that lacks its row's
/// `share`.
#[inline(always)]
fn soften<S: Simd>(
    simd: S,
    scores: &mut RowsMut,
    (scale, masks, keys): (f32, [Option<Rows>; 2], usize),
    shares: &mut [f32],
) {
    let (lanes, nothing) = (S::f32s::LEN, S::f32s::splat(simd, f32::NEG_INFINITY));
    let whole = (keys - 1) / lanes * lanes;
    let is_score = S::mask32s::from_bitmask(simd, (1 << (keys - whole)) - 1);
    // Each step goes over all the rows, so that short ones overlap their chains of latency.
    for (row, share) in shares.iter_mut().enumerate() {
        let masks = [masks[0].map(|mask| mask.row(row)), masks[1].map(|mask| mask.row(row))];
        let (scores, last) = scores.row(row).split_at_mut(whole);
        let mut highest = is_score.select(masked(simd, load(simd, last) * scale, masks, whole), nothing);
        store::<S>(highest, last);
        for (index, scores) in scores.chunks_exact_mut(lanes).enumerate() {
            let masked = masked(simd, load(simd, scores) * scale, masks, index * lanes);
            store::<S>(masked, scores);
            highest = highest.max(masked);
        }
        *share = highest.reduce_max();
    }
    for (row, share) in shares.iter_mut().enumerate() {
        *share = 1.0 / exponentiate(simd, scores.row(row), *share);
    }
}

#[inline(always)]
fn masked<S: Simd>(simd: S, mut scores: S::f32s, masks: [Option<&[f32]>; 2], start: usize) -> S::f32s {
    for mask in &masks {
        match *mask {
            None => {}
            Some(&[for_all]) => scores += for_all,
            Some(mask) => scores += load_partial(simd, &mask[start..]),
        }
    }
    scores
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
