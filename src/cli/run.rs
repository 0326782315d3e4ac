//! `rustops run`.

use std::path::PathBuf;
use std::process::ExitCode;

use rustops::graph::{OnnxFile, Signature};
use rustops::tensor::HostTensor;
use rustops::{Result, bail};
use serde::Serialize;

use super::engine::{Engine, EngineChoice, Outputs, infer};
use super::inputs::InputChoice;
use super::layers::Layers;
use super::output::{Format, Report, progress, table};
use super::pipeline::{self, PipelineChoice};
use super::profile::{self, Profile};
use super::tensors::{self, Role, Sink, Tensors};

/// Runs a model once, and shows, saves or profiles the result.
#[derive(clap::Args)]
pub struct Arguments {
    /// An ONNX file, a folder that holds model.onnx, or a folder of mmdeploy's with pipeline.json
    model: PathBuf,
    /// The pictures to run a pipeline on
    #[arg(conflicts_with_all = ["save", "all_layers", "inputs", "shapes", "seed"])]
    pictures: Vec<PathBuf>,
    /// Draw what a pipeline finds onto a copy of the picture
    #[arg(long, value_name = "OUT.png", requires = "pictures")]
    draw: Option<PathBuf>,
    /// Save the outputs as a .npz file, a .npy file, or a test-data folder
    #[arg(long, value_name = "OUT")]
    save: Option<PathBuf>,
    /// Keep the inputs and every layer's tensors too
    #[arg(long)]
    all_layers: bool,
    /// Show the time by op and by node, or that of a pipeline's phases
    #[arg(long)]
    profile: bool,
    /// The runs that a profile averages, after one to warm up
    #[arg(long, default_value_t = 5, requires = "profile", value_parser = clap::value_parser!(u16).range(1..=1000))]
    runs: u16,
    #[command(flatten)]
    format: Format,
    #[command(flatten)]
    inputs: InputChoice,
    #[command(flatten)]
    engine: EngineChoice,
    #[command(flatten)]
    pipeline: PipelineChoice,
}

#[derive(Default, Serialize)]
struct Results {
    tensors: Vec<Summary>,
    profile: Option<Profile>,
}

#[derive(Serialize)]
struct Summary {
    name: String,
    dtype: String,
    shape: Vec<usize>,
    /// Of the finite values, like `max`.
    min: Option<f64>,
    max: Option<f64>,
    non_finite: usize,
}

pub fn run(arguments: Arguments) -> Result<ExitCode> {
    if !arguments.pictures.is_empty() {
        let pipeline = arguments.pipeline.read(&arguments.model)?;
        let engine = arguments.engine.start(arguments.engine.device)?;
        let (drawing, runs) = (arguments.draw.as_deref(), arguments.profile.then_some(arguments.runs));
        let results = pipeline::run(pipeline, &engine, &arguments.pictures, drawing, runs)?;
        return arguments.format.show(&results);
    }
    if let Some(pipeline) = arguments.pipeline.find(&arguments.model)? {
        bail!("name a picture for the pipeline, or run {} for tensors", pipeline.stages[0].network.display());
    }
    let file = OnnxFile::read(&arguments.model)?;
    let signature = Signature::of(&file.model);
    let inputs = arguments.inputs.complete(&signature, arguments.inputs.read(&signature)?)?;
    let engine = arguments.engine.start(arguments.engine.device)?;
    let mut results = Results::default();
    let produce = |sink: &mut Sink| {
        if arguments.all_layers || arguments.save.as_deref().is_some_and(tensors::is_folder) {
            let given = signature.inputs.iter().filter_map(|input| inputs.get_key_value(&input.name));
            given.into_iter().try_for_each(|(name, tensor)| sink(Role::Input, name, tensor))?;
        }
        results.profile = execute(&arguments, &engine, file, inputs, &mut |role, name, tensor| {
            results.tensors.push(Summary::of(name, tensor));
            sink(role, name, tensor)
        })?;
        Ok(())
    };
    match &arguments.save {
        Some(path) => tensors::save(path, produce)?,
        None => produce(&mut |_, _, _| Ok(()))?,
    }
    arguments.format.show(&results)
}

fn execute(
    arguments: &Arguments,
    engine: &Engine,
    file: OnnxFile,
    inputs: Tensors,
    sink: &mut Sink,
) -> Result<Option<Profile>> {
    let measure = || profile::measure(engine, file.clone(), &inputs, [1, arguments.runs.into()]);
    let (outputs, profile) = arguments.profile.then(measure).transpose()?.unzip();
    let mut keep =
        |outputs: Outputs| outputs.iter().try_for_each(|(name, tensor)| sink(Role::Output, name, tensor));
    if arguments.all_layers {
        let mut layers = Layers::new(engine, file, inputs)?;
        let bar = progress(layers.nodes().len(), "Running each layer");
        while let Some(layer) = layers.advance()? {
            keep(layer.outputs)?;
            bar.inc(1);
        }
    } else {
        let _bar = progress(1, "Running");
        keep(outputs.map_or_else(|| infer(&engine.load(file)?, &inputs), Ok)?)?;
    }
    Ok(profile)
}

impl Summary {
    fn of(name: &str, tensor: &HostTensor) -> Self {
        let (mut min, mut max, mut non_finite) = (f64::INFINITY, f64::NEG_INFINITY, 0);
        tensors::widened(tensor).flatten().for_each(|value| match value.is_finite() {
            true => (min, max) = (min.min(value), max.max(value)),
            false => non_finite += 1,
        });
        let [min, max] = [min, max].map(|bound| bound.is_finite().then_some(bound));
        let (dtype, shape) = (tensor.dtype().to_string(), tensor.shape().to_vec());
        Self { name: name.to_owned(), dtype, shape, min, max, non_finite }
    }
}

impl Report for Results {
    fn print(&self) {
        let row = |Summary { name, dtype, shape, min, max, non_finite }: &Summary| {
            let range = min.zip(*max).map(|(min, max)| format!("{} to {}", min as f32, max as f32));
            let warning = if *non_finite > 0 { format!("{non_finite} not finite") } else { String::new() };
            [name.clone(), dtype.clone(), format!("{shape:?}"), range.unwrap_or_default(), warning]
        };
        table("Tensors", self.tensors.iter().map(row));
        if let Some(profile) = &self.profile {
            profile.print();
        }
    }
}
