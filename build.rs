//! Generates the ONNX message types, and compiles the CUDA kernels if there is an nvcc.

use std::hash::{DefaultHasher, Hash, Hasher};
use std::path::{Path, PathBuf};
use std::process::Command;
use std::{env, fs, thread};

/// Code for one of these also runs on its later minor versions. The PTX serves any GPU that none covers.
const ARCHITECTURES: &str = "sm_75,sm_80,sm_90,sm_100,sm_110,sm_120";
const DEBUG_ARCHITECTURE: &str = "sm_80";
/// A kernel that spills registers on one of these fails the build.
const NO_SPILLS: [&str; 2] = ["sm_80", "sm_90"];

fn main() {
    println!("cargo::rerun-if-changed=src/graph/onnx.proto");
    protobuf_codegen::Codegen::new()
        .pure()
        .customize(protobuf_codegen::Customize::default().tokio_bytes(true).lite_runtime(true))
        .include("src/graph")
        .input("src/graph/onnx.proto")
        .cargo_out_dir("schema")
        .run_from_script();

    println!("cargo::rerun-if-changed=kernels");
    println!("cargo::rerun-if-env-changed=NVCC");
    let out = PathBuf::from(env::var_os("OUT_DIR").expect("cargo sets OUT_DIR"));
    let entries = find_nvcc().map(|nvcc| compile_all(&nvcc, &out)).unwrap_or_default();
    fs::write(out.join("fatbins.rs"), format!("&[{}]", entries.concat())).expect("OUT_DIR is writable");
}

/// An empty `NVCC` asks for a build without kernels.
fn find_nvcc() -> Option<PathBuf> {
    match env::var_os("NVCC") {
        Some(nvcc) => (!nvcc.is_empty()).then(|| nvcc.into()),
        None => {
            env::split_paths(&env::var_os("PATH")?).map(|dir| dir.join("nvcc")).find(|nvcc| nvcc.is_file())
        }
    }
}

fn kernel_files(extension: &str) -> Vec<PathBuf> {
    let paths = fs::read_dir("kernels").expect("kernels/ exists").flatten().map(|entry| entry.path());
    let mut paths: Vec<_> =
        paths.filter(|path| path.extension().is_some_and(|own| own == extension)).collect();
    paths.sort();
    paths
}

/// Returns a table entry, in Rust, for each source.
fn compile_all(nvcc: &Path, out: &Path) -> Vec<String> {
    let jobs = env::var("NUM_JOBS").ok().and_then(|jobs| jobs.parse().ok()).unwrap_or(1);
    let sources = kernel_files("cu");
    thread::scope(|scope| {
        let compile_each =
            |share: &[PathBuf]| share.iter().map(|source| compile(nvcc, source, out)).collect();
        let shares = sources.chunks(sources.len().div_ceil(jobs));
        let workers: Vec<_> = shares.map(|share| scope.spawn(move || compile_each(share))).collect();
        workers.into_iter().map(|worker| worker.join().expect("the kernels compile")).collect()
    })
}

fn compile(nvcc: &Path, source: &Path, out: &Path) -> String {
    let is_debug = env::var("PROFILE").is_ok_and(|profile| profile == "debug");
    let architectures = if is_debug { DEBUG_ARCHITECTURE } else { ARCHITECTURES };
    let mut command = Command::new(nvcc);
    command.args(["--fatbin", "--std=c++17", "--resource-usage", "--Werror=all-warnings"]);
    command.arg(format!("--generate-code=arch=compute_75,code=[{architectures},compute_75]")).arg(source);

    // Named after all that it is made from, so that only what changed is compiled again.
    let mut hasher = DefaultHasher::new();
    format!("{command:?}").hash(&mut hasher);
    for file in kernel_files("cuh").iter().map(PathBuf::as_path).chain([source]) {
        fs::read(file).expect("a readable kernel").hash(&mut hasher);
    }
    let family = source.file_stem().expect("a file name").display().to_string();
    let fatbin = out.join(format!("{family}-{:x}.fatbin", hasher.finish()));
    if !fatbin.exists() {
        let unchecked = fatbin.with_extension("unchecked");
        let run = command.arg("-o").arg(&unchecked).output();
        let run = run.unwrap_or_else(|error| panic!("cannot run {}: {error}", nvcc.display()));
        let report = String::from_utf8_lossy(&[run.stdout, run.stderr].concat()).into_owned();
        assert!(run.status.success(), "{report}");
        refuse_spills(&report);
        fs::rename(unchecked, &fatbin).expect("OUT_DIR is writable");
    }
    format!("({family:?}, &Fatbin(*include_bytes!({fatbin:?}))),")
}

fn refuse_spills(report: &str) {
    for kernel in report.split("Compiling entry function").skip(1) {
        let is_held = NO_SPILLS.iter().any(|architecture| kernel.contains(&format!("for '{architecture}'")));
        let fits = kernel.contains(" 0 bytes spill stores, 0 bytes spill loads");
        assert!(fits || !is_held, "a kernel spills registers:{kernel}");
    }
}
