//! MatMul or Gemm by a constant over the last axis, which is a pointwise convolution of any rank.

use super::convolution::{Filter, Source};
use super::finish::Finish;
use super::{INPUT, declare_for_cpu};
use crate::cpu::Cpu;
use crate::cpu::matmul::Precision;
use crate::ops::slices::rows_of;
use crate::ops::weight::{Weight, precision};
use crate::ops::window::Axis;
use crate::ops::{Call, Constants, Declaration, Dim, Op, Port, Shapes};
use crate::{Result, bail, ensure};

/// The weight has a row for each output.
pub const LINEAR: Declaration = declare_for_cpu(
    "Linear",
    &[Port::main("input"), Port::main("weight"), Port::main("bias"), Port::main("residual").optional()],
    |attributes| {
        let (weight, finish) = (Weight::parse(attributes, WEIGHT)?, Finish::parse(attributes, RESIDUAL)?);
        Ok(Box::new(Linear { weight, precision: precision(attributes)?, finish }))
    },
);

const WEIGHT: usize = 1;
const RESIDUAL: usize = 3;

struct Linear {
    weight: Weight,
    precision: Precision,
    finish: Finish,
}

fn filter(weight: &[usize], precision: Precision) -> Result<Filter> {
    let &[outputs @ 1..=usize::MAX, inputs @ 1..=usize::MAX] = weight else {
        bail!("weight {weight:?} must be a matrix that is not empty");
    };
    Ok(Filter { groups: 1, inputs, outputs, kernel: [1, 1], axes: [Axis::even(1, 0, 1); 2], precision })
}

impl Op for Linear {
    fn output_shapes(&self, inputs: &Shapes) -> Vec<Option<Vec<Dim>>> {
        let sums = inputs.of(INPUT).and_then(<[Dim]>::split_last);
        let sums = sums.map(|(_, outer)| [outer, &[self.weight.dim(inputs, 0)]].concat());
        vec![sums.and_then(|sums| self.finish.output_dims(inputs, sums))]
    }

    fn prepare(&mut self, constants: &mut Constants) -> Result<()> {
        self.weight = self.weight.prepared(constants, |shape| filter(shape, self.precision))?;
        Ok(())
    }

    fn run_cpu(&self, call: &Call<Cpu>) -> Result<()> {
        let (filter, shape) = (filter(self.weight.shape(call)?, self.precision)?, call.input(INPUT)?.shape());
        ensure!(
            shape.last() == Some(&filter.inputs),
            "{} must end in {} channels",
            call.describe(INPUT),
            filter.inputs
        );
        let (input, weight) = (call.floats(INPUT)?, self.weight.packed(call, &filter)?);
        let parts = [rows_of(&input, shape, 0..filter.inputs)];
        let source = Source { parts: &parts, images: 1, size: [1, parts[0].shape()[0]] };
        self.finish.run(call, &[&shape[..shape.len() - 1], &[filter.outputs]].concat(), |epilogue, output| {
            filter.convolve(&call.device, (source, &weight), source.size, epilogue, output)
        })
    }
}
