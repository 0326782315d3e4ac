//! Runs one node on a GPU, on tensors of our own, with no ONNX Runtime.

use std::cell::RefCell;

use super::Case;
use crate::Result;
use crate::cuda::{Buffer, Gpu, Stream};
use crate::ops::{Call, Constants, Declaration, Device, Op, Outputs, Tensor};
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
    /// `None` for an input that is absent, or that stays on the host.
    inputs: Vec<Option<Buffer>>,
    outputs: GpuOutputs<'a>,
}

struct GpuOutputs<'a> {
    stream: &'a Stream,
    slots: RefCell<Vec<Option<Output>>>,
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
        let outputs =
            GpuOutputs { stream, slots: RefCell::new(declaration.outputs.iter().map(|_| None).collect()) };
        Ok(Self { case, declaration, inputs: inputs.collect::<Result<_>>()?, outputs })
    }

    /// Prepares `op`, which was built from the case, as if every input were a constant.
    pub fn prepare(&self, op: &mut dyn Op) -> Result<()> {
        let (gpu, inputs) = (self.gpu()?, self.tensors());
        let main = self.declaration.main_input().and_then(|input| inputs.get(input)?.as_ref());
        let device = Device::Cuda { gpu: &gpu, main: main.map_or(DType::F32, Tensor::dtype) };
        op.prepare(&mut Constants::new(device, &inputs))
    }

    /// Queues one run of `op`, which was built from the case.
    pub fn queue(&self, op: &dyn Op, allows_tf32: bool) -> Result<()> {
        let mut gpu = self.gpu()?;
        gpu.allows_tf32 = allows_tf32;
        Call::new(gpu, self.declaration, op, self.tensors(), &self.outputs)?.run(op)
    }

    fn gpu(&self) -> Result<Gpu<'a>> {
        // SAFETY: the stream is borrowed for as long.
        unsafe { Gpu::new(self.outputs.stream.raw(), self.declaration.name) }
    }

    fn tensors(&self) -> Vec<Option<Tensor<'_>>> {
        let inputs = self.case.tensors().into_iter().zip(&self.inputs).map(|input| match input {
            (Some(tensor), Some(buffer)) => {
                // SAFETY: the buffer is a copy of the tensor, on the stream's GPU.
                Some(unsafe {
                    Tensor::new(tensor.dtype(), tensor.shape().to_vec(), buffer.address()).on_gpu()
                })
            }
            (tensor, _) => tensor,
        });
        inputs.collect()
    }

    /// The outputs of the last run.
    pub fn download(&self) -> Result<Vec<HostTensor>> {
        let stream = self.outputs.stream;
        let download = |Output { dtype, shape, buffer }: &Output| {
            let mut tensor = HostTensor::try_filled(*dtype, shape, 0)?;
            // SAFETY: the sizes match, and the copy ends before the tensor is used.
            unsafe { stream.copy(tensor.bytes_mut().as_mut_ptr(), buffer.address(), buffer.len()) }?;
            stream.synchronize().map(|()| tensor)
        };
        self.outputs.slots.borrow().iter().flatten().map(download).collect()
    }
}

// SAFETY: each output has a buffer of its own, which only a later run replaces. Only GPU calls get this type.
unsafe impl Outputs for GpuOutputs<'_> {
    fn is_wanted(&self, _: usize) -> bool {
        true
    }

    fn allocate(&self, index: usize, dtype: DType, shape: &[usize]) -> Result<*mut u8> {
        let slot = &mut self.slots.borrow_mut()[index];
        if let Some(output) = slot.as_ref().filter(|output| output.dtype == dtype && output.shape == shape) {
            return Ok(output.buffer.address());
        }
        let buffer = Buffer::new(self.stream, shape.iter().product::<usize>() * dtype.size())?;
        Ok(slot.insert(Output { dtype, shape: shape.to_vec(), buffer }).buffer.address())
    }
}
