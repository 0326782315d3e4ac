//! The main graph, indexed for matching and changing patterns.

use std::cell::Cell;
use std::collections::{HashMap, HashSet};

use protobuf::Message;

use crate::graph::DOMAIN;
use crate::graph::nodes::with_nested;
use crate::graph::onnx::{Graph, Model, Node, Tensor, ValueInfo};
use crate::graph::values::{count_elements, from_host, to_host};
use crate::tensor::{DType, HostTensor};

/// A node with more inputs and outputs, or more bytes of attributes, is part of no pattern.
/// A pass may look at a node once for each of its readers, so that must be quick.
const MOST_PORTS: usize = 64;
const MOST_ATTRIBUTE_BYTES: u64 = 1024;

/// Passes may write this many times the graph's size in new weights, and some more for a small graph.
/// Each reader of a shared weight could otherwise get its own copy.
const WEIGHT_COPIES: u64 = 8;
const SPARE_BYTES: u64 = 64 << 20;

/// The nodes that read a value. One that reads it twice counts twice.
#[derive(Default)]
struct Readers {
    count: usize,
    /// Of their indices, and so the index of a sole reader.
    sum: usize,
}

/// Nodes keep their indices, and so their order, while passes run.
pub struct Editor {
    /// The version of the standard ops.
    pub opset: i64,
    graph: Graph,
    /// `None` where one was removed.
    nodes: Vec<Option<Node>>,
    /// For each node that a pass added, the index of the one that it must precede.
    inserted: HashMap<usize, usize>,
    producers: HashMap<String, usize>,
    readers: HashMap<String, Readers>,
    /// The indices of the nodes that are too large to match.
    bulky: HashSet<usize>,
    /// The ranks that the file gives values.
    ranks: HashMap<String, usize>,
    /// The bytes of new weights that passes may still write.
    allowance: Cell<u64>,
    /// Values that must stay as they are: the graph's outputs, and what its branches and loops read.
    exposed: HashSet<String>,
    /// The initializers that no request can override.
    constants: HashMap<String, usize>,
    /// Values that have lost a reader.
    released: Vec<String>,
}

impl Editor {
    pub fn new(model: &Model) -> Self {
        let mut graph = (*model.graph).clone();
        let nodes = std::mem::take(&mut graph.node);
        let mut exposed: HashSet<_> = graph.output.iter().map(|output| output.name().to_owned()).collect();
        for inner in with_nested(&nodes).into_iter().flat_map(Node::subgraphs) {
            exposed.extend(inner.node.iter().flat_map(|node| node.input.clone()));
            exposed.extend(inner.output.iter().map(|output| output.name().to_owned()));
        }
        let initializers = graph.initializer.iter().enumerate();
        let mut constants: HashMap<_, _> =
            initializers.map(|(index, tensor)| (tensor.name().to_owned(), index)).collect();
        if model.ir_version() < 4 {
            // Such files must list every initializer as an input, and ORT lets none be overridden.
            graph.input.retain(|input| !constants.contains_key(input.name()));
        }
        graph.input.iter().for_each(|input| _ = constants.remove(input.name()));
        let declared = graph.input.iter().chain(&graph.value_info).chain(&graph.output).rev();
        let ranks = declared.filter_map(|info| Some((info.name().to_owned(), info.dims()?.len()))).collect();
        let bulky = (0..nodes.len()).filter(|&index| is_bulky(&nodes[index])).collect();
        let (inserted, producers, readers, released) = Default::default();
        let mut editor = Self {
            opset: model.opset(),
            graph,
            nodes: vec![None; nodes.len()],
            inserted,
            producers,
            readers,
            bulky,
            ranks,
            allowance: Cell::new(WEIGHT_COPIES * model.graph.compute_size() + SPARE_BYTES),
            exposed,
            constants,
            released,
        };
        nodes.into_iter().enumerate().for_each(|(index, node)| editor.put(index, node));
        editor
    }

    /// The graph, without the constants that nothing reads any more.
    pub fn finish(mut self) -> Graph {
        let mut graph = std::mem::take(&mut self.graph);
        graph
            .initializer
            .retain(|tensor| self.is_read(tensor.name()) || !self.constants.contains_key(tensor.name()));
        graph.value_info.retain(|info| self.producers.contains_key(info.name()) || self.is_read(info.name()));
        let mut order: Vec<_> = self.indices().collect();
        order.sort_by_key(|index| self.inserted.get(index).map_or((*index, true), |&next| (next, false)));
        graph.node = order.into_iter().filter_map(|index| self.nodes[index].take()).collect();
        graph
    }

    /// Removes the nodes that passes have left unread. A user's op stays, since it may do more than give its outputs.
    pub fn remove_orphans(&mut self) {
        while let Some(value) = self.released.pop() {
            let is_orphan = |node: &Node| {
                (node.is_standard() || node.domain() == DOMAIN)
                    && !node.output.iter().any(|name| self.is_read(name))
            };
            if self.producer(&value).is_some_and(is_orphan) {
                self.take(self.producers[&value]);
            }
        }
    }

    pub fn inputs(&self) -> &[ValueInfo] {
        &self.graph.input
    }

    pub fn indices(&self) -> std::ops::Range<usize> {
        0..self.nodes.len()
    }

    /// `None` also for one that is too large to match.
    pub fn node(&self, index: usize) -> Option<&Node> {
        self.nodes[index].as_ref().filter(|_| !self.bulky.contains(&index))
    }

    pub fn nodes(&self) -> impl Iterator<Item = &Node> {
        self.nodes.iter().flatten()
    }

    pub fn producer(&self, value: &str) -> Option<&Node> {
        self.node(*self.producers.get(value)?)
    }

