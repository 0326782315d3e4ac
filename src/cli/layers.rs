//! Runs a model one node at a time.
//!
//! Making every tensor an output would hold them all in memory at once. Here a tensor lives until its last
//! reader has run, and can be replaced before that.

use std::collections::{BTreeSet, HashMap, HashSet};
use std::rc::Rc;

use rustops::Result;
use rustops::graph::{self, BodyId, Declared, Extent, Graph, Id, Node, NodeId, OnnxFile};
use rustops::tensor::HostTensor;

use super::engine::{Engine, Outputs, infer};
use super::tensors::Tensors;

const MAKES_NO_TENSOR: &str = "Optional SequenceConstruct SequenceEmpty SequenceErase SequenceInsert SequenceMap SplitToSequence ZipMap";
/// These may give a sequence if they are given one.
const PASSES_ON: &str = "Identity If Loop OptionalGetElement";
const RANDOM: &str = "Bernoulli Multinomial RandomNormal RandomNormalLike RandomUniform RandomUniformLike";

/// A node whose outputs can be looked at, and what it takes to run it.
struct Step {
    own: NodeId,
    /// The node itself is last. Before it are those that make its constants and its sequences.
    nodes: Vec<NodeId>,
    /// What those nodes read from outside: weights, the model's inputs, and earlier layers.
    reads: BTreeSet<Id>,
}

pub struct Layer {
    pub node: String,
    pub op: String,
    pub outputs: Outputs,
}

pub struct Layers {
    engine: Engine,
    graph: Graph,
    steps: Vec<Step>,
    done: usize,
    last_reader: HashMap<String, usize>,
    live: Tensors,
}

impl Layers {
    pub fn new(engine: &Engine, file: OnnxFile, inputs: Tensors) -> Result<Self> {
        let (graph, _) = graph::open(file)?;
        let steps = plan(&graph, &inputs);
        let readers =
            steps.iter().zip(0..).flat_map(|(step, index)| step.reads.iter().map(move |&own| (own, index)));
        let last_reader = readers.map(|(value, index)| (graph.name(value).to_owned(), index)).collect();
        let mut engine = engine.clone();
        // An arena gains nothing in a session that runs once.
        engine.options.memory_arena = Some(false);
        Ok(Self { engine, graph, last_reader, steps, done: 0, live: inputs })
    }

    /// The nodes that are layers, in the order in which they run.
    pub fn nodes(&self) -> impl ExactSizeIterator<Item = &Node> {
        self.steps.iter().map(|step| self.node(step.own))
    }

    pub fn tensor_names(&self) -> HashSet<String> {
        self.nodes().flat_map(Node::writes).map(|value| self.graph.name(value).to_owned()).collect()
    }

    fn node(&self, id: NodeId) -> &Node {
        self.graph.node(id).expect("the graph does not change")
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
        let node = self.node(step.own);
        let (name, op) = (self.graph.label(node).to_owned(), node.op.clone());
        let outputs = self.run(step).map_err(|error| error.within(format!("node '{name}'")))?;
        self.live.extend(outputs.iter().cloned());
        self.live.retain(|name, _| self.last_reader.get(name).is_some_and(|&last| last > self.done));
        self.done += 1;
        Ok(Some(Layer { node: name, op, outputs }))
    }

    fn run(&self, step: &Step) -> Result<Outputs> {
        let (mut inputs, mut declared) = (Tensors::new(), Vec::new());
        for &value in &step.reads {
            let Some((name, tensor)) = self.live.get_key_value(self.graph.name(value)) else { continue };
            let dims = tensor.shape().iter().copied().map(Extent::Fixed).collect();
            declared.push((value, Declared { dtype: Some(tensor.dtype()), dims: Some(dims) }));
            inputs.insert(name.clone(), tensor.clone());
        }
        // The declared type and rank decide how a custom op's output is converted. Declared sizes may be stale.
        let output = |value| {
            let Declared { dtype, dims } = self.graph.declared(value);
            (
                value,
                Declared { dtype: *dtype, dims: dims.as_ref().map(|dims| vec![Extent::Unknown; dims.len()]) },
            )
        };
        let outputs: Vec<_> = self.node(step.own).writes().map(output).collect();
        let nodes: Vec<_> = step.nodes.iter().map(|&id| self.node(id)).collect();
        infer(&self.engine.load(self.graph.write_part(&nodes, [&declared, &outputs]).into())?, &inputs)
    }
}

/// A node is a layer if it depends on an input and gives tensors, or if it gives one of the model's outputs.
fn plan(graph: &Graph, inputs: &Tensors) -> Vec<Step> {
    let results: HashSet<_> = graph.outputs().iter().copied().collect();
    let given = graph.inputs().iter().copied().filter(|&input| inputs.contains_key(graph.name(input)));
    let (mut varying, mut sequences): (HashSet<_>, _) = (given.collect(), HashSet::new());
    let (mut helpers, mut steps) = (HashMap::new(), Vec::new());
    for (place, (id, node)) in graph.nodes_in(BodyId::MAIN).enumerate() {
        let is_among = |ops: &str| ops.split(' ').any(|op| op == node.op);
        let reads_any = |values: &HashSet<Id>| graph.reads(node).iter().any(|value| values.contains(value));
        let varies = reads_any(&varying) || is_among(RANDOM);
        let is_sequence = is_among(MAKES_NO_TENSOR) || is_among(PASSES_ON) && reads_any(&sequences);
        varying.extend(node.writes().filter(|_| varies));
        sequences.extend(node.writes().filter(|_| is_sequence));
        if node.writes().any(|value| varies && !is_sequence || results.contains(&value)) {
            steps.push(step(graph, (place, id), &helpers));
        } else {
            helpers.extend(node.writes().map(|value| (value, (place, id))));
        }
    }
    steps
}

/// `helpers` gives the producer of each value that is not a layer's, with its place in the running order.
fn step(graph: &Graph, own: (usize, NodeId), helpers: &HashMap<Id, (usize, NodeId)>) -> Step {
    let (mut nodes, mut reads, mut unvisited) = (BTreeSet::from([own]), BTreeSet::new(), vec![own]);
    while let Some((_, id)) = unvisited.pop() {
        for value in graph.node(id).into_iter().flat_map(|node| graph.reads(node)) {
            match helpers.get(&value) {
                Some(&helper) => unvisited.extend(nodes.insert(helper).then_some(helper)),
                None => _ = reads.insert(value),
            }
        }
    }
    Step { own: own.1, nodes: nodes.into_iter().map(|(_, id)| id).collect(), reads }
}
