//! Compiles src/kernels.cu, and writes a Rust constant for each kernel that it defines.

use std::path::PathBuf;
use std::process::Command;
use std::{env, fs};

/// The folder with rustops' common.cuh.
const HEADERS: &str = "../../kernels";
const SOURCE: &str = "src/kernels.cu";

fn main() {
    println!("cargo::rerun-if-changed={SOURCE}");
    println!("cargo::rerun-if-changed={HEADERS}/common.cuh");
    println!("cargo::rerun-if-env-changed=NVCC");
    println!("cargo::rustc-check-cfg=cfg(cuda)");
    // A C or C++ function that is declared but not defined fails the link.
    println!("cargo::rustc-link-arg-cdylib=-Wl,-z,defs");

    // Without NVCC, the library has the CPU kernel alone.
    let Some(nvcc) = env::var_os("NVCC").filter(|nvcc| !nvcc.is_empty()) else { return };
    let out = PathBuf::from(env::var_os("OUT_DIR").expect("cargo sets OUT_DIR"));
    let fatbin = out.join("kernels.fatbin");
    // The driver compiles the PTX for GPUs later than sm_75.
    let mut command = Command::new(nvcc);
    command.args(["--fatbin", "--std=c++17", "-arch=sm_75", "--resource-usage", "-I", HEADERS, SOURCE]);
    let run = command.arg("-o").arg(&fatbin).output().expect("NVCC names a program");
    let report = String::from_utf8_lossy(&[run.stdout, run.stderr].concat()).into_owned();
    assert!(run.status.success(), "{report}");

    let mut code = format!("static CODE: &Fatbin<[u8]> = &Fatbin(*include_bytes!({fatbin:?}));\n");
    for name in report.split("Compiling entry function '").skip(1).filter_map(|rest| rest.split('\'').next())
    {
        code += &format!("pub static {}: Kernel = Kernel::new({name:?}, CODE);\n", name.to_uppercase());
    }
    fs::write(out.join("kernels.rs"), code).expect("OUT_DIR is writable");
    println!("cargo::rustc-cfg=cuda");
}
