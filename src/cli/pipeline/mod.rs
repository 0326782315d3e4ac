//! What the commands do with a folder that holds a pipeline.

mod draw;
mod run;

pub use run::run;

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use rustops::graph::OnnxFile;
use rustops::pipeline::{NEXT_STAGE, Pipeline, Port, holds_pipeline};
use rustops::settings::Settings;
use rustops::{Error, Result, ensure};
use serde::Serialize;

use super::init::{ModelFolder, comments, servable_name};
use super::output::{Report, table};

#[derive(clap::Args)]
#[command(next_help_heading = "Pipelines")]
pub struct PipelineChoice {
    /// A second folder of mmdeploy's, whose model reads each text or person that the first finds
    #[arg(long, value_name = "WORK_DIR")]
    then: Option<PathBuf>,
    /// A pipeline's parameter, such as score_threshold=0.5. May be repeated
    #[arg(long = "set", value_name = "KEY=VALUE", value_parser = parse_parameter)]
    parameters: Vec<(String, String)>,
}

fn parse_parameter(text: &str) -> Result<(String, String), &'static str> {
    let (key, value) =
        text.split_once('=').ok_or("expected a key and a value, such as score_threshold=0.5")?;
    Ok((key.to_owned(), value.to_owned()))
}

impl PipelineChoice {
    pub fn is_given(&self) -> bool {
        self.then.is_some() || !self.parameters.is_empty()
    }

    /// `None` for a path that holds a model of tensors.
    pub fn find(&self, path: &Path) -> Result<Option<Pipeline>> {
        (self.is_given() || holds_pipeline(path)).then(|| self.read(path)).transpose()
    }

    pub fn read(&self, folder: &Path) -> Result<Pipeline> {
        for folder in [folder].into_iter().chain(self.then.as_deref()) {
            ensure!(
                folder.join("pipeline.json").exists(),
                "{} is not a folder with a pipeline.json. mmdeploy's deploy.py writes one with --dump-info",
                folder.display()
            );
        }
        let mut settings =
            Settings::new("parameter", self.parameters.iter().map(|(key, value)| (key, value)));
        let pipeline = Pipeline::read(folder, self.then.as_deref(), &mut settings)?;
        settings.unknown().next().map_or(Ok(pipeline), |complaint| Err(Error::invalid(complaint)))
    }

    /// The pipeline as a repository holds it.
    pub fn model_folder(&self, pipeline: &Pipeline) -> Result<ModelFolder> {
        let mut copies = Vec::new();
        for (stage, target) in
            pipeline.stages.iter().zip([PathBuf::from("1"), Path::new("1").join(NEXT_STAGE)])
        {
            let own = stage
                .files
                .iter()
                .chain([&stage.network])
                .filter_map(|file| file.file_name().map(PathBuf::from));
            let names = own.chain(OnnxFile::read(&stage.network)?.external_files()?);
            copies.extend(names.map(|name| (stage.folder.join(&name), target.join(name))));
        }
        let description = Description::<()>::of(pipeline, Vec::new());
        let ports = description.inputs.iter().map(|port| ("input", port));
        let ports = ports.chain(description.outputs.iter().map(|port| ("output", port)));
        let lines =
            ports.map(|(role, PortText { name, dtype, dims })| format!("  {role} {name}: {dtype} {dims:?}"));
        let title = "The inputs and outputs follow from pipeline.json. For each picture:".to_owned();
        let mut config = comments([title].into_iter().chain(lines));

        let mut parameters: BTreeMap<_, _> =
            self.parameters.iter().map(|(key, value)| (&**key, &**value)).collect();
        if pipeline.stages[0].network.ends_with("model.onnx") {
            parameters.insert("pipeline", "true");
        }
        for (key, value) in parameters {
            config += &format!("\nparameters {{ key: {key:?} value {{ string_value: {value:?} }} }}\n");
        }
        let folder = &pipeline.stages[0].folder;
        let folder = std::path::absolute(folder)
            .ok()
            .filter(|own| own.file_name().is_some())
            .or(folder.canonicalize().ok());
        Ok(ModelFolder {
            name: servable_name(folder.unwrap_or_default().file_name().unwrap_or_default()),
            copies,
            config,
        })
    }
}

/// What `inspect` shows: the pipeline, and then a report on each of its networks.
#[derive(Serialize)]
pub struct Description<R> {
    inputs: Vec<PortText>,
    outputs: Vec<PortText>,
    /// Each stage's steps, and then its decoder.
    stages: Vec<Vec<String>>,
    networks: Vec<R>,
}

#[derive(Serialize)]
struct PortText {
    name: &'static str,
    dtype: String,
    dims: &'static [i64],
}

impl<R> Description<R> {
    pub fn of(pipeline: &Pipeline, networks: Vec<R>) -> Self {
        let text = |Port { name, dtype, dims }| PortText { name, dtype: dtype.to_string(), dims };
        Self {
            inputs: pipeline.arguments().into_iter().map(|argument| text(argument.port())).collect(),
            outputs: pipeline.fields().into_iter().map(|field| text(field.port())).collect(),
            stages: pipeline.stages.iter().map(|stage| stage.steps.clone()).collect(),
            networks,
        }
    }
}

impl<R: Report> Report for Description<R> {
    fn print(&self) {
        let row = |PortText { name, dtype, dims }: &PortText| {
            [name.to_string(), dtype.clone(), format!("{dims:?}")]
        };
        table("A request brings, for each picture", self.inputs.iter().map(row));
        table("An answer holds", self.outputs.iter().map(row));
        for (steps, network) in self.stages.iter().zip(&self.networks) {
            table("Steps, and the decoder", steps.iter().map(|step| [step.clone()]));
            network.print();
        }
    }

    fn found_problem(&self) -> bool {
        self.networks.iter().any(Report::found_problem)
    }
}
