//! `rustops serve`.

use std::process::ExitCode;

use rustops::{Result, bail};

use super::installation::{self, RuntimeChoice};

/// Serves a model with Triton.
#[derive(clap::Args)]
pub struct Arguments {
    #[command(flatten)]
    runtime: RuntimeChoice,
}

pub fn run(arguments: Arguments) -> Result<ExitCode> {
    let (backends, runtime) = (installation::backends()?, arguments.runtime.start()?);
    bail!("start tritonserver with {} and {}", backends.display(), runtime.library.display())
}
