//! Compiles kernels with nvcc 12 or 13. Its code loads on the drivers of its own major release, and later.

use std::path::{Path, PathBuf};
use std::process::Command;

use crate::kernels::{Compiler, OLDEST, run};

const OPTIONS: [&str; 3] = ["--std=c++17", "--resource-usage", "--Werror=all-warnings"];

pub struct Nvcc {
    path: PathBuf,
    /// Such as `sm_80`, one on each line.
    architectures: String,
}

impl Nvcc {
    pub fn new(path: PathBuf) -> Self {
        Self { architectures: run(Command::new(&path).arg("--list-gpu-code")), path }
    }

    pub fn command(&self) -> Command {
        Command::new(&self.path)
    }
}

impl Compiler for Nvcc {
    fn identity(&self) -> String {
        format!("{OPTIONS:?} {}", run(self.command().arg("--version")))
    }

    fn is_pinned(&self) -> bool {
        false
    }

    fn knows(&self, architecture: u32) -> bool {
        self.architectures.lines().any(|line| line == format!("sm_{architecture}"))
    }

    fn compile(&self, source: &Path, architectures: &[u32], fatbin: &Path) -> String {
        let code: String = architectures.iter().map(|number| format!("sm_{number},")).collect();
        let targets = format!("--generate-code=arch=compute_{OLDEST},code=[{code}compute_{OLDEST}]");
        run(self.command().arg("--fatbin").args(OPTIONS).arg(targets).arg(source).arg("-o").arg(fatbin))
    }
}
