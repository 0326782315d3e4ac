//! Finding and making nodes in a file, as its limits, its description and our questions to ORT need.

use std::collections::{BTreeMap, HashSet};

use super::onnx::{Attribute, Function, Graph, Model, Node, Opset, Sparse, Tensor};
use super::write::write_attribute;
use crate::{Result, graph};

/// Visits every list of nodes with its own names, inner ones first: the main graph, each branch and loop body,
/// and each local function, which appears as a graph that has only nodes.
pub fn for_each_body(model: &mut Model, visit: &mut impl FnMut(&mut Graph) -> Result<()>) -> Result<()> {
    fn descend(graph: &mut Graph, visit: &mut impl FnMut(&mut Graph) -> Result<()>) -> Result<()> {
        for attribute in graph.node.iter_mut().flat_map(|node| &mut node.attribute) {
            for inner in attribute.g.as_mut().into_iter().chain(&mut attribute.graphs) {
                descend(inner, visit)?;
            }
        }
        visit(graph)
    }
    for function in &mut model.functions {
        let mut graph = Graph { node: std::mem::take(&mut function.node), ..Graph::default() };
        let result = descend(&mut graph, visit);
        function.node = graph.node;
        result?;
    }
    descend(model.graph.mut_or_insert_default(), visit)
}

/// Visits every tensor that the file holds, wherever it lies.
pub fn for_each_tensor(model: &mut Model, visit: &mut impl FnMut(&mut Tensor) -> Result<()>) -> Result<()> {
    fn of_sparse(sparse: &mut Sparse) -> impl Iterator<Item = &mut Tensor> {
        sparse.values.as_mut().into_iter().chain(sparse.indices.as_mut())
    }
    fn of_attribute(attribute: &mut Attribute) -> impl Iterator<Item = &mut Tensor> {
        let sparse = attribute.sparse_tensor.as_mut().into_iter().chain(&mut attribute.sparse_tensors);
        attribute.t.as_mut().into_iter().chain(&mut attribute.tensors).chain(sparse.flat_map(of_sparse))
    }
    let defaults = model.functions.iter_mut().flat_map(|function| &mut function.attribute_proto);
    defaults.flat_map(of_attribute).try_for_each(&mut *visit)?;
    for_each_body(model, &mut |graph| {
        let sparse = graph.sparse_initializer.iter_mut().flat_map(of_sparse);
        let attributes = graph.node.iter_mut().flat_map(|node| &mut node.attribute).flat_map(of_attribute);
        graph.initializer.iter_mut().chain(sparse).chain(attributes).try_for_each(&mut *visit)
    })
}

/// A domain and a name.
pub type FunctionName<'a> = (&'a str, &'a str);

fn function_name<'a>(domain: &'a str, name: &'a str) -> FunctionName<'a> {
    (if domain == "ai.onnx" { "" } else { domain }, name)
}

/// Such as `mmdeploy::grid_sampler`.
pub fn qualified(domain: &str, op: &str) -> String {
    if matches!(domain, "" | "ai.onnx") { op.to_owned() } else { format!("{domain}::{op}") }
}

impl Model {
    /// The version of the standard ops, or 0.
    pub fn opset(&self) -> i64 {
        self.opset_import.iter().rfind(|opset| opset.is_standard()).map_or(0, Opset::version)
    }
}

impl Opset {
    pub fn is_standard(&self) -> bool {
        self.full_domain().is_empty()
    }

    pub(super) fn full_domain(&self) -> &str {
        function_name(self.domain(), "").0
    }
}

impl Function {
    pub fn full_name(&self) -> FunctionName<'_> {
        function_name(self.domain(), self.name())
    }
}

/// A node's name, or that of its output if it has none.
pub fn label(node: &Node) -> &str {
    node.name.iter().chain(&node.output).find(|name| !name.is_empty()).map_or(node.op_type(), String::as_str)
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

/// Imports each domain that the nodes use and `opsets` lacks.
pub fn import_domains(opsets: &mut Vec<Opset>, nodes: &[&Node]) {
    let mut imported: HashSet<_> = opsets.iter().map(|opset| opset.domain().to_owned()).collect();
    for node in nodes.iter().filter(|node| !node.is_standard()) {
        if imported.insert(node.domain().to_owned()) {
            opsets.push(Opset { domain: node.domain.clone(), version: Some(1), ..Opset::default() });
        }
    }
}

impl Node {
    pub fn of(domain: &str, op: &str, inputs: &[&str], outputs: &[&str]) -> Self {
        let owned = |names: &[&str]| names.iter().map(|&name| name.to_owned()).collect();
        let (domain, op_type) = (Some(domain.to_owned()), Some(op.to_owned()));
        Self { domain, op_type, input: owned(inputs), output: owned(outputs), ..Self::default() }
    }

    pub fn constant(output: &str, value: Tensor) -> Self {
        Self::of("", "Constant", &[], &[output]).with("value", graph::Attribute::Tensor(value.into()))
    }

    pub fn with(mut self, name: &str, value: impl Into<graph::Attribute>) -> Self {
        self.attribute.retain(|other| other.name() != name);
        self.attribute.push(write_attribute(name, &value.into(), &|_| Graph::default()));
        self
    }

    pub fn is_standard(&self) -> bool {
        matches!(self.domain(), "" | "ai.onnx")
    }

    /// Whether this is the standard op of that name.
    pub fn is(&self, op: &str) -> bool {
        self.is_standard() && self.op_type() == op
    }

    /// The local function that the node calls, if the model has one of this name.
    pub fn callee(&self) -> FunctionName<'_> {
        function_name(self.domain(), self.op_type())
    }

    pub fn subgraphs(&self) -> impl Iterator<Item = &Graph> {
        self.attribute.iter().flat_map(|attribute| attribute.g.as_ref().into_iter().chain(&attribute.graphs))
    }
}
