//! Writes the nodes that replace one.

use super::onnx::Node;
use super::order::writes;
use super::values::from_host;
use crate::tensor::{Element, HostTensor};

/// Each method adds a node, and returns its output.
pub struct Fragment {
    /// One of the replaced node's outputs, which makes every new name unique.
    stem: String,
    nodes: Vec<Node>,
}

impl Fragment {
    pub fn replacing(node: &Node) -> Self {
        Self { stem: writes(node).next().unwrap_or_default().to_owned(), nodes: Vec::new() }
    }

    pub fn push(&mut self, node: Node) -> String {
        let output = format!("{}/rustops_{}", self.stem, self.nodes.len());
        self.nodes.push(Node { output: vec![output.clone()], ..node });
        output
    }

    pub fn add(&mut self, op: &str, inputs: &[&str]) -> String {
        self.push(Node::of("", op, inputs, &[]))
    }

    pub fn constant<T: Element>(&mut self, shape: &[usize], values: &[T]) -> String {
        self.push(Node::constant("", from_host("", &HostTensor::new(shape, values))))
    }

    pub fn reshape(&mut self, value: &str, sizes: &[i64]) -> String {
        let sizes = self.constant(&[sizes.len()], sizes);
        self.add("Reshape", &[value, &sizes])
    }

    /// A scalar.
    pub fn size_along(&mut self, value: &str, axis: i64) -> String {
        let (shape, axis) = (self.add("Shape", &[value]), self.constant(&[], &[axis]));
        self.add("Gather", &[&shape, &axis])
    }

    /// `last` gives the replaced node's outputs.
    pub fn ending_in(mut self, last: Node) -> Vec<Node> {
        self.nodes.push(last);
        self.nodes
    }
}
