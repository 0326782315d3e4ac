//! Convolutions on a GPU. Each is adopted, then takes in what follows it, and then gets its final form here.

use super::Editor;
use super::channels_last::{Twins, is_float, ours, rearranged, with_attributes};
use super::convolutions::{CONV, UP_CONV, doubled_channels, replace, weight_shape};
use super::folding::{ACTIVATION, FUSED_DEFORM, fusible, is_deformable};
use super::integers::int_attribute;
use crate::graph::onnx::Node;
use crate::graph::stand_ins::{accepted, sized_list};
use crate::graph::values::{is_whole, shape_of};
use crate::tensor::{DType, HostTensor};

pub const COMBINE: &str = "CombineMaps";
const LAST_CONV: &str = "ChannelsLastConv";
const WINDOW: [&str; 4] = ["strides", "pads", "dilations", "group"];

/// One alone, such as a transformer's first layer, would only gain a Transpose on each side.
pub fn has_several(editor: &Editor) -> bool {
    editor
        .nodes()
        .filter(|node| node.is("Conv") || node.is("ConvTranspose") || is_deformable(node))
        .nth(1)
        .is_some()
}

/// Takes a Conv whose padding is the same at both ends, or a ConvTranspose that doubles its input's size.
pub fn adopt(editor: &mut Editor, index: usize, has_tf32: bool) -> Option<()> {
    let node = editor.node(index).filter(|node| node.is("Conv") || node.is("ConvTranspose"))?;
    let shape = weight_shape(editor, node)?;
    let dtype = weight_type(editor, node, 1)?;
    let (op, outputs, attribute) = if node.is("Conv") {
        let pads = sized_list(node, "pads", &[0; 4]).filter(|pads| pads[..2] == pads[2..])?;
        let moved = with_attributes(ours(LAST_CONV, &[]), node, &WINDOW).with_ints("pads", &pads[..2]);
        (CONV, shape[0], accepted(Node { output: node.output.clone(), ..moved })?.attribute)
    } else {
        (UP_CONV, doubled_channels(node, shape).filter(|_| has_tensor_cores(dtype, has_tf32))?, Vec::new())
    };
    let is_sound = |bias: &String| {
        editor.constant_tensor(bias).is_some_and(|bias| {
            bias.dims == [outputs as i64] && bias.data_type() == dtype as i32 && is_whole(bias)
        })
    };
    node.input.get(2).is_none_or(|bias| bias.is_empty() || is_sound(bias)).then_some(())?;
    replace(editor, index, Node { attribute, ..node.clone() }, op, outputs)
}

/// Without them, cuDNN is faster on ONNX's own layout.
fn has_tensor_cores(dtype: DType, has_tf32: bool) -> bool {
    dtype == DType::F16 || has_tf32
}

fn weight_type(editor: &Editor, node: &Node, at: usize) -> Option<DType> {
    let weight = editor.constant_tensor(node.input.get(at)?).filter(|weight| weight.dims.len() == 4)?;
    DType::from_onnx(weight.data_type()).filter(|&dtype| is_float(Some(dtype)) && is_whole(weight))
}

/// The channels that tensor cores read at once.
fn vector_len(dtype: DType) -> usize {
    16 / dtype.size()
}

pub fn is_unsettled(node: &Node) -> bool {
    node.is_ours(CONV) || node.is_ours(UP_CONV)
}

/// Gives a convolution of ours the form in which a GPU runs it. Each that [`adopt`] took must come here.
pub fn settle(editor: &mut Editor, index: usize, twins: &mut Twins, has_tf32: bool) -> Option<()> {
    let node = editor.node(index).filter(|node| is_unsettled(node) || is_deformable(node))?;
    let node = fusible(node).map_or_else(|| node.clone(), |(fused, _)| fused);
    let dtype = weight_type(editor, &node, if is_deformable(&node) { 3 } else { 1 })?;
    let moves = has_tensor_cores(dtype, has_tf32);
    let moved = match node.op_type() {
        UP_CONV => doubling(editor, index, twins, &node)?,
        CONV if moves => plain(editor, index, twins, &node, dtype)?,
        CONV => return split(editor, index, &node),
        _ => {
            let mut node = node.is_ours(FUSED_DEFORM).then(|| node.with_int("weight_channels_last", 1))?;
            node.input[3] = twins.constant(editor, &node.input[3], 0)?;
            // Among ONNX Runtime's layers, the kernel's own transposition of the input is the cheaper.
            if twins.of(&node.input[0]).is_none() || !moves {
                editor.put(index, node);
                return Some(());
            }
            deformable(editor, index, twins, node, dtype)
        }
    };
    twins.replace(editor, index, moved)
}

