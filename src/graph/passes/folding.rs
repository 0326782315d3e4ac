//! Folds an element-wise op into the layer of ours that comes before it.

use half::f16;

use super::Context;
use super::activations::{Activation, is_activated};
use super::convolutions::{UP_CONV, is_adopted};
use super::linear::LINEAR;
use crate::graph::{Graph, Id, Node, Patch, Target};
use crate::tensor::{DType, HostTensor};

pub const DEFORM_V1: &str = "MMCVDeformConv2d";
pub const DEFORM_V2: &str = "MMCVModulatedDeformConv2d";
pub const FUSED_DEFORM: &str = "FusedDeformConv";

pub fn is_deformable(node: &Node) -> bool {
    [DEFORM_V1, DEFORM_V2, FUSED_DEFORM].iter().any(|op| node.is_ours(op))
}

fn is_plain(node: &Node) -> bool {
    is_adopted(node) || node.is_ours(LINEAR)
}

/// One of our layers in the form that can take things in, and the index of its weight. The bias follows that.
pub fn fusible(node: &Node) -> Option<(Node, usize)> {
    (node.outputs.len() == 1 && node.inputs.len() >= 3 && !is_activated(node)).then_some(())?;
    if is_plain(node) {
        return Some((node.clone(), 1));
    }
    let mut fused = is_deformable(node).then(|| Node { op: FUSED_DEFORM.to_owned(), ..node.clone() })?;
    if node.is_ours(DEFORM_V1) {
        // The mask's place must be filled, and is not read.
        fused.inputs.insert(2, node.inputs[1]);
        fused = fused.with("mask", "none");
    } else if node.is_ours(DEFORM_V2) {
        fused = fused.with("mask", "given");
    }
    (fused.inputs.len() > 3).then_some((fused, 3))
}

/// For each input of the patch's node that only it reads, from a fusible node: that input, and what [`fusible`] gives.
fn sources(patch: &Patch) -> impl Iterator<Item = (Id, Node, usize)> {
    let inputs = patch.node.inputs.iter().take(if patch.node.is_among("Add Mul") { 2 } else { 1 });
    inputs.filter(|_| patch.node.outputs.len() == 1).filter_map(|&input| {
        let (node, weight_at) = fusible(patch.sole_source(input)?)?;
        Some((input, node, weight_at))
    })
}

/// BatchNormalization, or a Mul or Add by one constant for each channel.
pub fn affine(patch: &Patch, context: &Context) -> Option<()> {
    patch.node.is_among("BatchNormalization Mul Add").then_some(())?;
    let (sums, mut node, at) = sources(patch).find(|(_, node, at)| node.inputs.len() <= at + 2)?;
    let stored = patch.constant(node.inputs[at])?;
    let shape = stored.shape::<4>().or(stored.shape().map(|[outputs, inputs]| [outputs, inputs, 1, 1]));
    let shape = shape.filter(|shape| !shape.contains(&0))?;
    let (channels, run) = if node.is_ours(UP_CONV) {
        (shape[1], shape[2] * shape[3])
    } else {
        (shape[0], stored.len() / shape[0])
    };
    let terms = affine_terms(patch, patch.node, sums, channels, node.is_ours(LINEAR))?;
    let is_half = stored.dtype() == Some(DType::F16);
    patch.require(
        !is_half || context.target != Target::Cpu,
        "the CPU would only lose by rounding an f16 weight again",
    )?;
    let bias =
        node.input(at + 1).map_or(Some(Vec::new()), |own| Some(patch.floats(own, channels)?.to_f64()))?;
    (bias.is_empty() || bias.len() == channels).then_some(())?;
    let store = |tensor: HostTensor| {
        let tensor = if is_half { tensor.to_half() } else { tensor };
        let overflows = is_half && tensor.values::<f16>().iter().any(|value| value.is_infinite());
        patch
            .require(!overflows, "the weight would be too large for f16")
            .map(|()| patch.stored(tensor.into()))
    };
    if terms.iter().any(|&(scale, _)| scale != 1.0) {
        patch.spend(stored.len())?;
        let mut weight = patch.floats(node.inputs[at], usize::MAX)?;
        for (values, (scale, _)) in weight.values_mut::<f32>().chunks_mut(run).zip(terms.iter().cycle()) {
            values.iter_mut().for_each(|value| *value *= *scale as f32);
        }
        node.inputs[at] = store(weight)?;
    }
    patch.spend(channels)?;
    let shifted =
        |(at, (scale, shift)): (usize, &(f64, f64))| (bias.get(at).unwrap_or(&0.0) * scale + shift) as f32;
    let bias: Vec<_> = (0..channels).zip(terms.iter().cycle()).map(shifted).collect();
    node.inputs.truncate(at + 1);
    node.inputs.push(store(HostTensor::new(&[channels], &bias))?);
    patch.finish(node)
}

