//! `rustops serve`: this process becomes tritonserver, or stands in front of one that clients could crash.

mod backends;
mod flags;
mod folders;
mod python;
mod repository;
mod scratch;
mod shield;
mod triton;

use std::ffi::OsString;
use std::os::unix::process::CommandExt;
use std::path::PathBuf;
use std::process::{Command, ExitCode};

use rustops::Result;
use rustops::cpu::matmul::Precision;
use rustops::memory::host;

use super::installation::RuntimeChoice;
use super::pipeline::PipelineChoice;
use flags::Flags;
use folders::cannot;
use scratch::Scratch;
use triton::Triton;

/// Triton keeps 16 gRPC calls for reuse, each with the buffers of the largest that it has been: a batch of
/// pictures.
const POOLED_MESSAGE: usize = 64 << 20;

/// Starts Triton with the rustops backend: HTTP on port 8000, gRPC on 8001, metrics on 8002.
#[derive(clap::Args)]
pub struct Arguments {
    /// A model repository, one model's folder in it, an ONNX file, or a folder that holds model.onnx or
    /// mmdeploy's pipeline.json
    #[arg(value_name = "MODEL_OR_REPOSITORY")]
    source: PathBuf,
    /// The name to serve an ONNX file under [default: the file's, or its folder's for model.onnx and
    /// end2end.onnx]
    #[arg(long)]
    name: Option<String>,
    /// A library of your own ops, for an ONNX file. May be repeated
    #[arg(long = "op-library", value_name = "PATH")]
    op_libraries: Vec<PathBuf>,
    /// For models whose config names none. "fast" has the CPU multiply in block-scaled int16 [default: exact]
    #[arg(long, value_name = "exact|fast")]
    precision: Option<Precision>,
    /// The address to listen on. 0.0.0.0 lets other machines in, and Triton asks them for no password
    #[arg(long, value_name = "ADDRESS", env = "RUSTOPS_HOST", default_value = "127.0.0.1")]
    host: String,
    /// Triton's executable [default: the one beside rustops, on PATH, or in /opt/tritonserver]
    #[arg(long, value_name = "PATH", env = "RUSTOPS_TRITONSERVER")]
    tritonserver: Option<PathBuf>,
    #[command(flatten)]
    runtime: RuntimeChoice,
    /// Passed to tritonserver, such as --http-port=9000. Put them last
    #[arg(value_name = "TRITON_FLAGS", trailing_var_arg = true, allow_hyphen_values = true)]
    flags: Vec<OsString>,
    #[command(flatten)]
    pipeline: PipelineChoice,
}

pub fn run(arguments: Arguments) -> Result<ExitCode> {
    let triton = Triton::find(arguments.tritonserver.as_deref())?;
    let (mut flags, mut scratch) = (Flags::parse(&arguments.flags), Scratch::default());
    let folders = repository::folders(&arguments, &mut flags, &mut scratch)?;
    let (mut command, is_shielded) = (Command::new(&triton.executable), triton.needs_shield());
    let views = repository::add(&mut command, &folders, &mut flags, is_shielded, &mut scratch)?;
    backends::add(&mut command, &triton, &mut scratch)?;
    command.args(arguments.precision.map(|own| format!("--backend-config=rustops,precision={}", own.name())));
    command.arg("--cache-directory").arg(triton.root().join("caches"));
    command
        .args(["http", "grpc", "metrics"].map(|service| format!("--{service}-address={}", arguments.host)));
    if let Some(library) = &arguments.runtime.onnxruntime {
        command.arg(format!("--backend-config=rustops,onnxruntime-library={}", library.display()));
    }
    if !host::may_keep(POOLED_MESSAGE) {
        command.arg("--grpc-infer-allocation-pool-size=0");
    }
    // After ours, so that they override them.
    command.args(flags.words());
    if is_shielded {
        return shield::run(command, &flags, &arguments.host, views, &scratch.folder("shield")?);
    }
    Err(cannot("run", &triton.executable, command.exec()))
}
