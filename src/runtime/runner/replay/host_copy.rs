//! Our kernel for the nodes with which ORT brings a value from the CPU to the GPU, such as a computed size.
//!
//! ORT's own would leave a graph with the address of host memory that the rest of the run then reuses.

use std::sync::OnceLock;

use ort::sys::OrtSessionOptions;

use crate::cpu::Cpu;
use crate::cuda::Gpu;
use crate::ops::standalone::Case;
use crate::ops::{Call, Declaration, Dim, Op, Port, Shapes};
use crate::runtime::adapter::{Domain, Entry};
use crate::tensor::DType::{self, *};
use crate::tensor::HostTensor;
use crate::{Error, Result};

const NUMBERS: &[DType] = &[F32, U8, I8, U16, I16, I32, I64, Bool, F16, F64, U32, U64, BF16];

static FROM_HOST: Declaration = Declaration {
    types: NUMBERS,
    inputs: &[Port::main("input")],
    outputs: &[Port::main("output")],
    host_inputs: &[0],
    cuda_example: Some(|rng| Case::default().input(HostTensor::random(&[3], -1.0..1.0, rng))),
    ..Declaration::private("MemcpyFromHost", |_| Ok(Box::new(FromHost)))
};

struct FromHost;

impl Op for FromHost {
    fn output_shapes(&self, inputs: &Shapes) -> Vec<Option<Vec<Dim>>> {
        vec![inputs.of(0).map(<[Dim]>::to_vec)]
    }

    fn run_cpu(&self, _: &Call<Cpu>) -> Result<()> {
        Err(Error::internal("it runs only on a GPU"))
    }

    fn run_cuda(&self, call: &Call<Gpu>) -> Result<()> {
        // SAFETY: the output has the input's type and shape.
        unsafe { call.device.write(call.output(0, None)?, call.host_input(0)?.bytes()) }
    }
}

/// ORT prefers a session's own kernels to its providers'.
///
/// # Safety
/// `session` is live, and not in use elsewhere.
pub unsafe fn replace_host_copies(session: *mut OrtSessionOptions) -> Result<()> {
    static DOMAIN: OnceLock<Result<Domain>> = OnceLock::new();
    let entry = Entry { name: FROM_HOST.name, declaration: &FROM_HOST, infers_shapes: false };
    let domain = DOMAIN.get_or_init(|| Domain::new("", [entry])).as_ref().map_err(Error::clone)?;
    // SAFETY: as the caller promises.
    unsafe { domain.add_to(session) }
}
