//! Takes the rules through a graph.

use std::collections::HashMap;

use super::fact::{Axis, Fact, LONGEST, Origin, small_len};
use super::site::Site;
use super::size::{Dependence, Size, Unknown};
use super::{addresses, contents, table};
use crate::graph::model::Source;
use crate::graph::{Attribute, BodyId, Extent, Graph, Id, Node, NodeId};
use crate::tensor::HostTensor;

/// What an inference takes for granted.
#[derive(Clone, Copy)]
pub enum Premise<'a> {
    /// What ORT enforces: every declared type, and the inputs' shapes. A graph's own facts rest on this.
    Enforced,
    /// Also that each required input holds one batch along its first axis, and that no other is given.
    Batch,
    /// Also every declared shape, as ORT believes those, and that some values have these shapes.
    Declared(&'a HashMap<Id, &'a [i64]>),
}

pub struct Inference<'a> {
    pub(super) graph: &'a Graph,
    premise: Premise<'a>,
    /// One for each value.
    pub(super) facts: Vec<Fact>,
    /// The ranks without which some reader would fail.
    needed_ranks: HashMap<Id, usize>,
    /// Earlier values keep their facts.
    first_new: Id,
    /// Sizes for each row that may not be whole numbers, and the nodes that make them.
    pub assumptions: Vec<(Size, String)>,
}

impl std::ops::Index<Id> for Inference<'_> {
    type Output = Fact;

    fn index(&self, value: Id) -> &Fact {
        &self.facts[value.0]
    }
}

/// Works out a graph's own facts afresh.
pub fn refresh(graph: &mut Graph) {
    graph.facts = Inference::run(graph, Premise::Enforced).facts;
}

/// Adds the facts of the values that a patch has made, with these nodes.
pub fn extend(graph: &mut Graph, first_new: Id, nodes: &[NodeId]) {
    let facts = std::mem::take(&mut graph.facts);
    let mut inference = Inference::after(graph, Premise::Enforced, facts, first_new);
    let is_new =
        |id: &&NodeId| graph.node(**id).is_some_and(|node| node.writes().any(|own| own >= first_new));
    nodes.iter().filter(is_new).for_each(|&id| inference.node(id));
    graph.facts = inference.facts;
}

impl<'a> Inference<'a> {
    pub fn run(graph: &'a Graph, premise: Premise<'a>) -> Self {
        let mut inference = Self::after(graph, premise, vec![Fact::default()], Id(1));
        inference.needed_ranks = needed_ranks(graph, &inference.facts);
        for &input in graph.inputs().iter().filter(|&&input| input != Id::ABSENT) {
            inference.facts[input.0] = inference.input(input);
        }
        inference.body(BodyId::MAIN);
        inference
    }

    fn after(graph: &'a Graph, premise: Premise<'a>, mut facts: Vec<Fact>, first_new: Id) -> Self {
        facts.extend(graph.values[first_new.0..].iter().map(|value| match &value.source {
            Source::Constant(tensor) => Fact::constant(tensor),
            Source::SparseConstant => Fact::unknown(Origin::Shared),
            _ => Fact { dtype: value.declared.dtype, ..Fact::default() },
        }));
        Self { graph, premise, facts, needed_ranks: HashMap::new(), first_new, assumptions: Vec::new() }
    }

    fn input(&self, input: Id) -> Fact {
        let (value, has_batch) = (self.graph.value(input), matches!(self.premise, Premise::Batch));
        let default = if let Source::OptionalInput(tensor) = &value.source { Some(tensor) } else { None };
        if let Some(default) = default.filter(|_| has_batch) {
            return Fact::constant(default);
        }
        let mut fact = Fact {
            dtype: value.declared.dtype.or_else(|| default?.dtype()),
            shape: self.declared_shape(input),
            is_from_request: true,
            ..Fact::unknown(Origin::Mixed(format!("input '{}'", value.name).into()))
        };
        let first = fact.shape.iter_mut().flatten().next();
        if let Some(first) = first.filter(|first| has_batch && first.size.number().is_none()) {
            (*first, fact.origin) = (Size::from(Unknown::Batch).into(), Origin::Rows);
        }
        self.completed(input, fact)
    }

    fn declared_shape(&self, value: Id) -> Option<Vec<Axis>> {
        let axis = |(at, extent): (usize, &Extent)| match extent {
            Extent::Fixed(size) => Axis::fixed(*size as i64),
            _ => Size::from(Unknown::Axis(value, at)).into(),
        };
        let dims = self.graph.declared(value).dims.as_ref().filter(|dims| dims.len() <= LONGEST)?;
        Some(dims.iter().enumerate().map(axis).collect())
    }

    /// With what the premise and the value's readers add to what the rules say.
    fn completed(&self, value: Id, mut fact: Fact) -> Fact {
        fact.dtype = self.graph.declared(value).dtype.or(fact.dtype);
        if let Premise::Declared(given) = self.premise {
            let given = given.get(&value).filter(|shape| shape.len() <= LONGEST);
            let given = given.map(|shape| shape.iter().copied().map(Axis::fixed).collect());
            self.declared_shape(value).into_iter().chain(given).for_each(|hint| fact.complete(&hint));
        }
        if let (None, Some(&rank @ ..=LONGEST)) = (&fact.shape, self.needed_ranks.get(&value)) {
            fact.shape = Some((0..rank).map(|at| fact.some_size((value, at)).into()).collect());
        }
        // Elements that are not worked out can still be told apart.
        if let (None, Some(len)) = (&fact.content, fact.shape.as_deref().and_then(small_len)) {
            fact.content = Some((0..len).map(|at| fact.some_size(("element", value, at))).collect());
        }
        fact
    }

