//! The list of our ops.

use std::collections::HashMap;
use std::sync::LazyLock;

use super::{
    Declaration, attention, bev_pool, channels_last, deform_attention, deform_conv, grid_sample, indexing,
    inverse, lstm, nms, normalize, pooling, resample, roi_align, scan, scatter, tails,
};

const FAMILIES: &[&[Declaration]] = &[
    deform_conv::OPS,
    deform_conv::OTHERS,
    grid_sample::OPS,
    roi_align::OPS,
    pooling::OPS,
    deform_attention::OPS,
    resample::OPS,
    bev_pool::OPS,
    nms::OPS,
    normalize::OPS,
    attention::OPS,
    indexing::OPS,
    scan::OPS,
    scatter::OPS,
    inverse::OPS,
];

/// Ops that only our own rewriting writes. No file is searched for them, and no op library has them.
const PRIVATE: &[&[Declaration]] = &[
    channels_last::OPS,
    deform_conv::FUSED,
    attention::PRIVATE,
    lstm::PRIVATE,
    nms::PRIVATE,
    roi_align::PRIVATE,
    deform_attention::PRIVATE,
    tails::OPS,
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
    static BY_NAME: LazyLock<HashMap<&str, &Declaration>> =
        LazyLock::new(|| registry().flat_map(|op| op.names().map(move |name| (name, op))).collect());
    BY_NAME.get(name).copied().filter(|op| op.answers_to(domain, name))
}
