//! What CUDA kernels share: the driver, streams, modules, workspace, cuBLAS and cuDNN.

mod blas;
mod device;
mod dnn;
mod driver;
mod faults;
mod gpu;
mod graph;
mod modules;
#[cfg(feature = "server")]
mod picture;
mod relay;
mod route;
mod sampling;
mod stream;
#[cfg(feature = "server")]
mod transpose;
pub mod twins;
mod views;
mod workspace;

pub use blas::{Gemm, Matrix};
pub use device::{DeviceInfo, device_info};
pub use dnn::{Convolution, ConvolutionTensors};
pub use faults::Fault;
pub use gpu::{BLOCK, Gpu, Grid};
pub use graph::{Graph, hold_off_captures};
pub use modules::{Fatbin, Kernel, has_kernels};
#[cfg(feature = "server")]
pub use picture::NormalizePicture;
pub use relay::Relay;
pub use route::Waypoint;
pub use stream::{Buffer, Stream};
#[cfg(feature = "server")]
pub use transpose::Transpose;
pub(crate) use twins::twin;
pub use views::{Floats, Ints, Pointer, View};
