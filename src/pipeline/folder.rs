//! Reading the folder that `deploy.py --dump-info` writes.

use std::path::{Path, PathBuf};

use serde_json::Value as Json;

use super::params::{Params, setting};
use super::picture::Decoding;
use super::preprocess::Preprocess;
use super::tasks::{self, Source};
use super::{Argument, Field, Pipeline, Stage};
use crate::settings::Settings;
use crate::{Error, Result, bail, ensure};

/// The folder, within a detector's, of the model that reads what it finds. It is also its parameters' prefix.
pub const NEXT_STAGE: &str = "then";

/// 8192 x 8192.
const MOST_PIXELS: usize = 1 << 26;
const MOST_TEXT_BYTES: u64 = 64 << 20;
/// A pose is worth finding only for a detection that is sure. These two are as in mmdeploy's demo.
const SURE_SCORE: f32 = 0.6;
const PERSON: i32 = 0;

/// A folder that also has a model.onnx serves that file's tensors.
pub fn holds_pipeline(folder: &Path) -> bool {
    folder.join("pipeline.json").exists() && !folder.join("model.onnx").exists()
}

impl Pipeline {
    /// Takes its parameters out of `settings`. `next` is a second stage's folder, in place of [`NEXT_STAGE`].
    pub fn read(folder: &Path, next: Option<&Path>, settings: &mut Settings) -> Result<Self> {
        let next = next.map(Path::to_owned).or(Some(folder.join(NEXT_STAGE)).filter(|next| next.exists()));
        let second =
            next.map(|next| settings.within(NEXT_STAGE, |own| Stage::read(&next, None, own))).transpose()?;
        let finds_poses = second.as_ref().is_some_and(|stage| stage.task.crops() == Some(Argument::Boxes));
        let first = Stage::read(folder, finds_poses.then_some(SURE_SCORE), settings)?;
        second.as_ref().map(|second| check_chain(&first, second)).transpose()?;
        let label = |text: &str| if text == "any" { Some(None) } else { text.parse().ok().map(Some) };
        let kept_label = match finds_poses {
            true => settings.parsed("crop_label", "a label, or any", label)?.unwrap_or(Some(PERSON)),
            false => None,
        };
        let stages: Vec<_> = [first].into_iter().chain(second).collect();
        let decoding = Decoding {
            is_grey: stages.iter().all(|stage| stage.preprocess.normalization.channels == 1),
            obeys_exif: settings.flag("exif_orientation")?.unwrap_or(true),
            most_pixels: setting(settings, "max_pixels")?.unwrap_or(MOST_PIXELS),
        };
        Ok(Self { decoding, stages, kept_label })
    }
}

fn check_chain(first: &Stage, second: &Stage) -> Result<()> {
    let fields = first.task.fields();
    let fits = match second.task.crops() {
        Some(Argument::Boxes) => fields.contains(&Field::Boxes) && !fields.contains(&Field::Keypoints),
        Some(Argument::Quads) => fields.contains(&Field::Quads),
        _ => false,
    };
    let [before, after] = [first, second].map(|stage| stage.steps.last().cloned().unwrap_or_default());
    ensure!(
        fits,
        "{after} cannot follow {before}. A chain is text detection and then recognition, or \
         detection and then pose"
    );
    ensure!(!second.folder.join(NEXT_STAGE).exists(), "a chain has at most two stages");
    Ok(())
}

impl Stage {
    fn read(folder: &Path, threshold: Option<f32>, settings: &mut Settings) -> Result<Self> {
        let path = folder.join("pipeline.json");
        let json = read_json(&path)?;
        let optional =
            |name| Some(folder.join(name)).filter(|path| path.exists()).map(|path| read_json(&path));
        let [deploy, detail] =
            ["deploy.json", "detail.json"].map(|name| optional(name).unwrap_or(Ok(Json::Null)));
        let (deploy, detail) = (deploy?, detail?);
        let mut parse = || {
            let Some([before, net, after]) = json["pipeline"]["tasks"].as_array().map(Vec::as_slice) else {
                bail!("pipeline.tasks must list three: the transforms, the network and the decoder");
            };
            let (transforms, component): (Vec<Json>, String) =
                (Params(before).need("transforms")?, Params(after).need("component")?);
            let preprocess = Preprocess::read(&transforms, settings)?;
            let params = Params(&after["params"]);
            let source = Source { folder, params, export: Params(&detail["codebase_config"]), threshold };
            let task = tasks::read(&component, source, settings);
            let task = task.map_err(|error| error.within(format!("component '{component}'")))?;
            let names = transforms.iter().filter_map(|step| step["type"].as_str().map(str::to_owned));
            let files = ["pipeline.json", "deploy.json", "detail.json"].map(|name| folder.join(name));
            let files = files.into_iter().chain([dictionary_file(folder, params)?]);
            Ok(Self {
                files: files.filter(|file| file.is_file()).collect(),
                folder: folder.to_owned(),
                network: network_file(folder, &deploy, &detail),
                steps: names.chain([component]).collect(),
                class_names: params.or("class_names", Vec::new())?,
                preprocess,
                task,
                is_batched: Params(net).or("is_batched", true)?,
            })
        };
        parse().map_err(|error: Error| error.within(path.display()))
    }
}

/// For TensorRT and others, deploy.json names a file that was built from the ONNX file beside it.
fn network_file(folder: &Path, deploy: &Json, detail: &Json) -> PathBuf {
    let named = [&deploy["models"][0]["net"], &detail["onnx_config"]["save_file"]]
        .into_iter()
        .filter_map(Json::as_str);
    let names = named.filter(|name| name.ends_with(".onnx")).chain(["end2end.onnx", "model.onnx"]);
    let paths: Vec<_> = names.filter_map(|name| Some(folder.join(Path::new(name).file_name()?))).collect();
    paths.iter().find(|path| path.exists()).unwrap_or(&paths[0]).clone()
}

pub(super) fn read_text(path: &Path) -> Result<String> {
    let unreadable = |error| Error::invalid(format!("cannot read {}: {error}", path.display()));
    let metadata = path.metadata().map_err(unreadable)?;
    ensure!(
        metadata.is_file() && metadata.len() <= MOST_TEXT_BYTES,
        "{} is not a file of up to 64 MiB",
        path.display()
    );
    std::fs::read_to_string(path).map_err(unreadable)
}

fn read_json(path: &Path) -> Result<Json> {
    let text = read_text(path)?;
    // Python writes these for numbers that JSON lacks, as in a head's `regress_ranges`.
    let mended =
        || text.replace(" -Infinity", " -1e308").replace(" Infinity", " 1e308").replace(" NaN", " null");
    let json = serde_json::from_str(&text).or_else(|_| serde_json::from_str(&mended()));
    json.map_err(|error| Error::invalid(format!("{} is not JSON: {error}", path.display())))
}

/// A recogniser's dictionary lies in its folder, wherever it came from.
pub(super) fn dictionary_file(folder: &Path, params: Params) -> Result<PathBuf> {
    let name = params.or("dict_file", "dict_file.txt".to_owned())?;
    Ok(folder.join(Path::new(&name).file_name().unwrap_or_default()))
}
