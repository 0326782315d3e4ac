//! Our ops in place of standard ones, so that what loads does not depend on which kernels ORT has.

use super::Context;
use super::adoptions::{own_roi_align, with_deform_attributes};
use super::folding::{DEFORM_V1, DEFORM_V2};
use crate::graph::{Graph, Node, Patch, Settings};

/// This opset adds only bfloat16 to its predecessor's ops. ORT has no RoiAlign from here on.
const BFLOAT_OPSET: i64 = 22;

/// Any two-dimensional DeformConv, as ops that have a kernel for every device.
pub fn deform_conv(patch: &Patch, context: &Context) -> Option<()> {
    let (node, settings) = (patch.node, context.settings);
    (node.is("DeformConv") && patch.opset() >= 19 && !settings.standard_deform_conv).then_some(())?;
    context
        .lacks_deform_conv
        .get_or_init(|| (settings.lacks_kernel)("DeformConv", 3, patch.opset()))
        .then_some(())?;
    let (mut image, weight, offset) = (node.input(0)?, node.input(1)?, node.input(2)?);
    let [mut top, mut left, bottom, right] =
        node.array("kernel_shape", [1; 2]).and(node.array("pads", [0; 4]))?;
    if [top, left] != [bottom, right] {
        image = patch.op("Pad", &[image, patch.list(&[0, 0, top, left, 0, 0, bottom, right])]);
        [top, left] = [0; 2];
    }
    let (bias, mask) = (node.input(3), node.input(4));
    let inputs: Vec<_> =
        [Some(image), Some(offset), mask, Some(weight), mask.and(bias)].into_iter().flatten().collect();
    let ours = Node::ours(if mask.is_some() { DEFORM_V2 } else { DEFORM_V1 }, &inputs);
    let ours = with_deform_attributes(ours, node, [top, left])?;
    let Some(bias) = bias.filter(|_| mask.is_none()) else { return patch.finish(ours) };
    let bias = patch.op("Reshape", &[bias, patch.list(&[-1, 1, 1])]);
    patch.finish(Node::standard("Add", &[patch.add(ours), bias]))
}

pub fn roi_align(patch: &Patch, _: &Context) -> Option<()> {
    patch.finish(own_roi_align(patch, patch.node).filter(|_| patch.opset() >= BFLOAT_OPSET)?)
}

/// For an ORT that lacks the opset, or a RoiAlign that has no stand-in.
pub fn lower_opset(graph: &mut Graph, settings: &Settings) {
    if graph.opset() == BFLOAT_OPSET
        && (graph.all_nodes().any(|node| node.is("RoiAlign"))
            || (settings.lacks_kernel)("Conv", 2, BFLOAT_OPSET))
    {
        graph.set_opset(BFLOAT_OPSET - 1);
    }
}
