//! The marker at which mmdeploy may cut a graph. It returns its input.

use super::{BYTES_PER_TASK, PLAIN_TYPES};
use crate::Result;
use crate::cpu::Cpu;
use crate::cuda::Gpu;
use crate::ops::standalone::Case;
use crate::ops::{Call, Declaration, Dim, Op, Port, Shapes};
use crate::tensor::HostTensor;

pub const MARK: Declaration = Declaration {
    any_domain: false,
    types: PLAIN_TYPES,
    inputs: &[Port::main("input")],
    outputs: &[Port::main("output")],
    cuda_example: Some(|rng| Case::default().input(HostTensor::random(&[3, 5], -1.0..1.0, rng))),
    ..Declaration::new("Mark", |_| Ok(Box::new(Mark)))
};

struct Mark;

impl Op for Mark {
    fn output_shapes(&self, inputs: &Shapes) -> Vec<Option<Vec<Dim>>> {
        vec![inputs.of(0).map(<[Dim]>::to_vec)]
    }

    fn batched_inputs(&self, _: &Shapes) -> &'static [usize] {
        &[0]
    }

    fn run_cpu(&self, call: &Call<Cpu>) -> Result<()> {
        let input = call.input(0)?.bytes(&call.device);
        call.device.for_each_chunk(call.output_bytes(0, None)?, BYTES_PER_TASK, |task, output| {
            output.copy_from_slice(&input[task * BYTES_PER_TASK..][..output.len()]);
            Ok(())
        })
    }

    fn run_cuda(&self, call: &Call<Gpu>) -> Result<()> {
        let bytes = call.input(0)?.len() * call.input(0)?.dtype().size();
        // SAFETY: the output has the input's type and shape.
        unsafe { call.device.copy(call.output::<u8>(0, None)?, call.pointer(0)?, bytes) }
    }
}
