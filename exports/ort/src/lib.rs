//! `librustops_ort.so`: the entry point that ONNX Runtime looks up in an op library.

rustops::export_ops!({
    rustops::cuda::stop_waiting_for_faults();
    rustops::ops::registry()
});
