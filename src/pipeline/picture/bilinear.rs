//! OpenCV's bilinear resize, to the bit. It weights in 2048ths, and drops low bits between the passes.

use std::ops::Range;

use fearless_simd::prelude::*;
use fearless_simd::{Level, dispatch, i16x8, i32x4, u8x16};

use super::{Picture, Size};

const ONE: f32 = 2048.0;

/// What is read for two neighbouring RGB pixels.
pub const PAIR_BYTES: usize = 8;

/// Two neighbours along an axis, and their weights.
#[derive(Clone, Copy)]
struct Tap {
    at: [u32; 2],
    weights: [u16; 2],
}

/// Only along x does a position beyond the outer centres give all its weight to one pixel.
fn taps(from: usize, to: usize, wanted: Range<usize>, is_x: bool) -> Vec<Tap> {
    let (step, last) = (1.0 / (to as f64 / from as f64), (from - 1) as f32);
    let tap = |index| {
        let position = ((index as f64 + 0.5) * step - 0.5) as f32;
        let before = position.floor();
        let fraction = if is_x && !(0.0..last).contains(&before) { 0.0 } else { position - before };
        Tap {
            at: [before, before + 1.0].map(|at| (at as usize).min(from - 1) as u32),
            weights: [1.0 - fraction, fraction].map(|weight| (weight * ONE).round_ties_even() as u16),
        }
    };
    wanted.map(tap).collect()
}

/// `target` takes the `part` of the result.
pub fn resize(source: &Picture, size: Size, part: &[Range<usize>; 2], target: &mut Picture) {
    let [across, down] =
        [0, 1].map(|axis| taps(source.size[axis], size[axis], part[axis].clone(), axis == 0));
    // The stretched rows that the last target row used, which the next often shares.
    let mut rows = [(); 2].map(|()| (u32::MAX, vec![0; target.row_len() + 1]));
    let (level, mut padded) = (Level::new(), vec![0; source.row_len() + PAIR_BYTES]);
    for (tap, row) in down.iter().zip(target.rows_mut()) {
        if rows[1].0 == tap.at[0] {
            rows.swap(0, 1);
        }
        for ((held, stretched), y) in rows.iter_mut().zip(tap.at).filter(|((held, _), y)| held != y) {
            *held = y;
            match source.channels {
                1 => stretch_grey(source.row(y as usize), &across, stretched),
                _ => {
                    padded[..source.row_len()].copy_from_slice(source.row(y as usize));
                    dispatch!(level, simd => stretch_rgb(simd, &padded, &across, stretched));
                }
            }
        }
        dispatch!(level, _ => blend([&rows[0].1, &rows[1].1], tap.weights, row));
    }
}

fn stretch_grey(row: &[u8], taps: &[Tap], stretched: &mut [u16]) {
    for (tap, value) in taps.iter().zip(stretched) {
        let part = |side: usize| u32::from(row[tap.at[side] as usize]) * u32::from(tap.weights[side]);
        *value = ((part(0) + part(1)) >> 4) as u16;
    }
}

/// The weighted sums of two neighbouring pixels' channels, and a lane of no use.
#[inline(always)]
pub fn weigh_pair<S: Simd>(simd: S, pair: &[u8], weights: [u16; 2]) -> i32x4<S> {
    let pair: [u8; PAIR_BYTES] = pair[..PAIR_BYTES].try_into().unwrap_or_default();
    let bytes = u8x16::from_slice(simd, [pair, [0; PAIR_BYTES]].as_flattened());
    let by_channel = u8x16::from_slice(simd, &[0, 8, 3, 8, 1, 8, 4, 8, 2, 8, 5, 8, 8, 8, 8, 8]);
    let levels: i16x8<S> = bytes.swizzle_dyn_within_blocks(by_channel).bitcast();
    levels.pairwise_dot_product(i32x4::splat(simd, bytemuck::cast(weights)).bitcast::<i16x8<S>>())
}

/// Both rows have room to spare at their ends.
#[inline(always)]
fn stretch_rgb<S: Simd>(simd: S, row: &[u8], taps: &[Tap], stretched: &mut [u16]) {
    for (index, tap) in taps.iter().enumerate() {
        let sums = weigh_pair(simd, &row[3 * tap.at[0] as usize..], tap.weights) >> 4;
        let values: i16x8<S> = sums.narrow(sums);
        stretched[3 * index..][..4].copy_from_slice(bytemuck::cast_slice(&values.as_slice()[..4]));
    }
}

#[inline(always)]
fn blend([upper, lower]: [&[u16]; 2], weights: [u16; 2], row: &mut [u8]) {
    let high_half = |value: u16, weight: u16| ((u32::from(value) * u32::from(weight)) >> 16) as u16;
    for ((level, &upper), &lower) in row.iter_mut().zip(upper).zip(lower) {
        *level = (high_half(upper, weights[0]).wrapping_add(high_half(lower, weights[1])).wrapping_add(2)
            >> 2) as u8;
    }
}
