//! Folds the element-wise ops that follow one of our convolutions into it.

use half::f16;
use half::slice::HalfFloatSliceExt;

use super::Editor;
use super::convolutions::{CONV, UP_CONV};
use crate::graph::onnx::Node;
use crate::graph::values::{count_elements, shape_of};
use crate::ops::Attributes;
use crate::tensor::{DType, HostTensor, element_count};

const DEFORM_V1: &str = "MMCVDeformConv2d";
pub const DEFORM_V2: &str = "MMCVModulatedDeformConv2d";
pub const FUSED_DEFORM: &str = "FusedDeformConv";

/// The attributes of an activation that has been folded in.
pub const ACTIVATION: [&str; 3] = ["slope", "low", "high"];

pub fn is_deformable(node: &Node) -> bool {
    [DEFORM_V1, DEFORM_V2, FUSED_DEFORM].iter().any(|op| node.is_ours(op))
}

/// One of our convolutions in the form that can absorb things, and the index of its weight. The bias follows that.
pub fn fusible(node: &Node) -> Option<(Node, usize)> {
    if node.output.len() != 1 || node.input.len() < 3 || node.get("slope").is_some() {
        return None;
    }
    if node.is_ours(CONV) || node.is_ours(UP_CONV) {
        return Some((node.clone(), 1));
    }
    let mut fused = is_deformable(node).then(|| node.clone())?;
    if node.is_ours(DEFORM_V1) {
        // The mask's place must be filled, and is not read.
        fused.input.insert(2, node.input[1].clone());
        fused = fused.with_text("mask", "none");
    } else if node.is_ours(DEFORM_V2) {
        fused = fused.with_text("mask", "given");
    }
    fused.set_op_type(FUSED_DEFORM.to_owned());
    (fused.input.len() > 3).then_some((fused, 3))
}

/// An f32 or f16 constant of at most `most` elements, as f32.
pub fn floats(editor: &Editor, value: &str, most: usize) -> Option<HostTensor> {
    let tensor = editor.constant_tensor(value)?;
    if tensor.data_type() != DType::F16 as i32 {
        return editor.floats(value, most);
    }
    let halves =
        count_elements(&tensor.dims).filter(|&len| len <= most).and_then(|_| editor.constant(value))?;
    Some(HostTensor::new(halves.shape(), &halves.values::<f16>().to_f32_vec()))
}

/// The only reader of a fusible node's output, and its index, if it gives one output in turn.
fn follower<'a>(editor: &'a Editor, node: &Node) -> Option<(usize, &'a Node)> {
    editor.sole_reader(&node.output[0]).filter(|(_, reader)| reader.output.len() == 1)
}

/// A binary node's input that is not `own`.
fn other_input<'a>(node: &'a Node, own: &str) -> Option<&'a str> {
    let [first, second] = &node.input[..] else { return None };
    Some(if first == own { second } else { first })
}

/// BatchNormalization, or a Mul or Add by one constant for each channel.
///
/// The CPU computes an f16 layer in f32, so it would only lose by rounding its weight again.
pub fn fold_affine(editor: &mut Editor, index: usize, takes_halves: bool) -> Option<()> {
    let (mut node, at) = fusible(editor.node(index)?).filter(|(node, at)| node.input.len() <= at + 2)?;
    let (reader_index, reader) = follower(editor, &node)?;
    let shape: [usize; 4] = shape_of(editor.constant_tensor(&node.input[at])?)?.try_into().ok()?;
    let is_half = editor.constant_tensor(&node.input[at])?.data_type() == DType::F16 as i32;
    (takes_halves || !is_half).then_some(())?;
    let (channels, run) = if node.is_ours(UP_CONV) {
        (shape[1], 4)
    } else {
        (shape[0], shape[1].checked_mul(shape[2])?.checked_mul(shape[3])?)
    };
    editor.spend(channels)?;
    let terms =
        affine_terms(editor, reader, &node.output[0], channels).filter(|_| run > 0 && channels > 0)?;
    let len = element_count(&shape).ok()?;
    editor.spend(len)?;
    let mut weight = floats(editor, &node.input[at], len)?;
    let mut bias = node
        .input
        .get(at + 1)
        .map_or(Some(Vec::new()), |bias| Some(floats(editor, bias, channels)?.to_f64()))?;
    if bias.is_empty() {
        bias.resize(channels, 0.0);
    }
    (bias.len() == channels).then_some(())?;

    for (values, (scale, _)) in weight.values_mut::<f32>().chunks_mut(run).zip(terms.iter().cycle()) {
        values.iter_mut().for_each(|value| *value *= *scale as f32);
    }
    let bias =
        bias.iter().zip(terms.iter().cycle()).map(|(bias, (scale, shift))| (bias * scale + shift) as f32);
    let bias = HostTensor::new(&[channels], &bias.collect::<Vec<_>>());
    let folded = [weight, bias].map(|tensor| if is_half { tensor.to_half() } else { tensor });
    let overflows =
        |tensor: &HostTensor| is_half && tensor.values::<f16>().iter().any(|value| value.is_infinite());
    (!folded.iter().any(overflows)).then_some(())?;
    node.input.truncate(at);
    node.input.extend(folded.iter().map(|tensor| editor.add_constant(tensor)));
    editor.absorb(index, node, reader_index);
    Some(())
}

