//! Recognises activations, whether they are one node or were traced into several.

use std::f64::consts::{FRAC_1_SQRT_2, FRAC_2_PI};

use half::f16;

use super::Context;
use super::gpu_convolutions::COMBINE;
use crate::graph::{Attribute, Graph, Id, Node, Patch};
use crate::tensor::DType;

/// The attributes of an activation that has been folded in.
pub const ACTIVATION: [&str; 6] = ["activation", "alpha", "beta", "slope", "low", "high"];

pub struct Activation {
    pub input: Id,
    /// How often its nodes read that.
    pub reads: usize,
    attributes: Vec<(&'static str, Attribute)>,
}

pub fn is_activated(node: &Node) -> bool {
    node.has("slope") || node.has("activation")
}

impl Activation {
    /// The one whose last node this is. Only the CPU's kernels have curves, such as Sigmoid.
    pub fn ending_in(graph: &Graph, node: &Node, has_curves: bool) -> Option<Self> {
        let input = node.input(0).filter(|_| node.is_standard() && node.outputs.len() == 1)?;
        let bound = |at, name, default| match node.input(at) {
            Some(input) => graph.real(input).map(|bound| bound as f32),
            None => node.float(name, default),
        };
        let ramp = |slope: f32, low: f32, high: f32| {
            let attributes = vec![("slope", slope.into()), ("low", low.into()), ("high", high.into())];
            Some(Self { input, reads: 1, attributes })
        };
        match node.op.as_str() {
            "Relu" => ramp(1.0, 0.0, f32::INFINITY),
            "LeakyRelu" => ramp(node.float("alpha", 0.01)?, f32::NEG_INFINITY, f32::INFINITY),
            "Clip" => ramp(1.0, bound(1, "min", f32::MIN)?, bound(2, "max", f32::MAX)?),
            _ if !has_curves => None,
            "Sigmoid" => Some(Self::curve("sigmoid", input, 1)),
            "HardSwish" => Some(Self::curve("hard_swish", input, 1)),
            "HardSigmoid" => {
                Some(Self::hard_sigmoid(input, node.float("alpha", 0.2)?, node.float("beta", 0.5)?))
            }
            "Gelu" if node.text("approximate", "none")? == "none" => Some(Self::curve("gelu", input, 1)),
            "Gelu" if node.text("approximate", "")? == "tanh" => Some(Self::curve("gelu_tanh", input, 1)),
            "Mul" | "Div" => Self::traced(graph, node),
            _ => None,
        }
    }

    fn curve(name: &str, input: Id, reads: usize) -> Self {
        Self { input, reads, attributes: vec![("activation", name.into())] }
    }

    fn hard_sigmoid(input: Id, alpha: f32, beta: f32) -> Self {
        let mut curve = Self::curve("hard_sigmoid", input, 1);
        curve.attributes.extend([("alpha", alpha.into()), ("beta", beta.into())]);
        curve
    }

    /// A product of a constant, the input, and a gate that is made from the input.
    fn traced(graph: &Graph, last: &Node) -> Option<Self> {
        let (factor, terms) = product(graph, last, 2)?;
        if let [gate] = terms[..] {
            let input = before_relu6(graph, gate).filter(|_| is_about(factor, 1.0 / 6.0))?;
            return Some(Self::hard_sigmoid(input, 1.0 / 6.0, 0.5));
        }
        let [first, second] = terms[..] else { return None };
        [[first, second], [second, first]].into_iter().find_map(|[input, gate]| {
            let (name, wanted, reads) = gate_of(graph, gate, input)?;
            is_about(factor, wanted).then(|| Self::curve(name, input, reads + 1))
        })
    }

