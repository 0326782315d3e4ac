//! What comes out of branches and loops.

use super::fact::{Axis, Fact, Origin};
use super::infer::Inference;
use super::size::{Dependence, Size};
use crate::graph::{Attribute, BodyId, Id, Node, NodeId};
use crate::tensor::DType;

impl Inference<'_> {
    /// Goes through each of the node's bodies once.
    pub(super) fn control_flow(&mut self, id: NodeId, node: &Node) -> Vec<Fact> {
        let is_in_step = node.is_among("Loop Scan SequenceMap");
        let mut types = vec![None; node.outputs.len()];
        for body in node.bodies() {
            let (inputs, outputs) = (&self.graph.bodies[body.0].inputs, &self.graph.bodies[body.0].outputs);
            for (at, &input) in inputs.iter().enumerate().filter(|_| is_in_step) {
                let fact = self.first_step(node, at);
                self.facts[input.0] = Fact { dtype: self[input].dtype.or(fact.dtype), ..fact };
            }
            self.body(body);
            // A loop body first gives its condition.
            let results = outputs.iter().skip(node.is("Loop").into()).filter(|_| is_in_step || node.is("If"));
            types.iter_mut().zip(results).for_each(|(dtype, &result)| *dtype = dtype.or(self[result].dtype));
        }
        let known = if node.is("If") { self.branches(id, node) } else { self.steps(id, node) };
        if known.is_none() && node.is("Loop") {
            node.bodies().for_each(|body| self.forget_all_but_types(body));
        }
        let origins: Vec<_> = self.graph.reads(node).into_iter().map(|value| &self[value].origin).collect();
        let origin = match origins.iter().find(|origin| matches!(origin, Origin::Mixed(_))) {
            Some(&mixed) => mixed.clone(),
            None if origins.iter().all(|origin| **origin == Origin::Shared) => Origin::Shared,
            None => Origin::Mixed(self.graph.describe(node).into()),
        };
        let facts = known.into_iter().flatten().chain(std::iter::repeat(Fact::unknown(origin)));
        let output = |(fact, dtype)| Fact { dtype, constant: None, is_from_request: true, ..fact };
        facts.zip(types).map(output).collect()
    }

    /// A body's input number `at`. A Loop's are taken to stay as they start, which `steps` then checks.
    fn first_step(&self, node: &Node, at: usize) -> Fact {
        let (given, shared) = (&self[node.input(at).unwrap_or(Id::ABSENT)], Fact::unknown(Origin::Shared));
        match at {
            _ if !node.is("Loop") => Fact { dtype: given.dtype, ..Fact::default() },
            0 => Fact { dtype: Some(DType::I64), shape: Some(Vec::new()), ..shared },
            1 => Fact { dtype: given.dtype, ..shared },
            _ => Fact { content: None, constant: None, ..given.clone() },
        }
    }

    fn forget_all_but_types(&mut self, outermost: BodyId) {
        for body in self.graph.bodies_from(outermost) {
            let written = self.graph.nodes_in(body).flat_map(|(_, node)| node.writes());
            for value in written.chain(self.graph.bodies[body.0].inputs.iter().copied()) {
                if self[value].constant.is_none() {
                    self.facts[value.0] = Fact { dtype: self[value].dtype, ..Fact::default() };
                }
            }
        }
    }

    fn results(&self, body: BodyId) -> impl Iterator<Item = Fact> {
        self.graph.bodies[body.0].outputs.iter().map(|&output| self[output].clone())
    }

    /// The outputs of an If that takes one branch for every batch.
    fn branches(&self, id: NodeId, node: &Node) -> Option<Vec<Fact>> {
        let condition = Some(&self[node.input(0)?]).filter(|condition| condition.origin == Origin::Shared)?;
        let branch = |name: &str| match node.attribute(name)? {
            Attribute::Other(_, bodies) => Some(self.results(*bodies.first()?)),
            _ => None,
        };
        if let Some(taken) = condition.content.as_ref().and_then(|content| content.first()?.number()) {
            return Some(branch(if taken == 0 { "else_branch" } else { "then_branch" })?.collect());
        }
        let pairs = branch("then_branch")?.zip(branch("else_branch")?).enumerate();
        pairs.map(|(index, (first, second))| either(first, second, (id, index))).collect()
    }

    /// The outputs of a Loop that takes as many steps for every batch, and whose carried values keep their shapes.
    fn steps(&self, id: NodeId, node: &Node) -> Option<Vec<Fact>> {
        let mut results = self.results(node.bodies().next().filter(|_| node.is("Loop"))?);
        let mut control = (0..2).filter_map(|at| node.input(at));
        let is_steady = node.inputs.len() >= 2 && control.all(|input| self[input].origin == Origin::Shared);
        (is_steady && results.next()?.origin == Origin::Shared).then_some(())?;
        let mut facts: Vec<_> = (2..node.inputs.len()).map(|at| self.first_step(node, at)).collect();
        for start in &facts {
            results.next().filter(|end| end.origin == start.origin && end.shape == start.shape)?;
        }
        let steps = Axis::from(Size::derived(id, []));
        facts.extend(results.map(|each| {
            let shape = each.shape.map(|shape| std::iter::once(steps.clone()).chain(shape).collect());
            Fact { shape, ..Fact::unknown(each.origin) }
        }));
        Some(facts)
    }
}

fn either(first: Fact, second: Fact, tag: (NodeId, usize)) -> Option<Fact> {
    let axis = |(at, (own, other)): (usize, (&Axis, &Axis))| {
        let is_steady = [own, other].iter().all(|axis| axis.size.dependence() == Dependence::Nothing);
        if own == other { Some(own.clone()) } else { is_steady.then(|| Size::derived((tag, at), []).into()) }
    };
    let shapes = first.shape.zip(second.shape).filter(|(own, other)| own.len() == other.len());
    let shape = shapes.and_then(|(own, other)| own.iter().zip(&other).enumerate().map(axis).collect());
    let is_alike = first.origin == second.origin && (shape.is_some() || first.origin == Origin::Shared);
    is_alike.then(|| Fact { shape, ..Fact::unknown(first.origin) })
}
