//! `rustops run`, on pictures.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use rustops::graph::OnnxFile;
use rustops::pipeline::geometry::{Point, Quad};
use rustops::pipeline::picture::Decoding;
use rustops::pipeline::{Findings, Pipeline, Query, Worker};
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

/// `drawing` is where to draw what is found.
pub fn run(
    pipeline: Pipeline,
    engine: &Engine,
    pictures: &[PathBuf],
    drawing: Option<&Path>,
) -> Result<Results> {
    ensure!(drawing.is_none() || pictures.len() == 1, "--draw takes one picture");
    let pipeline = Arc::new(pipeline);
    let sessions = pipeline.stages.iter().map(|stage| engine.load(OnnxFile::read(&stage.network)?));
    let mut worker = Worker::new(pipeline.clone(), sessions.collect::<Result<_>>()?, None)?;
    let answer = |path: &PathBuf| {
        let file = std::fs::read(path).map_err(unreadable(path))?;
        let found = worker.process(&[Query { file: &file, ..Query::default() }]).0.remove(0);
        let found = found.map_err(|error| error.within(path.display()))?;
        if let Some(drawing) = drawing {
            draw(&Decoding { is_grey: false, ..pipeline.decoding }.decode(&file)?, &found, drawing)?;
        }
        let ([width, height], mut things) = (found.size, things(&found));
        for thing in &mut things {
            thing.name =
                thing.label.and_then(|label| pipeline.stages[0].class_names.get(label as usize).cloned());
        }
        Ok(Answer { file: path.clone(), width, height, found: things })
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
        for Answer { file, width, height, found } in &self.pictures {
            let title = format!("{}, {width} x {height}", file.display());
            if found.is_empty() {
                println!("{}: nothing found\n", one_line(&title));
            }
            table(&title, found.iter().map(Thing::row));
        }
    }
}
