//! Deformable convolutions in the form that TensorRT takes from 10.1 on, so that they need no cut.

use crate::graph::fragment::Fragment;
use crate::graph::nodes::{all_nodes, for_each_body};
use crate::graph::onnx::{Model, Node};
use crate::graph::standard::to_standard;
use crate::ops::{self, Declaration};
use crate::{Result, bail};

/// Our nodes must not have been claimed.
pub fn use_standard_deform_conv(model: &mut Model) -> Result<()> {
    let is_wanted = |op: &Declaration| matches!(op.name, "MMCVModulatedDeformConv2d" | "MMCVDeformConv2d");
    if all_nodes(model).iter().any(|node| ops::find(node.domain(), node.op_type()).is_some_and(is_wanted)) {
        for (op, reason) in to_standard(model, &is_wanted)?.into_keys() {
            if let Some(reason) = reason {
                bail!("{op} cannot become a standard DeformConv: {reason}");
            }
        }
    }
    for_each_body(model, &mut |graph| {
        for node in std::mem::take(&mut graph.node) {
            graph.node.extend(with_bias(node));
        }
        Ok(())
    })
}

/// TensorRT's parser reads the bias of every node that has a mask. The new nodes read only constants.
fn with_bias(mut node: Node) -> Vec<Node> {
    let mut fragment = Fragment::replacing(&node);
    if let (true, [_, weight, _, bias, _]) = (node.is("DeformConv"), &mut node.input[..])
        && bias.is_empty()
    {
        let zero = fragment.constant(&[], &[0f32]);
        let zero = fragment.add("CastLike", &[&zero, weight]);
        let filters = fragment.push(Node::of("", "Shape", &[weight], &[]).with_int("end", 1));
        *bias = fragment.add("Expand", &[&zero, &filters]);
    }
    fragment.ending_in(node)
}
