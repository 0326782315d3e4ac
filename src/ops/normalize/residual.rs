//! LayerNorm over the last axis, with the Add before it folded in. Only our own rewriting writes these nodes.

use super::{BIAS, INPUT, Rows, SCALE, cpu, read_epsilon};
use crate::cpu::Cpu;
use crate::ops::{Call, Declaration, Dim, Op, Port, Shapes};
use crate::{Result, bail};

pub const PRIVATE: &[Declaration] = &[Declaration {
    inputs: &[
        Port::main("input"),
        Port::main("gamma"),
        Port::main("beta"),
        Port::main("residual").optional(),
    ],
    outputs: &[Port::main("output"), Port::main("sum").optional()],
    ..Declaration::private("AddLayerNorm", |attributes| {
        Ok(Box::new(AddLayerNorm { epsilon: read_epsilon(attributes)? }))
    })
}];

const RESIDUAL: usize = 3;
const SUM: usize = 1;

struct AddLayerNorm {
    epsilon: f32,
}

impl Op for AddLayerNorm {
    fn output_shapes(&self, inputs: &Shapes) -> Vec<Option<Vec<Dim>>> {
        vec![inputs.of(INPUT).map(<[Dim]>::to_vec); 2]
    }

    fn run_cpu(&self, call: &Call<Cpu>) -> Result<()> {
        let shape = call.input(INPUT)?.shape();
        let Some(&len) = shape.last() else { bail!("{} must have an axis", call.describe(INPUT)) };
        call.expect_shape(SCALE, &[len], INPUT)?;
        call.expect_shape(BIAS, &[len], INPUT)?;
        let read_residual =
            |_| call.expect_shape(RESIDUAL, shape, INPUT).and_then(|()| call.floats(RESIDUAL));
        let residual = call.optional(RESIDUAL).map(read_residual).transpose()?;
        let (input, scale, bias) = (call.floats(INPUT)?, call.floats(SCALE)?, call.floats(BIAS)?);
        let (rows, terms) =
            (Rows { len, epsilon: self.epsilon, channels: None }, (&*input, residual.as_deref()));
        call.fill_floats(0, None, |output| {
            let mut run = |sums: Option<&mut [f32]>| {
                cpu::normalize_sums(&call.device, rows, terms, [&scale, &bias], output, sums)
            };
            if call.wants_output(SUM) {
                call.fill_floats(SUM, None, |sums| run(Some(sums)))
            } else {
                run(None)
            }
        })
    }
}
