//! Reading a graph's structure, and putting it in the form that cutting and converting need.

use std::cmp::Reverse;
use std::collections::{BTreeSet, BinaryHeap, HashMap};

use rustops::graph::onnx::{Graph, Model, Node, ValueInfo};
use rustops::graph::{OnnxFile, Rewrite, claim, optimize};
use rustops::{Result, bail, ensure};

/// A node's name, or that of its output if it has none.
pub fn label(node: &Node) -> &str {
    node.name.iter().chain(&node.output).find(|name| !name.is_empty()).map_or(node.op_type(), String::as_str)
}

/// The values that a node reads, with those that its branches and loop bodies take from outside.
pub fn reads(node: &Node) -> BTreeSet<&str> {
    let mut names: BTreeSet<_> = node.input.iter().map(String::as_str).collect();
    for graph in node.subgraphs() {
        let mut inner: BTreeSet<_> = graph.node.iter().flat_map(reads).collect();
        inner.extend(graph.output.iter().map(ValueInfo::name));
        let produced = graph.node.iter().flat_map(|node| &node.output).map(String::as_str);
        let given = graph.input.iter().map(ValueInfo::name).chain(graph.initializer.iter().map(|t| t.name()));
        produced.chain(given).for_each(|own| _ = inner.remove(own));
        names.extend(inner);
    }
    names.remove("");
    names
}

pub fn writes(node: &Node) -> impl Iterator<Item = &str> {
    node.output.iter().map(String::as_str).filter(|name| !name.is_empty())
}

/// Puts each node after those that it reads from, and otherwise keeps the file's order.
pub fn sort_nodes(graph: &mut Graph) -> Result<()> {
    let nodes = &graph.node;
    let mut producers = HashMap::new();
    for (index, node) in nodes.iter().enumerate() {
        for name in writes(node) {
            ensure!(producers.insert(name, index).is_none(), "tensor '{name}' is the output of two nodes");
        }
    }
    let (mut waits, mut readers) = (vec![0; nodes.len()], vec![Vec::new(); nodes.len()]);
    for (index, node) in nodes.iter().enumerate() {
        for &producer in reads(node).iter().filter_map(|name| producers.get(name)) {
            waits[index] += 1;
            readers[producer].push(index);
        }
    }
    let mut ready: BinaryHeap<_> = (0..nodes.len()).filter(|&index| waits[index] == 0).map(Reverse).collect();
    let mut order = Vec::with_capacity(nodes.len());
    while let Some(Reverse(index)) = ready.pop() {
        order.push(index);
        for &reader in &readers[index] {
            waits[reader] -= 1;
            ready.extend((waits[reader] == 0).then_some(Reverse(reader)));
        }
    }
    if let Some(stuck) = waits.iter().position(|&count| count > 0) {
        bail!("the graph has a cycle, which node '{}' depends on", label(&nodes[stuck]));
    }
    graph.node = order.into_iter().map(|index| std::mem::take(&mut graph.node[index])).collect();
    Ok(())
}

/// Makes the model independent of its folder. The data is mapped, not copied.
pub fn inline_external_data(file: &mut OnnxFile) -> Result<()> {
    // Mapping leaves large initializers outside, but never an attribute's tensor.
    let graph = file.model.graph.mut_or_insert_default();
    let own_nodes = graph.node.len();
    graph.node.extend(graph.initializer.drain(..).map(|tensor| Node::constant("", tensor)));
    file.map_external_data()?;
    let graph = file.model.graph.mut_or_insert_default();
    let attributes = graph.node.drain(own_nodes..).flat_map(|node| node.attribute);
    graph.initializer = attributes.filter_map(|attribute| attribute.t.into_option()).collect();
    Ok(())
}

/// The version of the standard ops that the model uses.
pub fn opset(model: &Model) -> Option<i64> {
    model.opset_import.iter().find(|opset| is_default_domain(opset.domain())).map(|opset| opset.version())
}

pub fn is_default_domain(domain: &str) -> bool {
    matches!(domain, "" | "ai.onnx")
}

/// Such as `mmdeploy::grid_sampler`.
pub fn qualified(domain: &str, op: &str) -> String {
    if is_default_domain(domain) { op.to_owned() } else { format!("{domain}::{op}") }
}

/// What loading the model on the CPU would rewrite for speed.
pub fn rewrites(mut file: OnnxFile) -> Vec<Rewrite> {
    let prepared = claim(&mut file.model).and_then(|_| file.lend_external_data());
    prepared.map(|_| optimize(&mut file.model).rewrites).unwrap_or_default()
}
