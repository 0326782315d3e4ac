//! Moves the nodes that we have ops for into our own domain.
//!
//! Two libraries cannot register one domain on a session, so this leaves `mmdeploy` and `mmcv` to users' own.

use super::Context;
use crate::graph::{DOMAIN, Declared, Graph, Id, Node, Patch};
use crate::ops::{self, Port, PortType};
use crate::{Result, ensure};

/// Refuses nodes that only look like something that we can run.
pub fn refuse_foreign_forms(graph: &Graph) -> Result<()> {
    for node in graph.all_nodes() {
        // Their operands are ones that only the passes can prepare.
        ensure!(
            !ops::private_registry().any(|op| node.is_ours(op.name)),
            "node '{}' is a {}, which rustops writes for itself while loading. Serve the file from before that step",
            node.name,
            node.op
        );
        ensure!(
            !(node.is("NonMaxSuppression") && node.has("max_output_boxes_per_class")),
            "NonMaxSuppression node '{}' was altered by mmcv's TensorRT preprocessing. Serve the file from before that step",
            node.name
        );
    }
    Ok(())
}

/// The node as ours, followed by whatever makes its outputs what the file declares.
pub fn claim(patch: &Patch, _: &Context) -> Option<()> {
    let op = patch.node.declaration()?;
    if op.name == "Mark" {
        return patch.finish(Node::standard("Identity", &patch.node.inputs));
    }
    let mut ours = Node { domain: DOMAIN.to_owned(), op: op.name.to_owned(), ..patch.node.clone() };
    for ports in [&mut ours.inputs, &mut ours.outputs] {
        while ports.pop_if(|last| *last == Id::ABSENT).is_some() {}
    }
    let outputs = ours.outputs.iter_mut().zip(op.outputs).filter(|(output, _)| **output != Id::ABSENT);
    let conversions: Vec<_> = outputs.flat_map(|(output, port)| conform(patch, output, port)).collect();
    patch.push(ours);
    // Each conversion was put in front of the one before it.
    conversions.into_iter().rev().for_each(|conversion| patch.push(conversion));
    Some(())
}

/// The nodes that give `output` as it is declared, from the new value that they leave in its place.
fn conform(patch: &Patch, output: &mut Id, port: &Port) -> Vec<Node> {
    let (original, mut conversions) = (*output, Vec::new());
    let (declared, dims) = (patch.declared(original), patch.extents(original));
    let dtype = if let PortType::Fixed(own) = port.dtype { Some(own) } else { patch[original].dtype };
    let mut convert = |op, rest: &[Id]| {
        let result = std::mem::replace(output, patch.output_for(&patch.node.op));
        Node { outputs: vec![result], ..Node::standard(op, &[&[*output], rest].concat()) }
    };
    if let Some(wanted) = declared.dtype.filter(|&wanted| dtype != Some(wanted)) {
        conversions.push(convert("Cast", &[]).with("to", wanted as i64));
    }
    // Some exporters merge the last two axes.
    if let Some(rank @ 1..) = declared.dims.as_ref().map(Vec::len)
        && dims.as_ref().is_some_and(|own| own.len() == rank + 1)
    {
        conversions.push(convert("Reshape", &[patch.list(&[vec![0; rank - 1], vec![-1]].concat())]));
    }
    // TensorRT takes over a part of the graph only if the values that enter it have shapes.
    let is_described = *output == original && declared.dtype.is_some() && declared.dims.is_some();
    if dtype.is_some() && dims.is_some() && !is_described {
        patch.redeclare(*output, Declared { dtype, dims });
    }
    conversions
}

/// Drops an optional last output that nothing reads, such as attention's weights.
pub fn drop_unread_output(patch: &Patch, _: &Context) -> Option<()> {
    let mut node = patch.node.declaration().map(|_| patch.node.clone())?;
    let last = node.outputs.pop()?;
    let port = node.declaration()?.outputs.get(node.outputs.len())?;
    (port.optional && !patch.is_read(last)).then(|| patch.push(node))
}
