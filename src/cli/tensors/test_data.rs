//! ONNX test-data folders: input_0.pb, output_0.pb and so on.

use std::fs;
use std::path::{Path, PathBuf};

use protobuf::Message;
use rustops::graph::onnx::Tensor;
use rustops::graph::values::{from_host, to_host};
use rustops::{Error, Result, ensure};

use super::{Role, Saved, Sink};
use crate::cli::output::{unreadable, unwritable};

fn member(folder: &Path, role: Role, index: usize) -> PathBuf {
    folder.join(format!("{}_{index}.pb", role.word()))
}

fn parse(path: &Path) -> Result<Tensor> {
    Tensor::parse_from_tokio_bytes(&fs::read(path).map_err(unreadable(path))?.into())
        .map_err(unreadable(path))
}

/// A tensor with no name of its own takes the one at its place in `names`.
pub fn open(folder: &Path, role: Role, names: &[&str]) -> Result<Saved> {
    let mut saved = Saved::new();
    let paths = (0..).map(|index| member(folder, role, index)).take_while(|path| path.exists());
    for (index, path) in paths.enumerate() {
        let name = parse(&path)?.name.filter(|name| !name.is_empty());
        let name = name.or(names.get(index).map(|&name| name.to_owned()));
        let name =
            name.ok_or_else(|| unreadable(&path)(format!("the model has no {} {index}", role.word())))?;
        let load =
            move || to_host(&parse(&path)?).ok_or_else(|| unreadable(&path)("it is not a numeric tensor"));
        saved.insert(name, Box::new(load));
    }
    ensure!(!saved.is_empty(), "there is no {}", member(folder, role, 0).display());
    Ok(saved)
}

pub fn write(folder: &Path, produce: impl FnOnce(&mut Sink) -> Result<()>) -> Result<()> {
    // Files left from a longer list would be read as part of this one.
    let is_used = [Role::Input, Role::Output].iter().any(|&role| member(folder, role, 0).exists());
    ensure!(!is_used, "{} already holds test data", folder.display());
    fs::create_dir_all(folder).map_err(unwritable(folder))?;
    let mut counts = [0; 2];
    produce(&mut |role, name, tensor| {
        let path = member(folder, role, counts[role as usize]);
        counts[role as usize] += 1;
        let bytes = from_host(name, tensor).write_to_bytes().map_err(Error::internal)?;
        fs::write(&path, bytes).map_err(unwritable(&path))
    })
}
