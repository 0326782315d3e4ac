//! Faults in ONNX Runtime. A `minor` is its minor version: 32 for 1.32.

cfg_if::cfg_if! {
    if #[cfg(feature = "server")] {
        mod loading_turn;
        pub mod messages;
        mod telemetry;
        mod throwing_allocator;

        pub use loading_turn::LoadingTurn;
        pub use telemetry::disable_telemetry;
        pub use throwing_allocator::ThrowingAllocator;
    }
}

use std::collections::BTreeMap;

use crate::ops::Declaration;

/// Before 1.24, a node with a shape hook crashes ORT if it has an input named `""`.
pub fn shape_hook_is_safe(declaration: &Declaration, minor: u32) -> bool {
    minor >= 24 || declaration.inputs.iter().all(|port| !port.optional)
}

/// In 1.19, the fused Conv frees a bias of zeros at each change of shape, which a CUDA graph would still
/// read.
pub fn survives_graph_capture(minor: u32) -> bool {
    minor >= 20
}

pub const CONV_SEARCH: &str = "cudnn_conv_algo_search";

/// For sizes that vary. In every release, Conv keeps only its last plan, and so searches again at each
/// change.
pub fn search_briefly(cuda: &mut BTreeMap<String, String>) {
    cuda.entry(CONV_SEARCH.to_owned()).or_insert_with(|| "HEURISTIC".to_owned());
}
