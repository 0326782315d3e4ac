//! A picture in, results out: the pre- and post-processing that mmdeploy describes in pipeline.json.
//!
//! A [`Pipeline`] is that description, and a [`Worker`] runs it on one thread's sessions.

mod findings;
mod folder;
pub mod geometry;
mod network;
mod params;
pub mod picture;
mod ports;
mod preprocess;
mod run_lengths;
mod tasks;
mod worker;

pub use findings::{Column, Findings};
pub use folder::{NEXT_STAGE, holds_pipeline};
pub use ports::{Argument, Field, Port};
pub use preprocess::Crop;
pub use run_lengths::RunLengths;
pub use worker::{Phases, Query, Worker};

use std::path::PathBuf;

use self::picture::Decoding;
use self::preprocess::Preprocess;
use self::tasks::Task;

pub struct Pipeline {
    pub decoding: Decoding,
    /// One, or a detector and then what reads each thing that it finds.
    pub stages: Vec<Stage>,
    /// The only class of a chain's detector that is kept.
    kept_label: Option<i32>,
}

/// One folder of mmdeploy's: a network, with what comes before and after it.
pub struct Stage {
    pub folder: PathBuf,
    /// Those in the folder that describe the stage.
    pub files: Vec<PathBuf>,
    /// The ONNX file.
    pub network: PathBuf,
    /// The names of the steps, and then of the decoder.
    pub steps: Vec<String>,
    /// Empty unless the export kept them.
    pub class_names: Vec<String>,
    preprocess: Preprocess,
    task: Box<dyn Task>,
    /// Whether the export allows several pictures in one run.
    is_batched: bool,
}

impl Pipeline {
    /// What a request may bring. Only the first is required.
    pub fn arguments(&self) -> Vec<Argument> {
        let task = &self.stages[0].task;
        let threshold = task.threshold().map(|_| Argument::ScoreThreshold);
        [Some(Argument::Image), threshold, task.crops()].into_iter().flatten().collect()
    }

    /// What an answer holds.
    pub fn fields(&self) -> Vec<Field> {
        let mut fields = vec![Field::ImageSize];
        for field in self.stages.iter().flat_map(|stage| stage.task.fields()) {
            if !fields.contains(&field) {
                fields.push(field);
            }
        }
        fields
    }
}
