//! The CUDA kernel of examples/own-op, with its launch. test_own_op.py covers the rest of that crate.

#[path = "../../examples/own-op/src/cuda.rs"]
mod cuda;

use rustops::Result;
use rustops::cpu::Cpu;
use rustops::cuda::Gpu;
use rustops::ops::standalone::Case;
use rustops::ops::{Call, Declaration, Dim, Op, Port, Shapes};
use rustops::tensor::HostTensor;

use crate::common::{simulator, stream};

/// Stands in for what the example's build writes. The simulator reads only a fatbin's first word.
mod kernels {
    use rustops::cuda::{Fatbin, Kernel};
    pub static SOFT_SHRINK: Kernel = Kernel::new("soft_shrink", &Fatbin(0xba55_ed50_u32.to_le_bytes()));
}

const PORTS: &[Port] = &[Port::main("x")];

struct Launch;

impl Op for Launch {
    fn output_shapes(&self, inputs: &Shapes) -> Vec<Option<Vec<Dim>>> {
        vec![Some(vec![inputs.dim(0, 0)])]
    }

    fn run_cpu(&self, _: &Call<Cpu>) -> Result<()> {
        unreachable!("only the GPU is asked")
    }

    fn run_cuda(&self, call: &Call<Gpu>) -> Result<()> {
        cuda::shrink(call, 2.0)
    }
}

#[test]
fn on_the_simulator_a_kernel_from_another_crate_runs() {
    simulator().add_kernels(simulator::root().join("examples/own-op/src/kernels.cu"));
    let declaration =
        Declaration { inputs: PORTS, outputs: PORTS, ..Declaration::new("Own", |_| Ok(Box::new(Launch))) };
    let case = Case::default().input(HostTensor::new(&[300], &[-5f32, -2.0, 0.5, 2.25, 7.0].repeat(60)));
    for case in [case.to_half(), case] {
        let outputs = case.run_cuda(&declaration, &Launch, &stream()).unwrap();
        assert_eq!(outputs[0].to_f64(), [-3.0, 0.0, 0.0, 0.25, 5.0].repeat(60));
    }
}
