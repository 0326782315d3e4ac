//! The steps of an LSTM, once a matrix product has applied the input's weights and the biases to all of them.

use fearless_simd::dispatch;
use fearless_simd::prelude::*;

use super::channels_last::convolution::Filter;
use super::weight::{Weight, precision};
use super::window::Axis;
use super::{Attributes, Call, Constants, Declaration, Dim, Op, Port, Shapes};
use crate::cpu::math::sigmoid;
use crate::cpu::matmul::{Left, Packed, Precision, multiply};
use crate::cpu::rows::{Rows, RowsMut};
use crate::cpu::simd::{load_partial, store_partial};
use crate::cpu::{Cpu, SharedSlice};
use crate::tensor::DType;
use crate::{Result, bail};

const GATES: usize = 0;
const RECURRENCE: usize = 1;
const INITIAL: [usize; 2] = [2, 3];

/// `gates` is [steps, batch, directions * 4 * hidden]. The other ports and `direction` are as ONNX's LSTM has them.
pub const PRIVATE: &[Declaration] = &[Declaration {
    types: &[DType::F32],
    inputs: &[
        Port::main("gates"),
        Port::main("recurrence"),
        Port::fixed("initial_h", DType::F32).optional(),
        Port::fixed("initial_c", DType::F32).optional(),
    ],
    outputs: &[Port::main("sequence"), Port::main("last_h"), Port::main("last_c")],
    ..Declaration::private("LstmSteps", Lstm::build)
}];

struct Lstm {
    /// For each direction.
    runs_backwards: &'static [bool],
    recurrence: Weight,
    precision: Precision,
}

impl Lstm {
    fn build(attributes: &Attributes) -> Result<Box<dyn Op>> {
        let runs_backwards: &[_] = match attributes.text("direction", Some("forward"))?.as_str() {
            "forward" => &[false],
            "reverse" => &[true],
            "bidirectional" => &[false, true],
            other => bail!("attribute 'direction' cannot be '{other}'"),
        };
        let (recurrence, precision) = (Weight::parse(attributes, RECURRENCE)?, precision(attributes)?);
        Ok(Box::new(Self { runs_backwards, recurrence, precision }))
    }

    /// A group for each direction.
    fn filter(&self, shape: &[usize]) -> Result<Filter> {
        let (groups, axes) = (self.runs_backwards.len(), [Axis::even(1, 0, 1); 2]);
        match *shape {
            [own, outputs, inputs @ 1..=usize::MAX]
                if own == groups && inputs.checked_mul(4) == Some(outputs) =>
            {
                Ok(Filter { groups, inputs, outputs, kernel: [1, 1], axes, precision: self.precision })
            }
            _ => bail!("recurrence {shape:?} must be [{groups}, 4 * hidden, hidden]"),
        }
    }
}

impl Op for Lstm {
    fn output_shapes(&self, inputs: &Shapes) -> Vec<Option<Vec<Dim>>> {
        let state =
            [Dim::Fixed(self.runs_backwards.len()), inputs.dim(GATES, 1), self.recurrence.dim(inputs, 2)];
        vec![Some([&[inputs.dim(GATES, 0)], &state[..]].concat()), Some(state.into()), Some(state.into())]
    }

    fn prepare(&mut self, constants: &mut Constants) -> Result<()> {
        self.recurrence = self.recurrence.prepared(constants, |shape| self.filter(shape))?;
        Ok(())
    }

    fn run_cpu(&self, call: &Call<Cpu>) -> Result<()> {
        let (cpu, filter) = (&call.device, self.filter(self.recurrence.shape(call)?)?);
        let ([steps, batch, _], directions, hidden) = (call.dims(GATES)?, filter.groups, filter.inputs);
        call.expect_shape(GATES, &[steps, batch, directions * 4 * hidden], RECURRENCE)?;
        let state = |output: usize, input| -> Result<_> {
            let state = call.output::<f32>(output, None)?;
            if call.optional(input).is_some() {
                call.expect_shape(input, &[directions, batch, hidden], GATES)?;
                state.copy_from_slice(&call.floats(input)?);
            } else {
                state.fill(0.0);
            }
            Ok(SharedSlice::new(state))
        };
        let (states, sequence) =
            ([state(1, INITIAL[0])?, state(2, INITIAL[1])?], SharedSlice::new(call.output(0, None)?));
        if batch == 0 {
            return Ok(());
        }
        let (gates, words) = (call.floats(GATES)?, self.recurrence.packed(call, &filter)?);
        let gates = Rows::dense(&gates, directions * 4 * hidden);
        let recurrence = Packed { packing: filter.packing(cpu.level), words: &words };
        // A task takes some rows of one direction through every step, so that no thread waits for another.
        let share = batch.div_ceil(cpu.threads.div_ceil(directions));
        cpu.for_each(batch.div_ceil(share) * directions, |task| {
            let (direction, first) = (task % directions, task / directions * share);
            let (rows, own) = (first..batch.min(first + share), 4 * hidden * direction..4 * hidden * (direction + 1));
            let place = |matrix: usize| (matrix * batch + rows.start) * hidden..(matrix * batch + rows.end) * hidden;
            // SAFETY: no other task has these rows of this direction.
            let [outputs, cells] = states.each_ref().map(|state| unsafe { state.part(place(direction)) });
            let mut sums = cpu.scratch(&[rows.len(), 4 * hidden])?;
            for turn in 0..steps {
                let step = if self.runs_backwards[direction] { steps - 1 - turn } else { turn };
                let given = gates.rows(step * batch + rows.start..step * batch + rows.end).columns(own.clone());
                let last = Left::Stored(Rows::dense(outputs, hidden));
                multiply(cpu, last, recurrence.group(direction), &mut RowsMut::dense(&mut sums, 4 * hidden))?;
                dispatch!(cpu.level, simd => {
                    let states = outputs.chunks_exact_mut(hidden).zip(cells.chunks_exact_mut(hidden));
                    for (row, (sums, (output, cell))) in sums.chunks_exact_mut(4 * hidden).zip(states).enumerate() {
                        sums.iter_mut().zip(given.row(row)).for_each(|(sum, given)| *sum += given);
                        advance(simd, sums, output, cell);
                    }
                });
                // SAFETY: as above.
                unsafe { sequence.part(place(step * directions + direction)) }.copy_from_slice(outputs);
            }
            Ok(())
        })
    }
}

/// `sums` holds the input, output and forget gates, and then the candidates for the cells.
#[inline(always)]
fn advance<S: Simd>(simd: S, sums: &[f32], outputs: &mut [f32], cells: &mut [f32]) {
    let hidden = cells.len();
    for at in (0..hidden).step_by(S::f32s::LEN) {
        let admits = sigmoid(simd, load_partial(simd, &sums[at..]));
        let shows = sigmoid(simd, load_partial(simd, &sums[hidden + at..]));
        let keeps = sigmoid(simd, load_partial(simd, &sums[2 * hidden + at..]));
        let candidate = tanh(simd, load_partial(simd, &sums[3 * hidden + at..]));
        let cell = keeps.mul_add(load_partial(simd, &cells[at..]), admits * candidate);
        store_partial::<S>(cell, &mut cells[at..]);
        store_partial::<S>(shows * tanh(simd, cell), &mut outputs[at..]);
    }
}

#[inline(always)]
fn tanh<S: Simd>(simd: S, x: S::f32s) -> S::f32s {
    sigmoid(simd, x * 2.0).mul_add(2.0, -1.0)
}
