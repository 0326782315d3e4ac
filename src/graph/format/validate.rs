//! The faults in a model on which ORT is known to end the process. It reports the others itself.

use std::collections::HashMap;

use super::limits::{check_rank, check_shape_names, check_weight_bytes};
use super::nodes::{for_each_body, for_each_tensor, label};
use super::onnx::{Graph, Model, Node, Tensor};
use super::values::{count_elements, stored_len, to_host};
use crate::tensor::DType;
use crate::{Error, Result, bail, ensure};

/// The attributes of standard ops that ORT divides by or sizes memory with, and the least value of each.
const COUNTS: [(&str, i64); 10] = [
    ("batch_dims", 0),
    ("blocksize", 1),
    ("dilations", 1),
    ("group", 1),
    ("hidden_size", 1),
    ("kernel_shape", 1),
    ("num_groups", 1),
    ("num_outputs", 1),
    ("offset_group", 1),
    ("strides", 1),
];
/// Far above any real one, and low enough that ORT can square it.
const LARGEST_COUNT: i64 = 1 << 24;
const LARGEST_SAMPLING_RATIO: i64 = 1024;

/// Standard ops that take any number of inputs, none of them optional.
const LISTS_INPUTS: [&str; 7] = ["Concat", "Einsum", "Max", "Mean", "Min", "SequenceConstruct", "Sum"];
/// The same for outputs.
const LISTS_OUTPUTS: [&str; 5] = ["If", "Loop", "Scan", "SequenceMap", "Split"];

/// For the ops that prepare their constants while loading: the least rank of each input after the first.
const WEIGHT_RANKS: [(&str, &[usize]); 6] = [
    ("Conv", &[3, 1]),
    ("ConvTranspose", &[3, 1]),
    ("GRU", &[3, 3, 2]),
    ("LSTM", &[3, 3, 2]),
    ("LayerNormalization", &[0, 0]),
    ("RNN", &[3, 3, 2]),
];

/// External data must have been read.
pub fn validate(model: &mut Model) -> Result<()> {
    for_each_tensor(model, &mut |tensor| {
        check_tensor(tensor).map_err(|error| error.within(format!("tensor '{}'", tensor.name())))
    })?;
    let mut unstored_bytes = 0u64;
    for_each_body(model, &mut |graph| {
        for info in graph.input.iter().chain(&graph.output).chain(&graph.value_info) {
            let dims = &info.value_type.tensor_type.shape.dim;
            let checked = check_rank(dims.len())
                .and_then(|()| check_shape_names(dims.iter().map(|dim| dim.dim_param().len()).sum()));
            checked.map_err(|error| error.within(format!("tensor '{}'", info.name())))?;
        }
        let constants = constants(graph);
        for node in graph.node.iter().filter(|node| node.is_standard()) {
            let checked = check_ports(node).and(check_counts(node)).and(check_weights(node, &constants));
            checked.map_err(|error| error.within(format!("{} node '{}'", node.op_type(), label(node))))?;
        }
        unstored_bytes = unstored_sizes(graph, &constants).fold(unstored_bytes, u64::saturating_add);
        Ok(())
    })?;
    check_weight_bytes(unstored_bytes)
}

fn check_tensor(tensor: &Tensor) -> Result<()> {
    let dims = &tensor.dims;
    check_rank(dims.len())?;
    let len =
        count_elements(dims).ok_or_else(|| Error::invalid(format!("{dims:?} is not a possible shape")))?;
    let Some(dtype) = DType::from_onnx(tensor.data_type()) else { return Ok(()) };
    let stored = stored_len(tensor, dtype);
    // ORT 1.19 reads a shape from part of an element, too.
    let is_ragged = !tensor.raw_data().len().is_multiple_of(dtype.size());
    ensure!(stored == len && !is_ragged, "its shape {dims:?} has {len} elements, but its data has {stored}");
    Ok(())
}

fn constants(graph: &Graph) -> HashMap<&str, &Tensor> {
    let nodes = graph.node.iter().filter(|node| node.is("Constant"));
    let from_nodes =
        nodes.filter_map(|node| Some((&**node.output.first()?, node.attribute.first()?.t.as_ref()?)));
    graph.initializer.iter().map(|tensor| (tensor.name(), tensor)).chain(from_nodes).collect()
}

fn check_ports(node: &Node) -> Result<()> {
    let sides = [("input", &node.input, &LISTS_INPUTS[..]), ("output", &node.output, &LISTS_OUTPUTS[..])];
    for (side, names, ops) in sides {
        let unnamed = names.iter().position(String::is_empty).or(names.is_empty().then_some(0));
        if let Some(at) = unnamed.filter(|_| ops.contains(&node.op_type())) {
            bail!("{side} {at} has no name, and is not optional");
        }
    }
    if let Some(body) = node.subgraphs().next().filter(|_| node.is("Loop")) {
        let (own, inner) = (node.input.len(), body.input.len());
        ensure!(own <= inner, "it has {own} inputs, but its body takes {inner}");
    }
    Ok(())
}

fn check_counts(node: &Node) -> Result<()> {
    for attribute in &node.attribute {
        let range = match COUNTS.iter().find(|(name, _)| *name == attribute.name()) {
            Some(&(_, least)) => least..=LARGEST_COUNT,
            None if attribute.name() == "sampling_ratio" => 0..=LARGEST_SAMPLING_RATIO,
            None => continue,
        };
        if let Some(value) = attribute.ints.iter().chain(&attribute.i).find(|value| !range.contains(value)) {
            bail!(
                "attribute '{}' must be from {} to {}, not {value}",
                attribute.name(),
                range.start(),
                range.end()
            );
        }
    }
    Ok(())
}

fn check_weights(node: &Node, constants: &HashMap<&str, &Tensor>) -> Result<()> {
    let Some((_, ranks)) = WEIGHT_RANKS.iter().find(|(op, _)| node.is(op)) else { return Ok(()) };
    for (name, &least) in node.input.iter().skip(1).zip(*ranks) {
        let Some(Tensor { dims, .. }) = constants.get(name.as_str()) else { continue };
        ensure!(!dims.contains(&0), "weight '{name}' {dims:?} is empty");
        ensure!(dims.len() >= least, "weight '{name}' {dims:?} has fewer than {least} axes");
    }
    Ok(())
}

/// The bytes of each constant that ORT makes while loading from just a shape.
fn unstored_sizes<'a>(graph: &'a Graph, constants: &'a HashMap<&str, &Tensor>) -> impl Iterator<Item = u64> {
    let bytes = |dims: &[i64], element: Option<&Tensor>| {
        let dtype = element.and_then(|element| DType::from_onnx(element.data_type())).unwrap_or(DType::F32);
        dims.iter().fold(dtype.size() as u64, |bytes, &size| bytes.saturating_mul(size.max(0) as u64))
    };
    let filled = graph.node.iter().filter(|node| node.is("ConstantOfShape")).filter_map(move |node| {
        let shape = constants.get(node.input.first()?.as_str())?;
        let is_shape = shape.data_type() == DType::I64 as i32 && matches!(shape.dims[..], [..=64]);
        let shape = is_shape.then(|| to_host(shape))??;
        Some(bytes(shape.values(), node.attribute.first().and_then(|value| value.t.as_ref())))
    });
    let attributes = graph.node.iter().flat_map(|node| &node.attribute);
    let sparse =
        graph.sparse_initializer.iter().chain(attributes.filter_map(|own| own.sparse_tensor.as_ref()));
    filled.chain(sparse.map(move |sparse| bytes(&sparse.dims, sparse.values.as_ref())))
}
