//! A constant input in the layout that a kernel reads, made once.

use std::sync::OnceLock;

use super::driver::call;
use super::{Buffer, Floats, Gpu};
use crate::Result;
use crate::tensor::DType;

#[derive(Default)]
pub struct LaidOut(OnceLock<Buffer>);

impl LaidOut {
    /// The `len` values that the first call's `lay_out` wrote. Each call must ask for the same.
    pub fn get(
        &self,
        gpu: &Gpu,
        dtype: DType,
        len: usize,
        lay_out: impl FnOnce(Floats) -> Result<()>,
    ) -> Result<Floats> {
        if self.0.get().is_none() {
            let buffer = Buffer::on(gpu.device, len * dtype.size())?;
            lay_out(Floats::new(dtype, buffer.address())?)?;
            // The next run may be on another stream.
            // SAFETY: the stream is live.
            unsafe { call!(cuStreamSynchronize(gpu.stream)) }?;
            self.0.get_or_init(|| buffer);
        }
        let buffer = self.0.wait();
        assert_eq!(buffer.len(), len * dtype.size());
        Floats::new(dtype, buffer.address())
    }
}
