//! PyTorch's ATen fallback writes an op as a node that names it, and whose settings are inputs.
//!
//! The op `ATen` runs `grid_sampler` as it stands. The other operators that we have become their own ops
//! here.

use super::Context;
use crate::graph::{Node, Patch};
use crate::ops;

type Translation = fn(&Patch, &str) -> Option<Node>;

const OPERATORS: &[(&str, Translation)] =
    &[("cummax", scan), ("cummin", scan), ("layer_norm", layer_norm), ("instance_norm", instance_norm)];

pub fn translates(operator: &str) -> bool {
    OPERATORS.iter().any(|(own, _)| *own == operator)
}

pub fn translate(patch: &Patch, _: &Context) -> Option<()> {
    let node = patch.node;
    ops::find(&node.domain, &node.op).filter(|op| op.name == "ATen")?;
    let operator = node.text("operator", "")?;
    let (_, translation) = OPERATORS.iter().find(|(own, _)| *own == operator)?;
    patch.finish(translation(patch, &operator)?)
}

fn scan(patch: &Patch, operator: &str) -> Option<Node> {
    Some(Node::ours(operator, &[patch.node.input(0)?]).with("dim", patch.setting(1)? as i64))
}

fn layer_norm(patch: &Patch, _: &str) -> Option<Node> {
    let &[input, _, scale, bias, ..] = &patch.node.inputs[..] else { return None };
    let axis = -(patch.constant(patch.node.input(1)?)?.len() as i64);
    Some(
        Node::ours("LayerNorm", &[input, scale, bias])
            .with("axis", axis)
            .with("epsilon", patch.setting(4)? as f32),
    )
}

fn instance_norm(patch: &Patch, _: &str) -> Option<Node> {
    let (input, uses_own_statistics) = (patch.node.input(0)?, patch.setting(5)? != 0.0);
    let channels = || patch.op("Gather", &[patch.op("Shape", &[input]), patch.list(&[1])]);
    let [scale, bias] = [(1, 1f32), (2, 0.0)].map(|(at, default)| {
        patch.node.input(at).unwrap_or_else(|| patch.op("Expand", &[patch.scalar(default), channels()]))
    });
    let node = Node::ours("TRTInstanceNormalization", &[input, scale, bias]);
    Some(node.with("epsilon", patch.setting(7)? as f32)).filter(|_| uses_own_statistics)
}
