//! Bicubic resizing on the CPU: each input row is resized once, and an output row blends four of those.

use fearless_simd::dispatch;
use fearless_simd::prelude::*;

use super::Axis;
use crate::Result;
use crate::cpu::Cpu;
use crate::cpu::gather::{Gathers, LEAST_AREA};
use crate::cpu::simd::{lanes, load, store, store_partial};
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
    cpu.for_each_chunk(
        output,
        task_rows * width,
        |task, output| dispatch!(cpu.level, simd => resize.write_rows(simd, cpu, task * task_rows, output)),
    )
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
    fn write_rows<S: Simd>(&self, simd: S, cpu: &Cpu, first_row: usize, output: &mut [f32]) -> Result<()> {
        let ([down, across], lanes) = (self.axes, S::f32s::LEN);
        let pitch = across.output.next_multiple_of(lanes);
        let resized = &mut *cpu.scratch::<f32>(&[4, pitch])?;
        let mut gathers = Gathers::new(simd, cpu, 2 * pitch / lanes, across.input)?;
        for taps in self.taps[1] {
            gathers.push_taps(taps);
        }
        let mut kept = [usize::MAX; 4];
        let (mut plane, mut y) = (first_row / down.output, first_row % down.output);
        for start in (0..output.len()).step_by(across.output) {
            let (mut slots, mut weights) = ([0; 4], [0.0; 4]);
            for (index, tap) in self.taps[0][y / lanes].iter().enumerate() {
                let row = plane * down.input + (tap.pixels[y % lanes] as usize).min(down.input - 1);
                (slots[index], weights[index]) = (row % 4 * pitch, tap.weights[y % lanes]);
                if std::mem::replace(&mut kept[row % 4], row) != row {
                    let pixels = &self.input[row * across.input..];
                    // Pixels are read in pairs, even from a single column.
                    let doubled = [pixels[0]; LEAST_AREA];
                    let mut reader = gathers.read(if across.input < LEAST_AREA { &doubled } else { pixels });
                    for resized in resized[slots[index]..][..pitch].chunks_exact_mut(lanes) {
                        store::<S>(reader.sum(2), resized);
                    }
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
        Ok(())
    }
}
