//! Convolutions on a GPU. Each is adopted, then takes in what follows it, and then gets its final form here.

use super::Context;
use super::channels_last::{constant_twin, finish_moved, make_twin, rearranged, twin};
use super::convolutions::{CONV, UP_CONV, doubled_channels, finish_with_bias, is_plain, weight_shape};
use super::folding::{ACTIVATION, FUSED_DEFORM, fusible, is_deformable};
use crate::graph::{Graph, Id, Node, Patch};
use crate::tensor::{DType, HostTensor};

pub const COMBINE: &str = "CombineMaps";
const LAST_CONV: &str = "ChannelsLastConv";
const WINDOW: [&str; 4] = ["strides", "pads", "dilations", "group"];

/// Takes a Conv whose padding is the same at both ends, or a ConvTranspose that doubles its input's size.
pub fn adopt(patch: &Patch, context: &Context) -> Option<()> {
    let is_convolution = |node: &&Node| node.is_among("Conv ConvTranspose") || is_deformable(node);
    let node = Some(patch.node).filter(|node| node.is_among("Conv ConvTranspose"))?;
    let is_one_of_several = context
        .has_several_convolutions
        .get_or_init(|| patch.nodes().filter(is_convolution).nth(1).is_some());
    patch.require(*is_one_of_several, "one convolution alone would only gain a Transpose on each side")?;
    let shape = patch.expect(weight_shape(patch, node), super::convolutions::IRREGULAR)?;
    let dtype = patch.expect(weight_type(patch, node.inputs[1]), "it is not f32 or f16")?;
    let (ours, outputs) = if node.is("Conv") {
        let [top, left, bottom, right] = node.array("pads", [0; 4])?;
        patch.require([top, left] == [bottom, right], "its padding differs between the ends of an axis")?;
        let moved =
            Node::ours(LAST_CONV, &node.inputs).with_those_of(node, &WINDOW).with("pads", [top, left]);
        (Node { op: CONV.to_owned(), ..moved.accepted()? }, shape[0])
    } else {
        patch.require(has_tensor_cores(dtype, context), "tensor cores would not run it")?;
        (Node::ours(UP_CONV, &node.inputs), doubled_channels(patch, shape)?)
    };
    let is_sound = |bias| {
        patch.constant(bias).is_some_and(|own| own.shape() == Some([outputs]) && own.dtype() == Some(dtype))
    };
    patch.require(node.input(2).is_none_or(is_sound), "its bias is not a constant")?;
    finish_with_bias(patch, ours, outputs)
}

/// Without them, cuDNN is faster on ONNX's own layout.
fn has_tensor_cores(dtype: DType, context: &Context) -> bool {
    dtype == DType::F16 || context.settings.has_tf32
}

fn weight_type(graph: &Graph, weight: Id) -> Option<DType> {
    graph.constant(weight)?.shape::<4>().and(graph[weight].dtype).filter(|_| graph[weight].is_f32_or_f16())
}

/// The channels that tensor cores read at once.
fn vector_len(dtype: DType) -> usize {
    16 / dtype.size()
}

fn host(graph: &Graph, value: Id) -> Option<HostTensor> {
    graph.constant(value)?.to_host()
}

/// Gives a convolution of ours the form in which a GPU runs it. It takes each one that [`adopt`] took.
pub fn settle(patch: &Patch, context: &Context) -> Option<()> {
    let node = Some(patch.node).filter(|node| is_plain(node) || is_deformable(node))?;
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
    let (weight, bias) = (host(patch, node.inputs[1])?, host(patch, node.inputs[2])?);
    let &[channels, outputs, ..] = weight.shape() else { return None };
    let source =
        |[row, _, _, channel]: [usize; 4]| Some((channel * outputs + row % outputs) * 4 + row / outputs);
    let weight = patch.tensor(&rearranged(&weight, [4 * outputs, 1, 1, channels], source));
    let bias = patch.tensor(&HostTensor::from_bytes(bias.dtype(), &[4 * outputs], &bias.bytes().repeat(4)));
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
    if node.inputs.len() == 3 && !node.has("slope") && bias.bytes().iter().all(|&byte| byte == 0) {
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
