//! Non-maximum suppression.

use super::Declaration;

pub const OPS: &[Declaration] = &[];
