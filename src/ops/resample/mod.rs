//! Bicubic interpolation and CARAFE.

use super::Declaration;

pub const OPS: &[Declaration] = &[];
