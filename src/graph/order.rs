//! What nodes read and write, and so the order in which they can run.

use std::cmp::Reverse;
use std::collections::{BTreeSet, BinaryHeap, HashMap, HashSet};

use super::nodes::label;
use super::onnx::{Graph, Node, ValueInfo};
use crate::{Result, bail, ensure};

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

/// The indices of the nodes, each after those that it reads from, and otherwise in the file's order.
/// A node that depends on a cycle is left out.
pub fn running_order(nodes: &[Node]) -> Vec<usize> {
    let outputs =
        nodes.iter().enumerate().flat_map(|(index, node)| writes(node).map(move |name| (name, index)));
    let producers: HashMap<_, _> = outputs.collect();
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
    order
}

/// Puts each node after those that it reads from, and otherwise keeps the file's order.
pub fn sort_nodes(graph: &mut Graph) -> Result<()> {
    let nodes = &graph.node;
    let mut written = HashSet::new();
    for name in nodes.iter().flat_map(writes) {
        ensure!(written.insert(name), "tensor '{name}' is the output of two nodes");
    }
    let order = running_order(nodes);
    let placed: HashSet<_> = order.iter().collect();
    if let Some(stuck) = (0..nodes.len()).find(|index| !placed.contains(index)) {
        bail!("the graph has a cycle, which node '{}' depends on", label(&nodes[stuck]));
    }
    graph.node = order.into_iter().map(|index| std::mem::take(&mut graph.node[index])).collect();
    Ok(())
}