/// The (scale, shift) that `reader` applies to each channel of `value`, or one pair for them all.
pub fn affine_terms(editor: &Editor, reader: &Node, value: &str, channels: usize) -> Option<Vec<(f64, f64)>> {
    let terms: Vec<_> = if reader.is("BatchNormalization") {
        let attributes = Attributes(&|name| reader.get(name));
        let list = |at: usize| {
            Some(
                floats(editor, reader.input.get(at)?, channels)
                    .filter(|list| list.shape() == [channels])?
                    .to_f64(),
            )
        };
        let (gamma, beta, mean, variance) = (list(1)?, list(2)?, list(3)?, list(4)?);
        let epsilon = f64::from(attributes.float("epsilon", Some(1e-5)).ok()?);
        (!attributes.flag("training_mode", false).ok()?).then_some(())?;
        let scale = |channel: usize| gamma[channel] / (variance[channel] + epsilon).sqrt();
        (0..channels)
            .map(|channel| (scale(channel), beta[channel] - mean[channel] * scale(channel)))
            .collect()
    } else {
        let term = |value| if reader.is("Mul") { (value, 0.0) } else { (1.0, value) };
        let constant = floats(
            editor,
            other_input(reader, value).filter(|_| reader.is("Mul") || reader.is("Add"))?,
            channels,
        )?;
        let shape = constant.shape();
        let fits =
            shape.iter().rev().enumerate().all(|(axis, &size)| size == 1 || (axis == 2 && size == channels));
        (fits && shape.len() <= 4).then(|| constant.to_f64().into_iter().map(term).collect())?
    };
    terms.iter().all(|(scale, shift)| scale.is_finite() && shift.is_finite()).then_some(terms)
}

/// An Add of another feature map. The kernel broadcasts if the two turn out to differ in shape.
pub fn fold_residual(editor: &mut Editor, index: usize) -> Option<()> {
    let (mut node, _) = fusible(editor.node(index)?).filter(|(node, _)| node.input.len() == 3)?;
    let (reader_index, reader) = follower(editor, &node).filter(|(_, reader)| reader.is("Add"))?;
    let residual = other_input(reader, &node.output[0]).filter(|residual| has_four_axes(editor, residual))?;
    node.input.push(residual.to_owned());
    editor.absorb(index, node, reader_index);
    Some(())
}

fn has_four_axes<'a>(editor: &'a Editor, mut value: &'a str) -> bool {
    const KEEPS_RANK: &str =
        "AveragePool BatchNormalization Clip Concat Identity LeakyRelu MaxPool Relu Resize Sigmoid Upsample";
    // Bounded, since a malformed graph may have a cycle.
    for _ in 0..16 {
        match editor.producer(value) {
            Some(node) if node.is_ours(CONV) || node.is_ours(UP_CONV) || is_deformable(node) => return true,
            Some(node) if !node.input.is_empty() && KEEPS_RANK.split(' ').any(|op| node.is(op)) => {
                value = &node.input[0]
            }
            _ => break,
        }
    }
    editor.declared_rank(value) == Some(4)
}

/// Relu, LeakyRelu, or a Clip with constant bounds.
pub fn fold_activation(editor: &mut Editor, index: usize) -> Option<()> {
    let (node, _) = fusible(editor.node(index)?)?;
    let (reader_index, reader) = follower(editor, &node)?;
    editor.absorb(index, with_activation(editor, node, reader)?, reader_index);
    Some(())
}

/// The node, with the attributes of the activation that `reader` is.
pub fn with_activation(editor: &Editor, node: Node, reader: &Node) -> Option<Node> {
    reader.is_standard().then_some(())?;
    let attributes = Attributes(&|name| reader.get(name));
    let bound = |at: usize, name, default| match reader.input.get(at).filter(|input| !input.is_empty()) {
        Some(input) => {
            if let &[bound] = floats(editor, input, 1)?.values() {
                Some(bound)
            } else {
                None
            }
        }
        None => attributes.float(name, Some(default)).ok(),
    };
    let (slope, low, high) = match reader.op_type() {
        "Relu" => (1.0, 0.0, f32::INFINITY),
        "LeakyRelu" => (attributes.float("alpha", Some(0.01)).ok()?, f32::NEG_INFINITY, f32::INFINITY),
        "Clip" => (1.0, bound(1, "min", f32::MIN)?, bound(2, "max", f32::MAX)?),
        _ => return None,
    };
    Some(node.with_float("slope", slope).with_float("low", low).with_float("high", high))
}
