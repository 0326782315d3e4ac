//! Sessions and their memory. `gpu_providers` replaces ORT's API table for this whole program.

#[path = "../common/mod.rs"]
mod common;

mod free_ranges;
mod gpu_providers;
mod tensorrt;
mod transfer;
