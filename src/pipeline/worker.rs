//! Runs a pipeline on a batch of files, each of which gets the answer that it would get alone.

use std::sync::Arc;
use std::time::{Duration, Instant};

use super::network::{Item, Network};
use super::picture::Picture;
use super::preprocess::Plan;
use super::tasks::View;
use super::{Argument, Crop, Findings, Pipeline, Stage};
use crate::Result;
use crate::runtime::{Copier, Session, Stopper, parallel};

/// Bounds on one run, so that memory does not grow with the number of crops.
const MOST_STACKED: usize = 32;
const MOST_STACKED_PIXELS: usize = 1 << 23;

/// One picture, and what is asked of it.
#[derive(Clone, Default)]
pub struct Query<'a> {
    pub file: &'a [u8],
    pub score_threshold: Option<f32>,
    /// For a task that reads one thing at a time. With `None`, that is the whole picture.
    pub crops: Option<Vec<Crop>>,
}

/// Where a batch's time went.
#[derive(Clone, Copy, Default)]
pub struct Phases {
    pub decoding: Duration,
    pub before: Duration,
    pub network: Duration,
    pub after: Duration,
}

pub struct Worker {
    pipeline: Arc<Pipeline>,
    /// One for each stage.
    networks: Vec<Network>,
}

impl Worker {
    /// `sessions` are the stages' networks. `stacking` is the parameter of that name.
    pub fn new(pipeline: Arc<Pipeline>, sessions: Vec<Arc<Session>>, stacking: Option<bool>) -> Result<Self> {
        let network = |(stage, session): (&Stage, _)| {
            Network::new(stage, session, stacking).map_err(|error| error.within(stage.network.display()))
        };
        Ok(Self {
            networks: pipeline.stages.iter().zip(sessions).map(network).collect::<Result<_>>()?,
            pipeline,
        })
    }

    pub fn pipeline(&self) -> &Pipeline {
        &self.pipeline
    }

    /// It stops every stage.
    pub fn stopper(&self) -> Stopper {
        self.networks.iter().map(|network| network.runner.stopper()).collect()
    }

    /// For requests and answers that lie on a GPU.
    pub fn copier(&mut self) -> &mut Copier {
        self.networks[0].runner.copier()
    }

    pub fn process(&mut self, queries: &[Query]) -> (Vec<Result<Findings>>, Phases) {
        let (pipeline, started) = (&*self.pipeline, Instant::now());
        self.networks.iter_mut().for_each(|network| network.runner.copier().recover());
        let pictures = parallel::map(queries, |query| pipeline.decoding.decode(query.file));
        let mut phases = Phases { decoding: started.elapsed(), ..Phases::default() };
        let blank = |picture: &Picture| Findings { size: picture.size(), ..Findings::default() };
        let mut answers: Vec<_> =
            pictures.iter().map(|own| own.as_ref().map(blank).map_err(Clone::clone)).collect();
        for (index, (stage, network)) in pipeline.stages.iter().zip(&mut self.networks).enumerate() {
            let mut planned = Vec::new();
            for (owner, (picture, answer)) in pictures.iter().zip(&mut answers).enumerate() {
                let (Ok(picture), Ok(found)) = (picture, &*answer) else { continue };
                let crops = crops(stage, (index > 0).then_some(found), &queries[owner]);
                match crops
                    .into_iter()
                    .map(|crop| stage.preprocess.plan(picture, crop))
                    .collect::<Result<Vec<_>>>()
                {
                    Ok(plans) => planned.extend(plans.into_iter().map(|plan| (owner, picture, plan))),
                    Err(error) => *answer = Err(error),
                }
            }
            let items: Vec<_> = (planned.iter())
                .map(|&(owner, picture, ref plan): &(usize, &Picture, Plan)| {
                    let threshold = queries[owner].score_threshold.or(stage.task.threshold()).unwrap_or(0.0);
                    let view =
                        View { picture: picture.size(), plan, threshold, kept_label: pipeline.kept_label };
                    Item { picture, view }
                })
                .collect();
            for (&(owner, ..), result) in planned.iter().zip(run_all(stage, network, &items, &mut phases)) {
                match (&mut answers[owner], result) {
                    (Ok(found), Ok(crop)) if stage.task.crops().is_some() => found.add_crop(crop),
                    (answer @ Ok(_), result) => *answer = result,
                    (Err(_), _) => {}
                }
            }
            network.trim();
        }
        (answers, phases)
    }
}

/// What a stage looks at, where `None` is the whole picture. `found` is what the stage before has found.
fn crops(stage: &Stage, found: Option<&Findings>, query: &Query) -> Vec<Option<Crop>> {
    match (stage.task.crops(), found, &query.crops) {
        (Some(Argument::Boxes), Some(found), _) => {
            found.boxes.iter().copied().map(Crop::Box).map(Some).collect()
        }
        (Some(_), Some(found), _) => found.quads.iter().copied().map(Crop::Quad).map(Some).collect(),
        (Some(_), None, Some(crops)) => crops.iter().copied().map(Some).collect(),
        _ => vec![None],
    }
}

/// Only items of one size share a run, since padding to a neighbour's would change their results.
fn run_all(
    stage: &Stage,
    network: &mut Network,
    items: &[Item],
    phases: &mut Phases,
) -> Vec<Result<Findings>> {
    let size = |&index: &usize| items[index].view.plan.size();
    let mut order: Vec<_> = (0..items.len()).collect();
    order.sort_by_key(size);
    let mut results = Vec::with_capacity(items.len());
    for group in order.chunk_by(|a, b| size(a) == size(b)) {
        let fitting = MOST_STACKED_PIXELS / size(&group[0]).iter().product::<usize>();
        for stack in group.chunks(if network.stacks { fitting.clamp(1, MOST_STACKED) } else { 1 }) {
            let own: Vec<_> = stack.iter().map(|&index| items[index]).collect();
            let found: Vec<_> = match network.run(stage, &own, phases) {
                Ok(found) => found.into_iter().map(Ok).collect(),
                Err(error) if own.len() == 1 => vec![Err(error)],
                // One bad item must not take its neighbours with it.
                Err(_) => own.chunks(1).map(|item| Ok(network.run(stage, item, phases)?.remove(0))).collect(),
            };
            results.extend(stack.iter().zip(found));
        }
    }
    results.sort_by_key(|(index, _)| **index);
    results.into_iter().map(|(_, result)| result).collect()
}
