//! Finding, reading and making nodes.

use std::collections::BTreeMap;

use super::onnx::attribute::Kind;
use super::onnx::{Attribute, Graph, Model, Node, Opset, Tensor};
use super::values::to_host;
use crate::{Result, ops};

/// A list of nodes with its own names: the main graph, a branch or loop body, or a local function.
pub struct Body<'a> {
    pub graph: &'a mut Graph,
    pub is_main: bool,
}

/// Visits every body, inner ones first. A function appears as a graph that has only nodes.
pub fn for_each_body(model: &mut Model, visit: &mut impl FnMut(Body) -> Result<()>) -> Result<()> {
    fn descend(graph: &mut Graph, is_main: bool, visit: &mut impl FnMut(Body) -> Result<()>) -> Result<()> {
        for attribute in graph.node.iter_mut().flat_map(|node| &mut node.attribute) {
            for inner in attribute.g.as_mut().into_iter().chain(&mut attribute.graphs) {
                descend(inner, false, visit)?;
            }
        }
        visit(Body { graph, is_main })
    }
    for function in &mut model.functions {
        let mut graph = Graph { node: std::mem::take(&mut function.node), ..Graph::default() };
        let result = descend(&mut graph, false, visit);
        function.node = graph.node;
        result?;
    }
    descend(model.graph.mut_or_insert_default(), true, visit)
}

/// These nodes, and all the nodes of their branches and loop bodies.
pub fn with_nested(nodes: &[Node]) -> Vec<&Node> {
    let mut all: Vec<_> = nodes.iter().collect();
    let mut next = 0;
    while let Some(&node) = all.get(next) {
        all.extend(node.subgraphs().flat_map(|graph| &graph.node));
        next += 1;
    }
    all
}

pub fn all_nodes(model: &Model) -> Vec<&Node> {
    let functions = model.functions.iter().map(|function| &function.node);
    std::iter::once(&model.graph.node).chain(functions).flat_map(|nodes| with_nested(nodes)).collect()
}

/// How often each (domain, op) occurs, leaving out calls of local functions.
pub fn count_ops(model: &Model) -> BTreeMap<(&str, &str), usize> {
    let mut counts = BTreeMap::new();
    for node in all_nodes(model) {
        *counts.entry((node.domain(), node.op_type())).or_default() += 1;
    }
    for function in &model.functions {
        counts.remove(&(function.domain(), function.name()));
    }
    counts
}

/// Imports each domain that the nodes use and `opsets` lacks. Returns whether there was one.
pub fn import_domains(opsets: &mut Vec<Opset>, nodes: &[&Node]) -> bool {
    let before = opsets.len();
    for node in nodes.iter().filter(|node| !node.is_standard()) {
        if opsets.iter().all(|opset| opset.domain() != node.domain()) {
            opsets.push(Opset { domain: node.domain.clone(), version: Some(1), ..Opset::default() });
        }
    }
    opsets.len() > before
}

impl Node {
    pub fn of(domain: &str, op: &str, inputs: &[&str], outputs: &[&str]) -> Self {
        let owned = |names: &[&str]| names.iter().map(|&name| name.to_owned()).collect();
        let (domain, op_type) = (Some(domain.to_owned()), Some(op.to_owned()));
        Self { domain, op_type, input: owned(inputs), output: owned(outputs), ..Self::default() }
    }

    pub fn constant(output: &str, value: Tensor) -> Self {
        Self::of("", "Constant", &[], &[output]).with("value", Kind::TENSOR, |a| a.t = Some(value).into())
    }

    pub fn with_int(self, name: &str, value: i64) -> Self {
        self.with(name, Kind::INT, |attribute| attribute.i = Some(value))
    }

    pub fn with_ints(self, name: &str, values: &[i64]) -> Self {
        self.with(name, Kind::INTS, |attribute| attribute.ints = values.to_vec())
    }

    pub fn with_float(self, name: &str, value: f32) -> Self {
        self.with(name, Kind::FLOAT, |attribute| attribute.f = Some(value))
    }

    pub fn with_text(self, name: &str, value: &str) -> Self {
        self.with(name, Kind::STRING, |attribute| attribute.s = Some(value.to_owned().into()))
    }

    fn with(mut self, name: &str, kind: Kind, set: impl FnOnce(&mut Attribute)) -> Self {
        let mut attribute =
            Attribute { name: Some(name.to_owned()), kind: Some(kind.into()), ..Attribute::default() };
        set(&mut attribute);
        self.attribute.retain(|other| other.name() != name);
        self.attribute.push(attribute);
        self
    }

    pub fn is_standard(&self) -> bool {
        matches!(self.domain(), "" | "ai.onnx")
    }

    /// Whether this is the standard op of that name.
    pub fn is(&self, op: &str) -> bool {
        self.is_standard() && self.op_type() == op
    }

    /// Whether this is our op of that name, once it has been claimed.
    pub fn is_ours(&self, op: &str) -> bool {
        self.domain() == super::DOMAIN && self.op_type() == op
    }

    pub fn subgraphs(&self) -> impl Iterator<Item = &Graph> {
        self.attribute.iter().flat_map(|attribute| attribute.g.as_ref().into_iter().chain(&attribute.graphs))
    }

    /// An attribute as ops read it. To build an op: `Attributes(&|name| node.get(name))`.
    pub fn get(&self, name: &str) -> Option<ops::Attribute> {
        use ops::Attribute::{Floats, Ints, Text};
        let attribute = self.attribute.iter().find(|attribute| attribute.name() == name)?;
        match attribute.kind() {
            _ if attribute.has_ref_attr_name() => None,
            Kind::INT => Some(Ints(vec![attribute.i()])),
            Kind::INTS => Some(Ints(attribute.ints.clone())),
            Kind::FLOAT => Some(Floats(vec![attribute.f()])),
            Kind::FLOATS => Some(Floats(attribute.floats.clone())),
            Kind::STRING => Some(Text(String::from_utf8_lossy(attribute.s()).into_owned())),
            Kind::TENSOR => to_host(&attribute.t).map(Into::into),
            Kind::GRAPH | Kind::UNDEFINED => None,
        }
    }
}
