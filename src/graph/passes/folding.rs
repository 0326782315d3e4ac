//! Folds an element-wise op into the convolution of ours that comes before it.

use half::f16;

use super::Context;
use super::convolutions::{UP_CONV, is_plain};
use crate::graph::{Graph, Id, Node, Patch, Target};
use crate::tensor::{DType, HostTensor};

pub const DEFORM_V1: &str = "MMCVDeformConv2d";
pub const DEFORM_V2: &str = "MMCVModulatedDeformConv2d";
pub const FUSED_DEFORM: &str = "FusedDeformConv";

/// The attributes of an activation that has been folded in.
pub const ACTIVATION: [&str; 3] = ["slope", "low", "high"];

pub fn is_deformable(node: &Node) -> bool {
    [DEFORM_V1, DEFORM_V2, FUSED_DEFORM].iter().any(|op| node.is_ours(op))
}

/// One of our convolutions in the form that can take things in, and the index of its weight. The bias follows that.
pub fn fusible(node: &Node) -> Option<(Node, usize)> {
    (node.outputs.len() == 1 && node.inputs.len() >= 3 && !node.has("slope")).then_some(())?;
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

/// A binary node's input that is not `own`.
fn other_input(node: &Node, own: Id) -> Option<Id> {
    let [first, second] = node.inputs[..] else { return None };
    Some(if first == own { second } else { first })
}

/// BatchNormalization, or a Mul or Add by one constant for each channel.
pub fn affine(patch: &Patch, context: &Context) -> Option<()> {
    patch.node.is_among("BatchNormalization Mul Add").then_some(())?;
    let (sums, mut node, at) = sources(patch).find(|(_, node, at)| node.inputs.len() <= at + 2)?;
    let stored = patch.constant(node.inputs[at])?;
    let shape = stored.shape::<4>().filter(|shape| !shape.contains(&0))?;
    let (channels, run) =
        if node.is_ours(UP_CONV) { (shape[1], 4) } else { (shape[0], stored.len() / shape[0]) };
    let terms = affine_terms(patch, patch.node, sums, channels)?;
    let is_half = stored.dtype() == Some(DType::F16);
    patch.require(
        !is_half || context.target != Target::Cpu,
        "the CPU would only lose by rounding an f16 weight again",
    )?;
    patch.spend(stored.len() + channels)?;
    let mut weight = patch.floats(node.inputs[at], usize::MAX)?;
    let bias =
        node.input(at + 1).map_or(Some(Vec::new()), |own| Some(patch.floats(own, channels)?.to_f64()))?;
    (bias.is_empty() || bias.len() == channels).then_some(())?;

    for (values, (scale, _)) in weight.values_mut::<f32>().chunks_mut(run).zip(terms.iter().cycle()) {
        values.iter_mut().for_each(|value| *value *= *scale as f32);
    }
    let shifted =
        |(at, (scale, shift)): (usize, &(f64, f64))| (bias.get(at).unwrap_or(&0.0) * scale + shift) as f32;
    let bias: Vec<_> = (0..channels).zip(terms.iter().cycle()).map(shifted).collect();
    let folded =
        [weight, HostTensor::new(&[channels], &bias)].map(|own| if is_half { own.to_half() } else { own });
    let overflows = |own: &HostTensor| is_half && own.values::<f16>().iter().any(|value| value.is_infinite());
    patch.require(!folded.iter().any(overflows), "the weight would be too large for f16")?;
    node.inputs.truncate(at);
    node.inputs.extend(folded.iter().map(|tensor| patch.tensor(tensor)));
    patch.finish(node)
}

/// The (scale, shift) that `reader` applies to each channel of `value`, or one pair for them all.
pub fn affine_terms(graph: &Graph, reader: &Node, value: Id, channels: usize) -> Option<Vec<(f64, f64)>> {
    let terms: Vec<_> = if reader.is("BatchNormalization") {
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
        let constant = graph.floats(other_input(reader, value)?, channels)?;
        let mut sizes = constant.shape().iter().rev().enumerate();
        let fits =
            sizes.len() <= 4 && sizes.all(|(axis, &size)| size == 1 || (axis == 2 && size == channels));
        fits.then(|| constant.to_f64().into_iter().map(term).collect())?
    };
    terms.iter().all(|(scale, shift)| scale.is_finite() && shift.is_finite()).then_some(terms)
}

/// An Add of another feature map. The kernel broadcasts if the two turn out to differ in shape.
pub fn residual(patch: &Patch, _: &Context) -> Option<()> {
    patch.node.is("Add").then_some(())?;
    let (sums, mut node, _) = sources(patch).find(|(_, node, _)| node.inputs.len() == 3)?;
    let residual = other_input(patch.node, sums).filter(|&other| patch.constant(other).is_none())?;
    patch.require(patch.likely_rank(residual) == Some(4), "the other term is not known to have four axes")?;
    node.inputs.push(residual);
    patch.finish(node)
}

pub fn activation(patch: &Patch, _: &Context) -> Option<()> {
    patch.node.is_among("Relu LeakyRelu Clip").then_some(())?;
    let (_, node, _) = sources(patch).next()?;
    patch.finish(patch.expect(with_activation(patch, node, patch.node), "its bounds are not constants")?)
}

/// The node, with the attributes of the activation that `reader` is: Relu, LeakyRelu, or a Clip with constant bounds.
pub fn with_activation(graph: &Graph, node: Node, reader: &Node) -> Option<Node> {
    let bound = |at, name, default| match reader.input(at) {
        Some(input) => graph.real(input).map(|bound| bound as f32),
        None => reader.float(name, default),
    };
    let (slope, low, high) = match reader.is_standard().then_some(reader.op.as_str())? {
        "Relu" => (1.0, 0.0, f32::INFINITY),
        "LeakyRelu" => (reader.float("alpha", 0.01)?, f32::NEG_INFINITY, f32::INFINITY),
        "Clip" => (1.0, bound(1, "min", f32::MIN)?, bound(2, "max", f32::MAX)?),
        _ => return None,
    };
    Some(node.with("slope", slope).with("low", low).with("high", high))
}
