//! Launches the kernel in kernels.cu.

use rustops::Result;
use rustops::cuda::{Floats, Gpu, Grid};
use rustops::ops::Call;

use super::kernels::SOFT_SHRINK;

/// As in kernels.cu.
#[repr(C)]
struct Shrink {
    input: Floats,
    output: Floats,
    threshold: f32,
    count: i32,
}

pub fn shrink(call: &Call<Gpu>, threshold: f32) -> Result<()> {
    let count = call.input(0)?.len();
    let (input, output) = (call.floats(0)?, call.output_floats(0, None)?);
    let parameters = Shrink { input, output, threshold, count: count as i32 };
    // SAFETY: both tensors have `count` elements, and the kernel stays below that.
    unsafe { call.device.launch(SOFT_SHRINK, Grid::over(count), &parameters) }
}
