//! Scaled dot-product attention.

use super::Declaration;

pub const OPS: &[Declaration] = &[];
