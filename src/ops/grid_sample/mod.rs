//! Sampling on a grid of points.

use super::Declaration;

pub const OPS: &[Declaration] = &[];