    pub fn folded_into(self, node: Node) -> Node {
        self.attributes.into_iter().fold(node, |node, (name, value)| node.with(name, value))
    }
}

/// A traced activation of a map that no layer could take in runs as one op, in either layout.
pub fn fuse(patch: &Patch, _: &Context) -> Option<()> {
    let activation = Activation::traced(patch, Some(patch.node).filter(|node| node.is_among("Mul Div"))?)?;
    let input = &patch[activation.input];
    let alone = (input.rank() == Some(4) && input.dtype == Some(DType::F32))
        .then(|| Node::ours(COMBINE, &[activation.input]))?;
    patch.finish(activation.folded_into(alone))
}

/// The curve that `input * gate` is a multiple of, the factor that it lacks, and how often the gate reads `input`.
fn gate_of(graph: &Graph, gate: Id, input: Id) -> Option<(&'static str, f64, usize)> {
    let node = graph.sole_source(gate).filter(|node| node.is_standard())?;
    let is_direct = node.input(0) == Some(input);
    match node.op.as_str() {
        "Sigmoid" if is_direct => return Some(("silu", 1.0, 1)),
        "HardSigmoid" if is_direct => {
            let is_usual =
                is_about(node.float("alpha", 0.2)?.into(), 1.0 / 6.0) && node.float("beta", 0.5)? == 0.5;
            return is_usual.then_some(("hard_swish", 1.0, 1));
        }
        "Clip" => return (before_relu6(graph, gate)? == input).then_some(("hard_swish", 1.0 / 6.0, 1)),
        _ => {}
    }
    let curve = graph.sole_source(before_adding(graph, gate, 1.0)?)?;
    let (scale, terms) = product(graph, graph.sole_source(curve.input(0)?)?, 1)?;
    if curve.is("Erf") {
        return (terms == [input] && is_about(scale, FRAC_1_SQRT_2)).then_some(("gelu", 0.5, 1));
    }
    let sum = graph
        .sole_source(*terms.first()?)
        .filter(|sum| sum.is("Add") && terms.len() == 1 && curve.is("Tanh"))?;
    let (weight, cube) = product(graph, graph.sole_source(sum.other_input(input)?)?, 3)?;
    let is_power = |own: Id| {
        graph.sole_source(own).is_some()
            && graph
                .operands(own, "Pow")
                .is_some_and(|[base, power]| base == input && graph.int(power) == Some(3))
    };
    let is_cube = cube == [input; 3] || matches!(cube[..], [only] if is_power(only));
    (is_cube && is_about(weight, 0.044715) && is_about(scale, FRAC_2_PI.sqrt())).then_some((
        "gelu_tanh",
        0.5,
        1 + cube.len(),
    ))
}

/// A Mul, or a Div by a number, as a number and the other factors. It looks so deep into those that only it reads.
fn product(graph: &Graph, node: &Node, depth: usize) -> Option<(f64, Vec<Id>)> {
    let [left, right] = node.inputs[..] else { return None };
    let divisor = if node.is("Div") { graph.real(right)? } else { node.is("Mul").then_some(1.0)? };
    let (mut factor, mut terms) = (1.0 / divisor, Vec::new());
    for value in [Some(left), node.is("Mul").then_some(right)].into_iter().flatten() {
        let inner = || product(graph, graph.sole_source(value).filter(|_| depth > 0)?, depth - 1);
        let (own, others) =
            graph.real(value).map(|number| (number, Vec::new())).or_else(inner).unwrap_or((1.0, vec![value]));
        factor *= own;
        terms.extend(others);
    }
    Some((factor, terms))
}

/// `x`, if the value is `x + number`.
fn before_adding(graph: &Graph, value: Id, number: f64) -> Option<Id> {
    let sum = graph.sole_source(value).filter(|node| node.is("Add"))?;
    sum.other_input(*sum.inputs.iter().find(|&&term| graph.real(term) == Some(number))?)
}

/// `x`, if the value is `x + 3` clipped to 0 and 6.
fn before_relu6(graph: &Graph, value: Id) -> Option<Id> {
    let clip = graph.sole_source(value).filter(|node| node.is("Clip"))?;
    let bounds = Activation::ending_in(graph, clip, false)?;
    before_adding(graph, bounds.input, 3.0)
        .filter(|_| bounds.attributes[1..] == [("low", 0.0.into()), ("high", 6.0.into())])
}

/// Whether a file's constant is the ideal one, as f32 or f16 holds it or its inverse.
fn is_about(constant: f64, ideal: f64) -> bool {
    let half = |number: f64| f16::from_f64(number).to_f64();
    [ideal, half(ideal), 1.0 / half(1.0 / ideal)].iter().any(|wanted| (constant / wanted - 1.0).abs() < 1e-6)
}
