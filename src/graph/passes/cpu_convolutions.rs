//! The final form of our layers on the CPU.

use std::hash::{DefaultHasher, Hash, Hasher};

use super::Context;
use super::activations::ACTIVATION;
use super::channels_last::{constant_twin, finish_moved, make_twin, twin};
use super::convolutions::{LAST_CONV, UP_CONV, WINDOW, is_adopted, spread_weight};
use super::folding::{FUSED_DEFORM, fusible, is_deformable};
use super::linear::LINEAR;
use super::lstm::STEPS;
use super::rounding::precision_of;
use super::slices::{Part, parts_of};
use crate::graph::{Node, Patch};
use crate::tensor::DType;

/// Takes each convolution that was adopted.
pub fn settle(patch: &Patch) -> Option<()> {
    if is_deformable(patch.node) {
        return deformable(patch);
    }
    let node = Some(patch.node).filter(|node| is_adopted(node))?;
    let [image, stored, bias, ..] = node.inputs[..] else { return None };
    let input = make_twin(patch, image)?;
    let mut moved = Node::ours(LAST_CONV, &[input, stored, bias]);
    moved = moved
        .with_those_of(node, &WINDOW)
        .with_those_of(node, &ACTIVATION)
        .with_those_of(node, &["adds_last", "joins"]);
    if node.is_ours(UP_CONV) {
        let [_, _, height, width] = patch.constant(stored)?.shape()?;
        moved.inputs[1] = spread_weight(patch, stored)?;
        moved = moved.with("spread", [height, width].map(|side| side as i64));
    } else {
        moved.inputs[1] = constant_twin(patch, stored, 0)?;
    }
    if let Some(parts) =
        parts_of(patch, input).filter(|parts| parts.len() == 1 || node.int("group", 1) == Some(1))
    {
        moved.inputs[0] = parts[0].map;
        moved.inputs.extend(parts[1..].iter().map(|part| part.map));
        moved = moved.with("slices", Part::as_attribute(&parts));
    }
    if let Some(residual) = node.input(3) {
        let residual = make_twin(patch, residual)?;
        // The op reads as many channels of a slice as it gives.
        let outputs = patch.constant(stored)?.dims()[usize::from(node.is_ours(UP_CONV))];
        match parts_of(patch, residual).as_deref() {
            Some([part]) if part.count == outputs && outputs > 1 => {
                moved.inputs.push(part.map);
                moved = moved.with("residual_start", part.start);
            }
            _ => moved.inputs.push(residual),
        }
    }
    finish_moved(patch, moved)
}

/// Among ONNX Runtime's layers, the kernel's own transposition of the input is the cheaper.
fn deformable(patch: &Patch) -> Option<()> {
    let node = fusible(patch.node).map_or_else(|| patch.node.clone(), |(fused, _)| fused);
    twin(patch, node.input(0)?).filter(|_| node.is_ours(FUSED_DEFORM))?;
    patch.constant(node.input(3)?)?.shape::<4>()?;
    let mut moved = node.with("channels_last", 1).with("weight_channels_last", 1);
    moved.inputs[3] = constant_twin(patch, moved.inputs[3], 0)?;
    for input in &mut moved.inputs[..3] {
        *input = make_twin(patch, *input)?;
    }
    finish_moved(patch, moved)
}

/// Has the graph hold each weight as its kernel reads it, so that the original is not kept too.
pub fn pack(patch: &Patch, context: &Context) -> Option<()> {
    let mut node = match patch.node {
        node if [LAST_CONV, LINEAR, STEPS, FUSED_DEFORM].iter().any(|op| node.is_ours(op)) => node.clone(),
        node if is_deformable(node) => fusible(node)?.0,
        _ => return None,
    };
    let at = if node.is_ours(FUSED_DEFORM) { 3 } else { 1 };
    let (weight, op) = (node.input(at)?, node.declaration()?);
    let stored = patch.constant(weight).filter(|stored| stored.dtype() == Some(DType::F32))?;
    let precision = precision_of(patch, context).name();
    node = node.with("weight_shape", stored.dims()).with("precision", precision);
    let make = || {
        let (plain, mut constants) = (stored.to_host()?, vec![None; at]);
        constants.push(Some(&plain));
        Some(patch.stored(node.parse(|own| op.packed_constants(own, &constants)).ok()?.pop()?.1.into()))
    };
    // Readers share a packed weight if they agree in all that its form may depend on.
    let mut form = DefaultHasher::new();
    precision.hash(&mut form);
    ["group", "groups", "deform_groups", "strides", "dilations", "spread", "weight_channels_last"]
        .map(|name| node.ints(name))
        .hash(&mut form);
    node.inputs[at] = patch.shared((weight, op.name, form.finish() as usize), make)?;
    patch.finish(node)
}