    pub(super) fn body(&mut self, body: BodyId) {
        self.graph.nodes_in(body).for_each(|(id, _)| self.node(id));
    }

    fn node(&mut self, id: NodeId) {
        let Some(node) = self.graph.node(id) else { return };
        let facts = match node.bodies().next() {
            Some(_) => self.control_flow(id, node),
            None if node.is("Constant") => vec![constant(node)],
            None => self.by_rule(id, node),
        };
        let facts = facts.into_iter().chain(std::iter::repeat_with(Fact::default));
        for (&output, fact) in node.outputs.iter().zip(facts).filter(|(own, _)| **own >= self.first_new) {
            self.facts[output.0] = self.completed(output, fact);
        }
    }

    fn by_rule(&mut self, id: NodeId, node: &Node) -> Vec<Fact> {
        let inputs = (0..node.inputs.len()).map(|at| Some(&self.facts[node.input(at)?.0])).collect();
        let site = Site::new(self.graph, id, node, inputs);
        let mut shapes = table::shapes(&site).unwrap_or_default();
        shapes.truncate(shapes.iter().take_while(|shape| shape.len() <= LONGEST).count());
        let is_new = |size: &Size| self.assumptions.last().is_none_or(|(last, _)| last != size);
        let assumed = site.assumed_whole.take().filter(is_new);
        self.assumptions.extend(assumed.map(|size| (size, self.graph.describe(node))));
        // Nothing but their types tells the outputs that have no shape apart.
        let shaped = (0..shapes.len()).map(|index| output(&site, &shapes, index));
        let rest = (shapes.len() < node.outputs.len()).then(|| output(&site, &shapes, shapes.len()));
        let facts = shaped.chain(rest.into_iter().cycle()).take(node.outputs.len());
        facts.zip(table::types(&site)).map(|(fact, dtype)| Fact { dtype, ..fact }).collect()
    }
}

fn output(site: &Site, shapes: &[Vec<Axis>], index: usize) -> Fact {
    let (node, shape, content) = (site.node, shapes.get(index).cloned(), contents::of(site, shapes, index));
    let blame = || Origin::Mixed(site.graph.describe(node).into());
    let by_rule = || {
        let numbered = shape.as_deref().and_then(|shape| addresses::origin(site, shape));
        numbered.or_else(|| site.origin(shape.as_deref())).unwrap_or_else(blame)
    };
    let origin = match content.as_ref().map(|content| content.iter().map(Size::dependence).max()) {
        None => by_rule(),
        Some(None | Some(Dependence::Nothing)) => Origin::Shared,
        Some(Some(Dependence::Batch)) => Origin::BatchSize,
        Some(_) => Some(by_rule()).filter(|own| matches!(own, Origin::Mixed(_))).unwrap_or_else(blame),
    };
    let inputs_read = if node.is_among("Shape Size") { 0 } else { usize::MAX };
    let inputs_read = if node.is("CastLike") { 1 } else { inputs_read };
    Fact {
        constant: site.fact(0).filter(|_| node.is("Identity")).and_then(|input| input.constant.clone()),
        is_from_request: site.inputs.iter().take(inputs_read).flatten().any(|input| input.is_from_request),
        shape,
        content,
        ..Fact::unknown(origin)
    }
}

fn constant(node: &Node) -> Fact {
    let tensor = match node.attributes.first().map(|(_, value)| value) {
        Some(Attribute::Tensor(tensor)) => return Fact::constant(tensor),
        Some(&Attribute::Int(value)) => HostTensor::new(&[], &[value]),
        Some(&Attribute::Float(value)) => HostTensor::new(&[], &[value]),
        Some(Attribute::Ints(values)) => HostTensor::new(&[values.len()], values),
        Some(Attribute::Floats(values)) => HostTensor::new(&[values.len()], values),
        _ => return Fact::unknown(Origin::Shared),
    };
    Fact::constant(&(&tensor).into())
}

/// A Transpose or a convolution fixes its input's rank, and so that of some values before it.
fn needed_ranks(graph: &Graph, constants: &[Fact]) -> HashMap<Id, usize> {
    let constant_rank = |value: Id| match graph.producer(value).filter(|node| node.is("Constant")) {
        Some(node) => constant(node).rank(),
        None => constants[value.0].rank(),
    };
    let mut ranks = HashMap::new();
    for node in graph.nodes().rev().filter(|node| node.is_standard()) {
        let own = node.outputs.first().and_then(|output| ranks.get(output)).copied();
        let (input, rank) = match (&*node.op, &node.inputs[..]) {
            ("Transpose", &[input]) => (input, Some(node.ints("perm").len()).filter(|&rank| rank > 0)),
            ("Conv" | "ConvTranspose", &[input, weight, ..]) => (input, constant_rank(weight)),
            _ if own.is_none() => continue,
            ("Gather", &[input, index]) if constant_rank(index) == Some(0) => (input, own.map(|own| own + 1)),
            ("Mul" | "Sub", &[input, scalar] | &[scalar, input]) if constant_rank(scalar) == Some(0) => {
                (input, own)
            }
            _ => continue,
        };
        ranks.extend(rank.map(|rank| (input, rank)));
    }
    ranks
}
