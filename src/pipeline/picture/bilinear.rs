//! OpenCV's bilinear resize, to the bit. It weights in 2048ths, and drops low bits between the passes.

use fearless_simd::{Level, dispatch};

use super::Picture;

const ONE: f32 = 2048.0;

/// Two neighbours along an axis, and their weights.
#[derive(Clone, Copy)]
struct Tap {
    at: [u32; 2],
    weights: [u16; 2],
}

/// Only along x does a position beyond the outer centres give all its weight to one pixel.
fn taps(from: usize, to: usize, is_x: bool) -> Vec<Tap> {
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
    (0..to).map(tap).collect()
}

pub fn resize(source: &Picture, target: &mut Picture) {
    let [across, down] = [0, 1].map(|axis| taps(source.size[axis], target.size[axis], axis == 0));
    // The stretched rows that the last target row used, which the next often shares.
    let mut rows = [(); 2].map(|()| (u32::MAX, vec![0; target.row_len()]));
    let level = Level::new();
    for (tap, row) in down.iter().zip(target.rows_mut()) {
        if rows[1].0 == tap.at[0] {
            rows.swap(0, 1);
        }
        for ((held, stretched), y) in rows.iter_mut().zip(tap.at).filter(|((held, _), y)| held != y) {
            *held = y;
            match source.channels {
                1 => stretch_grey(source.row(y as usize), &across, stretched),
                _ => stretch_rgb(source.row(y as usize), &across, stretched),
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

/// A pixel's channels lie 20 bits apart in one word, so that one multiplication weights all three.
fn stretch_rgb(row: &[u8], taps: &[Tap], stretched: &mut [u16]) {
    let pixels = row.as_chunks::<3>().0;
    for (tap, values) in taps.iter().zip(stretched.as_chunks_mut::<3>().0) {
        let part = |side: usize| {
            let [red, green, blue] = pixels[tap.at[side] as usize].map(u64::from);
            (red | green << 20 | blue << 40) * u64::from(tap.weights[side])
        };
        let sums = part(0) + part(1);
        *values = [(sums >> 4) as u16, (sums >> 24) as u16, (sums >> 44) as u16];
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
