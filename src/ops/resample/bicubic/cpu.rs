//! Bicubic resizing on the CPU: each input row is resized once, and an output row blends four of those.

use fearless_simd::dispatch;
use fearless_simd::prelude::*;

use super::Axis;
use crate::Result;
use crate::cpu::Cpu;
use crate::cpu::pixels::gather;
use crate::cpu::simd::{lanes, load, load_partial, store, store_partial};
use crate::cpu::taps::{AxisTap, Tap, cubic_weights};

/// Output values that one task writes: some tens of microseconds of work.
const TASK_VALUES: usize = 1 << 16;

/// A task resizes three rows that its neighbour does too, so it should have many more.
const FEWEST_ROWS: usize = 32;

struct Resize<'a> {
    axes: [Axis; 2],
    /// For each vector of output rows, and of output columns.
    taps: [&'a [[Tap; 4]]; 2],
    input: &'a [f32],
}

pub fn resize(cpu: &Cpu, axes: [Axis; 2], input: &[f32], output: &mut [f32]) -> Result<()> {
    if output.is_empty() {
        return Ok(());
    }
    let (lanes, width) = (lanes(cpu.level), axes[1].output);
    let row_vectors = axes[0].output.div_ceil(lanes);
    let mut taps = cpu.scratch::<[Tap; 4]>(&[row_vectors + width.div_ceil(lanes)])?;
    let (rows, columns) = taps.split_at_mut(row_vectors);
    for (axis, taps) in axes.into_iter().zip([&mut *rows, &mut *columns]) {
        dispatch!(cpu.level, simd => locate(simd, axis, taps));
    }
    let resize = Resize { axes, taps: [rows, columns], input };
    let task_rows = (TASK_VALUES / width).max(FEWEST_ROWS);
    cpu.for_each_chunk(output, task_rows * width, |task, output| {
        let mut resized = cpu.scratch(&[4, width.next_multiple_of(lanes)])?;
        dispatch!(cpu.level, simd => resize.write_rows(simd, task * task_rows, &mut resized, output));
        Ok(())
    })
}

#[inline(always)]
fn locate<S: Simd>(simd: S, axis: Axis, taps: &mut [[Tap; 4]]) {
    let size = S::f32s::splat(simd, axis.input as f32);
    for (vector, taps) in taps.iter_mut().enumerate() {
        let position = S::f32s::from_fn(simd, |lane| (vector * S::f32s::LEN + lane) as f32);
        let coordinate = (position + axis.centre) * axis.step - axis.centre;
        let floor = coordinate.floor();
        let weights = cubic_weights::<S>(coordinate - floor);
        // The largest whole f32 below the size, even where f32 cannot count every pixel.
        let last = (axis.input as f32).next_down().floor();
        for (index, tap) in taps.iter_mut().enumerate() {
            AxisTap::<S>::new((floor + (index as f32 - 1.0)).max(0.0).min(last), size, weights[index])
                .write(tap);
        }
    }
}

impl Resize<'_> {
    /// Rows count across all planes. Input row `r` is kept in quarter `r % 4` of `resized`.
    #[inline(always)]
    fn write_rows<S: Simd>(&self, simd: S, first_row: usize, resized: &mut [f32], output: &mut [f32]) {
        let ([down, across], lanes, pitch) = (self.axes, S::f32s::LEN, resized.len() / 4);
        let mut kept = [usize::MAX; 4];
        let (mut plane, mut y) = (first_row / down.output, first_row % down.output);
        for start in (0..output.len()).step_by(across.output) {
            let (mut slots, mut weights) = ([0; 4], [0.0; 4]);
            for (index, tap) in self.taps[0][y / lanes].iter().enumerate() {
                let row = plane * down.input + (tap.pixels[y % lanes] as usize).min(down.input - 1);
                (slots[index], weights[index]) = (row % 4 * pitch, tap.weights[y % lanes]);
                if std::mem::replace(&mut kept[row % 4], row) != row {
                    self.resize_row(
                        simd,
                        &self.input[row * across.input..],
                        &mut resized[slots[index]..][..pitch],
                    );
                }
            }
            let rows = slots.map(|slot| &resized[slot..][..pitch]);
            for x in (0..pitch).step_by(lanes) {
                let mut sum = load(simd, &rows[0][x..]) * weights[0];
                for index in 1..4 {
                    sum = load(simd, &rows[index][x..]).mul_add(weights[index], sum);
                }
                // What spills past the row is overwritten by the next.
                store_partial::<S>(sum, &mut output[start + x..]);
            }
            (plane, y) = if y + 1 == down.output { (plane + 1, 0) } else { (plane, y + 1) };
        }
    }

    #[inline(always)]
    fn resize_row<S: Simd>(&self, simd: S, row: &[f32], resized: &mut [f32]) {
        let lanes = S::f32s::LEN;
        for (taps, resized) in self.taps[1].iter().zip(resized.chunks_exact_mut(lanes)) {
            let (first, last) = (taps[0].pixels[0], taps[3].pixels[lanes - 1]);
            let mut sum = S::f32s::splat(simd, 0.0);
            if first >= 0 && last - first < 2 * lanes as i32 {
                // Two vectors hold every pixel that is needed, and a shuffle is far cheaper than a gather.
                let near = row.get(first as usize..).unwrap_or_default();
                let (low, high) =
                    (load_partial(simd, near), load_partial(simd, near.get(lanes..).unwrap_or_default()));
                for tap in taps {
                    let lane = S::i32s::from_slice(simd, &tap.pixels[..lanes]) - first;
                    let bytes = (lane * 0x0404_0404 + 0x0302_0100).to_bytes();
                    sum = low.concat_swizzle_dyn(high, bytes).mul_add(load(simd, &tap.weights), sum);
                }
            } else {
                for tap in taps {
                    sum = gather(simd, row, &tap.pixels).mul_add(load(simd, &tap.weights), sum);
                }
            }
            store::<S>(sum, resized);
        }
    }
}
