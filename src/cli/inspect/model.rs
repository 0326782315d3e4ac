//! What a model takes, gives and needs.

use std::path::Path;

use rustops::Result;
use rustops::graph::nodes::{all_nodes, count_ops, qualified};
use rustops::graph::{self, Declined, Extent, Graph, OnnxFile, Rewrite, Settings, Signature, Target, Value};
use rustops::ops;
use rustops::runtime::OpUse;
use serde::Serialize;
use serde_json::{Value as Json, json};

use crate::cli::batching::Batching;
use crate::cli::engine::{Device, Libraries};
use crate::cli::output::{Report, counted, one_line, table};

#[derive(Serialize)]
pub struct Findings {
    opset: Option<i64>,
    nodes: usize,
    inputs: Vec<Port>,
    outputs: Vec<Port>,
    /// Whether different clients' requests are stacked.
    can_batch: bool,
    batching: Batching,
    batching_obstacle: Option<String>,
    custom_ops: Vec<CustomOp>,
    missing_ops: Vec<String>,
    repairs: Vec<Rewrite>,
    rewrites: Vec<Rewrite>,
    declined: Vec<Declined>,
    /// What the rewrites are for.
    #[serde(skip)]
    place: &'static str,
    /// Whatever else stops the model from loading.
    faults: Vec<String>,
}

#[derive(Serialize)]
struct Port {
    name: String,
    dtype: Option<String>,
    /// Each axis is a size, a name or null.
    shape: Option<Vec<Json>>,
    #[serde(skip)]
    shape_text: String,
}

#[derive(Serialize)]
struct CustomOp {
    op: String,
    nodes: usize,
    runs_on: &'static str,
}

pub fn inspect(path: &Path, device: Device, libraries: &Libraries) -> Result<Findings> {
    let file = OnnxFile::read(path)?;
    let engine = libraries.engine()?;
    let not_built_in = engine.runtime.missing_ops(&file, &[])?;
    let loaded = engine.load(file.clone());
    let signature =
        loaded.as_ref().map_or_else(|_| Signature::of(&file.model), |session| session.signature.clone());
    let (batching, batching_obstacle) = Batching::of(&file, &signature)
        .unwrap_or((Batching::Unbatched, Some("its weights cannot be read".to_owned())));
    // If asking fails too, a library does not load, and the first error says why.
    let missing = match &loaded {
        Ok(_) => Vec::new(),
        Err(error) => {
            engine.runtime.missing_ops(&file, &engine.options.op_libraries).map_err(|_| error.clone())?
        }
    };

    let custom_ops = count_ops(&file.model).into_iter().filter_map(|((domain, name), nodes)| {
        let is_in = |list: &[OpUse]| list.iter().any(|op| op.domain == domain && op.name == name);
        let runs_on = match ops::find(domain, name) {
            Some(op) if op.has_cuda() => "rustops: CPU and CUDA",
            Some(_) => "rustops: CPU only",
            None if is_in(&missing) => "missing",
            None if is_in(&not_built_in) => "op library",
            None if matches!(domain, "" | "ai.onnx" | "ai.onnx.ml") => return None,
            None => "ONNX Runtime",
        };
        Some(CustomOp { op: qualified(domain, name), nodes, runs_on })
    });
    let mut faults =
        Graph::read(file.model.clone()).map(|graph| attribute_faults(&graph)).unwrap_or_default();
    if faults.is_empty() && missing.is_empty() {
        faults.extend(loaded.err().map(|error| error.message));
    }
    let (target, place) = match device {
        Device::Cpu => (Target::Cpu, "this CPU"),
        Device::Cuda => (Target::Cuda, "CUDA"),
        Device::Tensorrt => (Target::TensorRt, "TensorRT"),
    };
    let prepared = graph::prepare(file.clone(), &Settings::new(target));
    let (repairs, speed) = prepared.map(|own| (own.repairs, own.speed)).unwrap_or_default();
    Ok(Findings {
        opset: Some(file.model.opset()).filter(|&opset| opset > 0),
        nodes: all_nodes(&file.model).len(),
        inputs: signature.required_inputs().map(Port::of).collect(),
        outputs: signature.outputs.iter().map(Port::of).collect(),
        can_batch: batching == Batching::Stacked,
        batching,
        batching_obstacle,
        custom_ops: custom_ops.collect(),
        missing_ops: missing.iter().map(|op| qualified(&op.domain, &op.name)).collect(),
        faults,
        repairs: repairs.rewrites,
        rewrites: speed.rewrites,
        declined: speed.declined,
        place,
    })
}

/// Loading stops at the first such node. This finds them all.
fn attribute_faults(graph: &Graph) -> Vec<String> {
    let fault = |node: &graph::Node| {
        let error = node.parse(node.declaration()?.build).err()?;
        Some(format!("{}: {error}", graph.describe(node)))
    };
    graph.all_nodes().filter_map(fault).collect()
}

impl Port {
    fn of(value: &Value) -> Self {
        let axis = |extent: &Extent| match extent {
            Extent::Fixed(size) => json!(size),
            Extent::Named(name) => json!(name),
            Extent::Unknown => Json::Null,
        };
        Self {
            name: value.name.clone(),
            dtype: value.dtype.map(|dtype| dtype.to_string()),
            shape: value.dims.as_ref().map(|dims| dims.iter().map(axis).collect()),
            shape_text: value.shape_text(),
        }
    }

    fn cells(&self) -> [String; 3] {
        [self.name.clone(), self.dtype.clone().unwrap_or("not a tensor".to_owned()), self.shape_text.clone()]
    }
}

impl Report for Findings {
    fn print(&self) {
        let opset = self.opset.map(|opset| format!(", opset {opset}")).unwrap_or_default();
        println!("{}{opset}\n", counted(self.nodes, "node"));
        table("Inputs", self.inputs.iter().map(Port::cells));
        table("Outputs", self.outputs.iter().map(Port::cells));
        let row = |op: &CustomOp| [op.op.clone(), counted(op.nodes, "node"), op.runs_on.to_owned()];
        table("Custom ops", self.custom_ops.iter().map(row));
        let row = |rewrite: &Rewrite| [counted(rewrite.nodes.len(), "node"), rewrite.description.to_owned()];
        table("Repairs", self.repairs.iter().map(row));
        table(&format!("Rewrites for speed on {}", self.place), self.rewrites.iter().map(row));
        let row = |left: &Declined| {
            let example = format!("such as '{}'", left.nodes[0]);
            [counted(left.nodes.len(), "node"), example, format!("{}: {}", left.description, left.reason)]
        };
        table("Rewrites that do not apply", self.declined.iter().map(row));
        match &self.batching_obstacle {
            None => println!("It can batch."),
            Some(reason) if self.batching == Batching::Singly => {
                println!("It cannot batch: rows run singly, since {}.", one_line(reason))
            }
            Some(reason) => println!("It cannot batch, since {}.", one_line(reason)),
        }
        if !self.missing_ops.is_empty() {
            let missing = one_line(self.missing_ops.join(", "));
            println!("Missing ops: {missing}. Name a library that defines them with --op-library.");
        }
        self.faults.iter().for_each(|fault| println!("It does not load: {}", one_line(fault)));
    }

    fn found_problem(&self) -> bool {
        !(self.missing_ops.is_empty() && self.faults.is_empty())
    }
}
