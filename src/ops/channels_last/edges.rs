//! The Transpose between ONNX's layout and ours.

use super::{INPUT, ONE_INPUT, declare_for_cpu, dims_of};
use crate::Result;
use crate::cpu::Cpu;
use crate::cpu::transpose::transpose_each;
use crate::ops::{Call, Declaration, Dim, Op, Shapes};

/// Moves the channels to the last axis, or with `last` = 0 back to the second.
pub const MOVE: Declaration = declare_for_cpu("MoveChannels", ONE_INPUT, |attributes| {
    Ok(Box::new(MoveChannels { to_last: attributes.flag("last", true)? }))
});

struct MoveChannels {
    to_last: bool,
}

impl Op for MoveChannels {
    fn output_shapes(&self, inputs: &Shapes) -> Vec<Option<Vec<Dim>>> {
        let (dims, order) = (dims_of(inputs, INPUT), if self.to_last { [0, 2, 3, 1] } else { [0, 3, 1, 2] });
        vec![Some(order.map(|axis| dims[axis]).into())]
    }

    fn run_cpu(&self, call: &Call<Cpu>) -> Result<()> {
        let ([_, second, third, last], input) = (call.dims(INPUT)?, call.floats(INPUT)?);
        let matrix = if self.to_last { [second, third * last] } else { [second * third, last] };
        call.fill_floats(0, None, |output| transpose_each(&call.device, &input, matrix, output))
    }
}
