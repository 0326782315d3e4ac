//! Deformable convolutions in the form that TensorRT takes from 10.1 on, so that they need no cut.

use crate::graph::{Graph, Id, Node, Patch, to_standard};
use crate::ops::Declaration;
use crate::{Result, bail};

/// Our nodes must not have been claimed.
pub fn use_standard_deform_conv(graph: &mut Graph) -> Result<()> {
    let is_wanted = |op: &Declaration| matches!(op.name, "MMCVModulatedDeformConv2d" | "MMCVDeformConv2d");
    for (op, reason) in to_standard(graph, &is_wanted)?.into_keys() {
        if let Some(reason) = reason {
            bail!("standard_deform_conv: {op} cannot become a standard DeformConv: {reason}");
        }
    }
    graph.sweep_all(add_bias);
    Ok(())
}

/// TensorRT's parser reads the bias of every node that has a mask. The new nodes read only constants.
fn add_bias(patch: &Patch) -> Option<()> {
    let mut node = patch.node.is("DeformConv").then(|| patch.node.clone())?;
    let [_, weight, _, bias @ Id::ABSENT, _] = &mut node.inputs[..] else { return None };
    let filters = patch.add(Node::standard("Shape", &[*weight]).with("end", 1));
    *bias = patch.op("Expand", &[patch.op("CastLike", &[patch.scalar(0f32), *weight]), filters]);
    patch.finish(node)
}
