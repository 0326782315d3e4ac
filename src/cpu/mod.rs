//! What CPU kernels share: threads, scratch memory, SIMD, GEMM and sampling.

pub mod epilogue;
pub mod floats;
pub mod gather;
pub mod lists;
pub mod math;
pub mod matmul;
pub mod nearby;
pub mod pixels;
pub mod planes;
pub mod rows;
mod shared;
pub mod simd;
mod system;
pub mod taps;
mod task_host;
pub mod transpose;
pub mod warp;

pub use shared::SharedSlice;
pub use system::{
    Cpu, Host, Scratch, SerialHost, available_threads, initialize_arbitrarily, prefer_huge_pages,
};
