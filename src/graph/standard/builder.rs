//! Writing the nodes that replace one.

use std::collections::HashSet;

use crate::graph::onnx::Node;
use crate::graph::values::from_host;
use crate::tensor::{Element, HostTensor};

pub fn op(name: &str, inputs: &[&str]) -> Node {
    Node::of("", name, inputs, &[])
}

pub struct Builder<'a> {
    /// Every value's name in the model.
    taken: &'a mut HashSet<String>,
    stem: String,
    pub nodes: Vec<Node>,
}

impl<'a> Builder<'a> {
    pub fn new(original: &Node, taken: &'a mut HashSet<String>) -> Self {
        Self { taken, stem: original.output.first().cloned().unwrap_or_default(), nodes: Vec::new() }
    }

    /// Adds a node with one new output, and returns the output's name.
    pub fn add(&mut self, mut node: Node) -> String {
        let mut names =
            (self.nodes.len()..).map(|number| format!("{}/{}_{number}", self.stem, node.op_type()));
        let name = names.find(|name| self.taken.insert(name.clone())).expect("the numbers do not end");
        node.output = vec![name.clone()];
        self.nodes.push(node);
        name
    }

    pub fn constant<T: Element>(&mut self, shape: &[usize], values: &[T]) -> String {
        self.add(Node::constant("", from_host("", &HostTensor::new(shape, values))))
    }

    pub fn ints(&mut self, values: &[i64]) -> String {
        self.constant(&[values.len()], values)
    }

    /// A scalar with the element type of `like`.
    pub fn scalar_like(&mut self, value: f32, like: &str) -> String {
        let scalar = self.constant(&[], &[value]);
        self.add(op("CastLike", &[&scalar, like]))
    }

    /// Adds the node that takes over the original's name and first output.
    pub fn finish(&mut self, original: &Node, node: Node) {
        self.nodes.push(Node { name: original.name.clone(), output: vec![self.stem.clone()], ..node });
    }
}
