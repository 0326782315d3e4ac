//! Instance and layer normalisation.

use super::Declaration;

pub const OPS: &[Declaration] = &[];