fn plain(editor: &mut Editor, index: usize, twins: &mut Twins, node: &Node, dtype: DType) -> Option<Node> {
    let channels = shape_of(editor.constant_tensor(&node.input[1])?)?[1];
    let is_picture = channels < vector_len(dtype)
        && twins.of(&node.input[0]).is_none()
        && int_attribute(node, "group", 1) == Some(1);
    let (input, padded) = if is_picture {
        let pad = ours("PadChannelsLast", &node.input[..1]).with_int("channels", channels as i64);
        (editor.insert(index, pad.with_int("padded", vector_len(dtype) as i64)), vector_len(dtype))
    } else {
        (twins.make(editor, index, &node.input[0]), 0)
    };
    let mut inputs = vec![input, twins.constant(editor, &node.input[1], padded)?, node.input[2].clone()];
    inputs.extend(node.input.get(3).map(|residual| twins.make(editor, index, residual)));
    Some(with_attributes(ours(LAST_CONV, &inputs), node, &[&WINDOW[..], &ACTIVATION].concat()))
}

/// A pointwise convolution gives each pixel's four successors, which are then spread out.
fn doubling(editor: &mut Editor, index: usize, twins: &mut Twins, node: &Node) -> Option<Node> {
    let (weight, bias) = (editor.constant(&node.input[1])?, editor.constant(&node.input[2])?);
    let &[channels, outputs, ..] = weight.shape() else { return None };
    let source =
        |[row, _, _, channel]: [usize; 4]| Some((channel * outputs + row % outputs) * 4 + row / outputs);
    let weight = editor.add_constant(&rearranged(&weight, [4 * outputs, 1, 1, channels], source));
    let bias =
        editor.add_constant(&HostTensor::from_bytes(bias.dtype(), &[4 * outputs], &bias.bytes().repeat(4)));
    let pointwise = ours(LAST_CONV, &[twins.make(editor, index, &node.input[0]), weight, bias]);
    let mut spread = |pointwise| ours("ChannelsLastSpread", &[editor.insert(index, pointwise)]);
    let Some(residual) = node.input.get(3) else {
        return Some(spread(with_attributes(pointwise, node, &ACTIVATION)));
    };
    let spread = spread(pointwise);
    let terms = [editor.insert(index, spread), twins.make(editor, index, residual)];
    Some(with_attributes(ours(COMBINE, &terms), node, &ACTIVATION))
}

/// ORT makes the sums, and one launch of ours does all the rest.
fn split(editor: &mut Editor, index: usize, node: &Node) -> Option<()> {
    let (bias, pads) = (editor.constant(&node.input[2])?, sized_list(node, "pads", &[0; 2])?);
    let sums = with_attributes(Node::of("", "Conv", &[&node.input[0], &node.input[1]], &[]), node, &WINDOW);
    let sums = Node { name: node.name.clone(), ..sums.with_ints("pads", &pads.repeat(2)) };
    let is_bare = node.input.len() == 3 && node.get("slope").is_none();
    let last = if is_bare && bias.bytes().iter().all(|&byte| byte == 0) {
        sums
    } else {
        let bias = HostTensor::from_bytes(bias.dtype(), &[1, bias.shape()[0], 1, 1], bias.bytes());
        let mut terms = vec![editor.insert(index, sums), editor.add_constant(&bias)];
        terms.extend(node.input.get(3).cloned());
        with_attributes(ours(COMBINE, &terms), node, &ACTIVATION)
    };
    editor.put(index, Node { output: node.output.clone(), ..last });
    Some(())
}

fn deformable(editor: &mut Editor, index: usize, twins: &mut Twins, mut node: Node, dtype: DType) -> Node {
    let has_own_mask = node.input[2] != node.input[1];
    for input in &mut node.input[..3] {
        *input = twins.make(editor, index, input);
    }
    if !has_own_mask && let Some((offsets, spare)) = widened(editor, index, &node.input[1], vector_len(dtype))
    {
        node.input[1..3].fill(offsets);
        node = node.with_int("spare_offsets", spare as i64);
    }
    Node { output: Vec::new(), ..node.with_int("channels_last", 1) }
}

/// The convolution that gives `twin`, with channels added until they fill whole vectors, and how many that took.
/// Offsets come in 18 or 27, which would keep it off the tensor cores.
fn widened(editor: &mut Editor, index: usize, twin: &str, vector_len: usize) -> Option<(String, usize)> {
    let mut node =
        editor.producer(twin).filter(|node| node.is_ours(LAST_CONV) && node.input.len() == 3)?.clone();
    let (weight, bias) = (editor.constant(&node.input[1])?, editor.constant(&node.input[2])?);
    let outputs = weight.shape()[0];
    let padded = outputs.next_multiple_of(vector_len);
    (padded > outputs && int_attribute(&node, "group", 1) == Some(1)).then_some(())?;
    editor.spend(weight.bytes().len())?;
    for (input, tensor) in node.input[1..].iter_mut().zip([weight, bias]) {
        let mut wide = HostTensor::filled(tensor.dtype(), &[&[padded], &tensor.shape()[1..]].concat(), 0);
        wide.bytes_mut()[..tensor.bytes().len()].copy_from_slice(tensor.bytes());
        *input = editor.add_constant(&wide);
    }
    // The original stays if something else reads it, and two nodes cannot share a name.
    Some((editor.insert(index, Node { name: None, output: Vec::new(), ..node }), padded - outputs))
}
