//! `librustops_ort.so`: the entry point that ONNX Runtime looks up in an op library.

rustops::export_ops!(rustops::ops::registry());
