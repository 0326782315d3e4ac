//! The attributes of ops, parsed and checked. The kernels and the graph's rewrites read the same structs.

pub use super::deform_conv::{CenterNetParameters, DeformConvParameters, MaskedConvParameters};
pub use super::grid_sample::{GridSample, Interpolation, PLANAR_UNIT, Padding};
pub use super::nms::PlainNms;
pub use super::normalize::{InstanceNorm, LayerNorm};
pub use super::resample::Bicubic;
pub use super::roi_align::RoiAlign;
