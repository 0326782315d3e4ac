//! What CUDA kernels share: the driver, streams, modules, workspace, cuBLAS and cuDNN.

mod blas;
mod constant;
mod device;
mod dnn;
mod driver;
mod faults;
mod gpu;
mod graph;
mod late_faults;
mod modules;
mod relay;
mod sampling;
mod stream;
mod transpose;
mod views;
mod workspace;

pub use blas::{Gemm, Matrix};
pub use constant::LaidOut;
pub use device::{DeviceInfo, device_info};
pub use dnn::{Convolution, ConvolutionTensors};
pub use faults::Fault;
pub use gpu::{BLOCK, Gpu, Grid};
pub use graph::{Graph, hold_off_captures};
pub use late_faults::{log_late_fault, stop_waiting_for_faults};
pub use modules::{Fatbin, Kernel, has_kernels};
pub use relay::Relay;
pub use stream::{Buffer, Stream};
pub use transpose::Transpose;
pub use views::{Floats, Ints, Pointer, View};
