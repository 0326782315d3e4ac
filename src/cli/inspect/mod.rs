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
use super::pipeline::{Description, PipelineChoice};

/// Shows a model's inputs, outputs and custom ops, or why a shared library would not load.
///
/// Exits with 1 if an op, a dependency or a symbol is missing. A library is read, not loaded.
#[derive(clap::Args)]
pub struct Arguments {
    /// An ONNX file, a folder that holds model.onnx or mmdeploy's pipeline.json, or a shared library
    #[arg(value_name = "MODEL")]
    path: PathBuf,
    /// The device whose rewrites to list. It need not be present
    #[arg(long, value_enum, default_value_t = Device::Cpu)]
    device: Device,
    #[command(flatten)]
    format: Format,
    #[command(flatten)]
    libraries: Libraries,
    #[command(flatten)]
    pipeline: PipelineChoice,
}

pub fn run(Arguments { path, device, format, libraries, pipeline }: Arguments) -> Result<ExitCode> {
    if let Some(pipeline) = pipeline.find(&path)? {
        let networks = pipeline.stages.iter().map(|stage| model::inspect(&stage.network, device, &libraries));
        return format.show(&Description::of(&pipeline, networks.collect::<Result<_>>()?));
    }
    let mut start = [0; 4];
    let is_elf = path.is_file() && File::open(&path).and_then(|mut file| file.read_exact(&mut start)).is_ok();
    if is_elf && start == object::elf::ELFMAG {
        format.show(&library::inspect(&path)?)
    } else {
        format.show(&model::inspect(&path, device, &libraries)?)
    }
}
