//! Which nodes ORT's GPU providers are certain to take. They may leave the rest to the CPU's kernels.

use crate::graph::onnx::Node;
use crate::graph::types::Scope;
use crate::ops::{Attribute, Attributes};
use crate::tensor::DType::{F16, F32, F64, I32, I64};

/// Only for the ops that have a guard. `release` is ORT's minor version.
pub fn goes_to_cuda(node: &Node, scope: &Scope, opset: i64, release: u32) -> bool {
    let attributes = Attributes(&|name| node.get(name));
    let has = |name| node.attribute.iter().any(|attribute| attribute.name() == name);
    let is_among = |at, types: &[_]| scope.input(node, at).dtype.is_some_and(|dtype| types.contains(&dtype));
    // An op's new version gets its CUDA kernel some releases later.
    let has_version = |changed_in, caught_up_in| opset < changed_in || release >= caught_up_in;
    let is_float = is_among(0, &[F16, F32, F64]);
    match node.op_type() {
        "Einsum" | "LRN" | "GatherND" | "TopK" | "Trilu" => is_float,
        "InstanceNormalization" => is_float && opset < 22,
        "LpNormalization" => is_among(0, &[F16, F32]) && release >= 27,
        "GridSample" => is_among(0, &[F32]) && is_among(1, &[F32]) && has_version(20, 25),
        "RoiAlign" if opset < 16 => is_among(0, &[F32, F64]),
        "RoiAlign" => is_float && release >= 25,
        "OneHot" => opset >= 11 && is_among(0, &[I32, I64]) && is_among(2, &[F16, F32]),
        "ConvTranspose" => {
            let pads = attributes.ints("pads").ok().flatten().unwrap_or_default();
            let (before, after) = pads.split_at(pads.len() / 2);
            let pads_itself =
                matches!(node.get("auto_pad"), Some(Attribute::Text(how)) if how.starts_with("SAME"));
            is_float && has_version(22, 27) && before == after && !pads_itself
        }
        "GRU" | "LSTM" | "RNN" => {
            let is_unusual =
                ["activations", "activation_alpha", "activation_beta", "clip"].into_iter().any(has)
                    || attributes.int("input_forget", Some(0)).ok() != Some(0)
                    || (node.is("GRU") && attributes.int("linear_before_reset", Some(0)).ok() != Some(1))
                    || node.input.get(7).is_some_and(|peepholes| !peepholes.is_empty());
            is_float && has_version(22, 27) && !is_unusual
        }
        _ => false,
    }
}

/// Those that CUDA's may lack. A guard would cut their engine in two.
pub fn goes_to_tensorrt(node: &Node, scope: &Scope) -> bool {
    let is_taken = match node.op_type() {
        "ConvTranspose" | "GridSample" | "InstanceNormalization" | "LpNormalization" | "RoiAlign" => true,
        "GRU" | "LSTM" | "RNN" => {
            let is_zero = |name| Attributes(&|name| node.get(name)).int(name, Some(0)).ok() == Some(0);
            let has_activations = node.attribute.iter().any(|attribute| attribute.name() == "activations");
            is_zero("input_forget") && is_zero("layout") && !has_activations
        }
        _ => false,
    };
    is_taken && matches!(scope.input(node, 0).dtype, Some(F16 | F32))
}
