//! Keeps ORT's CPU kernels from the operands on which they end the process.
//!
//! A guard is made of ONNX's own ops, so that ORT can still fold it. It multiplies one of the node's inputs
//! by the 1 in a table of one element, at an index that is out of range for such operands.

mod builder;
mod divisions;
mod empty_inputs;
mod parameters;
mod placement;

use std::collections::HashMap;

use super::claim::import_missing_domains;
use super::limits::check_expansion;
use super::nodes::for_each_body;
use super::onnx::{Model, Node};
use super::{Target, types};
use crate::Result;
use crate::tensor::DType;
use builder::Guard;

/// The domain of ONNX's classical models, for which neither CUDA nor TensorRT has kernels.
pub(super) const CLASSICAL: &str = "ai.onnx.ml";

/// What a node's guard depends on, over all the calls of the function that it may be in.
#[derive(Clone, Copy)]
struct Risk {
    /// Of the input that the guard multiplies.
    dtype: Option<DType>,
    is_safe: bool,
}

/// Returns whether a node needed a guard. Our nodes must have been claimed.
///
/// `release` is ORT's minor version. Divisions need a guard on any target, since sums on shapes stay on the CPU.
pub fn add_guards(model: &mut Model, release: u32, target: Target) -> Result<bool> {
    // By each node's address, since names repeat from one body to the next.
    let mut risks = HashMap::new();
    types::infer(model, &mut |node, scope| {
        let risk = divisions::risk(node, scope).or_else(|| {
            let risk = parameters::risk(node, scope, release)
                .or_else(|| empty_inputs::risk(node, scope, release))?;
            let is_safe = (target != Target::Cpu
                && placement::goes_to_cuda(node, scope, model.opset(), release))
                || (target == Target::TensorRt && placement::goes_to_tensorrt(node, scope));
            Some(Risk { is_safe, ..risk })
        });
        if let Some(own) = risk.filter(|_| node.output.iter().any(|name| !name.is_empty())) {
            let all = risks.entry(&raw const *node).or_insert(own);
            all.is_safe &= own.is_safe;
            all.dtype = all.dtype.filter(|_| all.dtype == own.dtype);
        }
    });
    risks.retain(|_, risk| !risk.is_safe && risk.dtype.is_some());
    if risks.is_empty() {
        return Ok(false);
    }
    // Inner bodies come first, so no node has moved by the time that it is looked up.
    for_each_body(model, &mut |graph| {
        let types: Vec<_> = graph.node.iter().map(|node| risks.remove(&&raw const *node)?.dtype).collect();
        for (mut node, dtype) in std::mem::take(&mut graph.node).into_iter().zip(types) {
            graph
                .node
                .extend(dtype.into_iter().flat_map(|dtype| guard(&mut node, dtype, target != Target::Cpu)));
            graph.node.push(node);
        }
        Ok(())
    })?;
    import_missing_domains(model);
    check_expansion(model).map_err(|error| error.within("the model, with the nodes that guard it"))?;
    Ok(true)
}

/// The nodes to put before `node`, which now reads from them.
fn guard(node: &mut Node, dtype: DType, has_gpu: bool) -> Vec<Node> {
    if divisions::is_division(node) {
        return divisions::guard(node, dtype, has_gpu);
    }
    let mut guard = Guard::new(node, DType::I64, has_gpu);
    empty_inputs::guard(&mut guard, node, dtype);
    parameters::guard(&mut guard, node, dtype);
    guard.nodes
}
