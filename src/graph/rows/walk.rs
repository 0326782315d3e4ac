//! Takes the rules through a graph and its branches.

use std::collections::HashMap;

use super::fact::{Axis, Content, Fact, LONGEST, Origin, small_len};
use super::site::Site;
use super::{addresses, contents, rules};
use crate::graph::nodes::label;
use crate::graph::onnx::{Graph, Node};
use crate::graph::order::{reads, running_order};
use crate::graph::size::{Dependence, Size, Unknown};

/// The values of one body, and of those around it.
#[derive(Default)]
pub struct Scope<'a, 'outer> {
    pub facts: HashMap<&'a str, Fact>,
    outer: Option<&'outer Scope<'a, 'outer>>,
}

impl<'a, 'outer> Scope<'a, 'outer> {
    pub fn of(graph: &'a Graph, outer: Option<&'outer Self>) -> Self {
        let sparse =
            graph.sparse_initializer.iter().map(|own| (own.values.name(), Fact::unknown(Origin::Shared)));
        let dense = graph.initializer.iter().map(|tensor| (tensor.name(), Fact::constant(tensor)));
        Self { facts: dense.chain(sparse).collect(), outer }
    }

    pub fn get(&self, value: &str) -> Option<&Fact> {
        self.facts.get(value).or_else(|| self.outer?.get(value))
    }
}

#[derive(Default)]
pub struct Walk {
    pub opset: i64,
    /// Sizes for each row that may not be whole numbers, and the nodes that make them.
    pub assumptions: Vec<(Size, String)>,
    /// For each value, the axes that grow with the batch.
    pub batch_axes: HashMap<String, Vec<usize>>,
    /// Shapes that are believed where the rules give none, and their numbers where the rules give no number.
    pub hints: HashMap<String, Vec<Axis>>,
    nodes_seen: usize,
}

impl Walk {
    pub fn new(opset: i64) -> Self {
        Self { opset, ..Self::default() }
    }

    pub fn body<'a>(&mut self, graph: &'a Graph, scope: &mut Scope<'a, '_>) {
        for node in running_order(&graph.node).into_iter().map(|index| &graph.node[index]) {
            self.nodes_seen += 1;
            for (name, mut fact) in node.output.iter().zip(self.node(node, scope)) {
                self.hints.get(name).into_iter().for_each(|hint| fact.complete(hint));
                let axes = fact.shape.iter().flatten().enumerate().filter(|(_, axis)| axis.holds_batch());
                axes.for_each(|(at, _)| self.batch_axes.entry(name.clone()).or_default().push(at));
                scope.facts.insert(name, fact);
            }
        }
    }

    fn node<'a>(&mut self, node: &'a Node, scope: &Scope<'a, '_>) -> Vec<Fact> {
        if node.is("Constant") {
            return vec![constant(node)];
        }
        let unknown = |origin| vec![Fact::unknown(origin); node.output.len()];
        let origins: Option<Vec<_>> =
            reads(node).into_iter().map(|name| Some(&scope.get(name)?.origin)).collect();
        let Some(origins) = origins else { return unknown(blame(node)) };
        if node.subgraphs().next().is_some() {
            let worst = origins.iter().find(|origin| matches!(origin, Origin::Mixed(_)));
            let is_shared = origins.iter().all(|origin| **origin == Origin::Shared);
            let origin = if is_shared {
                Origin::Shared
            } else {
                worst.map_or_else(|| blame(node), |&own| own.clone())
            };
            return self
                .branches(node, scope)
                .or_else(|| self.steps(node, scope))
                .unwrap_or_else(|| unknown(origin));
        }
        let inputs = node.input.iter().map(|name| scope.get(name).filter(|_| !name.is_empty())).collect();
        let site = Site::new(node, self.opset, self.nodes_seen, inputs);
        let mut shapes = rules::apply(&site).unwrap_or_default();
        shapes.truncate(shapes.iter().take_while(|shape| shape.len() <= LONGEST).count());
        let is_new = |size: &Size| self.assumptions.last().is_none_or(|(last, _)| last != size);
        let assumed = site.assumed_whole.take().filter(is_new);
        self.assumptions.extend(assumed.map(|size| (size, describe(node))));
        // Nothing tells the outputs that have no shape apart.
        let shaped = (0..shapes.len()).map(|index| output(&site, &shapes, index));
        let rest = (shapes.len() < node.output.len()).then(|| output(&site, &shapes, shapes.len()));
        shaped.chain(rest.into_iter().cycle()).take(node.output.len()).collect()
    }

    /// The outputs of an If that takes one branch for every batch.
    fn branches<'a>(&mut self, node: &'a Node, scope: &Scope<'a, '_>) -> Option<Vec<Fact>> {
        let condition = scope.get(node.input.first().filter(|_| node.is("If"))?)?;
        (condition.origin == Origin::Shared).then_some(())?;
        let (taken, number) =
            (condition.content.as_ref().and_then(|own| own.values.first()?.number()), self.nodes_seen);
        let mut branch = |name: &str| {
            let graph = node.attribute.iter().find(|attribute| attribute.name() == name)?.g.as_ref()?;
            let mut inner = Scope::of(graph, Some(scope));
            self.body(graph, &mut inner);
            graph.output.iter().map(|output| inner.get(output.name()).cloned()).collect::<Option<Vec<_>>>()
        };
        if let Some(taken) = taken {
            return branch(if taken == 0 { "else_branch" } else { "then_branch" });
        }
        let pairs = branch("then_branch")?.into_iter().zip(branch("else_branch")?).enumerate();
        pairs.map(|(index, (first, second))| either(first, second, (number, index))).collect()
    }

    /// The outputs of a Loop that takes as many steps for every batch, and whose carried values keep their shapes.
    fn steps<'a>(&mut self, node: &'a Node, scope: &Scope<'a, '_>) -> Option<Vec<Fact>> {
        let (body, (control, starts)) =
            (node.subgraphs().next().filter(|_| node.is("Loop"))?, node.input.split_at_checked(2)?);
        let is_shared = |fact: Option<&Fact>| fact.is_some_and(|fact| fact.origin == Origin::Shared);
        control.iter().all(|name| name.is_empty() || is_shared(scope.get(name))).then_some(())?;
        let carried = starts.iter().map(|name| Some(Fact { content: None, ..scope.get(name)?.clone() }));
        let (mut facts, number): (Vec<_>, _) = (carried.collect::<Option<_>>()?, self.nodes_seen);
        let scalar = Fact { shape: Some(Vec::new()), ..Fact::unknown(Origin::Shared) };
        let mut inner = Scope::of(body, Some(scope));
        let given = [scalar, Fact::unknown(Origin::Shared)].into_iter().chain(facts.clone());
        inner.facts.extend(body.input.iter().map(|input| input.name()).zip(given));
        self.body(body, &mut inner);
        let mut results = body.output.iter().map(|output| inner.get(output.name()));
        is_shared(results.next()?).then_some(())?;
        for start in &facts {
            results.next()?.filter(|end| end.origin == start.origin && end.shape == start.shape)?;
        }
        for each in results {
            let (each, steps) = (each?, Axis::from(Size::derived(number, [])));
            let shape = each.shape.as_ref().map(|shape| [&[steps], &shape[..]].concat());
            facts.push(Fact { origin: each.origin.clone(), shape, content: None });
        }
        Some(facts)
    }
}

