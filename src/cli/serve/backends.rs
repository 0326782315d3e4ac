//! Triton takes one folder of backends, so one that is installed elsewhere gets links to its own and ours.

use std::process::Command;

use rustops::{Result, ensure};

use super::folders::{entries, link_into};
use super::python::Python;
use super::{Scratch, Triton};
use crate::cli::installation;

pub fn add(command: &mut Command, triton: &Triton, scratch: &mut Scratch) -> Result<()> {
    let (ours, theirs) = (installation::backends()?, triton.root().join("backends"));
    let library = ours.join("rustops/libtriton_rustops.so");
    ensure!(
        library.is_file(),
        "{} is missing. Keep bin/ and backends/ side by side, as they were installed",
        library.display()
    );
    if ours == theirs {
        command.arg("--backend-directory").arg(ours);
        return Ok(());
    }
    let merged = scratch.folder("backends")?;
    link_into(&merged, &ours.join("rustops"))?;
    if let Some(python) = Python::for_stubs_of(triton) {
        python.complete_backend(command, &theirs.join("python"), scratch)?;
    }
    for backend in entries(&theirs) {
        if !merged.join(backend.file_name().unwrap_or_default()).exists() {
            link_into(&merged, &backend)?;
        }
    }
    command.arg("--backend-directory").arg(merged);
    Ok(())
}
