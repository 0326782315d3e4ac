//! Moves the nodes that we have ops for into our own domain.
//!
//! Two libraries cannot register one domain on a session, so this leaves `mmdeploy` and `mmcv` to users' own.

use std::collections::{HashMap, HashSet};

use super::Extent;
use super::nodes::{all_nodes, for_each_body, import_domains, with_nested};
use super::onnx::{Graph, Model, Node, ValueInfo};
use super::values::{from_host, shape_of};
use crate::ops::{self, Attributes, Declaration, Dim, PortType, Shapes};
use crate::tensor::{DType, HostTensor};
use crate::{Result, ensure};

pub const DOMAIN: &str = "rustops";

/// The op behind a node that [`claim`] has moved.
pub fn declaration_of(node: &Node) -> Option<&'static Declaration> {
    (node.domain() == DOMAIN).then_some(())?;
    ops::registry().chain(ops::private_registry()).find(|op| op.name == node.op_type())
}

/// Returns whether the model changed.
pub fn claim(model: &mut Model) -> Result<bool> {
    let local = |domain: &str, name: &str| (domain.to_owned(), name.to_owned());
    let functions: HashSet<_> = model.functions.iter().map(|f| local(f.domain(), f.name())).collect();
    let mut changed = false;
    for_each_body(model, &mut |graph| {
        let (mut known, mut described) = (None, Vec::new());
        let mut nodes = Vec::with_capacity(graph.node.len());
        for node in std::mem::take(&mut graph.node) {
            refuse_tensorrt_nms(&node)?;
            match ops::find(node.domain(), node.op_type()) {
                Some(op) if !functions.contains(&local(node.domain(), node.op_type())) => {
                    let known = known.get_or_insert_with(|| known_values(graph));
                    nodes.extend(claim_node(node, op, known, &mut described));
                    changed = true;
                }
                _ => nodes.push(node),
            }
        }
        graph.node = nodes;
        let names: HashSet<_> = described.iter().map(ValueInfo::name).collect();
        graph.value_info.retain(|info| !names.contains(info.name()));
        graph.value_info.extend(described);
        Ok(())
    })?;
    Ok(import_missing_domains(model) || changed)
}

/// Returns whether there was one.
pub(super) fn import_missing_domains(model: &mut Model) -> bool {
    let mut changed = false;
    for function in &mut model.functions {
        changed |= import_domains(&mut function.opset_import, &with_nested(&function.node));
    }
    let mut opsets = std::mem::take(&mut model.opset_import);
    changed |= import_domains(&mut opsets, &all_nodes(model));
    model.opset_import = opsets;
    changed
}

fn refuse_tensorrt_nms(node: &Node) -> Result<()> {
    ensure!(
        !(node.is("NonMaxSuppression") && node.get("max_output_boxes_per_class").is_some()),
        "NonMaxSuppression node '{}' was altered by mmcv's TensorRT preprocessing. Serve the file from before that step",
        node.name()
    );
    Ok(())
}

/// What the file says of each value.
type Known = HashMap<String, (Option<DType>, Option<Vec<Extent>>)>;

fn known_values(graph: &Graph) -> Known {
    let constants = graph.initializer.iter().map(|tensor| {
        let dims = shape_of(tensor).map(|shape| shape.into_iter().map(Extent::Fixed).collect());
        (tensor.name().to_owned(), (DType::from_onnx(tensor.data_type()), dims))
    });
    let declared = graph.value_info.iter().chain(&graph.input).chain(&graph.output);
    constants.chain(declared.map(|info| (info.name().to_owned(), (info.dtype(), info.dims())))).collect()
}

