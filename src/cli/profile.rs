//! Where a run's time goes, from ONNX Runtime's own profiler.

use std::collections::BTreeMap;
use std::sync::Arc;

use rustops::graph::OnnxFile;
use rustops::{Error, Result};
use serde::{Deserialize, Serialize};

use super::engine::{Engine, Outputs, infer};
use super::output::{progress, table, unreadable};
use super::tensors::Tensors;

#[derive(Serialize)]
pub struct Profile {
    runs: usize,
    total_ms: f64,
    pub by_op: Vec<Cost>,
    by_node: Vec<Cost>,
}

/// The mean of one run, for an op or a node.
#[derive(Serialize)]
pub struct Cost {
    pub name: String,
    pub op: String,
    provider: String,
    pub calls: usize,
    ms: f64,
}

/// Times are in microseconds.
#[derive(Deserialize)]
struct Event {
    name: String,
    ts: f64,
    dur: f64,
    #[serde(default)]
    args: Details,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Details {
    op_name: String,
    provider: String,
}

/// Runs the model `warm_ups + runs` times, and returns the last outputs.
pub fn measure(
    engine: &Engine,
    file: OnnxFile,
    inputs: &Tensors,
    [warm_ups, runs]: [usize; 2],
) -> Result<(Outputs, Profile)> {
    let bar = progress(warm_ups + runs, "Running the whole model");
    let folder = tempfile::tempdir().map_err(Error::unavailable)?;
    let mut engine = engine.clone();
    engine.options.profile = Some(folder.path().join("profile"));
    let (session, mut outputs) = (engine.load(file)?, Outputs::new());
    for _ in bar.wrap_iter(0..warm_ups + runs) {
        outputs = infer(&session, inputs)?;
    }
    let path = Arc::into_inner(session).expect("the runs have ended").end_profiling()?;
    let json = std::fs::read(&path).map_err(unreadable(&path))?;
    // ONNX Runtime does not escape the names in its JSON. A line that one has broken is left out.
    let events = json
        .split(|&byte| byte == b'\n')
        .filter_map(|line| serde_json::Deserializer::from_slice(line).into_iter::<Event>().next()?.ok());
    Ok((outputs, Profile::of(events.collect(), warm_ups)))
}

impl Profile {
    fn of(events: Vec<Event>, warm_ups: usize) -> Self {
        let runs: Vec<_> = events.iter().filter(|event| event.name == "model_run").skip(warm_ups).collect();
        let (start, count) = (runs.first().map_or(0.0, |run| run.ts), runs.len().max(1));
        let to_ms = |microseconds: f64| microseconds / 1000.0 / count as f64;
        let costs = |by_node: bool| {
            let mut sums = BTreeMap::<_, (usize, f64)>::new();
            for Event { name, dur, args, .. } in events.iter().filter(|event| event.ts >= start) {
                if let Some(node) = name.strip_suffix("_kernel_time") {
                    let name = if by_node { node } else { &args.op_name };
                    let sum = sums.entry((name, &args.op_name, &args.provider)).or_default();
                    *sum = (sum.0 + 1, sum.1 + dur);
                }
            }
            let costs = sums.into_iter().map(|((name, op, provider), (calls, time))| Cost {
                name: name.to_owned(),
                op: op.clone(),
                provider: provider.trim_end_matches("ExecutionProvider").to_owned(),
                calls: calls / count,
                ms: to_ms(time),
            });
            let mut costs: Vec<_> = costs.collect();
            costs.sort_by(|a, b| b.ms.total_cmp(&a.ms));
            costs
        };
        let total_ms = to_ms(runs.iter().map(|run| run.dur).sum());
        Self { runs: count, total_ms, by_op: costs(false), by_node: costs(true) }
    }

    pub fn print(&self) {
        const NODES_SHOWN: usize = 20;
        let row = |cost: &Cost, detail: String| {
            let share = format!("{:5.1}%", 100.0 * cost.ms / self.total_ms);
            [format!("{:9.3} ms", cost.ms), share, cost.provider.clone(), detail, cost.name.clone()]
        };
        table("Time by op", self.by_op.iter().map(|cost| row(cost, format!("{:4} x", cost.calls))));
        table("Slowest nodes", self.by_node.iter().take(NODES_SHOWN).map(|cost| row(cost, cost.op.clone())));
        println!("{:.3} ms a run, over {} runs", self.total_ms, self.runs);
    }
}
