//! The ops: a module for each family, and the types that declare them.

mod attributes;
mod call;
mod cuda_call;
mod declaration;
mod limits;
mod self_check;
mod shape;
pub mod standalone;
mod uploaded;
mod window;

mod attention;
mod bev_pool;
pub mod channels_last;
pub mod conv;
mod deform_attention;
mod deform_conv;
mod grid_sample;
mod indexing;
mod nms;
mod normalize;
mod resample;
mod roi_align;
mod scan;

pub use attributes::{Attribute, Attributes};
pub use call::{Call, Outputs, Tensor};
pub use declaration::{Declaration, FLOATS, Op, Port, PortType};
pub use limits::MAX_ELEMENTS;
pub use self_check::self_check;
pub use shape::{Dim, Shapes};
pub use uploaded::Uploaded;

const FAMILIES: &[&[Declaration]] = &[
    deform_conv::OPS,
    grid_sample::OPS,
    roi_align::OPS,
    deform_attention::OPS,
    resample::OPS,
    bev_pool::OPS,
    nms::OPS,
    normalize::OPS,
    attention::OPS,
    indexing::OPS,
    scan::OPS,
];

/// Ops that only our own rewriting writes. No file is searched for them, and no op library has them.
const PRIVATE: &[&[Declaration]] = &[
    conv::OPS,
    channels_last::OPS,
    deform_conv::FUSED,
    nms::PRIVATE,
    roi_align::PRIVATE,
    deform_attention::PRIVATE,
];

pub fn private_registry() -> impl Iterator<Item = &'static Declaration> {
    PRIVATE.iter().copied().flatten()
}

/// Every op that exporters write and we have.
pub fn registry() -> impl Iterator<Item = &'static Declaration> {
    FAMILIES.iter().copied().flatten()
}

/// The op that a node of this domain and type means, if it is one of ours.
pub fn find(domain: &str, name: &str) -> Option<&'static Declaration> {
    registry().find(|op| op.answers_to(domain, name))
}
