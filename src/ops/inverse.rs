//! The inverses of a batch of matrices, by Gauss-Jordan elimination with partial pivoting.

use fearless_simd::dispatch;
use fearless_simd::prelude::*;

use super::standalone::Case;
use super::{Call, Declaration, Dim, Op, Port, Shapes};
use crate::cpu::Cpu;
use crate::cpu::rows::{Rows, RowsMut};
use crate::cpu::simd::{MAX_LANES, lanes, load, store};
use crate::cpu::transpose::transpose_block;
use crate::cuda::{BLOCK, Floats, Gpu, Grid, Pointer, twin};
use crate::tensor::HostTensor;
use crate::{Result, bail};

pub const OPS: &[Declaration] = &[Declaration {
    inputs: &[Port::main("input")],
    outputs: &[Port::main("output")],
    cuda_example: Some(|rng| {
        let mut matrices = HostTensor::random(&[3, 4, 4], -1.0..1.0, rng);
        // The largest values are off the diagonal, so that rows are swapped.
        for (row, values) in matrices.values_mut::<f32>().chunks_mut(4).enumerate() {
            values[(row + 1) % 4] += 5.0;
        }
        Case::default().input(matrices)
    }),
    ..Declaration::new("InverseTRT", |_| Ok(Box::new(Inverse)))
}];

/// The work for each value grows with the side. Models invert poses, of side 3 or 4.
const MOST_SIDE: usize = 512;
/// Up to here a row would leave a vector half empty, so each lane takes a matrix of its own.
const MOST_SMALL_SIDE: usize = 8;
/// Some tens of microseconds of work.
const TASK_MULTIPLICATIONS: usize = 1 << 16;

twin! {
    "inverse.cu": Inversion;
    struct Inversion {
        input: Floats,
        output: Floats,
        rows: Pointer<f32>,
        side: i32,
    }
}

struct Inverse;

fn side<Device>(call: &Call<Device>) -> Result<usize> {
    match *call.input(0)?.shape() {
        [.., rows, columns] if rows != columns => {
            bail!("{} must be square in its last two axes", call.describe(0))
        }
        [.., _, side @ ..=MOST_SIDE] => Ok(side),
        [.., _, _] => bail!("{} is over the limit of {MOST_SIDE} rows", call.describe(0)),
        _ => bail!("{} must have at least 2 axes", call.describe(0)),
    }
}

/// Works on `rows`, each of which has whole vectors for a row of the matrix and then one of the identity.
#[inline(always)]
fn invert<S: Simd>(simd: S, side: usize, matrix: &[f32], rows: &mut [f32], inverse: &mut [f32]) {
    let (lanes, len) = (S::f32s::LEN, rows.len() / (side + 1));
    rows.fill(0.0);
    let (pivot_row, rows) = rows.split_at_mut(len);
    for (index, (row, given)) in rows.chunks_exact_mut(len).zip(matrix.chunks_exact(side)).enumerate() {
        row[..side].copy_from_slice(given);
        row[side + index] = 1.0;
    }
    for step in 0..side {
        let size = |row: usize| rows[row * len + step].abs();
        let best = (step + 1..side).fold(step, |best, row| if size(row) > size(best) { row } else { best });
        // The columns before this step's are never read again.
        let (pivot, first) = (rows[best * len + step], step / lanes * lanes);
        for column in (first..len).step_by(lanes) {
            store::<S>(load(simd, &rows[best * len + column..]) / pivot, &mut pivot_row[column..]);
            store::<S>(load(simd, &rows[step * len + column..]), &mut rows[best * len + column..]);
        }
        for (index, row) in rows.chunks_exact_mut(len).enumerate() {
            let factor = -row[step];
            for (values, pivots) in
                row[first..].chunks_exact_mut(lanes).zip(pivot_row[first..].chunks_exact(lanes))
            {
                let pivots = load(simd, pivots);
                store::<S>(
                    if index == step { pivots } else { pivots.mul_add(factor, load(simd, values)) },
                    values,
                );
            }
        }
    }
    for (row, inverse) in rows.chunks_exact(len).zip(inverse.chunks_exact_mut(side)) {
        inverse.copy_from_slice(&row[side..2 * side]);
    }
}