/// The (scale, shift) that `reader` applies to each channel of `value`, or one pair for them all.
pub fn affine_terms(
    graph: &Graph,
    reader: &Node,
    value: Id,
    channels: usize,
    is_linear: bool,
) -> Option<Vec<(f64, f64)>> {
    // A linear layer's channels come last, and a map's second.
    let (rank, from_end) = if is_linear { (graph[value].rank().unwrap_or(1), 0) } else { (4, 2) };
    let terms: Vec<_> = if reader.is("BatchNormalization") {
        (rank == from_end + 2).then_some(())?;
        let list = |at| {
            Some(graph.floats(reader.input(at)?, channels).filter(|own| own.shape() == [channels])?.to_f64())
        };
        let (gamma, beta, mean, variance) = (list(1)?, list(2)?, list(3)?, list(4)?);
        let epsilon = f64::from(reader.float("epsilon", 1e-5)?);
        (reader.int("training_mode", 0)? == 0).then_some(())?;
        let scale = |channel: usize| gamma[channel] / (variance[channel] + epsilon).sqrt();
        (0..channels).map(|at| (scale(at), beta[at] - mean[at] * scale(at))).collect()
    } else {
        let term = |value| if reader.is("Mul") { (value, 0.0) } else { (1.0, value) };
        let constant = graph.floats(reader.other_input(value)?, channels)?;
        let mut sizes = constant.shape().iter().rev().enumerate();
        let fits = sizes.len() <= rank
            && sizes.all(|(axis, &size)| size == 1 || (axis == from_end && size == channels));
        fits.then(|| constant.to_f64().into_iter().map(term).collect())?
    };
    terms.iter().all(|(scale, shift)| scale.is_finite() && shift.is_finite()).then_some(terms)
}

/// An Add of another tensor. The kernel broadcasts if the two turn out to differ in shape.
pub fn residual(patch: &Patch, _: &Context) -> Option<()> {
    add_to_layer(patch, |node| Some(node).filter(|node| !is_activated(node)).cloned())
}

/// The same after the layer's activation, as in YOLO.
pub fn late_residual(patch: &Patch, _: &Context) -> Option<()> {
    add_to_layer(patch, |node| is_activated(node).then(|| node.clone().with("adds_last", true)))
}

fn add_to_layer(patch: &Patch, taking_it: impl Fn(&Node) -> Option<Node>) -> Option<()> {
    let sum = Some(patch.node).filter(|node| node.is("Add") && node.outputs.len() == 1)?;
    let layer = |&sums: &Id| {
        Some((
            sums,
            taking_it(patch.sole_source(sums).filter(|node| is_plain(node) && node.inputs.len() == 3)?)?,
        ))
    };
    let (sums, mut node) = sum.inputs.iter().find_map(layer)?;
    let residual = sum.other_input(sums).filter(|&other| patch.constant(other).is_none())?;
    let rank = if node.is_ours(LINEAR) { patch[sums].rank().filter(|&rank| rank <= 4)? } else { 4 };
    patch.require(
        patch.likely_rank(residual) == Some(rank),
        "the other term is not known to have as many axes",
    )?;
    node.inputs.push(residual);
    patch.finish(node)
}

pub fn activation(patch: &Patch, context: &Context) -> Option<()> {
    let activation = Activation::ending_in(patch, patch.node, context.target == Target::Cpu)?;
    let (node, _) = fusible(patch.source_for(activation.input, activation.reads)?)?;
    patch.finish(activation.folded_into(node))
}
