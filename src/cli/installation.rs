//! Where things are, relative to the executable.
//!
//! `dist/`, `/opt/tritonserver` and the Python package all hold `bin/`, `lib/` and `backends/`.

use std::path::PathBuf;

use rustops::runtime::{Pools, Runtime};
use rustops::{Error, Result};

/// The folder above `bin/`.
pub fn root() -> Result<PathBuf> {
    let mut folder = std::env::current_exe()
        .map_err(|error| Error::unavailable(format!("cannot find the rustops executable: {error}")))?;
    folder.pop();
    folder.pop();
    Ok(folder)
}

/// Triton's `--backend-directory`.
pub fn backends() -> Result<PathBuf> {
    Ok(root()?.join("backends"))
}

#[derive(clap::Args)]
pub struct RuntimeChoice {
    /// The ONNX Runtime library to use, in place of the one installed with rustops
    #[arg(long, value_name = "PATH", env = "RUSTOPS_ONNXRUNTIME")]
    pub onnxruntime: Option<PathBuf>,
}

impl RuntimeChoice {
    /// In the backend's order, so that the two run a model on the same library.
    fn candidates(&self) -> Result<Vec<PathBuf>> {
        if let Some(chosen) = &self.onnxruntime {
            return Ok(vec![chosen.clone()]);
        }
        let backends = backends()?;
        Ok(["onnxruntime", "rustops"].map(|name| backends.join(name).join("libonnxruntime.so")).into())
    }

    pub fn start(&self) -> Result<&'static Runtime> {
        Runtime::start(&self.candidates()?, Pools::default())
    }
}
