//! Graph surgery may leave a list of one where a standard op takes a number. TensorRT loads that, and ORT does not.

use super::Context;
use crate::graph::{Attribute, Patch};

/// These are one integer in every standard op that has them.
const NUMBERS: &str = "allowzero axis blocksize ceil_mode count_include_pad group keepdims largest \
    noop_with_empty_axes select_last_index sorted to transA transB";

/// As in the files of NVIDIA's CUDA-PointPillars.
pub fn unwrap(patch: &Patch, _: &Context) -> Option<()> {
    let number = |(name, attribute): &(String, Attribute)| match attribute {
        Attribute::Ints(list) if list.len() == 1 && NUMBERS.split_whitespace().any(|own| own == name) => {
            Some(list[0])
        }
        _ => None,
    };
    let node = patch.node;
    (node.is_standard() && node.attributes.iter().any(|own| number(own).is_some())).then_some(())?;
    let mut node = node.clone();
    for attribute in &mut node.attributes {
        if let Some(number) = number(attribute) {
            attribute.1 = Attribute::Int(number);
        }
    }
    patch.finish(node)
}
