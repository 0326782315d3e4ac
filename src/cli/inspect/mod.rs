//! `rustops inspect`.

mod library;
mod model;

use std::fs::File;
use std::io::Read;
use std::path::PathBuf;
use std::process::ExitCode;

use rustops::Result;

use super::engine::{Device, Libraries};
use super::output::Format;

/// Shows a model's inputs, outputs and custom ops, or why a shared library would not load.
///
/// Exits with 1 if an op, a dependency or a symbol is missing. A library is read, not loaded.
#[derive(clap::Args)]
pub struct Arguments {
    /// An ONNX file, a folder that holds model.onnx, or a shared library
    #[arg(value_name = "MODEL")]
    path: PathBuf,
    /// The device whose rewrites to list. It need not be present
    #[arg(long, value_enum, default_value_t = Device::Cpu)]
    device: Device,
    #[command(flatten)]
    format: Format,
    #[command(flatten)]
    libraries: Libraries,
}

pub fn run(Arguments { path, device, format, libraries }: Arguments) -> Result<ExitCode> {
    let mut start = [0; 4];
    let is_elf = path.is_file() && File::open(&path).and_then(|mut file| file.read_exact(&mut start)).is_ok();
    if is_elf && start == object::elf::ELFMAG {
        format.show(&library::inspect(&path)?)
    } else {
        format.show(&model::inspect(&path, device, &libraries)?)
    }
}
