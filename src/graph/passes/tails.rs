//! The ends of networks: what follows the last Resize of a segmentation, and the maps that heads read.

use super::Context;
use super::activations::{Activation, is_activated};
use super::channels_last::twin;
use super::layers::own_resize;
use crate::graph::{Graph, Id, Node, Patch};
use crate::tensor::DType;

const ARG_MAX: &str = "ResizedArgMax";
const PLANES: &str = "ResizePlanes";
const MASK: &str = "ResizedMask";

/// An ArgMax with no Resize before it runs on the same op, at a scale of 1.
pub fn fuse_arg_max(patch: &Patch, _: &Context) -> Option<()> {
    let node = Some(patch.node).filter(|node| node.is("ArgMax") && node.outputs.len() == 1)?;
    let scores = node.input(0).filter(|&scores| is_map(patch, scores) && is_over_channels(node, 0))?;
    let logits = before_softmax(patch, scores);
    let input = logits.unwrap_or(scores);
    let resize = patch.sole_source(input).and_then(|source| resize_as(patch, source, ARG_MAX));
    // Its vectors run along a row, so a classifier's map of one pixel is left to ORT.
    let is_narrow = patch[input].size(3).is_some_and(|width| width < 4);
    let unscaled = Node::ours(ARG_MAX, &[input]).with("mode", "linear").with("scales", vec![1.0, 1.0]);
    let ours = resize.or((!is_narrow).then_some(unscaled))?.with("softmax", logits.is_some());
    patch.finish(ours.with_those_of(node, &["keepdims", "select_last_index"]).accepted()?)
}

pub fn fuse_mask(patch: &Patch, _: &Context) -> Option<()> {
    let node = Some(patch.node).filter(|node| node.is_among("Greater GreaterOrEqual"))?;
    let [values, threshold] = node.inputs[..].try_into().ok()?;
    let threshold = patch.floats(threshold, 1).filter(|threshold| threshold.shape().len() <= 4)?;
    let planes = activated_resize(patch, patch.sole_source(values)?)?;
    let mask = Node { op: MASK.into(), ..planes }.with("threshold", *threshold.values::<f32>().first()?);
    patch.finish(mask.with("inclusive", node.is("GreaterOrEqual")))
}

/// A map that is resized for the response is transposed while it is still small.
pub fn adopt_last_resize(patch: &Patch, context: &Context) -> Option<()> {
    patch.outputs().contains(patch.node.outputs.first()?).then(|| adopt_resize(patch, context))?
}

pub fn adopt_resize(patch: &Patch, _: &Context) -> Option<()> {
    let ours = activated_resize(patch, patch.node)?;
    patch.finish(Some(ours).filter(|ours| ours.text("mode", "").is_some_and(|mode| mode == "linear"))?)
}

/// Has an op that takes either layout read the twins of its maps, if all have one.
pub fn read_twins(patch: &Patch, _: &Context) -> Option<()> {
    let mut node = patch.node.clone();
    let maps = match node.op.as_str() {
        _ if !node.is_ours(&node.op) || node.has("channels_last") => return None,
        ARG_MAX | "StandardRoiAlign" | "MMCVRoiAlign" | "MMCVRoIAlignRotated" | "MMCVDeformRoIPool" => 0..1,
        "MMCVMultiLevelRoiAlign" | "MMCVMultiLevelRotatedRoiAlign" => 1..node.inputs.len(),
        "RoutedRoiAlign" => 2..node.inputs.len(),
        _ => return None,
    };
    for map in node.inputs.get_mut(maps)? {
        *map = twin(patch, *map)?;
    }
    patch.finish(node.with("channels_last", true))
}

fn is_map(graph: &Graph, value: Id) -> bool {
    graph[value].rank() == Some(4) && graph[value].dtype == Some(DType::F32)
}

fn is_over_channels(node: &Node, default_axis: i64) -> bool {
    matches!(node.int("axis", default_axis), Some(1 | -3))
}

/// The input of a Softmax over the channels that gives a map to one reader.
fn before_softmax(graph: &Graph, map: Id) -> Option<Id> {
    if graph.opset() >= 13 {
        return graph
            .sole_source(map)
            .filter(|node| node.is("Softmax") && is_over_channels(node, -1))?
            .input(0);
    }
    // Until then only the last axis could be normalised alone, so exporters swap the channels there and back.
    let swapped = |value| graph.sole_source(value).and(graph.before_transpose(value, &[0, 3, 2, 1]));
    let is_over_last = |node: &&Node| node.is("Softmax") && matches!(node.int("axis", 1), Some(3 | -1));
    swapped(graph.sole_source(swapped(map)?).filter(is_over_last)?.input(0)?)
}

/// A standard Resize of a map's rows and columns, as `op`.
pub fn resize_as(graph: &Graph, node: &Node, op: &str) -> Option<Node> {
    let input = node.input(0).filter(|&input| node.is("Resize") && is_map(graph, input))?;
    let (from, to) = (graph[input].sizes::<4>()?, graph[*node.outputs.first()?].sizes::<4>()?);
    own_resize(graph, node, op, input).filter(|_| from[..2] == to[..2])
}

/// `last` as one op, if it is a Resize or an activation that is the only reader of one.
fn activated_resize(graph: &Graph, last: &Node) -> Option<Node> {
    let Some(activation) = Activation::ending_in(graph, last, true) else {
        return resize_as(graph, last, PLANES);
    };
    let source = graph.sole_source(activation.input).filter(|node| !is_activated(node))?;
    let adopted = source.is_ours(PLANES).then(|| source.clone());
    Some(activation.folded_into(adopted.or_else(|| resize_as(graph, source, PLANES))?))
}
