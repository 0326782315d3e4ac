//! The final form of our convolutions on a GPU.

use super::Context;
use super::activations::{ACTIVATION, is_activated};
use super::channels_last::{constant_twin, finish_moved, make_twin, twin};
use super::convolutions::{CONV, LAST_CONV, UP_CONV, WINDOW, is_adopted, spread_weight, weight_type};
use super::folding::{FUSED_DEFORM, fusible, is_deformable};
use crate::graph::{Graph, Id, Node, Patch};
use crate::tensor::{DType, HostTensor};

pub const COMBINE: &str = "CombineMaps";

/// Without them, cuDNN is faster on ONNX's own layout.
fn has_tensor_cores(dtype: DType, context: &Context) -> bool {
    dtype == DType::F16 || context.settings.has_tf32
}

/// The channels that tensor cores read at once.
fn vector_len(dtype: DType) -> usize {
    16 / dtype.size()
}

fn host(graph: &Graph, value: Id) -> Option<HostTensor> {
    graph.constant(value)?.to_host()
}

/// Gives a convolution of ours the form in which a GPU runs it. It takes each one that was adopted.
pub fn settle(patch: &Patch, context: &Context) -> Option<()> {
    let node = Some(patch.node).filter(|node| is_adopted(node) || is_deformable(node))?;
    let node = fusible(node).map_or_else(|| node.clone(), |(fused, _)| fused);
    let dtype = weight_type(patch, node.input(if is_deformable(&node) { 3 } else { 1 })?)?;
    match (node.op.as_str(), has_tensor_cores(dtype, context)) {
        (UP_CONV, _) => finish_moved(patch, doubling(patch, &node)?),
        (CONV, true) => finish_moved(patch, plain(patch, &node, dtype)?),
        (CONV, false) => patch.finish(split(patch, &node)?),
        (FUSED_DEFORM, moves) => {
            let mut node = node.with("weight_channels_last", 1);
            node.inputs[3] = constant_twin(patch, node.inputs[3], 0)?;
            // Among ONNX Runtime's layers, the kernel's own transposition of the input is the cheaper.
            match twin(patch, node.inputs[0]).filter(|_| moves) {
                Some(_) => finish_moved(patch, deformable(patch, node, dtype)?),
                None => patch.finish(node),
            }
        }
        _ => None,
    }
}

fn plain(patch: &Patch, node: &Node, dtype: DType) -> Option<Node> {
    let [image, weight, bias, ..] = node.inputs[..] else { return None };
    let [_, channels, _, _] = patch.constant(weight)?.shape()?;
    let is_picture =
        channels < vector_len(dtype) && twin(patch, image).is_none() && node.int("group", 1)? == 1;
    let (input, padded) = if is_picture {
        let pad = Node::ours("PadChannelsLast", &[image]).with("channels", channels as i64);
        (patch.add(pad.with("padded", vector_len(dtype) as i64)), vector_len(dtype))
    } else {
        (make_twin(patch, image)?, 0)
    };
    let mut inputs = vec![input, constant_twin(patch, weight, padded)?, bias];
    inputs.extend(node.input(3).and_then(|residual| make_twin(patch, residual)));
    Some(Node::ours(LAST_CONV, &inputs).with_those_of(node, &WINDOW).with_those_of(node, &ACTIVATION))
}

/// A pointwise convolution gives each pixel's four successors, which are then spread out.
fn doubling(patch: &Patch, node: &Node) -> Option<Node> {
    let (weight, bias) = (spread_weight(patch, node.inputs[1])?, host(patch, node.inputs[2])?);
    let bias =
        patch.tensor(&HostTensor::from_bytes(bias.dtype(), &[4 * bias.shape()[0]], &bias.bytes().repeat(4)));
    let pointwise = Node::ours(LAST_CONV, &[make_twin(patch, node.inputs[0])?, weight, bias]);
    let spread = |pointwise| Node::ours("ChannelsLastSpread", &[patch.add(pointwise)]);
    let Some(residual) = node.input(3) else {
        return Some(spread(pointwise.with_those_of(node, &ACTIVATION)));
    };
    let terms = [patch.add(spread(pointwise)), make_twin(patch, residual)?];
    Some(Node::ours(COMBINE, &terms).with_those_of(node, &ACTIVATION))
}

/// ORT makes the sums, and one launch of ours does all the rest.
fn split(patch: &Patch, node: &Node) -> Option<Node> {
    let (bias, pads) = (host(patch, node.inputs[2])?, node.array("pads", [0; 2])?);
    let sums =
        Node::standard("Conv", &node.inputs[..2]).with_those_of(node, &WINDOW).with("pads", pads.repeat(2));
    if node.inputs.len() == 3 && !is_activated(node) && bias.bytes().iter().all(|&byte| byte == 0) {
        return Some(sums);
    }
    let bias = HostTensor::from_bytes(bias.dtype(), &[1, bias.shape()[0], 1, 1], bias.bytes());
    let terms: Vec<_> = [patch.add(sums), patch.tensor(&bias)].into_iter().chain(node.input(3)).collect();
    Some(Node::ours(COMBINE, &terms).with_those_of(node, &ACTIVATION))
}

fn deformable(patch: &Patch, mut node: Node, dtype: DType) -> Option<Node> {
    let has_own_mask = node.inputs[2] != node.inputs[1];
    for input in &mut node.inputs[..3] {
        *input = make_twin(patch, *input)?;
    }
    if !has_own_mask && let Some((offsets, spare)) = widened(patch, node.inputs[1], vector_len(dtype)) {
        node.inputs[1..3].fill(offsets);
        node = node.with("spare_offsets", spare as i64);
    }
    Some(node.with("channels_last", 1))
}

/// The convolution that gives `twin`, with channels added until they fill whole vectors, and how many that took.
/// Offsets come in 18 or 27, which would keep it off the tensor cores.
fn widened(patch: &Patch, twin: Id, vector_len: usize) -> Option<(Id, usize)> {
    let mut node =
        patch.producer(twin).filter(|node| node.is_ours(LAST_CONV) && node.inputs.len() == 3)?.clone();
    let (weight, bias) = (host(patch, node.inputs[1])?, host(patch, node.inputs[2])?);
    let outputs = weight.shape()[0];
    let padded = outputs.next_multiple_of(vector_len);
    (padded > outputs && node.int("group", 1)? == 1).then_some(())?;
    patch.spend(weight.bytes().len())?;
    for (input, tensor) in node.inputs[1..].iter_mut().zip([weight, bias]) {
        let mut wide = HostTensor::filled(tensor.dtype(), &[&[padded], &tensor.shape()[1..]].concat(), 0);
        wide.bytes_mut()[..tensor.bytes().len()].copy_from_slice(tensor.bytes());
        *input = patch.tensor(&wide);
    }
    // The original stays if something else reads it, and two nodes cannot share a name.
    Some((patch.add(Node { name: String::new(), ..node }), padded - outputs))
}
