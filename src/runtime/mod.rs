//! ONNX Runtime (ORT): finding it, building sessions, running them, and showing it our ops.

mod adapter;
mod api;
pub mod export;
