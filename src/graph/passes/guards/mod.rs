//! Keeps ORT's CPU kernels from the operands on which they end the process.
//!
//! A guard is made of ONNX's own ops, so that ORT can still fold it. It multiplies one of the node's inputs
//! by the 1 in a table of one element, at an index that is out of range for such operands.

mod check;
mod divisions;
mod empty_inputs;
mod parameters;
mod placement;

use super::Context;
use crate::graph::{Patch, Settings, Target};

/// Divisions need a guard on any target, since sums on shapes stay on the CPU.
pub fn guard(patch: &Patch, context: &Context) -> Option<()> {
    let &Settings { target, release, .. } = context.settings;
    let has_gpu = target != Target::Cpu;
    let mut node =
        patch.node.writes().next().filter(|_| patch.node.is_standard()).map(|_| patch.node.clone())?;
    if node.is_among("Div Mod") {
        return patch.finish(divisions::guarded(patch, node, has_gpu)?);
    }
    let is_safe = (has_gpu && placement::goes_to_cuda(patch, release))
        || (target == Target::TensorRt && placement::goes_to_tensorrt(patch));
    let check = Some(check::Check::new(patch, has_gpu)).filter(|_| !is_safe)?;
    let for_empty_inputs = empty_inputs::guard(&check, &mut node, release);
    parameters::guard(&check, &mut node, release).or(for_empty_inputs)?;
    patch.finish(node)
}
