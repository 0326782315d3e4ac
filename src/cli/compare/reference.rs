//! What a model is compared against.

use std::collections::HashSet;
use std::path::Path;
use std::rc::Rc;

use clap::ValueEnum;
use rustops::graph::{OnnxFile, Signature};
use rustops::tensor::HostTensor;
use rustops::{Result, bail, ensure};

use crate::cli::engine::{Device, Engine, EngineChoice, infer};
use crate::cli::inputs::{check_shape, element_type};
use crate::cli::layers::Layers;
use crate::cli::output::progress;
use crate::cli::tensors::{self, Role, Saved, Tensors, has_extension};

/// What --against names.
pub enum Against {
    Model(Box<(Engine, OnnxFile)>),
    Saved(Saved),
}

impl Against {
    pub fn open(path: &Path, file: &OnnxFile, engines: &EngineChoice) -> Result<Self> {
        if let Ok(device) = Device::from_str(&path.to_string_lossy(), true) {
            return Ok(Self::Model((engines.start_reference(device)?, file.clone()).into()));
        }
        ensure!(path.exists(), "{} is neither a file nor a device (cpu, cuda, tensorrt)", path.display());
        if has_extension(path, "onnx") || path.join("model.onnx").exists() {
            return Ok(Self::Model((engines.start_reference(engines.device)?, OnnxFile::read(path)?).into()));
        }
        let signature = Signature::of(&file.model);
        let mut saved = tensors::open(path, Role::Output, &signature)?;
        if path.join("input_0.pb").exists() {
            saved.extend(tensors::open(path, Role::Input, &signature)?);
        }
        Ok(Self::Saved(saved))
    }

    /// Adds the inputs that were saved with the tensors, where `given` lacks them.
    pub fn lend_inputs(&self, signature: &Signature, given: &mut Tensors) -> Result<()> {
        let Self::Saved(saved) = self else { return Ok(()) };
        for input in &signature.inputs {
            if let Some(load) = saved.get(&input.name).filter(|_| !given.contains_key(&input.name)) {
                given.insert(input.name.clone(), tensors::cast(&load()?.into(), element_type(input)?));
            }
        }
        Ok(())
    }

    /// `wanted` are the layers that will be asked for. Also returns the outputs of a run of the whole model.
    pub fn start(
        self,
        signature: &Signature,
        inputs: &Tensors,
        wanted: &HashSet<String>,
    ) -> Result<(Reference, Tensors)> {
        match self {
            Self::Saved(saved) => {
                let outputs = signature.outputs.iter().filter_map(|output| saved.get_key_value(&output.name));
                let outputs =
                    outputs.map(|(name, load)| Ok((name.clone(), load()?.into()))).collect::<Result<_>>()?;
                Ok((Reference::Saved(saved), outputs))
            }
            Self::Model(model) => {
                let (engine, file) = *model;
                let inputs = adapt(inputs, &Signature::of(&file.model))?;
                let _bar = progress(1, "Running the whole reference");
                let outputs = infer(&engine.load(file.clone())?, &inputs)?.into_iter().collect();
                let layers = Box::new(Layers::new(&engine, file, inputs)?);
                let to_come = &layers.tensor_names() & wanted;
                Ok((Reference::Running { layers, to_come, waiting: Tensors::new() }, outputs))
            }
        }
    }
}

/// The same inputs, in the types that another model takes.
fn adapt(inputs: &Tensors, signature: &Signature) -> Result<Tensors> {
    let mut adapted = Tensors::new();
    for input in &signature.inputs {
        match inputs.get(&input.name) {
            Some(tensor) => {
                check_shape(input, tensor.shape())?;
                adapted.insert(input.name.clone(), tensors::cast(tensor, element_type(input)?));
            }
            None if input.optional => {}
            None => bail!("it takes input '{}', which the first model does not", input.name),
        }
    }
    Ok(adapted)
}

pub enum Reference {
    Running { layers: Box<Layers>, to_come: HashSet<String>, waiting: Tensors },
    Saved(Saved),
}

impl Reference {
    pub fn has(&self, name: &str) -> bool {
        match self {
            Self::Running { to_come, waiting, .. } => to_come.contains(name) || waiting.contains_key(name),
            Self::Saved(saved) => saved.contains_key(name),
        }
    }

    /// The layer's tensor, if the reference has one of that name. A model runs only as far as it must.
    pub fn take(&mut self, name: &str) -> Result<Option<Rc<HostTensor>>> {
        match self {
            Self::Saved(saved) => saved.get(name).map(|load| load().map(Rc::new)).transpose(),
            Self::Running { layers, to_come, waiting } => {
                while to_come.contains(name)
                    && let Some(layer) = layers.advance().map_err(|error| error.within("in the reference"))?
                {
                    waiting.extend(layer.outputs.into_iter().filter(|(name, _)| to_come.remove(name)));
                }
                Ok(waiting.remove(name))
            }
        }
    }
}
