//! Runs a model one node at a time.
//!
//! Making every tensor an output would hold them all in memory at once. Here a tensor lives until its last
//! reader has run, and can be replaced before that.

use std::collections::{BTreeSet, HashMap, HashSet};
use std::io::Write;
use std::rc::Rc;

use rustops::graph::onnx::{Graph, Model, Node, Tensor, ValueInfo};
use rustops::graph::{Extent, OnnxFile, repair};
use rustops::tensor::HostTensor;
use rustops::{Error, Result};
use tempfile::NamedTempFile;

use super::engine::{Engine, Outputs, infer};
use super::graphs::{label, reads, sort_nodes, writes};
use super::output::unwritable;
use super::tensors::Tensors;

const MAKES_NO_TENSOR: &str = "Optional SequenceConstruct SequenceEmpty SequenceErase SequenceInsert SequenceMap SplitToSequence ZipMap";
/// These may give a sequence if they are given one.
const PASSES_ON: &str = "Identity If Loop OptionalGetElement";
const RANDOM: &str = "Bernoulli Multinomial RandomNormal RandomNormalLike RandomUniform RandomUniformLike";

/// A node whose outputs can be looked at, and what it takes to run it.
struct Step {
    /// The node itself is last. Before it are those that make its constants and its sequences.
    nodes: BTreeSet<usize>,
    /// What those nodes read from outside: weights, the model's inputs, and earlier layers.
    reads: BTreeSet<String>,
}

pub struct Layer {
    pub node: String,
    pub op: String,
    pub outputs: Outputs,
}

pub struct Layers {
    engine: Engine,
    /// The model with an empty graph.
    frame: Model,
    nodes: Vec<Node>,
    weights: HashMap<String, Tensor>,
    declared: HashMap<String, ValueInfo>,
    steps: Vec<Step>,
    done: usize,
    last_reader: HashMap<String, usize>,
    live: Tensors,
}

impl Layers {
    pub fn new(engine: &Engine, mut file: OnnxFile, inputs: Tensors) -> Result<Self> {
        file.read_external_data()?;
        repair(&mut file.model);
        let mut graph = file.model.graph.take().unwrap_or_default();
        sort_nodes(&mut graph)?;
        let steps = plan(&graph, &inputs);
        let readers = steps
            .iter()
            .zip(0..)
            .flat_map(|(step, index)| step.reads.iter().map(move |name| (name.clone(), index)));
        let mut frame = file.model;
        // Before version 4, each weight also had to be an input.
        frame.set_ir_version(frame.ir_version().max(4));
        frame.graph.mut_or_insert_default().sparse_initializer = graph.sparse_initializer;
        let mut engine = engine.clone();
        // An arena gains nothing in a session that runs once.
        engine.options.memory_arena = Some(false);
        Ok(Self {
            engine,
            frame,
            nodes: graph.node,
            weights: graph.initializer.into_iter().map(|tensor| (tensor.name().to_owned(), tensor)).collect(),
            declared: graph
                .value_info
                .into_iter()
                .chain(graph.output)
                .map(|v| (v.name().to_owned(), v))
                .collect(),
            last_reader: readers.collect(),
            steps,
            done: 0,
            live: inputs,
        })
    }

    /// The nodes that are layers, in the order in which they run.
    pub fn nodes(&self) -> impl ExactSizeIterator<Item = &Node> {
        self.steps.iter().map(|step| self.node_of(step))
    }

    pub fn tensor_names(&self) -> HashSet<String> {
        self.nodes().flat_map(writes).map(str::to_owned).collect()
    }

    fn node_of(&self, step: &Step) -> &Node {
        &self.nodes[*step.nodes.last().expect("a step has its own node")]
    }

    /// Gives later layers `tensor` in place of what the last one computed.
    pub fn replace(&mut self, name: &str, tensor: Rc<HostTensor>) {
        if let Some(own) = self.live.get_mut(name) {
            *own = tensor;
        }
    }

