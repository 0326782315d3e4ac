//! A call's tensors as CUDA kernels take them.

use super::{Call, Op, Tensor};
use crate::Result;
use crate::cuda::{Floats, Gpu, Ints, Pointer};
use crate::tensor::DType;

impl Tensor<'_> {
    /// # Panics
    /// If the tensor is not on a GPU.
    pub fn gpu_floats(&self) -> Result<Floats> {
        self.gpu_view(Floats::new)
    }

    fn gpu_view<V>(&self, new: fn(DType, *const u8) -> Result<V>) -> Result<V> {
        assert!(self.is_on_gpu(), "the tensor is on the host");
        new(self.dtype(), self.address())
    }
}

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
        self.input(input)?.gpu_view(new).map_err(|error| error.within(self.name(input)))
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
