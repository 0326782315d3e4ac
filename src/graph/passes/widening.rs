//! A model with f16 weights computes in f32 on the CPU, from end to end.
//!
//! A node that moves gives a wide twin of its output, and a Cast after it gives the output as it was. The next one
//! reads the twin, so only the Casts at the edges are left with readers.

use super::Context;
use crate::graph::facts::{Kind, kind_of};
use crate::graph::{Attribute, Constant, Id, Node, Patch};
use crate::tensor::DType::{F16, F32};

pub fn widen(patch: &Patch, context: &Context) -> Option<()> {
    let is_half = |value: &Id| patch[*value].dtype == Some(F16);
    let node = Some(patch.node).filter(|node| node.inputs.iter().chain(&node.outputs).any(is_half))?;
    // Elsewhere a Cast to f16 is there for its rounding.
    let has_half_weight = |node: &Node| {
        (node.is_among("Conv ConvTranspose DeformConv Gemm MatMul") || node.declaration().is_some())
            && node.inputs.iter().any(|input| is_half(input) && patch.constant(*input).is_some())
    };
    context.is_half_model.get_or_init(|| patch.nodes().any(has_half_weight)).then_some(())?;
    let takes_types_from_inputs = (kind_of(node) != Kind::Varying
        || node.declaration().is_some()
        || node.is_among("GRU LSTM RNN NonZero"))
        && node.writes().all(|output| patch[output].dtype.is_some())
        && !node.has("output_dtype")
        && !node.is("Constant");
    // An Identity may pass on a sequence.
    let is_tensor = !node.is("Identity") || patch[node.outputs[0]].rank().is_some();
    (takes_types_from_inputs && is_tensor).then_some(())?;

    let mut wide = node.clone();
    for input in wide.inputs.iter_mut().filter(|input| is_half(input)) {
        *input = wide_twin(patch, *input)?;
    }
    if node.is("Cast") && patch[wide.input(0)?].dtype == Some(F32) && node.outputs.iter().any(is_half) {
        return (wide.inputs != node.inputs).then(|| patch.push(wide));
    }
    match node.attribute("value") {
        Some(Attribute::Tensor(filling)) => wide = wide.with("value", Attribute::Tensor(filling.widened()?)),
        _ if node.is("Cast") && node.outputs.iter().any(is_half) => wide = wide.with("to", F32 as i64),
        _ => {}
    }
    let mut casts = Vec::new();
    for output in wide.outputs.iter_mut().filter(|output| is_half(output)) {
        let narrow = std::mem::replace(output, patch.output_for(&node.op));
        casts.push(Node {
            outputs: vec![narrow],
            ..Node::standard("Cast", &[*output]).with("to", F16 as i64)
        });
    }
    casts.retain(|cast| patch.is_read(cast.outputs[0]));
    std::iter::once(wide).chain(casts).for_each(|node| patch.push(node));
    Some(())
}

fn wide_twin(patch: &Patch, value: Id) -> Option<Id> {
    let make = || match patch.constant(value).and_then(Constant::widened) {
        Some(tensor) => Some(patch.stored(tensor)),
        None => Some(patch.cast(value, F32)),
    };
    patch
        .before(value, "Cast")
        .filter(|&wide| patch[wide].dtype == Some(F32))
        .or_else(|| patch.shared((value, "wide", 0), make))
}

/// Has a node read past the Casts that change nothing, which would hide patterns.
pub fn skip_idle_casts(patch: &Patch, context: &Context) -> Option<()> {
    let source = |&value: &Id| {
        patch.before(value, "Cast").filter(|&own| [own, value].map(|own| patch[own].dtype) == [Some(F32); 2])
    };
    let inputs: Vec<_> = patch.node.inputs.iter().map(|input| source(input).unwrap_or(*input)).collect();
    (context.is_half_model.get() == Some(&true) && inputs != patch.node.inputs)
        .then(|| patch.push(Node { inputs, ..patch.node.clone() }))
}