/// The node as ours, followed by whatever makes its outputs what the file declares.
/// `described` gains the outputs that the file said too little about.
fn claim_node(
    mut node: Node,
    op: &Declaration,
    known: &mut Known,
    described: &mut Vec<ValueInfo>,
) -> Vec<Node> {
    if op.name == "Mark" {
        let identity = Node::of("", "Identity", &[], &[]);
        return vec![Node { name: node.name, input: node.input, output: node.output, ..identity }];
    }
    node.set_domain(DOMAIN.to_owned());
    node.set_op_type(op.name.to_owned());
    for names in [&mut node.input, &mut node.output] {
        while names.pop_if(|name| name.is_empty()).is_some() {}
    }

    let main = op.main_input().and_then(|input| known.get(node.input.get(input)?)?.0);
    let shapes = output_shapes(&node, op, known);
    let mut conversions = Vec::new();
    for (index, (output, port)) in node.output.iter_mut().zip(op.outputs).enumerate() {
        let dims = shapes.get(index).cloned().flatten();
        let (declared_type, declared_dims) = known.get(output).cloned().unwrap_or_default();
        if let (PortType::Fixed(own), Some(declared)) = (port.dtype, declared_type)
            && own != declared
        {
            conversions.push(convert(output, "Cast").with_int("to", declared as i64));
        }
        if let (Some(own), Some(declared)) = (&dims, &declared_dims)
            && own.len() == declared.len() + 1
            && !declared.is_empty()
        {
            conversions.extend(merge_last_axes(output, declared.len()));
        }
        // TensorRT takes over a part of the graph only if the values that enter it have shapes.
        let dtype = if let PortType::Fixed(own) = port.dtype { Some(own) } else { main.or(declared_type) };
        let is_described = known.get(output).is_some_and(|(dtype, dims)| dtype.is_some() && dims.is_some());
        if let Some(dtype) = dtype.filter(|_| dims.is_some() && !is_described && !output.is_empty()) {
            described.push(ValueInfo::of(output, dtype, dims.as_deref()));
            known.insert(output.clone(), (Some(dtype), dims));
        }
    }
    // Each conversion was put in front of the one before it.
    std::iter::once(node).chain(conversions.into_iter().rev()).collect()
}

/// A node that gives `output`, whose producer must give the new name that is left in `output`.
fn convert(output: &mut String, op: &str) -> Node {
    let source = format!("{output}/rustops_before_{op}");
    let node = Node::of("", op, &[&source], &[output]);
    *output = source;
    node
}

/// In reverse order.
fn merge_last_axes(output: &mut String, rank: usize) -> [Node; 2] {
    let mut reshape = convert(output, "Reshape");
    let mut sizes = vec![0i64; rank];
    sizes[rank - 1] = -1;
    let shape = format!("{output}/shape");
    let constant = Node::constant(&shape, from_host("", &HostTensor::new(&[rank], &sizes)));
    reshape.input.push(shape);
    [reshape, constant]
}

/// Empty if the attributes are wrong, which creating the kernel will report.
fn output_shapes(node: &Node, op: &Declaration, known: &Known) -> Vec<Option<Vec<Extent>>> {
    let Ok(built) = (op.build)(&Attributes(&|name| node.get(name))) else { return Vec::new() };
    let mut named = Vec::new();
    let mut to_dim = |extent: &Extent| match extent {
        Extent::Fixed(size) => Dim::Fixed(*size),
        Extent::Unknown => Dim::Unknown,
        Extent::Named(_) => {
            named.push(extent.clone());
            Dim::Named(named.len() - 1)
        }
    };
    let dims = |input: &String| Some(known.get(input)?.1.as_ref()?.iter().map(&mut to_dim).collect());
    let inputs = Shapes(node.input.iter().take(op.inputs.len()).map(dims).collect());
    let to_extent = |dim| match dim {
        Dim::Fixed(size) => Extent::Fixed(size),
        Dim::Named(index) => named[index].clone(),
        Dim::Unknown => Extent::Unknown,
    };
    built
        .output_shapes(&inputs)
        .into_iter()
        .map(|dims| Some(dims?.into_iter().map(to_extent).collect()))
        .collect()
}
