//! An op library with one op, `example::SoftShrink`, which moves each value towards 0 by a threshold.

// A CUDA kernel that nothing launches is a mistake.
#![deny(dead_code)]

#[cfg(cuda)]
mod cuda;
#[cfg(cuda)]
mod kernels {
    use rustops::cuda::{Fatbin, Kernel};
    include!(concat!(env!("OUT_DIR"), "/kernels.rs"));
}

use rustops::cpu::Cpu;
use rustops::ops::{Attributes, Call, Declaration, Dim, Op, Port, Shapes};
use rustops::{Result, ensure};

/// Enough work to be worth handing to another thread.
const VALUES_PER_TASK: usize = 1 << 16;

static SOFT_SHRINK: Declaration = Declaration {
    domains: &["example"],
    inputs: &[Port::main("input")],
    outputs: &[Port::main("output")],
    #[cfg(cuda)]
    cuda_example: Some(|rng| {
        let input = rustops::tensor::HostTensor::random(&[3, 200], -2.0..2.0, rng);
        rustops::ops::standalone::Case::default().input(input)
    }),
    ..Declaration::new("SoftShrink", SoftShrink::build)
};

rustops::export_ops!([&SOFT_SHRINK]);

struct SoftShrink {
    threshold: f32,
}

impl SoftShrink {
    fn build(attributes: &Attributes) -> Result<Box<dyn Op>> {
        let threshold = attributes.float("threshold", Some(0.5))?;
        ensure!(threshold >= 0.0, "attribute 'threshold' must be 0 or more, not {threshold}");
        Ok(Box::new(Self { threshold }))
    }
}

impl Op for SoftShrink {
    fn output_shapes(&self, inputs: &Shapes) -> Vec<Option<Vec<Dim>>> {
        vec![inputs.of(0).map(<[Dim]>::to_vec)]
    }

    fn run_cpu(&self, call: &Call<Cpu>) -> Result<()> {
        let (input, threshold) = (call.floats(0)?, self.threshold);
        let input = &*input;
        call.fill_floats(0, None, |output| {
            call.device.for_each_chunk(output, VALUES_PER_TASK, |task, output| {
                for (y, x) in output.iter_mut().zip(&input[task * VALUES_PER_TASK..]) {
                    *y = x - x.clamp(-threshold, threshold);
                }
                Ok(())
            })
        })
    }

    #[cfg(cuda)]
    fn run_cuda(&self, call: &Call<rustops::cuda::Gpu>) -> Result<()> {
        cuda::shrink(call, self.threshold)
    }
}