    /// Runs the next layer, if there is one.
    pub fn advance(&mut self) -> Result<Option<Layer>> {
        let Some(step) = self.steps.get(self.done) else { return Ok(None) };
        let node = self.node_of(step);
        let (name, op) = (label(node).to_owned(), node.op_type().to_owned());
        let outputs = self.run(step).map_err(|error| error.within(format!("node '{name}'")))?;
        self.live.extend(outputs.iter().cloned());
        self.live.retain(|name, _| self.last_reader.get(name).is_some_and(|&last| last > self.done));
        self.done += 1;
        Ok(Some(Layer { node: name, op, outputs }))
    }

    fn run(&self, step: &Step) -> Result<Outputs> {
        let mut model = self.frame.clone();
        let graph = model.graph.mut_or_insert_default();
        graph.set_name("layer".to_owned());
        graph.node = step.nodes.iter().map(|&index| self.nodes[index].clone()).collect();
        graph.output = writes(self.node_of(step)).map(|name| self.output(name)).collect();
        let mut inputs = Tensors::new();
        for name in &step.reads {
            if let Some(tensor) = self.live.get(name) {
                let dims: Vec<_> = tensor.shape().iter().copied().map(Extent::Fixed).collect();
                graph.input.push(ValueInfo::of(name, tensor.dtype(), Some(&dims)));
                inputs.insert(name.clone(), tensor.clone());
            } else {
                graph.initializer.extend(self.weights.get(name).cloned());
            }
        }
        // ONNX Runtime reads a model that needs no rewriting from its file.
        let mut scratch = NamedTempFile::with_suffix(".onnx").map_err(Error::unavailable)?;
        let file = OnnxFile { path: scratch.path().to_owned(), model };
        scratch.write_all(&file.to_bytes()?).map_err(unwritable(&file.path))?;
        infer(&self.engine.load(file)?, &inputs)
    }

    /// The declared type and rank decide how a custom op's output is converted. Declared sizes may be stale.
    fn output(&self, name: &str) -> ValueInfo {
        match self.declared.get(name).and_then(|info| Some((info.dtype()?, info.dims()))) {
            Some((dtype, dims)) => {
                ValueInfo::of(name, dtype, dims.map(|dims| vec![Extent::Unknown; dims.len()]).as_deref())
            }
            None => ValueInfo { name: Some(name.to_owned()), ..ValueInfo::default() },
        }
    }
}

/// A node is a layer if it depends on an input and gives tensors, or if it gives one of the model's outputs.
fn plan(graph: &Graph, inputs: &Tensors) -> Vec<Step> {
    let results: HashSet<_> = graph.output.iter().map(ValueInfo::name).collect();
    let mut varying: HashSet<_> = inputs.keys().map(String::as_str).collect();
    let mut sequences = HashSet::new();
    let mut helpers = HashMap::new();
    let mut steps = Vec::new();
    for (index, node) in graph.node.iter().enumerate() {
        let is_among = |ops: &str| ops.split(' ').any(|op| op == node.op_type());
        let reads_any = |names: &HashSet<&str>| reads(node).iter().any(|name| names.contains(name));
        let varies = reads_any(&varying) || is_among(RANDOM);
        let is_sequence = is_among(MAKES_NO_TENSOR) || is_among(PASSES_ON) && reads_any(&sequences);
        varying.extend(writes(node).filter(|_| varies));
        sequences.extend(writes(node).filter(|_| is_sequence));
        if writes(node).any(|name| varies && !is_sequence || results.contains(name)) {
            steps.push(step(&graph.node, index, &helpers));
        } else {
            helpers.extend(writes(node).map(|name| (name, index)));
        }
    }
    steps
}

/// `helpers` gives the producer of each value that is not a layer's.
fn step(nodes: &[Node], own: usize, helpers: &HashMap<&str, usize>) -> Step {
    let mut step = Step { nodes: [own].into(), reads: BTreeSet::new() };
    let mut unvisited = vec![own];
    while let Some(index) = unvisited.pop() {
        for name in reads(&nodes[index]) {
            match helpers.get(name) {
                Some(&helper) => unvisited.extend(step.nodes.insert(helper).then_some(helper)),
                None => _ = step.reads.insert(name.to_owned()),
            }
        }
    }
    step
}
