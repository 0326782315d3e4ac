//! The parts of the backend that run without Triton. The Python tests beside these run it in Triton.

#[path = "../common/mod.rs"]
mod common;

mod contract;
mod tickets;
