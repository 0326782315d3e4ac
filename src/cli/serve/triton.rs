//! Triton's executable: where it is, and whether it has the faults that the shield is for.

use std::path::{Path, PathBuf};
use std::process::Command;
use std::{env, fs};

use rustops::workarounds::triton::has_fragile_front_ends;
use rustops::{Error, Result};

use super::folders::cannot;
use crate::cli::installation;

/// Came with 26.04.
const LATER_FLAG: &str = "--allow-client-shm";

pub struct Triton {
    pub executable: PathBuf,
}

impl Triton {
    pub fn find(chosen: Option<&Path>) -> Result<Self> {
        find_executable(chosen).map(|executable| Self { executable })
    }

    /// The folder above `bin/`.
    pub fn root(&self) -> &Path {
        self.executable.ancestors().nth(2).unwrap_or(&self.executable)
    }

    /// Unless it is known to be fixed. It has no `--version`, and only NVIDIA's images have a file that says.
    pub fn needs_shield(&self) -> bool {
        self.version().map_or_else(|| !self.help_mentions(LATER_FLAG), has_fragile_front_ends)
    }

    fn version(&self) -> Option<[u32; 2]> {
        let text = fs::read_to_string(self.root().join("TRITON_VERSION")).ok()?;
        let mut numbers = text.split('.').map(|number| number.trim().parse().ok());
        Some([numbers.next()??, numbers.next()??])
    }

    fn help_mentions(&self, flag: &str) -> bool {
        let help = Command::new(&self.executable).arg("--help").output();
        help.is_ok_and(|help| String::from_utf8_lossy(&[help.stdout, help.stderr].concat()).contains(flag))
    }
}

fn find_executable(chosen: Option<&Path>) -> Result<PathBuf> {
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
