//! Fuzz targets. Each turns any bytes into an input, and panics if rustops mishandles that input.

mod config;
mod graph;
pub mod ops;
mod strings;

pub type Target = fn(&[u8]);

pub const TARGETS: [(&str, Target); 4] =
    [("strings", strings::check), ("config", config::check), ("ops", ops::check), ("graph", graph::check)];