    pub fn is_read(&self, value: &str) -> bool {
        self.exposed.contains(value) || self.readers.get(value).is_some_and(|readers| readers.count > 0)
    }

    /// The node that reads a value, if nothing else can see that value.
    pub fn sole_reader(&self, value: &str) -> Option<(usize, &Node)> {
        match *self.readers.get(value)? {
            Readers { count: 1, sum: index } if !self.exposed.contains(value) => {
                Some((index, self.node(index)?))
            }
            _ => None,
        }
    }

    /// The rank that the file gives a value.
    pub fn declared_rank(&self, value: &str) -> Option<usize> {
        self.ranks.get(value).copied()
    }

    /// PyTorch gives equal initializers once, and the others through an Identity.
    pub fn original<'a>(&'a self, value: &'a str) -> &'a str {
        let through = self.producer(value).filter(|node| node.is("Identity"));
        through.and_then(|node| node.input.first()).map_or(value, String::as_str)
    }

    /// A value that is the same in every run, unread.
    pub fn constant_tensor(&self, value: &str) -> Option<&Tensor> {
        let value = self.original(value);
        if let Some(&index) = self.constants.get(value) {
            return Some(&self.graph.initializer[index]);
        }
        self.producer(value).filter(|node| node.is("Constant"))?.attribute.first()?.t.as_ref()
    }

    pub fn constant(&self, value: &str) -> Option<HostTensor> {
        to_host(self.constant_tensor(value)?)
    }

    /// An f32 constant of at most `most` elements.
    pub fn floats(&self, value: &str, most: usize) -> Option<HostTensor> {
        let tensor = self.constant_tensor(value).filter(|tensor| tensor.data_type() == DType::F32 as i32)?;
        to_host(Some(tensor).filter(|tensor| count_elements(&tensor.dims).is_some_and(|len| len <= most))?)
    }

    /// Asks leave to write this many f32 weights.
    pub fn spend(&self, floats: usize) -> Option<()> {
        self.allowance.get().checked_sub((floats as u64).checked_mul(4)?).map(|left| self.allowance.set(left))
    }

    /// Returns the new constant's name.
    pub fn add_constant(&mut self, tensor: &HostTensor) -> String {
        let name = self.unused_name(format!("rustops/constant_{}", self.graph.initializer.len()));
        self.constants.insert(name.clone(), self.graph.initializer.len());
        self.graph.initializer.push(from_host(&name, tensor));
        name
    }

    /// Adds a node that runs before the one at `next`, and returns the name of the output that it gives it.
    pub fn insert(&mut self, next: usize, mut node: Node) -> String {
        let (index, name) =
            (self.nodes.len(), self.unused_name(format!("rustops/value_{}", self.nodes.len())));
        node.output.push(name.clone());
        self.nodes.push(None);
        self.inserted.insert(index, next);
        self.put(index, node);
        name
    }

    /// Puts the last of `nodes` at `index`, and the others before it. Their outputs' names must be new.
    pub fn replace(&mut self, index: usize, mut nodes: Vec<Node>) {
        let Some(last) = nodes.pop() else { return };
        for mut node in nodes {
            if node.is("Constant") {
                let name = node.output.remove(0);
                self.constants.insert(name.clone(), self.graph.initializer.len());
                let tensor = node.attribute.remove(0).t.unwrap_or_default();
                self.graph.initializer.push(Tensor { name: Some(name), ..tensor });
                continue;
            }
            self.inserted.insert(self.nodes.len(), index);
            self.nodes.push(None);
            self.put(self.nodes.len() - 1, node);
        }
        self.put(index, last);
    }

    fn unused_name(&self, mut name: String) -> String {
        while self.constants.contains_key(&name) || self.producers.contains_key(&name) || self.is_read(&name)
        {
            name.push('_');
        }
        name
    }

    fn take(&mut self, index: usize) -> Option<Node> {
        let node = self.nodes[index].take()?;
        node.output.iter().for_each(|output| _ = self.producers.remove(output));
        for input in &node.input {
            if let Some(readers) = self.readers.get_mut(input) {
                *readers = Readers { count: readers.count - 1, sum: readers.sum - index };
            }
        }
        self.released.extend_from_slice(&node.input);
        Some(node)
    }

    /// Replaces whatever is at `index`.
    pub fn put(&mut self, index: usize, node: Node) {
        let replaced = self.take(index);
        for input in node.input.iter().filter(|input| !input.is_empty()) {
            let readers = self.readers.entry(input.clone()).or_default();
            *readers = Readers { count: readers.count + 1, sum: readers.sum + index };
        }
        self.producers
            .extend(node.output.iter().filter(|name| !name.is_empty()).map(|name| (name.clone(), index)));
        self.nodes[index] = Some(node);
        // A weight that has been superseded is freed now, so that passes do not pile up copies.
        for input in replaced.iter().flat_map(|node| &node.input) {
            if let Some(&constant) = self.constants.get(input).filter(|_| !self.is_read(input)) {
                self.graph.initializer[constant].clear_raw_data();
            }
        }
    }

    /// Has `node`, the changed form of the one at `index`, also stand for its sole `reader`.
    pub fn absorb(&mut self, index: usize, mut node: Node, reader: usize) {
        node.output = self.take(reader).map(|reader| reader.output).unwrap_or_default();
        self.put(index, node);
        // The reader's place is after all of its inputs.
        if let Some(node) = self.take(index) {
            self.put(reader, node);
        }
    }
}

fn is_bulky(node: &Node) -> bool {
    let attribute_bytes = || node.attribute.iter().map(Message::compute_size).sum::<u64>();
    node.input.len() + node.output.len() > MOST_PORTS
        || (!node.is("Constant") && attribute_bytes() > MOST_ATTRIBUTE_BYTES)
}
