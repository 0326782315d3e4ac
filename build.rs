//! Generates the ONNX message types, and compiles the CUDA kernels if there is a compiler.

#[path = "kernels/build/kernels.rs"]
mod kernels;
#[path = "kernels/build/nvcc.rs"]
mod nvcc;
#[path = "kernels/build/wheels.rs"]
mod wheels;

use std::path::PathBuf;
use std::{env, fs};

const ALLOCATOR: &str = "src/workarounds/ort/throwing_allocator.c";

fn main() {
    println!("cargo::rerun-if-changed=src/graph/format/onnx.proto");
    #[cfg(feature = "server")]
    protobuf_codegen::Codegen::new()
        .pure()
        .customize(protobuf_codegen::Customize::default().tokio_bytes(true).lite_runtime(true))
        .include("src/graph/format")
        .input("src/graph/format/onnx.proto")
        .cargo_out_dir("schema")
        .run_from_script();

    println!("cargo::rerun-if-changed={ALLOCATOR}");
    #[cfg(feature = "server")]
    cc::Build::new().file(ALLOCATOR).flag("-fexceptions").compile("throwing_allocator");

    println!("cargo::rerun-if-changed=kernels");
    println!("cargo::rerun-if-env-changed=NVCC");
    println!("cargo::rerun-if-env-changed=CUDA12_WHEELS");
    let out = PathBuf::from(env::var_os("OUT_DIR").expect("cargo sets OUT_DIR"));
    let entries = find_compiler().map(|compiler| kernels::compile_all(&*compiler, &out)).unwrap_or_default();
    fs::write(out.join("fatbins.rs"), format!("&[{}]", entries.concat())).expect("OUT_DIR is writable");
}

/// An empty `NVCC` asks for a build without kernels. An op library has no use for them.
fn find_compiler() -> Option<Box<dyn kernels::Compiler>> {
    if !cfg!(feature = "server") {
        return None;
    }
    let nvcc = match env::var_os("NVCC") {
        Some(nvcc) if nvcc.is_empty() => return None,
        Some(nvcc) => Some(nvcc.into()),
        None => env::split_paths(&env::var_os("PATH").unwrap_or_default())
            .map(|folder| folder.join("nvcc"))
            .find(|nvcc| nvcc.is_file()),
    };
    let nvcc = nvcc.map(nvcc::Nvcc::new);
    Some(match env::var_os("CUDA12_WHEELS").filter(|folder| !folder.is_empty()) {
        Some(folder) => Box::new(wheels::Wheels::open(folder.into(), nvcc)),
        None => Box::new(nvcc?),
    })
}
