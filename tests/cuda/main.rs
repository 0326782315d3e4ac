//! Streams, workspace and the simulator itself. `adapter` replaces ORT's API table for this whole program.

#[path = "../common/mod.rs"]
mod common;

mod adapter;
mod probes;
mod simulator;
mod streams;
mod twins;
