//! What CUDA kernels share: the driver, streams, modules, workspace, cuBLAS and cuDNN.

mod blas;
mod device;
mod dnn;
mod driver;
mod faults;
mod gpu;
mod modules;
mod sampling;
mod stream;
mod transpose;
mod views;

pub use blas::{Gemm, Matrix};
pub use device::{DeviceInfo, device_info};
pub use dnn::{Convolution, Epilogue, Map};
pub use faults::Fault;
pub use gpu::{BLOCK, Gpu, Grid};
pub use modules::{Fatbin, Kernel, has_kernels};
pub use stream::{Buffer, Stream};
pub use transpose::Transpose;
pub use views::{Floats, Ints, Pointer, View};
