//! Block-scaled int16: a row or a column of a block is scaled by its own length, and rounded.
//!
//! A row's integers are then a vector shorter than 2^15, and a column's one shorter than 2^16. By
//! Cauchy-Schwarz no partial sum of their products reaches 2^31, whatever the data.

use fearless_simd::prelude::*;
use fearless_simd::{Level, dispatch};

use crate::cpu::rows::{Rows, RowsMut};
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

/// Writes each row as pairs of integers, and then its scale, which is NaN unless all its values are finite.
/// Each row of `words` has room for whole vectors, and the scale.
pub fn quantize(level: Level, side: Side, rows: Rows, words: &mut RowsMut) {
    /// Measuring a row is one long chain of steps, so those of several are left to overlap.
    const TOGETHER: usize = 8;
    let count = rows.shape()[0];
    dispatch!(level, simd => for first in (0..count).step_by(TOGETHER) {
        let mut scales = [Scale::default(); TOGETHER];
        for (row, scale) in (first..count).zip(&mut scales) {
            *scale = Scale::of(simd, side, rows.row(row));
        }
        for (row, scale) in (first..count).zip(&scales) {
            scale.write(simd, rows.row(row), words.row(row));
        }
    });
}

#[derive(Clone, Copy, Default)]
struct Scale {
    /// A value is multiplied by both. Their product may be out of range.
    rescue: f32,
    factor: f32,
    inverse: f32,
}

impl Scale {
    #[inline(always)]
    fn of<S: Simd>(simd: S, side: Side, values: &[f32]) -> Self {
        let (mut rescue, mut undo, mut squares) = (1.0, 1.0, sum_of_squares(simd, values, None));
        if !ORDINARY.contains(&squares) {
            (rescue, undo) = if squares < 1.0 { (RESCUE, 1.0 / RESCUE) } else { (1.0 / RESCUE, RESCUE) };
            squares = sum_of_squares(simd, values, Some(rescue)) + ORDINARY.start;
            undo = if squares.is_finite() { undo } else { f32::NAN };
        }
        let mut reach = squares.sqrt();
        if side == Side::Right {
            let largest = values.iter().fold(0, |largest, value| value.abs().to_bits().max(largest));
            reach = (reach / 2.0).max(f32::from_bits(largest) * rescue);
        }
        Self { rescue, factor: LONGEST / reach, inverse: reach * (1.0 / LONGEST) * undo }
    }

    #[inline(always)]
    fn write<S: Simd>(self, simd: S, values: &[f32], words: &mut [f32]) {
        let (lanes, Self { rescue, factor, inverse }) = (S::f32s::LEN, self);
        let (whole, rest) = values.split_at(values.len() / (2 * lanes) * (2 * lanes));
        for (values, words) in whole.chunks_exact(2 * lanes).zip(words.chunks_exact_mut(lanes)) {
            let (low, high) = (load(simd, values), load(simd, &values[lanes..]));
            store::<S>(round::<S>([low * rescue, high * rescue], factor), words);
        }
        if !rest.is_empty() {
            let (low, high) = (load_partial(simd, rest), load_partial(simd, &rest[lanes.min(rest.len())..]));
            store::<S>(round::<S>([low * rescue, high * rescue], factor), &mut words[whole.len() / 2..]);
        }
        words[values.len().div_ceil(2)] = inverse;
    }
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
