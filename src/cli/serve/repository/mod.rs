//! Makes what the user named into a repository that Triton accepts.

mod view;

use std::ffi::{OsStr, OsString};
use std::path::{self, Path, PathBuf};
use std::process::Command;

use rustops::{Result, ensure};

use super::folders::{cannot, entries, link_into};
use super::{Arguments, Flags, Scratch};
use crate::cli::init::{ModelFolder, write_model_folder};
pub use view::View;
use view::is_clutter;

const REPOSITORY_FLAGS: [&str; 2] = ["model-repository", "model-store"];

/// The source, and the repositories among the flags, which it takes out of them.
pub fn folders(arguments: &Arguments, flags: &mut Flags, scratch: &mut Scratch) -> Result<Vec<PathBuf>> {
    let mut folders = vec![of_source(arguments, scratch)?];
    for name in REPOSITORY_FLAGS {
        folders.extend(flags.all(name).map(PathBuf::from));
        flags.remove(name);
    }
    Ok(folders)
}

/// Triton takes every folder in a repository for a model, and fails on one that is none. So it may be given views.
pub fn add(
    command: &mut Command,
    folders: &[PathBuf],
    flags: &mut Flags,
    is_shielded: bool,
    scratch: &mut Scratch,
) -> Result<Vec<View>> {
    let has_clutter = |folder: &PathBuf| entries(folder).any(|entry| is_clutter(&entry) && !entry.is_file());
    let mode = flags.text("model-control-mode").unwrap_or_default().to_lowercase();
    // A model may be loaded the moment that it is added, and only the shield can refresh a view just then.
    let allows_views = is_shielded || mode != "explicit";
    let loads_all = flags.all("load-model").eq([OsStr::new("*")]);
    if !allows_views && loads_all && folders.iter().any(has_clutter) && folders.iter().all(|own| own.is_dir())
    {
        flags.remove("load-model");
        command.args(folders.iter().flat_map(|folder| load_flags(folder)));
    }
    let mut views = Vec::new();
    for folder in folders {
        command.arg("--model-repository");
        // Clutter may also come to a repository that is polled.
        if allows_views && folder.is_dir() && (mode == "poll" || has_clutter(folder)) {
            let links = scratch.folder(&format!("repository-{}", views.len()))?;
            command.arg(&links);
            views.push(View::start(folder, links)?);
        } else {
            command.arg(folder);
        }
    }
    Ok(views)
}

fn load_flags(folder: &Path) -> impl Iterator<Item = OsString> + use<> {
    let models = entries(folder).filter(|entry| entry.is_dir() && !is_clutter(entry));
    models.flat_map(|model| ["--load-model".into(), model.file_name().unwrap_or_default().to_owned()])
}

fn of_source(arguments: &Arguments, scratch: &mut Scratch) -> Result<PathBuf> {
    let source = &arguments.source;
    // Triton itself reads s3://, gs:// and as://.
    let is_remote = source.to_string_lossy().contains("://");
    let is_model =
        !source.is_dir() || ["model.onnx", "pipeline.json"].iter().any(|name| source.join(name).is_file());
    if !is_remote && is_model {
        let (model, models) = (ModelFolder::read(source, &arguments.pipeline)?, scratch.folder("models")?);
        write_model_folder(model, &models, arguments.name.clone(), &arguments.op_libraries)?;
        return Ok(models);
    }
    ensure!(
        arguments.name.is_none() && arguments.op_libraries.is_empty(),
        "--name and --op-library are for an ONNX file. In a repository, each model's folder and config say both"
    );
    ensure!(
        !arguments.pipeline.is_given(),
        "--then and --set are for a folder with pipeline.json, and not for a repository"
    );
    if is_remote {
        return Ok(source.clone());
    }
    // A link is not resolved: it names the model, and may be pointed elsewhere later.
    let folder = if source.file_name().is_some() { path::absolute(source) } else { source.canonicalize() };
    let folder = folder.map_err(|error| cannot("read", source, error))?;
    if folder.join("config.pbtxt").is_file() {
        let models = scratch.folder("models")?;
        link_into(&models, &folder)?;
        return Ok(models);
    }
    let contents = || entries(&folder).filter(|entry| !is_clutter(entry));
    if let Some(file) = contents().find(|path| path.extension().is_some_and(|own| own == "onnx")) {
        let has_models = contents().any(|model| model.join("config.pbtxt").is_file());
        ensure!(
            has_models,
            "{} is not a model repository. Did you mean {}?",
            source.display(),
            file.display()
        );
    }
    Ok(folder)
}
