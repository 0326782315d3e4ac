//! Gathers, anchor grids and marks.

use super::Declaration;

pub const OPS: &[Declaration] = &[];
