//! The length of a Range over fractions, as PyTorch exports `linspace`. The rules know only whole numbers.

use std::collections::HashMap;

use super::fact::{Fact, Origin};
use super::walk::Scope;
use crate::graph::onnx::{Graph, Node, Tensor};
use crate::graph::order::running_order;
use crate::graph::values::{count_elements, to_host};
use crate::tensor::DType;

/// The f32 values of one element that are known.
type Scalars<'a> = HashMap<&'a str, f32>;

/// By output, for each Range over f32 whose length `scope` lacks, though it has the sizes that decide it.
pub fn range_lengths<'a>(graph: &'a Graph, scope: &Scope) -> Vec<(&'a str, i64)> {
    let is_constant = |name| scope.get(name).is_some_and(|fact| fact.origin == Origin::Shared);
    let constants = graph.initializer.iter().filter(|tensor| is_constant(tensor.name()));
    let mut scalars: Scalars = constants.filter_map(|own| Some((own.name(), scalar(own)?))).collect();
    let has_length = |fact: &Fact| fact.shape.iter().flatten().any(|axis| axis.size.number().is_some());
    let mut lengths = Vec::new();
    for node in running_order(&graph.node).into_iter().map(|index| &graph.node[index]) {
        let Some(output) = node.output.first().filter(|_| node.is_standard()) else { continue };
        if node.is("Range") && !scope.get(output).is_some_and(has_length) {
            lengths.extend(length(node, &scalars).map(|length| (&**output, length)));
        } else if let Some(value) = calculate(node, &scalars, scope) {
            scalars.insert(output, value);
        }
    }
    lengths
}

fn scalar(tensor: &Tensor) -> Option<f32> {
    let is_scalar = tensor.data_type() == DType::F32 as i32 && count_elements(&tensor.dims) == Some(1);
    is_scalar.then(|| to_host(tensor)?.values::<f32>().first().copied())?
}

fn calculate(node: &Node, scalars: &Scalars, scope: &Scope) -> Option<f32> {
    let input = |at: usize| scalars.get(&**node.input.get(at)?).copied();
    let whole = || match &scope.get(node.input.first()?)?.content.as_ref()?.values[..] {
        [only] => Some(only.number()? as f32),
        _ => None,
    };
    match node.op_type() {
        "Constant" => scalar(node.attribute.first()?.t.as_ref()?),
        "Cast" if node.attribute.iter().any(|own| own.name() == "to" && own.i() == DType::F32 as i64) => {
            input(0).or_else(whole)
        }
        "Identity" | "Squeeze" | "Unsqueeze" => input(0),
        "Add" => Some(input(0)? + input(1)?),
        "Sub" => Some(input(0)? - input(1)?),
        "Mul" => Some(input(0)? * input(1)?),
        "Div" => Some(input(0)? / input(1)?),
        _ => None,
    }
}

fn length(range: &Node, scalars: &Scalars) -> Option<i64> {
    let input = |at: usize| scalars.get(&**range.input.get(at)?).copied().map(f64::from);
    let steps = (input(1)? - input(0)?) / input(2)?;
    steps.is_finite().then(|| steps.ceil().max(0.0) as i64)
}
