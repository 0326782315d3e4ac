//! OpenMMLab's custom ONNX ops, and the Triton backend that serves them. `docs/architecture.md` is the map.

pub mod backend;
pub mod cpu;
pub mod cuda;
pub mod error;
pub mod graph;
pub mod memory;
pub mod ops;
pub mod runtime;
pub mod tensor;
pub mod tickets;
pub mod triton;

pub use error::{Error, Result};
