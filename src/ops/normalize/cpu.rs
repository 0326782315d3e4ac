//! Normalises rows on the CPU.

use fearless_simd::dispatch;
use fearless_simd::prelude::*;

use super::Rows;
use crate::Result;
use crate::cpu::Cpu;
use crate::cpu::simd::{load, store};

/// Enough work to be worth a thread's waking.
const VALUES_PER_TASK: usize = 1 << 15;

/// Values whose mean and deviation are found together, while they are in the L1 cache.
const PIECE: usize = 2048;

/// An absent scale is 1, and an absent bias is 0.
pub fn normalize(
    cpu: &Cpu,
    rows: Rows,
    input: &[f32],
    [scale, bias]: [Option<&[f32]>; 2],
    output: &mut [f32],
) -> Result<()> {
    if output.is_empty() {
        return Ok(());
    }
    let constant = |given: Option<_>, value: f32| -> Result<_> {
        let mut values = given.is_none().then(|| cpu.scratch(&[rows.len])).transpose()?;
        values.iter_mut().for_each(|values| values.fill(value));
        Ok(values)
    };
    let (ones, zeros) = (constant(scale, 1.0)?, constant(bias, 0.0)?);
    let scale = scale.or(ones.as_deref()).unwrap_or_default();
    let bias = bias.or(zeros.as_deref()).unwrap_or_default();

    let task_rows = VALUES_PER_TASK.div_ceil(rows.len);
    cpu.for_each_chunk(output, task_rows * rows.len, |task, output| {
        dispatch!(cpu.level, simd => for (row, output) in (task * task_rows..).zip(output.chunks_mut(rows.len)) {
            let input = &input[row * rows.len..][..rows.len];
            let (mean, variance) = moments(simd, input);
            let factor = 1.0 / (variance + rows.epsilon).sqrt();
            match rows.channels.map(|channels| row % channels) {
                Some(channel) => {
                    let (factor, bias) = (factor * scale[channel], bias[channel]);
                    output.iter_mut().zip(input).for_each(|(y, x)| *y = (x - mean) * factor + bias);
                }
                None => scale_columns(simd, input, (mean, factor), [scale, bias], output),
            }
        });
        Ok(())
    })
}

#[inline(always)]
fn scale_columns<S: Simd>(
    simd: S,
    input: &[f32],
    (mean, factor): (f32, f32),
    [scale, bias]: [&[f32]; 2],
    output: &mut [f32],
) {
    let lanes = S::f32s::LEN;
    let affine = scale.chunks_exact(lanes).zip(bias.chunks_exact(lanes));
    for ((y, x), (scale, bias)) in output.chunks_exact_mut(lanes).zip(input.chunks_exact(lanes)).zip(affine) {
        store::<S>(((load(simd, x) - mean) * factor).mul_add(load(simd, scale), load(simd, bias)), y);
    }
    for column in input.len() - input.len() % lanes..input.len() {
        output[column] = (input[column] - mean) * factor * scale[column] + bias[column];
    }
}

/// The mean and the biased variance. Deviations are taken from a mean, so a large one costs no precision.
#[inline(always)]
fn moments<S: Simd>(simd: S, row: &[f32]) -> (f32, f32) {
    if row.len() <= PIECE {
        return piece_moments(simd, row);
    }
    let (mut count, mut mean, mut squares) = (0.0, 0.0, 0.0);
    for piece in row.chunks(PIECE) {
        let (own_mean, own_variance) = piece_moments(simd, piece);
        let (len, step) = (piece.len() as f64, f64::from(own_mean) - mean);
        let share = len / (count + len);
        squares += f64::from(own_variance) * len + step * step * count * share;
        mean += step * share;
        count += len;
    }
    (mean as f32, (squares / count) as f32)
}

#[inline(always)]
fn piece_moments<S: Simd>(simd: S, piece: &[f32]) -> (f32, f32) {
    let share = 1.0 / piece.len() as f32;
    // Summing about the first value keeps the mean of a constant row exact.
    let mean = piece[0] + sum_about::<S, false>(simd, piece, piece[0]) * share;
    (mean, sum_about::<S, true>(simd, piece, mean) * share)
}

/// The sum of the differences from `centre`, or of their squares.
#[inline(always)]
fn sum_about<S: Simd, const SQUARED: bool>(simd: S, values: &[f32], centre: f32) -> f32 {
    /// Independent sums, to hide the latency of an addition.
    const CHAINS: usize = 4;
    let lanes = S::f32s::LEN;
    let mut sums = [S::f32s::splat(simd, 0.0); CHAINS];
    let groups = values.chunks_exact(CHAINS * lanes);
    let vectors = groups.remainder().chunks_exact(lanes);
    let tail = vectors.remainder().iter().map(|value| value - centre);
    for group in groups {
        for (chain, sum) in sums.iter_mut().enumerate() {
            *sum = add_term::<S, SQUARED>(*sum, load(simd, &group[chain * lanes..]) - centre);
        }
    }
    for vector in vectors {
        sums[0] = add_term::<S, SQUARED>(sums[0], load(simd, vector) - centre);
    }
    let sum = ((sums[0] + sums[1]) + (sums[2] + sums[3])).reduce_sum();
    tail.fold(sum, |sum, term| sum + if SQUARED { term * term } else { term })
}

#[inline(always)]
fn add_term<S: Simd, const SQUARED: bool>(sum: S::f32s, term: S::f32s) -> S::f32s {
    if SQUARED { term.mul_add(term, sum) } else { sum + term }
}
