//! `rustops run`, on pictures.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use rustops::graph::OnnxFile;
use rustops::pipeline::geometry::{Point, Quad};
use rustops::pipeline::picture::Decoding;
use rustops::pipeline::{Findings, Phases, Pipeline, Query, Worker};
use rustops::{Result, ensure};
use serde::Serialize;

use super::draw::draw;
use crate::cli::engine::Engine;
use crate::cli::output::{Report, counted, one_line, table, unreadable};

#[derive(Serialize)]
pub struct Results {
    pictures: Vec<Answer>,
}

#[derive(Serialize)]
struct Answer {
    file: PathBuf,
    width: usize,
    height: usize,
    found: Vec<Thing>,
    #[serde(skip_serializing_if = "Option::is_none")]
    profile: Option<Profile>,
}

/// Means over some runs.
#[derive(Serialize)]
struct Profile {
    decoding_ms: f64,
    before_ms: f64,
    network_ms: f64,
    after_ms: f64,
}

impl Profile {
    fn of(runs: &[Phases]) -> Self {
        let mean = |phase: fn(&Phases) -> Duration| {
            runs.iter().map(phase).sum::<Duration>().as_secs_f64() * 1e3 / runs.len() as f64
        };
        Self {
            decoding_ms: mean(|run| run.decoding),
            before_ms: mean(|run| run.before),
            network_ms: mean(|run| run.network),
            after_ms: mean(|run| run.after),
        }
    }

    fn rows(&self) -> [[String; 2]; 4] {
        [
            ("decoding", self.decoding_ms),
            ("pre-processing", self.before_ms),
            ("network", self.network_ms),
            ("post-processing", self.after_ms),
        ]
        .map(|(phase, ms)| [phase.to_owned(), format!("{ms:.3}")])
    }
}

/// An object, a text, a class, or a class's part of a segmentation.
#[derive(Default, Serialize)]
struct Thing {
    #[serde(skip_serializing_if = "Option::is_none")]
    label: Option<i32>,
    #[serde(skip_serializing_if = "Option::is_none")]
    name: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    score: Option<f32>,
    #[serde(rename = "box", skip_serializing_if = "Option::is_none")]
    bounds: Option<Vec<f32>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    quad: Option<Quad>,
    #[serde(skip_serializing_if = "Option::is_none")]
    polygon: Option<Vec<Point>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    mask: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pixels: Option<usize>,
    #[serde(skip_serializing_if = "Option::is_none")]
    text: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    text_score: Option<f32>,
    #[serde(skip_serializing_if = "Option::is_none")]
    keypoints: Option<Vec<[f32; 3]>>,
}

/// `drawing` is where to draw what is found, and `runs` are those to time.
pub fn run(
    pipeline: Pipeline,
    engine: &Engine,
    pictures: &[PathBuf],
    drawing: Option<&Path>,
    runs: Option<u16>,
) -> Result<Results> {
    ensure!(drawing.is_none() || pictures.len() == 1, "--draw takes one picture");
    let pipeline = Arc::new(pipeline);
    let sessions = pipeline.stages.iter().map(|stage| engine.load(OnnxFile::read(&stage.network)?));
    let mut worker = Worker::new(pipeline.clone(), sessions.collect::<Result<_>>()?, None)?;
    let answer = |path: &PathBuf| {
        let file = std::fs::read(path).map_err(unreadable(path))?;
        let mut process = || worker.process(&[Query { file: &file, ..Query::default() }]);
        let found = process().0.remove(0).map_err(|error| error.within(path.display()))?;
        let profile = runs.map(|runs| Profile::of(&Vec::from_iter((0..runs).map(|_| process().1))));
        if let Some(drawing) = drawing {
            draw(&Decoding { is_grey: false, ..pipeline.decoding }.decode(&file)?, &found, drawing)?;
        }
        let ([width, height], mut things) = (found.size, things(&found));
        for thing in &mut things {
            thing.name =
                thing.label.and_then(|label| pipeline.stages[0].class_names.get(label as usize).cloned());
        }
        Ok(Answer { file: path.clone(), width, height, found: things, profile })
    };
    Ok(Results { pictures: pictures.iter().map(answer).collect::<Result<_>>()? })
}

fn things(found: &Findings) -> Vec<Thing> {
    if found.label_map.is_some() {
        let mut areas = BTreeMap::new();
        found.pixel_labels().for_each(|label| *areas.entry(label).or_insert(0) += 1);
        let thing = |(label, pixels)| Thing { label: Some(label), pixels: Some(pixels), ..Thing::default() };
        return areas.into_iter().map(thing).collect();
    }
    let thing = |index: usize| {
        let mask = found.masks.get(index).map(|mask| {
            let mut text = Vec::new();
            mask.write_coco(&mut text);
            (String::from_utf8_lossy(&text).into_owned(), mask.covered().map(|run| run.len()).sum::<usize>())
        });
        let (mask, pixels) = mask.unzip();
        let (upright, rotated) =
            (found.boxes.get(index).map(Vec::from), found.rotated_boxes.get(index).map(Vec::from));
        Thing {
            label: found.labels.get(index).copied(),
            name: None,
            score: found.scores.get(index).copied(),
            bounds: upright.or(rotated),
            quad: found.quads.get(index).copied(),
            polygon: found.polygons.get(index).cloned(),
            mask,
            pixels,
            text: found.texts.get(index).cloned(),
            text_score: found.text_scores.get(index).copied(),
            keypoints: found.keypoints.get(index).cloned(),
        }
    };
    (0..found.count()).map(thing).collect()
}

impl Thing {
    fn row(&self) -> [String; 4] {
        let points = |points: &mut dyn Iterator<Item = &[f32]>| {
            points.map(|point| format!("({:.0}, {:.0})", point[0], point[1])).collect::<Vec<_>>().join(" ")
        };
        let what = self.text.as_ref().map(|text| format!("{text:?}")).or(self.name.clone());
        let place = self.quad.map(|quad| points(&mut quad.as_flattened().chunks(2)));
        let pose = self.keypoints.as_ref().map(|own| points(&mut own.as_flattened().chunks(3)));
        [
            what.or(self.label.map(|label| format!("label {label}"))),
            self.score.or(self.text_score).map(|score| format!("{score:.3}")),
            place.or(self.bounds.as_ref().map(|corners| points(&mut corners.chunks_exact(2)))),
            pose.or(self.pixels.map(|pixels| counted(pixels, "pixel"))),
        ]
        .map(Option::unwrap_or_default)
    }
}

impl Report for Results {
    fn print(&self) {
        for Answer { file, width, height, found, profile } in &self.pictures {
            let title = format!("{}, {width} x {height}", file.display());
            if found.is_empty() {
                println!("{}: nothing found\n", one_line(&title));
            }
            table(&title, found.iter().map(Thing::row));
            table("Time, in ms", profile.iter().flat_map(Profile::rows));
        }
    }
}
