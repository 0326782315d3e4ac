//! What an op library needs: declarations, tensors, the CPU's and the GPU's helpers, and [`export_ops!`].
//!
//! It leaves out rustops' own ops, its backend and its CLI. See `docs/write-your-own-op.md`.

pub use rustops::{Error, Result, bail, cpu, cuda, ensure, error, export_ops, ops, tensor};
