//! Block-scaled int16: a row or a column of a block is scaled by its own length, and rounded.
//!
//! A row's integers are then a vector shorter than 2^15, and a column's one shorter than 2^16. By Cauchy-Schwarz no
//! partial sum of their products reaches 2^31, whatever the data.

use fearless_simd::prelude::*;

use crate::cpu::simd::{load, load_partial, store};

/// Under 2^15 by more than rounding can add to a block's length.
const LONGEST: f32 = 32_700.0;

/// Sums of squares in this range have neither overflowed nor lost much to underflow.
const ORDINARY: std::ops::Range<f32> = 1e-30..1e37;
/// 2^80, which brings any other finite values into that range, or leaves them shorter still.
const RESCUE: f32 = 1.208_925_8e24;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Side {
    Left,
    Right,
}

/// Writes `values` as pairs of integers, and then their scale, which is NaN unless all are finite.
/// `words` has room for whole vectors, and the scale.
#[inline(always)]
pub fn quantize<S: Simd>(simd: S, side: Side, values: &[f32], words: &mut [f32]) {
    let (mut rescue, mut squares) = (1.0, sum_of_squares(simd, values, None));
    if !ORDINARY.contains(&squares) {
        rescue = if squares < 1.0 { RESCUE } else { 1.0 / RESCUE };
        squares = sum_of_squares(simd, values, Some(rescue)) + ORDINARY.start;
    }
    let mut reach = squares.sqrt();
    if side == Side::Right {
        let largest = values.iter().fold(0, |largest, value| value.abs().to_bits().max(largest));
        reach = (reach / 2.0).max(f32::from_bits(largest) * rescue);
    }
    let (lanes, factor) = (S::f32s::LEN, LONGEST / reach);
    let (whole, rest) = values.split_at(values.len() / (2 * lanes) * (2 * lanes));
    for (values, words) in whole.chunks_exact(2 * lanes).zip(words.chunks_exact_mut(lanes)) {
        let (low, high) = (load(simd, values), load(simd, &values[lanes..]));
        store::<S>(round::<S>([low * rescue, high * rescue], factor), words);
    }
    if !rest.is_empty() {
        let (low, high) = (load_partial(simd, rest), load_partial(simd, &rest[lanes.min(rest.len())..]));
        store::<S>(round::<S>([low * rescue, high * rescue], factor), &mut words[whole.len() / 2..]);
    }
    words[values.len().div_ceil(2)] = if squares.is_finite() { reach / LONGEST / rescue } else { f32::NAN };
}

#[inline(always)]
fn sum_of_squares<S: Simd>(simd: S, values: &[f32], factor: Option<f32>) -> f32 {
    let (lanes, mut sums) = (S::f32s::LEN, [S::f32s::splat(simd, 0.0); 4]);
    let fours = values.chunks_exact(4 * lanes);
    for values in fours.remainder().chunks(lanes) {
        sums[0] = add_square::<S>(load_partial(simd, values), factor, sums[0]);
    }
    for values in fours {
        for (vector, sum) in sums.iter_mut().enumerate() {
            *sum = add_square::<S>(load(simd, &values[vector * lanes..]), factor, *sum);
        }
    }
    ((sums[0] + sums[1]) + (sums[2] + sums[3])).reduce_sum()
}

#[inline(always)]
fn add_square<S: Simd>(values: S::f32s, factor: Option<f32>, sum: S::f32s) -> S::f32s {
    let values = if let Some(factor) = factor { values * factor } else { values };
    values.mul_add(values, sum)
}

#[inline(always)]
fn round<S: Simd>([low, high]: [S::f32s; 2], factor: f32) -> S::f32s {
    /// Adding 1.5 * 2^23 leaves the nearest integer in the low bits.
    const ROUNDER: f32 = 12_582_912.0;
    let low: S::i32s = low.mul_add(factor, ROUNDER).bitcast();
    low.narrow(high.mul_add(factor, ROUNDER).bitcast()).bitcast()
}
