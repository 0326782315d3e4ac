//! The typed graph: nodes and values by id, in the main body and in every branch and loop body.
//!
//! Each value has one source, and each body's nodes are in running order.

use std::cell::Cell;
use std::collections::BTreeSet;
use std::ops::Index;

use super::facts::Fact;
use super::format::{BodyFrame, Constant, Extent, Frame};
use super::{Attribute, Node};
use crate::tensor::DType;

/// A value's.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Id(pub(super) usize);

impl Id {
    /// In the place of an optional input or output that is left out. Nothing is known of it.
    pub const ABSENT: Self = Self(0);
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct NodeId(pub(super) usize);

/// A body's is greater than those of the bodies around it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct BodyId(pub(super) usize);

impl BodyId {
    pub const MAIN: Self = Self(0);
}

#[derive(Clone, Debug, Default)]
pub(super) enum Source {
    /// None any more, or none in the file, which ORT then refuses.
    #[default]
    Nothing,
    Input,
    /// An input, with what stands for it when it is not given.
    OptionalInput(Constant),
    Constant(Constant),
    SparseConstant,
    Node(NodeId),
}

/// What the file says of a value. ORT enforces types, but only the inputs' shapes.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Declared {
    pub dtype: Option<DType>,
    pub dims: Option<Vec<Extent>>,
}

#[derive(Clone, Debug, Default)]
pub(super) struct Value {
    pub name: String,
    pub body: BodyId,
    pub source: Source,
    /// How many inputs of nodes, and outputs of bodies, it is.
    pub readers: usize,
    pub declared: Declared,
    /// Whether `declared` is ours, and not the file's.
    pub is_redeclared: bool,
}

#[derive(Clone, Default)]
pub(super) struct Body {
    pub inputs: Vec<Id>,
    pub outputs: Vec<Id>,
    /// It may still list nodes that have been removed.
    pub nodes: Vec<NodeId>,
    pub frame: BodyFrame,
}

#[derive(Clone)]
pub struct Graph {
    /// The version of the standard ops, or 0.
    pub(super) opset: i64,
    /// `None` where one has been removed.
    pub(super) nodes: Vec<Option<Node>>,
    pub(super) values: Vec<Value>,
    /// One for each value.
    pub(super) facts: Vec<Fact>,
    pub(super) bodies: Vec<Body>,
    /// No name in the file begins with it.
    pub(super) name_prefix: String,
    /// The bytes of new weights that passes may still write.
    pub(super) weight_allowance: Cell<u64>,
    pub(super) is_changed: bool,
    pub(super) frame: Frame,
}

impl Index<Id> for Graph {
    type Output = Fact;

    /// Nothing is known yet of a value that a patch is making.
    fn index(&self, value: Id) -> &Fact {
        self.facts.get(value.0).unwrap_or(&self.facts[Id::ABSENT.0])
    }
}

impl Graph {
    pub fn opset(&self) -> i64 {
        self.opset
    }

    pub fn set_opset(&mut self, opset: i64) {
        (self.opset, self.is_changed) = (opset, true);
    }

    /// Whether it differs from the file, other than by its local functions being written out.
    pub fn is_changed(&self) -> bool {
        self.is_changed
    }

    pub fn inputs(&self) -> &[Id] {
        &self.bodies[0].inputs
    }

    pub fn outputs(&self) -> &[Id] {
        &self.bodies[0].outputs
    }

    pub(super) fn value(&self, value: Id) -> &Value {
        self.values.get(value.0).unwrap_or(&self.values[Id::ABSENT.0])
    }

    pub fn name(&self, value: Id) -> &str {
        &self.value(value).name
    }

    /// Gives a value a name of its own, in which `stem` stands.
    pub(super) fn rename(&mut self, value: Id, stem: &str) {
        self.values[value.0].name = format!("{}{stem}_{}", self.name_prefix, value.0);
    }

    /// The main body's values, each with its name.
    pub fn named_values(&self) -> impl Iterator<Item = (&str, Id)> {
        let is_live = |value: &Value| value.body == BodyId::MAIN && !matches!(value.source, Source::Nothing);
        self.values
            .iter()
            .zip(0..)
            .filter(move |(value, _)| is_live(value))
            .map(|(own, at)| (&*own.name, Id(at)))
    }

    pub fn declared(&self, value: Id) -> &Declared {
        &self.value(value).declared
    }

    pub fn declare(&mut self, value: Id, declared: Declared) {
        let value = &mut self.values[value.0];
        (value.declared, value.is_redeclared, self.is_changed) = (declared, true, true);
    }

    pub fn node(&self, id: NodeId) -> Option<&Node> {
        self.nodes[id.0].as_ref()
    }

    pub fn nodes_in(&self, body: BodyId) -> impl DoubleEndedIterator<Item = (NodeId, &Node)> {
        self.bodies[body.0].nodes.iter().filter_map(|&id| Some((id, self.node(id)?)))
    }

    /// The main body's.
    pub fn nodes(&self) -> impl DoubleEndedIterator<Item = &Node> {
        self.nodes_in(BodyId::MAIN).map(|(_, node)| node)
    }

    /// A body, and all that are inside it.
    pub(super) fn bodies_from(&self, outermost: BodyId) -> Vec<BodyId> {
        let (mut all, mut next) = (vec![outermost], 0);
        while let Some(&body) = all.get(next) {
            all.extend(self.nodes_in(body).flat_map(|(_, node)| node.bodies()));
            next += 1;
        }
        all
    }

    /// Those of branches and loop bodies too.
    pub fn all_nodes(&self) -> impl Iterator<Item = &Node> {
        self.bodies_from(BodyId::MAIN).into_iter().flat_map(|body| self.nodes_in(body)).map(|(_, node)| node)
    }

    /// The values that a node reads, with those that its bodies take from outside.
    pub fn reads(&self, node: &Node) -> BTreeSet<Id> {
        let mut values: BTreeSet<_> = node.inputs.iter().copied().collect();
        for body in node.bodies() {
            let inner = self.nodes_in(body).flat_map(|(_, node)| self.reads(node));
            let inner = inner.chain(self.bodies[body.0].outputs.iter().copied());
            values.extend(inner.filter(|&value| self.value(value).body < body));
        }
        values.remove(&Id::ABSENT);
        values
    }

    /// A node's name, or that of its output if it has none.
    pub fn label<'a>(&'a self, node: &'a Node) -> &'a str {
        let mut names = std::iter::once(&*node.name).chain(node.writes().map(|output| self.name(output)));
        names.find(|name| !name.is_empty()).unwrap_or(&node.op)
    }

    /// Such as `Conv node 'stem'`.
    pub fn describe(&self, node: &Node) -> String {
        format!("{} node '{}'", node.op, self.label(node))
    }

    /// Gives every node that `is_chosen` an attribute which changes no value.
    pub fn mark(
        &mut self,
        is_chosen: impl Fn(&Node) -> bool,
        name: &str,
        value: impl Into<Attribute> + Copy,
    ) {
        for node in self.nodes.iter_mut().flatten().filter(|node| is_chosen(node)) {
            (*node, self.is_changed) = (std::mem::take(node).with(name, value), true);
        }
    }

    /// Makes the node its outputs' source, and a reader of its inputs. The caller gives it its place in a body.
    pub(super) fn link(&mut self, node: Node) -> NodeId {
        let id = NodeId(self.nodes.len());
        node.inputs.iter().for_each(|input| self.values[input.0].readers += 1);
        node.writes().for_each(|output| self.values[output.0].source = Source::Node(id));
        self.nodes.push(Some(node));
        id
    }
}
