//! OpenMMLab's custom ONNX ops, and the Triton backend that serves them. `docs/architecture.md` is the map.

// Some of what an op library builds is there for the server alone.
#![cfg_attr(not(feature = "server"), allow(dead_code))]

#[cfg(feature = "server")]
pub mod backend;
pub mod cpu;
pub mod cuda;
pub mod error;
#[cfg(feature = "server")]
pub mod graph;
pub mod memory;
pub mod ops;
#[cfg(feature = "server")]
pub mod pipeline;
pub mod runtime;
#[cfg(feature = "server")]
pub mod settings;
pub mod tensor;
#[cfg(feature = "server")]
pub mod tickets;
#[cfg(feature = "server")]
pub mod triton;
pub mod workarounds;

pub use error::{Error, Result};
