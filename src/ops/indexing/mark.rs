//! The marker at which mmdeploy may cut a graph. It returns its input.

use super::{BYTES_PER_TASK, PLAIN_TYPES};
use crate::Result;
use crate::cpu::Cpu;
use crate::ops::{Call, Declaration, Dim, Op, Port, Shapes};

pub const MARK: Declaration = Declaration {
    any_domain: false,
    types: PLAIN_TYPES,
    inputs: &[Port::main("input")],
    outputs: &[Port::main("output")],
    ..Declaration::new("Mark", |_| Ok(Box::new(Mark)))
};

struct Mark;

impl Op for Mark {
    fn output_shapes(&self, inputs: &Shapes) -> Vec<Option<Vec<Dim>>> {
        vec![inputs.of(0).map(<[Dim]>::to_vec)]
    }

    fn run_cpu(&self, call: &Call<Cpu>) -> Result<()> {
        let input = call.input(0)?.bytes(&call.device);
        call.device.for_each_chunk(call.output_bytes(0, None)?, BYTES_PER_TASK, |task, output| {
            output.copy_from_slice(&input[task * BYTES_PER_TASK..][..output.len()]);
            Ok(())
        })
    }
}
