//! Deformable attention and DCNv3.

use super::Declaration;

pub const OPS: &[Declaration] = &[];
