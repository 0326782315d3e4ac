//! Joins a depthwise convolution to the pointwise ones beside it, once all have their final form.

use super::Context;
use super::convolutions::LAST_CONV;
use crate::graph::{Node, Patch};
use crate::ops::channels_last::EARLIER;

const SEPARABLE: &str = "SeparableConv";

#[derive(PartialEq, Eq)]
enum Kind {
    Pointwise,
    Depthwise,
}

/// Of a convolution that reads one whole map, or of the last of those that were joined.
fn kind(node: &Node) -> Option<Kind> {
    let is_whole =
        (node.is_ours(LAST_CONV) || node.is_ours(SEPARABLE)) && !node.has("slices") && !node.has("spread");
    let is_all = |name, value| node.ints(name).iter().all(|&own| own == value);
    match (&node.ints("weight_shape")[..], node.int("group", 1)?) {
        _ if !is_whole => None,
        ([_, 1, 1, _], 1) if is_all("strides", 1) && is_all("pads", 0) && is_all("dilations", 1) => {
            Some(Kind::Pointwise)
        }
        (&[outputs, _, _, 1], groups) if outputs == groups => Some(Kind::Depthwise),
        _ => None,
    }
}

pub fn join(patch: &Patch, _: &Context) -> Option<()> {
    let (node, earlier) = (patch.node, patch.sole_source(patch.node.input(0)?)?);
    let (layers, own) = (earlier.int("layers", 1)?, kind(node)?);
    let has_residual = earlier.inputs.len() as i64 > 1 + 2 * layers;
    let fits = own != kind(earlier)? && !has_residual && (layers == 1 || own == Kind::Pointwise);
    let mut joined =
        fits.then(|| Node { op: SEPARABLE.to_owned(), ..node.clone() }.with("layers", layers + 1))?;
    joined
        .attributes
        .extend(earlier.attributes.iter().map(|(name, value)| (EARLIER.to_owned() + name, value.clone())));
    joined.inputs[0] = earlier.inputs[0];
    joined.inputs.splice(3..3, earlier.inputs[1..].iter().copied());
    patch.finish(joined.accepted()?)
}
