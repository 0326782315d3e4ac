//! Block-scaled int16: a row or a column of a block is scaled by its own length, and rounded.
//!
//! A row's integers are then a vector shorter than 2^15, and a column's one shorter than 2^16. By
//! Cauchy-Schwarz no partial sum of their products reaches 2^31, whatever the data.

use fearless_simd::prelude::*;
use fearless_simd::{Level, dispatch, f32x4};

use crate::cpu::rows::{Rows, RowsMut};
use crate::cpu::simd::{load_partial, read, write};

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

/// Rows are often short, so several share their loops, their square root and their division.
const TOGETHER: usize = 4;

/// Writes each row as pairs of integers, and then its scale, which is NaN unless all its values are finite.
/// Each row of `words` has room for whole vectors, and the scale.
pub fn quantize(level: Level, side: Side, rows: Rows, words: &mut RowsMut) {
    dispatch!(level, simd => quantize_with(simd, side, rows, words));
}

#[inline(always)]
fn quantize_with<S: Simd>(simd: S, side: Side, rows: Rows, words: &mut RowsMut) {
    let ([count, len], words) = (rows.shape(), words.view());
    let room = len.div_ceil(2).next_multiple_of(S::f32s::LEN).max(len.div_ceil(2) + 1);
    assert!(count <= words.shape()[0] && room <= words.shape()[1]);
    for first in (0..count).step_by(TOGETHER) {
        // The last row stands in for any that are missing.
        let starts = |all: Rows| {
            [0, 1, 2, 3].map(|row| all.start().wrapping_add((first + row).min(count - 1) * all.stride()))
        };
        let group = Group { simd, starts: starts(rows), len };
        // SAFETY: both have those rows, and the words are borrowed mutably.
        unsafe { group.write(group.scales(side), starts(words).map(<*const f32>::cast_mut)) };
    }
}

/// Each start has `len` values.
struct Group<S> {
    simd: S,
    starts: [*const f32; TOGETHER],
    len: usize,
}

struct Scales {
    /// A value is multiplied by both. Their product may be out of range.
    rescue: [f32; TOGETHER],
    factor: [f32; TOGETHER],
    inverse: [f32; TOGETHER],
}

impl<S: Simd> Group<S> {
    #[inline(always)]
    fn values_from(&self, row: usize, start: usize) -> &[f32] {
        // SAFETY: the row has that many.
        unsafe { std::slice::from_raw_parts(self.starts[row], self.len) }.get(start..).unwrap_or_default()
    }

    #[inline(always)]
    fn scales(&self, side: Side) -> Scales {
        let (simd, mut rescue, mut undo) = (self.simd, [1.0; TOGETHER], [1.0; TOGETHER]);
        let mut squares = self.sums_of_squares(None);
        if !(squares.simd_ge(ORDINARY.start) & squares.simd_lt(ORDINARY.end)).all_true() {
            let mut least = [0.0; TOGETHER];
            for row in (0..TOGETHER).filter(|&row| !ORDINARY.contains(&squares[row])) {
                rescue[row] = if squares[row] < 1.0 { RESCUE } else { 1.0 / RESCUE };
                least[row] = ORDINARY.start;
            }
            squares = self.sums_of_squares(Some(rescue)) + f32x4::load_array(simd, least);
            undo =
                [0, 1, 2, 3].map(|row| if squares[row].is_finite() { 1.0 / rescue[row] } else { f32::NAN });
        }
        let mut reach = squares.sqrt();
        if side == Side::Right {
            for row in 0..TOGETHER {
                let values = self.values_from(row, 0).iter();
                let largest = values.fold(0, |largest, value| value.abs().to_bits().max(largest));
                reach[row] = (reach[row] / 2.0).max(f32::from_bits(largest) * rescue[row]);
            }
        }
        let (factor, inverse) = (f32x4::splat(simd, LONGEST) / reach, reach * (1.0 / LONGEST));
        Scales { rescue, factor: factor.into(), inverse: (inverse * f32x4::load_array(simd, undo)).into() }
    }

    #[inline(always)]
    fn sums_of_squares(&self, factors: Option<[f32; TOGETHER]>) -> f32x4<S> {
        let (simd, lanes) = (self.simd, S::f32s::LEN);
        let (mut sums, whole) = ([S::f32s::splat(simd, 0.0); TOGETHER], self.len / lanes * lanes);
        for start in (0..whole).step_by(lanes) {
            for (row, sum) in sums.iter_mut().enumerate() {
                // SAFETY: the row has that vector.
                let values = unsafe { read(simd, self.starts[row].add(start)) };
                *sum = add_square::<S>(values, factors.map(|factors| factors[row]), *sum);
            }
        }
        let mut totals = [0.0; TOGETHER];
        for (row, sum) in sums.iter_mut().enumerate() {
            if whole < self.len {
                let values = load_partial(simd, self.values_from(row, whole));
                *sum = add_square::<S>(values, factors.map(|factors| factors[row]), *sum);
            }
            totals[row] = sum.reduce_sum();
        }
        f32x4::load_array(simd, totals)
    }

    /// Any pairing of the values will do, since both sides of a product get the same.
    ///
    /// # Safety
    /// Each of `words` has room for whole vectors, and the scale.
    #[inline(always)]
    unsafe fn write(&self, Scales { rescue, factor, inverse }: Scales, words: [*mut f32; TOGETHER]) {
        let (simd, lanes) = (self.simd, S::f32s::LEN);
        let whole = self.len / (2 * lanes) * lanes;
        // SAFETY: each vector that is read lies in its row, and the caller has room for what is written.
        unsafe {
            for word in (0..whole).step_by(lanes) {
                for (row, start) in self.starts.iter().enumerate() {
                    let low = round::<S>(read(simd, start.add(2 * word)) * rescue[row], factor[row]);
                    let high = round::<S>(read(simd, start.add(2 * word + lanes)) * rescue[row], factor[row]);
                    write::<S>(((low & 0xffff) | (high << 16)).bitcast(), words[row].add(word));
                }
            }
            for row in 0..TOGETHER {
                if 2 * whole < self.len {
                    let low = load_partial(simd, self.values_from(row, 2 * whole)) * rescue[row];
                    let high = load_partial(simd, self.values_from(row, 2 * whole + lanes)) * rescue[row];
                    let neighbours = round::<S>(low, factor[row]).narrow(round::<S>(high, factor[row]));
                    write::<S>(neighbours.bitcast(), words[row].add(whole));
                }
                words[row].add(self.len.div_ceil(2)).write(inverse[row]);
            }
        }
    }
}

#[inline(always)]
fn add_square<S: Simd>(values: S::f32s, factor: Option<f32>, sum: S::f32s) -> S::f32s {
    let values = if let Some(factor) = factor { values * factor } else { values };
    values.mul_add(values, sum)
}

/// The nearest integer is in the low half of each lane.
#[inline(always)]
fn round<S: Simd>(values: S::f32s, factor: f32) -> S::i32s {
    /// 1.5 * 2^23, whose sums have no bits for a fraction.
    const ROUNDER: f32 = 12_582_912.0;
    values.mul_add(factor, ROUNDER).bitcast()
}
