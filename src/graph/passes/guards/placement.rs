//! Which nodes ORT's GPU providers are certain to take. They may leave the rest to the CPU's kernels.

use crate::graph::Patch;
use crate::tensor::DType::{F16, F32, F64, I32, I64};

/// Only for the ops that have a guard. `release` is ORT's minor version.
pub fn goes_to_cuda(patch: &Patch, release: u32) -> bool {
    let (node, opset) = (patch.node, patch.opset());
    let is_among = |at, types: &[_]| {
        node.input(at).and_then(|own| patch[own].dtype).is_some_and(|own| types.contains(&own))
    };
    // An op's new version gets its CUDA kernel some releases later.
    let has_version = |changed_in, caught_up_in| opset < changed_in || release >= caught_up_in;
    let is_float = is_among(0, &[F16, F32, F64]);
    match node.op.as_str() {
        "Einsum" | "LRN" | "GatherND" | "TopK" | "Trilu" => is_float,
        "InstanceNormalization" => is_float && opset < 22,
        "LpNormalization" => is_among(0, &[F16, F32]) && release >= 27,
        "GridSample" => is_among(0, &[F32]) && is_among(1, &[F32]) && has_version(20, 25),
        "RoiAlign" if opset < 16 => is_among(0, &[F32, F64]),
        "RoiAlign" => is_float && release >= 25,
        "OneHot" => opset >= 11 && is_among(0, &[I32, I64]) && is_among(2, &[F16, F32]),
        "ConvTranspose" => {
            let pads = node.ints("pads");
            let (before, after) = pads.split_at(pads.len() / 2);
            let pads_itself = node.text("auto_pad", "").is_some_and(|how| how.starts_with("SAME"));
            is_float && has_version(22, 27) && before == after && !pads_itself
        }
        "GRU" | "LSTM" | "RNN" => {
            let is_unusual = ["activations", "activation_alpha", "activation_beta", "clip"]
                .into_iter()
                .any(|name| node.has(name))
                || node.int("input_forget", 0) != Some(0)
                || (node.is("GRU") && node.int("linear_before_reset", 0) != Some(1))
                || node.input(7).is_some();
            is_float && has_version(22, 27) && !is_unusual
        }
        _ => false,
    }
}

/// Those that CUDA's may lack. A guard would cut their engine in two.
pub fn goes_to_tensorrt(patch: &Patch) -> bool {
    let node = patch.node;
    let is_usual = ["input_forget", "layout"].iter().all(|name| node.int(name, 0) == Some(0))
        && !node.has("activations");
    let is_taken = node.is_among("ConvTranspose GridSample InstanceNormalization LpNormalization RoiAlign")
        || (node.is_among("GRU LSTM RNN") && is_usual);
    is_taken && node.input(0).is_some_and(|input| patch[input].is_f32_or_f16())
}
