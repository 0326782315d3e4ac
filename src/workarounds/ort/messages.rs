//! Failures that every release tells apart only by their wording.

/// A session asked for shared thread pools, in an environment that another library made without them.
pub fn lacks_shared_pools(message: &str) -> bool {
    message.contains("CreateEnvWithGlobalThreadPools")
}

/// The environment has a shared allocator already.
pub fn has_allocator(message: &str) -> bool {
    message.contains("already been registered")
}

pub fn is_unknown_op(message: &str) -> bool {
    ["is not a registered function/op", "No Op registered for"].iter().any(|phrase| message.contains(phrase))
}

/// ORT has schemas for a few TensorRT plugins, such as `MultilevelCropAndResize_TRT`, so that its TensorRT
/// provider can take them. It calls their nodes invalid, or without an implementation, and never unknown.
pub fn has_schema_without_kernel(domain: &str, op: &str) -> bool {
    matches!(domain, "" | "ai.onnx")
        && [
            "EfficientNMS_TRT",
            "PyramidROIAlign_TRT",
            "MultilevelCropAndResize_TRT",
            "DisentangledAttention_TRT",
        ]
        .contains(&op)
}

/// A Gather failed while constants were folded, when ORT does not name the node.
pub fn is_wrong_index(message: &str) -> bool {
    message.starts_with("indices element out of data bounds")
}

/// Says "out of memory" where ORT gives the name of the C++ exception.
pub fn name_bad_alloc(message: &str) -> String {
    message.replace("std::bad_alloc", "out of memory")
}
