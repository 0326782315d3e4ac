//! Reading a graph's structure, and what loading would do to it.

pub use rustops::graph::nodes::{label, qualified};
use rustops::graph::onnx::Model;
pub use rustops::graph::order::{reads, sort_nodes, writes};
use rustops::graph::{OnnxFile, Rewrite, Target, claim, inline_where_needed, optimize, repair};

/// The version of the standard ops that the model uses.
pub fn opset(model: &Model) -> Option<i64> {
    model.opset_import.iter().find(|opset| opset.is_standard()).map(|opset| opset.version())
}

/// The exporter's mistakes that loading the model would correct.
pub fn repairs(file: &OnnxFile) -> Option<Rewrite> {
    repair(&mut file.with_small_tensors().ok()?)
}

/// What loading the model for `target` would rewrite for speed.
pub fn rewrites(mut file: OnnxFile, target: Target) -> Vec<Rewrite> {
    inline_where_needed(&mut file.model);
    let prepared = claim(&mut file.model).and_then(|_| file.read_external_data());
    prepared.map(|_| optimize(&mut file.model, target, true).rewrites).unwrap_or_default()
}
