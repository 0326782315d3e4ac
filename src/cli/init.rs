//! `rustops init`: a model folder that Triton can serve.

use std::ffi::OsStr;
use std::fs::{self, File};
use std::io::{self, ErrorKind};
use std::path::{Path, PathBuf};
use std::process::ExitCode;

use rustops::graph::{OnnxFile, Signature, Value};
use rustops::{Error, Result, bail, ensure};

use super::batching::Batching;
use super::pipeline::PipelineChoice;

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
    /// An ONNX file, a folder that holds model.onnx, or a folder of mmdeploy's with pipeline.json
    model: PathBuf,
    /// The model repository, which is created if need be
    repository: PathBuf,
    /// The name to serve it under [default: the file's, or its folder's for model.onnx and end2end.onnx]
    #[arg(long)]
    name: Option<String>,
    /// A library of your own ops, to copy beside the model. May be repeated
    #[arg(long = "op-library", value_name = "PATH")]
    op_libraries: Vec<PathBuf>,
    #[command(flatten)]
    pipeline: PipelineChoice,
}

pub fn run(arguments: Arguments) -> Result<ExitCode> {
    let model = ModelFolder::read(&arguments.model, &arguments.pipeline)?;
    let folder = write_model_folder(model, &arguments.repository, arguments.name, &arguments.op_libraries)?;
    println!("Wrote {}", folder.display());
    Ok(ExitCode::SUCCESS)
}

/// What goes into a repository for one model.
pub struct ModelFolder {
    /// Unless the user chooses one.
    pub name: String,
    /// Each file, and its place in the folder.
    pub copies: Vec<(PathBuf, PathBuf)>,
    /// What config.pbtxt has for this model in particular.
    pub config: String,
}

impl ModelFolder {
    pub fn read(source: &Path, choice: &PipelineChoice) -> Result<Self> {
        if let Some(pipeline) = choice.find(source)? {
            return choice.model_folder(&pipeline);
        }
        let file = OnnxFile::read(source)?;
        let mut copies = vec![(file.path.clone(), PathBuf::from("1/model.onnx"))];
        for location in file.clone().external_files()? {
            copies.push((file.folder().join(&location), Path::new("1").join(&location)));
        }
        Ok(Self { name: default_name(&file), copies, config: config(&file)? })
    }
}

fn default_name(file: &OnnxFile) -> String {
    let path = std::path::absolute(&file.path).unwrap_or_else(|_| file.path.clone());
    let stem = path.file_stem().unwrap_or_default();
    let folder = path.parent().and_then(Path::file_name).filter(|_| GENERIC_STEMS.iter().any(|s| stem == *s));
    servable_name(folder.unwrap_or(stem))
}

/// Clients escape any other character in a URL, and Triton does not undo that.
pub fn servable_name(name: &OsStr) -> String {
    name.to_string_lossy().replace(|c: char| !c.is_ascii_alphanumeric() && !"-._~".contains(c), "_")
}

/// Writes the model's folder in `repository`, where it must be new, and returns it. A failure leaves no part
/// behind.
pub fn write_model_folder(
    ModelFolder { name: default_name, mut copies, config }: ModelFolder,
    repository: &Path,
    name: Option<String>,
    op_libraries: &[PathBuf],
) -> Result<PathBuf> {
    let name = name.unwrap_or(default_name);
    ensure!(Path::new(&name).file_name() == Some(name.as_ref()), "'{name}' cannot be the name of a folder");
    let mut config = format!("backend: \"rustops\"\n\n{config}{SUGGESTIONS}");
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
    Ok(comments(notes))
}

pub fn comments(notes: impl IntoIterator<Item = String>) -> String {
    // A line break in a tensor's name would end the comment.
    let comment =
        |note: String| format!("# {}", note.replace(char::is_control, " ")).trim_end().to_owned() + "\n";
    notes.into_iter().map(comment).collect()
}