fn either(first: Fact, second: Fact, tag: (usize, usize)) -> Option<Fact> {
    let axis = |(at, (own, other)): (usize, (&Axis, &Axis))| match own
        .size
        .dependence()
        .max(other.size.dependence())
    {
        _ if own == other => Some(own.clone()),
        Dependence::Nothing => Some(Size::derived((tag, at), []).into()),
        _ => None,
    };
    let shapes = first.shape.zip(second.shape).filter(|(own, other)| own.len() == other.len());
    let shape = shapes.and_then(|(own, other)| own.iter().zip(&other).enumerate().map(axis).collect());
    let is_alike = first.origin == second.origin && (shape.is_some() || first.origin == Origin::Shared);
    is_alike.then_some(Fact { origin: first.origin, shape, content: None })
}

fn output(site: &Site, shapes: &[Vec<Axis>], index: usize) -> Fact {
    let shape = shapes.get(index).cloned();
    let by_rule = || {
        let numbered = shape.as_deref().and_then(|shape| addresses::origin(site, shape));
        numbered.or_else(|| site.origin(shape.as_deref())).unwrap_or_else(|| blame(site.node))
    };
    if let Some(content) = contents::of(site, shapes, index) {
        let origin = match content.values.iter().map(Size::dependence).max() {
            None | Some(Dependence::Nothing) => Origin::Shared,
            Some(Dependence::Batch) => Origin::BatchSize,
            Some(Dependence::Data) => Some(by_rule())
                .filter(|own| matches!(own, Origin::Mixed(_)))
                .unwrap_or_else(|| blame(site.node)),
        };
        return Fact { origin, shape, content: Some(content) };
    }
    let mut fact = Fact { origin: by_rule(), shape, content: None };
    // Elements that are not worked out can still be told apart. Their type is not known, so they may be fractions.
    let source = Size::from(Unknown::Derived(fact.dependence(), 0));
    let values = |len| (0..len).map(|at| Size::derived((site.number, index, at), [&source])).collect();
    fact.content =
        fact.shape.as_deref().and_then(small_len).map(|len| Content { values: values(len), is_float: true });
    fact
}

fn constant(node: &Node) -> Fact {
    let Some(value) = node.attribute.first() else { return Fact::unknown(Origin::Shared) };
    let floats = |numbers: &[f32]| Content::of_floats(numbers.iter().copied().map(f64::from), true);
    let (content, is_list) = match value.name() {
        "value" => return Fact::constant(&value.t),
        "value_int" => (Content::whole(&[value.i()]), false),
        "value_float" => (floats(&[value.f()]), false),
        "value_ints" => (Content::whole(&value.ints), true),
        "value_floats" => (floats(&value.floats), true),
        _ => return Fact::unknown(Origin::Shared),
    };
    let shape = is_list.then(|| Axis::fixed(content.values.len() as i64)).into_iter().collect();
    Fact {
        origin: Origin::Shared,
        shape: Some(shape),
        content: Some(content).filter(|own| own.values.len() <= LONGEST),
    }
}

fn describe(node: &Node) -> String {
    format!("{} node '{}'", node.op_type(), label(node))
}

fn blame(node: &Node) -> Origin {
    Origin::Mixed(describe(node).into())
}
