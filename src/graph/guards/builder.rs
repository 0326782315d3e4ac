//! Writes the nodes of one guard.

use super::CLASSICAL;
use crate::graph::nodes::label;
use crate::graph::onnx::Node;
use crate::graph::order::writes;
use crate::graph::values::from_host;
use crate::tensor::{DType, HostTensor};

/// Each method adds nodes, and returns the last one's output.
pub struct Guard {
    /// One of the guarded node's outputs, which makes every new name unique.
    output: String,
    /// i32 or i64, the only integers that every ORT compares and multiplies.
    integer: DType,
    /// Whether the node that fails has to be kept off a GPU, where Gather reads 0 at a wrong index.
    is_pinned_to_cpu: bool,
    pub nodes: Vec<Node>,
}

impl Guard {
    pub fn new(node: &Node, integer: DType, is_pinned_to_cpu: bool) -> Self {
        let output = writes(node).next().unwrap_or_default().to_owned();
        Self { output, integer, is_pinned_to_cpu, nodes: Vec::new() }
    }

    fn push(&mut self, node: Node) -> String {
        let output = format!("{}/rustops_guard_{}", self.output, self.nodes.len());
        self.nodes.push(Node { output: vec![output.clone()], ..node });
        output
    }

    pub fn add(&mut self, op: &str, inputs: &[&str]) -> String {
        self.push(Node::of("", op, inputs, &[]))
    }

    pub fn cast(&mut self, value: &str, dtype: DType) -> String {
        self.push(Node::of("", "Cast", &[value], &[]).with_int("to", dtype as i64))
    }

    /// `shape` has one element.
    pub fn constant(&mut self, shape: &[usize], number: i64) -> String {
        let tensor =
            HostTensor::from_bytes(self.integer, shape, &number.to_le_bytes()[..self.integer.size()]);
        self.push(Node::constant("", from_host("", &tensor)))
    }

    pub fn equals(&mut self, value: &str, number: i64) -> String {
        let constant = self.constant(&[], number);
        self.add("Equal", &[value, &constant])
    }

    pub fn list(&mut self, numbers: &[i64]) -> String {
        let tensor = HostTensor::from_bytes(DType::I64, &[numbers.len()], bytemuck::cast_slice(numbers));
        self.push(Node::constant("", from_host("", &tensor)))
    }

    pub fn differs(&mut self, value: &str, other: &str) -> String {
        let is_equal = self.add("Equal", &[value, other]);
        self.add("Not", &[&is_equal])
    }

    pub fn is_outside(&mut self, value: &str, least: i64, most: i64) -> String {
        let (least, most) = (self.constant(&[], least), self.constant(&[], most));
        let (is_below, is_above) = (self.add("Less", &[value, &least]), self.add("Less", &[&most, value]));
        self.add("Or", &[&is_below, &is_above])
    }

    /// A scalar.
    pub fn product(&mut self, value: &str) -> String {
        self.push(Node::of("", "ReduceProd", &[value], &[]).with_int("keepdims", 0))
    }

    /// A scalar that is true if any element of any of them is.
    pub fn any(&mut self, faults: &[String]) -> String {
        let mut count = self.constant(&[], 0);
        for fault in faults {
            let ones = self.cast(fault, DType::I64);
            let own = self.push(Node::of("", "ReduceSum", &[&ones], &[]).with_int("keepdims", 0));
            count = self.add("Add", &[&count, &own]);
        }
        self.cast(&count, DType::Bool)
    }

    /// Makes `node` wait for the check, through its input `carrier`, which is of `dtype`.
    pub fn stop_if(&mut self, is_fatal: &str, fault: &str, node: &mut Node, carrier: usize, dtype: DType) {
        let ones = self.ones_unless(is_fatal, fault, node);
        let ones = self.cast(&ones, dtype);
        node.input[carrier] = self.add("Mul", &[&node.input[carrier], &ones]);
    }

    /// Ones, from a node that fails if any of `is_fatal` is true. ORT's error quotes its name.
    pub fn ones_unless(&mut self, is_fatal: &str, fault: &str, node: &Node) -> String {
        let name = format!("{fault} in {} node {} (output {})", node.op_type(), label(node), self.output);
        let (name, table) = (Some(name), self.constant(&[1], 1));
        if !self.is_pinned_to_cpu {
            let index = self.cast(is_fatal, DType::I32);
            return self.push(Node { name, ..Node::of("", "Gather", &[&table, &index], &[]) });
        }
        // This lookup has no kernel for a GPU, and refuses an empty list of indices.
        let count = self.count(is_fatal);
        let one =
            self.push(Node { name, ..Node::of(CLASSICAL, "ArrayFeatureExtractor", &[&table, &count], &[]) });
        self.add("Squeeze", &[&one])
    }

    /// How many are true, as an i64 scalar. A GPU is never asked for the sum of nothing.
    fn count(&mut self, flags: &str) -> String {
        let (ones, flat, zero) = (self.cast(flags, DType::I64), self.list(&[-1]), self.list(&[0]));
        let ones = self.add("Reshape", &[&ones, &flat]);
        let terms = self.push(Node::of("", "Concat", &[&ones, &zero], &[]).with_int("axis", 0));
        self.push(Node::of("", "ReduceSum", &[&terms], &[]).with_int("keepdims", 0))
    }
}
