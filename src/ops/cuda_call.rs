//! A call's tensors as CUDA kernels take them.

use super::{Call, Op};
use crate::Result;
use crate::cuda::{Floats, Gpu, Ints, Pointer};
use crate::tensor::{DType, HostTensor};

impl Call<'_, Gpu<'_>> {
    /// Queues the op's work on the stream.
    pub fn run(&self, op: &dyn Op) -> Result<()> {
        let queued = op.run_cuda(self);
        if queued.is_ok() { self.device.finish() } else { self.device.abandon().and(queued) }
    }

    /// An f32 or f16 input.
    pub fn floats(&self, input: usize) -> Result<Floats> {
        self.view(input, Floats::new)
    }

    /// An i32 or i64 input.
    pub fn ints(&self, input: usize) -> Result<Ints> {
        self.view(input, Ints::new)
    }

    /// An input whose type the op has checked, or whose bytes it only moves.
    pub fn pointer<T: Copy>(&self, input: usize) -> Result<Pointer<T>> {
        self.view(input, |_, address| Ok(Pointer::new(address)))
    }

    fn view<V>(&self, input: usize, new: fn(DType, *const u8) -> Result<V>) -> Result<V> {
        assert!(!self.declaration.host_inputs.contains(&input), "{} is on the host", self.name(input));
        let tensor = self.input(input)?;
        new(tensor.dtype(), tensor.address()).map_err(|error| error.within(self.name(input)))
    }

    /// A copy of one of the declaration's `host_inputs`.
    pub fn host_input(&self, input: usize) -> Result<HostTensor> {
        assert!(self.declaration.host_inputs.contains(&input), "{} is on the GPU", self.name(input));
        let tensor = self.input(input)?;
        let mut copy = HostTensor::try_filled(tensor.dtype(), tensor.shape(), 0)?;
        if !tensor.is_empty() {
            let bytes = copy.bytes_mut();
            // SAFETY: whoever made the call put this input in host memory, as it is declared.
            bytes.copy_from_slice(unsafe { std::slice::from_raw_parts(tensor.address(), bytes.len()) });
        }
        Ok(copy)
    }

    /// An output, with arbitrary contents. Here and below, `count` is as in [`allocate`](Self::allocate).
    pub fn output<T: Copy>(&self, output: usize, count: Option<usize>) -> Result<Pointer<T>> {
        Ok(Pointer::new(self.allocate(output, count)?.0))
    }

    pub fn output_floats(&self, output: usize, count: Option<usize>) -> Result<Floats> {
        Floats::new(self.output_dtype(output)?, self.allocate(output, count)?.0)
    }

    pub fn output_ints(&self, output: usize, count: Option<usize>) -> Result<Ints> {
        Ints::new(self.output_dtype(output)?, self.allocate(output, count)?.0)
    }
}
