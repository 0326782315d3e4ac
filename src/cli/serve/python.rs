//! The Python backend of NVIDIA's Triton wheel, which keeps a stub for each version of Python apart from the backend.

use std::env;
use std::ffi::OsString;
use std::path::{Path, PathBuf};
use std::process::Command;

use rustops::{Error, Result};

use super::folders::{entries, link_into};
use super::{Scratch, Triton};

const STUB: &str = "triton_python_backend_stub";
const DESCRIBE: &str =
    "import sys; print('%d.%d' % sys.version_info[:2], sys.executable, sys.base_prefix, sep='\\n')";

pub struct Python {
    stub: PathBuf,
    programs: PathBuf,
    /// Its `libpython`, unless that is left to the system's loader.
    library: Option<PathBuf>,
}

impl Python {
    /// None if this Triton's backend is complete, or has no stub for the user's Python.
    pub fn for_stubs_of(triton: &Triton) -> Option<Self> {
        let stubs = triton.root().join("python_backend_stubs");
        if !stubs.is_dir() || triton.root().join("backends/python").join(STUB).exists() {
            return None;
        }
        let interpreter = env::var_os("RUSTOPS_PYTHON").unwrap_or("python3".into());
        let description = Command::new(interpreter).args(["-I", "-c", DESCRIBE]).output().ok()?.stdout;
        let description = String::from_utf8(description).ok()?;
        let [version, executable, prefix] = description.lines().collect::<Vec<_>>().try_into().ok()?;
        let library = Path::new(prefix).join(format!("lib/libpython{version}.so.1.0"));
        Some(Self {
            stub: Some(stubs.join(version).join(STUB)).filter(|stub| stub.is_file())?,
            programs: Path::new(executable).parent()?.to_owned(),
            library: library.is_file().then_some(library),
        })
    }

    /// Makes `backends/python` in the scratch folder.
    pub fn complete_backend(
        self,
        command: &mut Command,
        backend: &Path,
        scratch: &mut Scratch,
    ) -> Result<()> {
        let completed = scratch.folder("backends/python")?;
        for file in entries(backend).chain([self.stub]) {
            link_into(&completed, &file)?;
        }
        // The stub takes its packages from the first python3 on PATH.
        command.env("PATH", in_front(self.programs, "PATH")?);
        if let Some(library) = self.library {
            // Alone, since its neighbours could displace the system's libraries.
            let libraries = scratch.folder("libraries")?;
            link_into(&libraries, &library)?;
            command.env("LD_LIBRARY_PATH", in_front(libraries, "LD_LIBRARY_PATH")?);
        }
        Ok(())
    }
}

fn in_front(folder: PathBuf, variable: &str) -> Result<OsString> {
    let rest = env::var_os(variable).filter(|rest| !rest.is_empty());
    env::join_paths([folder].into_iter().chain(rest.iter().flat_map(env::split_paths)))
        .map_err(Error::invalid)
}