/// A few matrices, of which each has a lane.
#[inline(always)]
fn invert_small<S: Simd>(simd: S, side: usize, matrices: &[f32], inverses: &mut [f32]) {
    let (area, zero) = (side * side, S::f32s::splat(simd, 0.0));
    let mut staged = [[0.0; MAX_LANES]; MOST_SMALL_SIDE * MOST_SMALL_SIDE];
    let mut rows = [[zero; 2 * MOST_SMALL_SIDE]; MOST_SMALL_SIDE];
    let (rows, task_len) = (&mut rows[..side], area * S::f32s::LEN);
    for (matrices, inverses) in matrices.chunks(task_len).zip(inverses.chunks_mut(task_len)) {
        let shape = [area, inverses.len() / area];
        let target = &mut RowsMut::new(staged.as_flattened_mut(), shape, MAX_LANES);
        transpose_block(simd.level(), Rows::dense(matrices, area), target);
        for (index, row) in rows.iter_mut().enumerate() {
            for column in 0..side {
                row[column] = load(simd, &staged[index * side + column]);
                row[side + column] = S::f32s::splat(simd, f32::from(column == index));
            }
        }
        for step in 0..side {
            let (above, rest) = rows.split_at_mut(step);
            let Some((pivots, below)) = rest.split_first_mut() else { break };
            let pivots = &mut pivots[step..2 * side];
            for row in &mut *below {
                let is_better = row[step].abs().simd_gt(pivots[0].abs());
                for (own, other) in pivots.iter_mut().zip(&mut row[step..]) {
                    (*own, *other) = (is_better.select(*other, *own), is_better.select(*own, *other));
                }
            }
            let pivot = pivots[0];
            for value in &mut *pivots {
                *value /= pivot;
            }
            for row in above.iter_mut().chain(below) {
                let factor = -row[step];
                for (value, pivot) in row[step..].iter_mut().zip(&*pivots) {
                    *value = pivot.mul_add(factor, *value);
                }
            }
        }
        for (row, staged) in rows.iter().zip(staged.chunks_mut(side)) {
            for (&value, staged) in row[side..].iter().zip(staged) {
                store::<S>(value, staged);
            }
        }
        let source = Rows::new(staged.as_flattened(), shape, MAX_LANES);
        transpose_block(simd.level(), source, &mut RowsMut::dense(inverses, area));
    }
}

impl Op for Inverse {
    fn output_shapes(&self, inputs: &Shapes) -> Vec<Option<Vec<Dim>>> {
        vec![inputs.of(0).map(<[Dim]>::to_vec)]
    }

    fn batched_inputs(&self, inputs: &Shapes) -> &'static [usize] {
        if inputs.of(0).is_some_and(|dims| dims.len() > 2) { &[0] } else { &[] }
    }

    fn run_cpu(&self, call: &Call<Cpu>) -> Result<()> {
        let (cpu, side, input) = (&call.device, side(call)?.max(1), call.floats(0)?);
        let (area, input) = (side * side, &*input);
        let task_len = TASK_MULTIPLICATIONS.div_ceil(area * side) * area;
        call.fill_floats(0, None, |output| {
            cpu.for_each_chunk(output, task_len, |task, output| {
                let input = &input[task * task_len..][..output.len()];
                if side <= MOST_SMALL_SIDE {
                    dispatch!(cpu.level, simd => invert_small(simd, side, input, output));
                    return Ok(());
                }
                let mut rows = cpu.scratch(&[side + 1, (2 * side).next_multiple_of(lanes(cpu.level))])?;
                for (matrix, inverse) in input.chunks(area).zip(output.chunks_mut(area)) {
                    dispatch!(cpu.level, simd => invert(simd, side, matrix, &mut rows, inverse));
                }
                Ok(())
            })
        })
    }

    fn run_cuda(&self, call: &Call<Gpu>) -> Result<()> {
        const WARP: usize = 32;
        let (side, len) = (side(call)?.max(1), call.input(0)?.len());
        let inversion = Inversion {
            input: call.floats(0)?,
            output: call.output_floats(0, None)?,
            rows: call.device.workspace(&[len, 2])?,
            side: side as i32,
        };
        let threads = (2 * side * side).next_multiple_of(WARP).min(BLOCK);
        // SAFETY: there is a block for each matrix, and twice its values of workspace.
        unsafe {
            call.device.launch("inverse_matrices", Grid { blocks: len / (side * side), threads }, &inversion)
        }
    }
}
