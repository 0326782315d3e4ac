//! RoI pooling.

use super::Declaration;

pub const OPS: &[Declaration] = &[];
