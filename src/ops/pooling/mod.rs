//! mmcv's poolings over boxes that are not RoIAlign: along their borders, and by exact integrals.

mod border_align;
mod interleaved;
mod precise;

use super::Declaration;

pub const OPS: &[Declaration] = &[border_align::BORDER_ALIGN, precise::PRECISE_POOL];
