//! `rustops serve`: this process becomes tritonserver, so signals and the exit status are Triton's own.

use std::ffi::OsString;
use std::os::fd::AsRawFd;
use std::os::unix::fs::symlink;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Command, ExitCode, Stdio};
use std::{env, fs, io};

use rustops::graph::OnnxFile;
use rustops::{Error, Result, bail, ensure};

use super::init;
use super::installation::{self, RuntimeChoice};

/// Starts Triton with the rustops backend: HTTP on port 8000, gRPC on 8001, metrics on 8002.
#[derive(clap::Args)]
pub struct Arguments {
    /// A model repository, one model's folder in it, an ONNX file, or a folder that holds model.onnx
    #[arg(value_name = "MODEL_OR_REPOSITORY")]
    source: PathBuf,
    /// The name to serve an ONNX file under [default: the file's, or its folder's for model.onnx and end2end.onnx]
    #[arg(long)]
    name: Option<String>,
    /// A library of your own ops, for an ONNX file. May be repeated
    #[arg(long = "op-library", value_name = "PATH")]
    op_libraries: Vec<PathBuf>,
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
}

pub fn run(arguments: Arguments) -> Result<ExitCode> {
    let server = find_server(arguments.tritonserver.as_deref())?;
    let server_root = server.ancestors().nth(2).unwrap_or(&server);
    let mut scratch = Scratch::default();
    let mut command = Command::new(&server);
    command.arg("--model-repository").arg(repository(&arguments, &mut scratch)?);
    command.arg("--backend-directory").arg(backends(server_root, &mut scratch)?);
    command.arg("--cache-directory").arg(server_root.join("caches"));
    command
        .args(["http", "grpc", "metrics"].map(|service| format!("--{service}-address={}", arguments.host)));
    if let Some(library) = &arguments.runtime.onnxruntime {
        command.arg(format!("--backend-config=rustops,onnxruntime-library={}", library.display()));
    }
    // Last, so that they override ours.
    let error = command.args(&arguments.flags).exec();
    Err(Error::unavailable(format!("cannot run {}: {error}", server.display())))
}

fn find_server(chosen: Option<&Path>) -> Result<PathBuf> {
    if let Some(path) = chosen {
        return path.canonicalize().map_err(|error| cannot("run", path, error));
    }
    let search_path = env::var_os("PATH").unwrap_or_default();
    let folders = [installation::root()?.join("bin")].into_iter().chain(env::split_paths(&search_path));
    let mut folders = folders.chain(["/opt/tritonserver/bin".into()]).filter(|folder| folder.is_absolute());
    folders.find_map(|folder| folder.join("tritonserver").canonicalize().ok()).ok_or_else(|| {
        Error::unavailable(
            "tritonserver was not found beside rustops, on PATH or in /opt/tritonserver/bin. \
             Name it with --tritonserver, or install the wheel as 'triton-rustops[server]'",
        )
    })
}

fn repository(arguments: &Arguments, scratch: &mut Scratch) -> Result<PathBuf> {
    let source = &arguments.source;
    // Triton itself reads s3://, gs:// and as://.
    let is_remote = source.to_string_lossy().contains("://");
    if !is_remote && (!source.is_dir() || source.join("model.onnx").is_file()) {
        let file = OnnxFile::read(source)?;
        let name = arguments.name.clone().unwrap_or_else(|| init::default_name(&file));
        let models = scratch.folder("models")?;
        init::write_model_folder(&file, &models, &name, &arguments.op_libraries)?;
        return Ok(models);
    }
    ensure!(
        arguments.name.is_none() && arguments.op_libraries.is_empty(),
        "--name and --op-library are for an ONNX file. In a repository, each model's folder and config say both"
    );
    if is_remote {
        return Ok(source.clone());
    }
    let folder = source.canonicalize().map_err(|error| cannot("read", source, error))?;
    if folder.join("config.pbtxt").is_file() {
        let models = scratch.folder("models")?;
        link_into(&models, &folder)?;
        return Ok(models);
    }
    if let Some(file) = entries(&folder).find(|path| path.extension().is_some_and(|own| own == "onnx")) {
        let has_models = entries(&folder).any(|model| model.join("config.pbtxt").is_file());
        ensure!(
            has_models,
            "{} is not a model repository. Did you mean {}?",
            source.display(),
            file.display()
        );
    }
    Ok(folder)
}

/// Triton takes one folder of backends, so one that is installed elsewhere gets links to its own and ours.
fn backends(server_root: &Path, scratch: &mut Scratch) -> Result<PathBuf> {
    let (ours, theirs) = (installation::backends()?, server_root.join("backends"));
    let library = ours.join("rustops/libtriton_rustops.so");
    if !library.is_file() {
        bail!(
            "{} is missing. Keep bin/ and backends/ side by side, as they were installed",
            library.display()
        );
    }
    if ours == theirs {
        return Ok(ours);
    }
    let merged = scratch.folder("backends")?;
    for backend in entries(&theirs).filter(|path| !path.ends_with("rustops")).chain([ours.join("rustops")]) {
        link_into(&merged, &backend)?;
    }
    Ok(merged)
}

fn entries(folder: &Path) -> impl Iterator<Item = PathBuf> {
    fs::read_dir(folder).into_iter().flatten().flatten().map(|entry| entry.path())
}

fn link_into(folder: &Path, target: &Path) -> Result<()> {
    let link = folder.join(target.file_name().unwrap_or_default());
    symlink(target, &link).map_err(|error| cannot("create", &link, error))
}

fn cannot(verb: &str, path: &Path, error: io::Error) -> Error {
    Error::unavailable(format!("cannot {verb} {}: {error}", path.display()))
}

/// A temporary folder, made on first use, that lasts as long as this process does, across `exec`.
#[derive(Default)]
struct Scratch(Option<PathBuf>);

impl Scratch {
    fn folder(&mut self, name: &str) -> Result<PathBuf> {
        let root = self.0.take().map_or_else(Self::create, Ok);
        let root = root.map_err(|error| cannot("make a folder in", &env::temp_dir(), error))?;
        let folder = self.0.insert(root).join(name);
        fs::create_dir(&folder).map_err(|error| cannot("create", &folder, error))?;
        Ok(folder)
    }

    /// A shell waits on a pipe that closes when this process ends, however it ends, and then removes the folder.
    fn create() -> io::Result<PathBuf> {
        let root = tempfile::tempdir()?;
        let (reader, writer) = io::pipe()?;
        let mut sweeper = Command::new("/bin/sh");
        sweeper.args(["-c", r#"read -r _; command -p rm -rf -- "$0""#]).arg(root.path());
        // In a group of its own, it is spared the terminal's Ctrl-C.
        sweeper.stdin(reader).stdout(Stdio::null()).process_group(0).spawn()?;
        // SAFETY: the descriptor is open. Its copy, which `exec` does not close, is leaked on purpose.
        if unsafe { libc::dup(writer.as_raw_fd()) } < 0 {
            return Err(io::Error::last_os_error());
        }
        Ok(root.keep())
    }
}
