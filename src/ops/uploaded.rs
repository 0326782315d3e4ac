//! Runs one node on a GPU, on tensors of our own, with no ONNX Runtime.

use std::cell::RefCell;

use super::standalone::Case;
use super::{Call, Declaration, Op, Outputs, Tensor};
use crate::Result;
use crate::cuda::{Buffer, Gpu, Stream};
use crate::tensor::{DType, HostTensor};

impl Case {
    /// As [`run_cpu`](Self::run_cpu), without TF32.
    pub fn run_cuda(
        &self,
        declaration: &Declaration,
        op: &dyn Op,
        stream: &Stream,
    ) -> Result<Vec<HostTensor>> {
        let uploaded = Uploaded::new(self, declaration, stream)?;
        let queued = uploaded.queue(op, false);
        stream.synchronize().and(queued)?;
        uploaded.download()
    }
}

/// A case whose tensors stay on a GPU from run to run.
pub struct Uploaded<'a> {
    case: &'a Case,
    declaration: &'a Declaration,
    stream: &'a Stream,
    /// `None` for an input that is absent, or that stays on the host.
    inputs: Vec<Option<Buffer>>,
    outputs: RefCell<Vec<Option<Output>>>,
}

struct Output {
    dtype: DType,
    shape: Vec<usize>,
    buffer: Buffer,
}

impl<'a> Uploaded<'a> {
    pub fn new(case: &'a Case, declaration: &'a Declaration, stream: &'a Stream) -> Result<Self> {
        let upload = |tensor: &HostTensor| {
            let buffer = Buffer::new(stream, tensor.bytes().len())?;
            // SAFETY: the sizes match, and the driver has read pageable memory by the time it returns.
            unsafe { stream.copy(buffer.address(), tensor.bytes().as_ptr(), buffer.len()) }.map(|()| buffer)
        };
        let inputs = case.inputs.iter().enumerate().map(|(index, input)| {
            input.as_ref().filter(|_| !declaration.host_inputs.contains(&index)).map(upload).transpose()
        });
        let outputs = RefCell::new(declaration.outputs.iter().map(|_| None).collect());
        Ok(Self { case, declaration, stream, inputs: inputs.collect::<Result<_>>()?, outputs })
    }

    /// Queues one run of `op`, which was built from the case.
    pub fn queue(&self, op: &dyn Op, allows_tf32: bool) -> Result<()> {
        let inputs = self.case.tensors().into_iter().zip(&self.inputs).map(|input| match input {
            (Some(tensor), Some(buffer)) => {
                // SAFETY: the buffer is a copy of the tensor.
                Some(unsafe { Tensor::new(tensor.dtype(), tensor.shape().to_vec(), buffer.address()) })
            }
            (tensor, _) => tensor,
        });
        // SAFETY: the stream is borrowed for longer.
        let mut gpu = unsafe { Gpu::new(self.stream.raw(), self.declaration.name) }?;
        gpu.allows_tf32 = allows_tf32;
        Call::new(gpu, self.declaration, op, inputs.collect(), self)?.run(op)
    }

    /// The outputs of the last run.
    pub fn download(&self) -> Result<Vec<HostTensor>> {
        let download = |Output { dtype, shape, buffer }: &Output| {
            let mut tensor = HostTensor::try_filled(*dtype, shape, 0)?;
            // SAFETY: the sizes match, and the copy ends before the tensor is used.
            unsafe { self.stream.copy(tensor.bytes_mut().as_mut_ptr(), buffer.address(), buffer.len()) }?;
            self.stream.synchronize().map(|()| tensor)
        };
        self.outputs.borrow().iter().flatten().map(download).collect()
    }
}

// SAFETY: each output has a buffer of its own, which only a later run replaces.
unsafe impl Outputs for Uploaded<'_> {
    fn is_wanted(&self, _: usize) -> bool {
        true
    }

    fn allocate(&self, index: usize, dtype: DType, shape: &[usize]) -> Result<*mut u8> {
        let slot = &mut self.outputs.borrow_mut()[index];
        if let Some(output) = slot.as_ref().filter(|output| output.dtype == dtype && output.shape == shape) {
            return Ok(output.buffer.address());
        }
        let buffer = Buffer::new(self.stream, shape.iter().product::<usize>() * dtype.size())?;
        Ok(slot.insert(Output { dtype, shape: shape.to_vec(), buffer }).buffer.address())
    }
}
