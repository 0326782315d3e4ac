//! Running extremes on the CPU. A minimum is found as the maximum of the negated values.

use fearless_simd::dispatch;
use fearless_simd::prelude::*;

use super::Scan;
use crate::Result;
use crate::cpu::simd::{load_partial, store_partial};
use crate::cpu::{Cpu, SharedSlice};

/// Enough work to be worth a thread's waking.
const VALUES_PER_TASK: usize = 1 << 15;

/// Vectors that are scanned down together, so that memory is read in long runs.
const STRIP: usize = 32;

/// The best values so far, and where they were.
#[derive(Clone, Copy)]
struct Leaders<S: Simd> {
    values: S::f32s,
    positions: S::i32s,
}

impl<S: Simd> Leaders<S> {
    /// Any value takes over from these.
    #[inline(always)]
    fn none(simd: S) -> Self {
        Self { values: S::f32s::splat(simd, f32::NEG_INFINITY), positions: S::i32s::splat(simd, 0) }
    }

    /// As in PyTorch, the later value wins a tie, and NaN wins always.
    #[inline(always)]
    fn then(self, later: Self) -> Self {
        let wins = later.values.simd_ge(self.values) | later.values.is_nan();
        Self {
            values: wins.select(later.values, self.values),
            positions: wins.select(later.positions, self.positions),
        }
    }

    /// One step of a scan across the lanes: each also takes in the lane `BY` before it.
    #[inline(always)]
    fn spread<const BY: usize>(self) -> Self {
        if BY >= S::f32s::LEN {
            return self;
        }
        let values = self.values.shift_elements_right::<BY>(f32::NEG_INFINITY);
        Self { values, positions: self.positions.shift_elements_right::<BY>(0) }.then(self)
    }
}

/// The input is slabs of `[len, columns]`, each scanned along its first axis. A backward scan has no indices.
pub fn scan(
    cpu: &Cpu,
    scan: Scan,
    [len, columns]: [usize; 2],
    input: &[f32],
    values: &mut [f32],
    indices: Option<&mut [i64]>,
) -> Result<()> {
    let slab = (len * columns).max(1);
    let task_len = VALUES_PER_TASK.next_multiple_of(slab);
    let indices = indices.map(SharedSlice::new);
    cpu.for_each_chunk(values, task_len, |task, values| {
        dispatch!(cpu.level, simd => for (index, values) in values.chunks_mut(slab).enumerate() {
            let start = task * task_len + index * slab;
            let input = &input[start..start + slab];
            // SAFETY: no other task has this slab.
            match (indices.as_ref().map(|indices| unsafe { indices.part(start..start + slab) }), columns) {
                (Some(indices), 1) => scan_across::<_, true>(simd, scan, input, values, indices),
                (None, 1) => scan_across::<_, false>(simd, scan, input, values, &mut []),
                (Some(indices), _) => scan_down::<_, true>(simd, scan, columns, input, values, indices),
                (None, _) => scan_down::<_, false>(simd, scan, columns, input, values, &mut []),
            }
        });
        Ok(())
    })
}

#[inline(always)]
fn sign(scan: Scan) -> f32 {
    if scan.is_minimum { -1.0 } else { 1.0 }
}

#[inline(always)]
fn scan_across<S: Simd, const INDEXED: bool>(
    simd: S,
    scan: Scan,
    input: &[f32],
    values: &mut [f32],
    indices: &mut [i64],
) {
    let (lanes, len) = (S::f32s::LEN, input.len());
    let lane_numbers = S::i32s::from_fn(simd, |lane| lane as i32);
    let mut carried = Leaders::none(simd);
    for step in 0..len.div_ceil(lanes) {
        let start = lanes * if scan.is_backward { len.div_ceil(lanes) - 1 - step } else { step };
        let mut own = load_partial(simd, &input[start..]) * sign(scan);
        if scan.is_backward {
            let is_inside = lane_numbers.simd_lt((len - start) as i32);
            own = is_inside.select(own, Leaders::none(simd).values).reverse();
        }
        let own = Leaders::<S> { values: own, positions: lane_numbers + start as i32 };
        let leaders = carried.then(own.spread::<1>().spread::<2>().spread::<4>().spread::<8>());
        let found = if scan.is_backward { leaders.values.reverse() } else { leaders.values };
        store_partial::<S>(found * sign(scan), &mut values[start..]);
        carried.values = S::f32s::splat(simd, leaders.values[lanes - 1]);
        if INDEXED {
            store_positions::<S>(leaders.positions, &mut indices[start..]);
            carried.positions = S::i32s::splat(simd, leaders.positions[lanes - 1]);
        }
    }
}

#[inline(always)]
fn scan_down<S: Simd, const INDEXED: bool>(
    simd: S,
    scan: Scan,
    columns: usize,
    input: &[f32],
    values: &mut [f32],
    indices: &mut [i64],
) {
    let (lanes, len) = (S::f32s::LEN, input.len() / columns);
    for first in (0..columns).step_by(STRIP * lanes) {
        let mut strip = [Leaders::none(simd); STRIP];
        for step in 0..len {
            let row = if scan.is_backward { len - 1 - step } else { step };
            let (positions, end) = (S::i32s::splat(simd, row as i32), (row + 1) * columns);
            for (leaders, start) in strip.iter_mut().zip((row * columns + first..end).step_by(lanes)) {
                let own = Leaders { values: load_partial(simd, &input[start..]) * sign(scan), positions };
                let best = leaders.then(own);
                leaders.values = best.values;
                store_partial::<S>(best.values * sign(scan), &mut values[start..end]);
                if INDEXED {
                    leaders.positions = best.positions;
                    store_positions::<S>(best.positions, &mut indices[start..end]);
                }
            }
        }
    }
}

/// Drops the lanes that `indices` is too short for.
#[inline(always)]
fn store_positions<S: Simd>(positions: S::i32s, indices: &mut [i64]) {
    if let Some(indices) = indices.get_mut(..S::i32s::LEN) {
        let ((low, high), (first, second)) = (positions.widen(), indices.split_at_mut(S::i64s::LEN));
        low.store_slice(first);
        high.store_slice(second);
    } else {
        indices.iter_mut().zip(positions.as_slice()).for_each(|(index, &position)| *index = position.into());
    }
}
