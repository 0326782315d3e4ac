//! From a network's outputs to findings: a decoder for each of mmdeploy's components.

mod boxes;
mod classes;
mod masks;
mod output;
mod pose;
mod segmentation;
mod text;
mod text_kernels;
mod text_regions;

pub use output::Output;

use std::path::Path;

use super::params::{Params, setting};
use super::picture::Size;
use super::preprocess::Plan;
use super::{Argument, Field, Findings};
use crate::settings::Settings;
use crate::{Result, bail};

pub trait Task: Send + Sync {
    /// The network's outputs that it reads, by mmdeploy's names.
    fn outputs(&self) -> &'static [&'static str] {
        &["output"]
    }

    fn fields(&self) -> Vec<Field>;

    /// The score that a finding must pass, for a task that has one.
    fn threshold(&self) -> Option<f32> {
        None
    }

    /// What says where to look, for a task that reads one thing at a time.
    fn crops(&self) -> Option<Argument> {
        None
    }

    /// How many entries of the output `masks` the other outputs call for. Only those leave a GPU.
    fn needed_masks(&self, _others: &[Output], _: &View) -> Result<usize> {
        Ok(0)
    }

    /// Adds what one picture's, or one crop's, outputs show.
    fn decode(&self, outputs: &[Output], view: &View, found: &mut Findings) -> Result<()>;
}

/// How the network saw a picture, and what is asked of it.
#[derive(Clone, Copy)]
pub struct View<'a> {
    pub picture: Size,
    pub plan: &'a Plan,
    /// The request's, or else the task's.
    pub threshold: f32,
    pub kept_label: Option<i32>,
}

/// What a task is read from.
#[derive(Clone, Copy)]
pub struct Source<'a> {
    pub folder: &'a Path,
    pub params: Params<'a>,
    /// detail.json's `codebase_config`.
    pub export: Params<'a>,
    /// In place of the folder's own.
    pub threshold: Option<f32>,
}

impl Source<'_> {
    /// Each codebase has its own `key` for the one parameter.
    fn threshold(self, settings: &mut Settings, key: &str, default: f32) -> Result<f32> {
        setting(settings, "score_threshold")?
            .or(self.threshold)
            .map_or_else(|| self.params.or(key, default), Ok)
    }
}

pub fn read(component: &str, source: Source, settings: &mut Settings) -> Result<Box<dyn Task>> {
    Ok(match component {
        "ResizeBBox" => Box::new(boxes::Detector::read(source, boxes::Extra::None, settings)?),
        "ResizeInstanceMask" => {
            let masks = boxes::Extra::Masks(masks::Masks::read(source, settings)?);
            Box::new(boxes::Detector::read(source, masks, settings)?)
        }
        // RTMO and YOLOX-Pose.
        "UNKNOWN" => Box::new(boxes::Detector::read(source, boxes::Extra::Keypoints, settings)?),
        "ResizeRBBox" => Box::new(boxes::RotatedDetector::read(source, settings)?),
        "ResizeMask" => Box::new(segmentation::Segmentor::read(source, settings)?),
        "DBHead" => Box::new(text_regions::Binarized::read(source, settings)?),
        "PSEHead" | "PANHead" => {
            Box::new(text_kernels::Kernels::read(source, component == "PANHead", settings)?)
        }
        "CTCConvertor" | "AttnConvertor" => {
            Box::new(text::Recognizer::read(source, component == "CTCConvertor")?)
        }
        "SimCCLabelDecode" => Box::new(pose::SimCc::read(source)?),
        "TopdownHeatmapSimpleHeadDecode" => Box::new(pose::Heatmaps::read(source)?),
        "DeepposeRegressionHeadDecode" => Box::new(pose::Regression),
        head if classes::is_head(head) => Box::new(classes::Classifier::read(source, head, settings)?),
        _ => bail!("rustops has no decoder for it. docs/pipelines.md lists those that it has"),
    })
}

/// The first of the greatest values, with its index. NaN is never the greatest.
fn peak(values: &[f32]) -> (usize, f32) {
    let greatest = values.iter().fold(f32::NEG_INFINITY, |best, &value| best.max(value));
    (values.iter().position(|&value| value == greatest).unwrap_or(0), greatest)
}

fn sigmoid(logit: f32) -> f32 {
    1.0 / (1.0 + (-logit).exp())
}
