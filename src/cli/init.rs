//! `rustops init`: a model folder that Triton can serve.

use std::fs::{self, File};
use std::io::{self, ErrorKind};
use std::path::{Path, PathBuf};
use std::process::ExitCode;

use rustops::graph::{OnnxFile, Signature, Value};
use rustops::{Error, Result, bail, ensure};

use super::batching::Batching;

/// What exporters call every model.
const GENERIC_STEMS: [&str; 2] = ["model", "end2end"];

const SUGGESTIONS: &str = r#"
# Where it runs. The default is one instance on each GPU, or two on the CPU if there is none.
# instance_group { kind: KIND_GPU count: 1 }

# On a GPU, TensorRT can take the standard ops. The custom ones stay on their CUDA kernels.
# optimization { execution_accelerators { gpu_execution_accelerator {
#   name: "tensorrt"
#   parameters { key: "precision_mode" value: "FP16" }
# } } }
"#;

/// Adds a model to a Triton repository, with a commented config.pbtxt. Overwrites nothing.
#[derive(clap::Args)]
pub struct Arguments {
    /// An ONNX file, or a folder that holds model.onnx
    model: PathBuf,
    /// The model repository, which is created if need be
    repository: PathBuf,
    /// The name to serve it under [default: the file's, or its folder's for model.onnx and end2end.onnx]
    #[arg(long)]
    name: Option<String>,
    /// A library of your own ops, to copy beside the model. May be repeated
    #[arg(long = "op-library", value_name = "PATH")]
    op_libraries: Vec<PathBuf>,
}

pub fn run(arguments: Arguments) -> Result<ExitCode> {
    let file = OnnxFile::read(&arguments.model)?;
    let name = arguments.name.unwrap_or_else(|| default_name(&file));
    let folder = write_model_folder(&file, &arguments.repository, &name, &arguments.op_libraries)?;
    println!("Wrote {}", folder.display());
    Ok(ExitCode::SUCCESS)
}

pub fn default_name(file: &OnnxFile) -> String {
    let path = std::path::absolute(&file.path).unwrap_or_else(|_| file.path.clone());
    let stem = path.file_stem().unwrap_or_default();
    let folder = path.parent().and_then(Path::file_name).filter(|_| GENERIC_STEMS.iter().any(|s| stem == *s));
    // Clients escape any other character in a URL, and Triton does not undo that.
    let needs_escape = |c: char| !c.is_ascii_alphanumeric() && !"-._~".contains(c);
    folder.unwrap_or(stem).to_string_lossy().replace(needs_escape, "_")
}

/// Writes `repository/name`, which must be new, and returns it. A failure leaves no part of it behind.
pub fn write_model_folder(
    file: &OnnxFile,
    repository: &Path,
    name: &str,
    op_libraries: &[PathBuf],
) -> Result<PathBuf> {
    ensure!(Path::new(name).file_name() == Some(name.as_ref()), "'{name}' cannot be the name of a folder");
    let mut copies = vec![(file.path.clone(), PathBuf::from("1/model.onnx"))];
    for location in file.clone().external_files()? {
        copies.push((file.folder().join(&location), Path::new("1").join(&location)));
    }
    let mut config = config(file)?;
    for library in op_libraries {
        let Some(own_name) = library.file_name() else { bail!("{} is not a file", library.display()) };
        config +=
            &format!("\nmodel_operations {{ op_library_filename: {:?} }}\n", own_name.to_string_lossy());
        copies.push((library.clone(), own_name.into()));
    }

    let folder = repository.join(name);
    let unwritable = |error| Error::invalid(format!("cannot write {}: {error}", folder.display()));
    fs::create_dir_all(repository).map_err(unwritable)?;
    match fs::create_dir(&folder) {
        Err(error) if error.kind() == ErrorKind::AlreadyExists => {
            bail!("{} already exists. Remove it, or choose another --name", folder.display())
        }
        created => created.map_err(unwritable)?,
    }
    let copy_in = |(source, target): &(PathBuf, PathBuf)| {
        copy(source, &folder.join(target))
            .map_err(|error| Error::invalid(format!("cannot copy {}: {error}", source.display())))
    };
    let filled = copies.iter().try_for_each(copy_in);
    let filled = filled.and_then(|()| fs::write(folder.join("config.pbtxt"), config).map_err(unwritable));
    filled.inspect_err(|_| _ = fs::remove_dir_all(&folder))?;
    Ok(folder)
}

fn copy(source: &Path, target: &Path) -> io::Result<()> {
    fs::create_dir_all(target.parent().unwrap_or(target))?;
    io::copy(&mut File::open(source)?, &mut File::create_new(target)?).map(drop)
}

fn config(file: &OnnxFile) -> Result<String> {
    let signature = Signature::of(&file.model);
    let line = |role, value: &Value| {
        let dtype = value.dtype.map_or("no declared tensor type".to_owned(), |dtype| dtype.to_string());
        format!("  {role} {}: {dtype} {}", value.name, value.shape_text())
    };
    let mut notes = vec!["The inputs and outputs are read from the model:".to_owned()];
    notes.extend(signature.required_inputs().map(|value| line("input", value)));
    notes.extend(signature.outputs.iter().map(|value| line("output", value)));
    notes.push(String::new());
    match Batching::of(file, &signature)? {
        (Batching::Unbatched, Some(reason)) => notes.push(format!("It is served unbatched, since {reason}.")),
        (_, Some(reason)) => notes.push(format!("Its rows run singly, since {reason}.")),
        (_, None) => notes.extend(
            [
                "Requests are batched. To allow larger batches, and wait a little for them:",
                "max_batch_size: 16",
                "dynamic_batching { max_queue_delay_microseconds: 500 }",
            ]
            .map(String::from),
        ),
    }
    // A line break in a tensor's name would end the comment.
    let comment = |note: &String| format!("# {}", note.replace(char::is_control, " ")).trim_end().to_owned();
    let comments: Vec<_> = notes.iter().map(comment).collect();
    Ok(format!("backend: \"rustops\"\n\n{}\n{SUGGESTIONS}", comments.join("\n")))
}
