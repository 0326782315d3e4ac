//! Reading a graph's structure, and putting it in the form that cutting and converting need.

use std::collections::HashSet;

pub use rustops::graph::nodes::label;
use rustops::graph::onnx::{Graph, Model};
use rustops::graph::order::running_order;
pub use rustops::graph::order::{reads, writes};
use rustops::graph::{OnnxFile, Rewrite, Target, claim, inline_where_needed, optimize, repair};
use rustops::{Result, bail, ensure};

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

/// The exporter's mistakes that loading the model would correct.
pub fn repairs(file: &OnnxFile) -> Option<Rewrite> {
    repair(&mut file.with_small_tensors().ok()?)
}

/// What loading the model on the CPU would rewrite for speed.
pub fn rewrites(mut file: OnnxFile) -> Vec<Rewrite> {
    inline_where_needed(&mut file.model);
    let prepared = claim(&mut file.model).and_then(|_| file.read_external_data());
    prepared.map(|_| optimize(&mut file.model, Target::Cpu, false).rewrites).unwrap_or_default()
}
