//! The nodes that guards are made of.

use std::ops::Deref;

use crate::graph::node::CLASSICAL;
use crate::graph::{Id, Node, Patch};
use crate::tensor::{DType, HostTensor};

pub struct Check<'a> {
    patch: &'a Patch<'a>,
    /// i32 or i64, the only integers that every ORT compares and multiplies.
    pub integer: DType,
    /// Whether the node that fails has to be kept off a GPU, where Gather reads 0 at a wrong index.
    is_pinned_to_cpu: bool,
}

impl<'a> Deref for Check<'a> {
    type Target = Patch<'a>;

    fn deref(&self) -> &Patch<'a> {
        self.patch
    }
}

impl<'a> Check<'a> {
    pub fn new(patch: &'a Patch<'a>, is_pinned_to_cpu: bool) -> Self {
        Self { patch, integer: DType::I64, is_pinned_to_cpu }
    }

    /// `shape` has one element.
    fn number(&self, shape: &[usize], number: i64) -> Id {
        self.tensor(&HostTensor::from_bytes(
            self.integer,
            shape,
            &number.to_le_bytes()[..self.integer.size()],
        ))
    }

    pub fn equals(&self, value: Id, number: i64) -> Id {
        self.op("Equal", &[value, self.number(&[], number)])
    }

    pub fn differs(&self, value: Id, other: Id) -> Id {
        self.op("Not", &[self.op("Equal", &[value, other])])
    }

    pub fn is_outside(&self, value: Id, least: i64, most: i64) -> Id {
        let is_below = self.op("Less", &[value, self.number(&[], least)]);
        self.op("Or", &[is_below, self.op("Less", &[self.number(&[], most), value])])
    }

    /// A scalar.
    pub fn reduce(&self, op: &str, value: Id) -> Id {
        self.add(Node::standard(op, &[value]).with("keepdims", 0))
    }

    /// A scalar that is true if any element of any of them is.
    pub fn any(&self, faults: impl IntoIterator<Item = Id>) -> Id {
        let add = |sum, fault| self.op("Add", &[sum, self.reduce("ReduceSum", self.cast(fault, DType::I64))]);
        self.cast(faults.into_iter().fold(self.scalar(0i64), add), DType::Bool)
    }

    /// Makes `node` wait for the check, through its input `carrier`, which is of `dtype`.
    pub fn stop_if(&self, is_fatal: Id, fault: &str, node: &mut Node, carrier: usize, dtype: DType) {
        let ones = self.cast(self.ones_unless(is_fatal, fault), dtype);
        node.inputs[carrier] = self.op("Mul", &[node.inputs[carrier], ones]);
    }

    /// Ones, from a node that fails if any of `is_fatal` is true. ORT's error quotes its name.
    pub fn ones_unless(&self, is_fatal: Id, fault: &str) -> Id {
        let output = self.name(self.node.writes().next().unwrap_or(Id::ABSENT));
        let name = format!("{fault} in {} node {} (output {output})", self.node.op, self.label(self.node));
        let table = self.number(&[1], 1);
        if !self.is_pinned_to_cpu {
            return self
                .add(Node { name, ..Node::standard("Gather", &[table, self.cast(is_fatal, DType::I32)]) });
        }
        // This lookup has no kernel for a GPU, and refuses an empty list of indices.
        let lookup = Node::new(CLASSICAL, "ArrayFeatureExtractor", &[table, self.count(is_fatal)]);
        self.op("Squeeze", &[self.add(Node { name, ..lookup })])
    }

    /// How many are true, as an i64 scalar. A GPU is never asked for the sum of nothing.
    fn count(&self, flags: Id) -> Id {
        let ones = self.op("Reshape", &[self.cast(flags, DType::I64), self.list(&[-1])]);
        self.reduce("ReduceSum", self.add(Node::standard("Concat", &[ones, self.list(&[0])]).with("axis", 0)))
    }
}
