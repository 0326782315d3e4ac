//! CenterNet's forms of DCNv2 become the usual one, so that the passes that follow know them.

use super::Context;
use super::folding::{DEFORM_V2, fusible};
use crate::graph::{Graph, Node, Patch};
use crate::ops::parameters::CenterNetParameters;

/// Whether a `DCNv2_TRT` or `Plugin` node's second input ends in its mask's logits, if the graph tells.
pub fn has_joined_offsets(graph: &Graph, node: &Node) -> Option<bool> {
    match (node.input(3), node.input(4)) {
        (_, Some(_)) => Some(false),
        (Some(fourth), _) if node.op != "Plugin" => graph.likely_rank(fourth).map(|rank| rank != 4),
        _ => Some(true),
    }
}

pub fn adopt(patch: &Patch, _: &Context) -> Option<()> {
    let node = Some(patch.node).filter(|node| node.is_ours("DCNv2_TRT") || node.is_ours("Plugin"))?;
    let CenterNetParameters(own) = node.parse(CenterNetParameters::parse).ok()?;
    let pair = |sizes: [usize; 2]| sizes.map(|size| size as i64);
    let mut usual = Node { outputs: node.outputs.clone(), ..Node::ours(DEFORM_V2, &node.inputs) }
        .with("stride", pair(own.stride))
        .with("padding", pair(own.padding))
        .with("dilation", pair(own.dilation))
        .with("groups", own.groups as i64)
        .with("deform_groups", own.deform_groups as i64);
    if !patch.expect(has_joined_offsets(patch, node), "the rank of its fourth input is not known")? {
        return patch.finish(usual);
    }
    // The mask's place must be filled, and is not read.
    usual.inputs.insert(2, node.input(1)?);
    patch.finish(fusible(&usual)?.0.with("mask", "logits"))
}
