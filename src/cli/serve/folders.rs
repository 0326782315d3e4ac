//! Listing folders, and linking into them.

use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};
use std::{fs, io};

use rustops::{Error, Result};

/// Nothing, for a folder that cannot be read.
pub fn entries(folder: &Path) -> impl Iterator<Item = PathBuf> + use<> {
    fs::read_dir(folder).into_iter().flatten().flatten().map(|entry| entry.path())
}

pub fn link_into(folder: &Path, target: &Path) -> Result<()> {
    let link = folder.join(target.file_name().unwrap_or_default());
    symlink(target, &link).map_err(|error| cannot("create", &link, error))
}

pub fn cannot(verb: &str, path: &Path, error: io::Error) -> Error {
    Error::unavailable(format!("cannot {verb} {}: {error}", path.display()))
}
