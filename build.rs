//! Generates the ONNX message types.

fn main() {
    println!("cargo::rerun-if-changed=src/graph/onnx.proto");
    protobuf_codegen::Codegen::new()
        .pure()
        .customize(protobuf_codegen::Customize::default().tokio_bytes(true).lite_runtime(true))
        .include("src/graph")
        .input("src/graph/onnx.proto")
        .cargo_out_dir("schema")
        .run_from_script();
}
