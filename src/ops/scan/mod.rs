//! Running maxima and minima.

use super::Declaration;

pub const OPS: &[Declaration] = &[];
