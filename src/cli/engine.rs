//! Runs models on one device, from host tensors to host tensors.

use std::path::PathBuf;
use std::rc::Rc;
use std::sync::Arc;

use rustops::Result;
use rustops::cpu::matmul::Precision;
use rustops::cuda::Stream;
use rustops::graph::OnnxFile;
use rustops::runtime::{Gpu, ProviderOptions, Runner, Runtime, Session, SessionOptions};
use rustops::tensor::HostTensor;

use super::installation::RuntimeChoice;
use super::tensors::Tensors;

/// Tensors in the order that the graph lists them.
pub type Outputs = Vec<(String, Rc<HostTensor>)>;

#[derive(Clone, Copy, PartialEq, Eq, clap::ValueEnum)]
pub enum Device {
    Cpu,
    Cuda,
    Tensorrt,
}

impl std::fmt::Display for Device {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        f.write_str(["cpu", "cuda", "tensorrt"][*self as usize])
    }
}

/// The code that runs a model's ops.
#[derive(clap::Args)]
#[command(next_help_heading = "Libraries")]
pub struct Libraries {
    /// A library of your own ops. May be repeated
    #[arg(long = "op-library", value_name = "PATH")]
    op_libraries: Vec<PathBuf>,
    #[command(flatten)]
    runtime: RuntimeChoice,
}

impl Libraries {
    /// The loader would not look for a bare name in the current folder.
    fn op_libraries(&self) -> Vec<PathBuf> {
        self.op_libraries.iter().map(|path| path.canonicalize().unwrap_or_else(|_| path.clone())).collect()
    }

    /// An engine on the CPU.
    pub fn engine(&self) -> Result<Engine> {
        let options = SessionOptions {
            name: "model".to_owned(),
            op_libraries: self.op_libraries(),
            ..SessionOptions::default()
        };
        Ok(Engine { runtime: self.runtime.start()?, options, computes_in_half: false })
    }
}

#[derive(clap::Args)]
#[command(next_help_heading = "Device")]
pub struct EngineChoice {
    /// Where the model runs
    #[arg(long, value_enum, default_value_t = Device::Cpu)]
    pub device: Device,
    /// Let TensorRT compute in f16
    #[arg(long)]
    fp16: bool,
    /// "fast" has the CPU multiply in block-scaled int16, with less error than a GPU's TF32
    #[arg(long, value_name = "exact|fast", default_value = "exact")]
    precision: Precision,
    /// Leave out the rewrites that rustops makes for speed
    #[arg(long)]
    no_rewriting: bool,
    #[command(flatten)]
    libraries: Libraries,
}

impl EngineChoice {
    /// An engine to compare with. It must not share the rewrites that are under suspicion.
    pub fn start_reference(&self, device: Device) -> Result<Engine> {
        let mut engine = self.start(device)?;
        engine.options.no_rewriting = true;
        Ok(engine)
    }

    pub fn start(&self, device: Device) -> Result<Engine> {
        let mut engine = self.libraries.engine()?;
        engine.options.no_rewriting = self.no_rewriting;
        engine.options.precision = self.precision;
        if device != Device::Cpu {
            let stream = Stream::new(0).map_err(|error| error.within(format!("cannot use {device}")))?;
            let precision = ("trt_fp16_enable".to_owned(), u8::from(self.fp16).to_string());
            let tensorrt = (device == Device::Tensorrt).then(|| [precision].into());
            engine.computes_in_half = self.fp16 && tensorrt.is_some();
            engine.options.gpu = Some(Gpu { stream: stream.into(), cuda: ProviderOptions::new(), tensorrt });
        }
        Ok(engine)
    }
}

#[derive(Clone)]
pub struct Engine {
    pub runtime: &'static Runtime,
    pub options: SessionOptions,
    /// Whether f32 tensors may have been through f16.
    pub computes_in_half: bool,
}

impl Engine {
    pub fn load(&self, file: OnnxFile) -> Result<Arc<Session>> {
        Session::load(self.runtime, file, self.options.clone()).map(Arc::new)
    }
}

pub fn infer(session: &Arc<Session>, inputs: &Tensors) -> Result<Outputs> {
    let inputs: Vec<_> = inputs.iter().map(|(name, tensor)| (&**name, &**tensor)).collect();
    let outputs = Runner::new(session.clone())?.infer(&inputs)?;
    Ok(outputs.into_iter().map(|(name, tensor)| (name, tensor.into())).collect())
}
