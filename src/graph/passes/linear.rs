//! Moves products with a constant matrix, and LayerNorm, to our CPU kernels.

use super::Context;
use super::adoptions::require_adoptable;
use super::convolutions::require_wide_vectors;
use crate::graph::{Graph, Id, Node, Patch};
use crate::tensor::{DType, HostTensor};

pub const LINEAR: &str = "Linear";

/// A narrower matrix would leave most of each vector empty.
const LEAST_SIDE: usize = 8;

pub fn adopt(patch: &Patch, context: &Context) -> Option<()> {
    let node = Some(patch.node).filter(|node| node.is_among("MatMul Gemm") && node.outputs.len() == 1)?;
    let (input, stored) = (node.input(0)?, node.input(1)?);
    let [rows, columns] = patch.constant(stored)?.shape()?;
    require_adoptable(patch, context, stored)?;
    require_wide_vectors(patch, context)?;
    patch.require(rows.min(columns) >= LEAST_SIDE, "its matrix is too narrow to gain")?;
    let is_plain =
        (node.int("transA", 0)?, node.float("alpha", 1.0)?, node.float("beta", 1.0)?) == (0, 1.0, 1.0);
    patch.require(is_plain, "it has transA, alpha or beta")?;
    // Our op would take other ranks, which a Gemm refuses.
    (node.is("MatMul") || patch[input].rank().is_none_or(|rank| rank == 2)).then_some(())?;
    let has_row_for_each_output = node.int("transB", 0)? != 0;
    let outputs = if has_row_for_each_output { rows } else { columns };
    let bias = match node.input(2) {
        Some(bias) => patch
            .expect(for_each_channel(patch, bias, outputs), "its bias is not one constant for each output")?,
        None => patch.tensor(&HostTensor::filled(DType::F32, &[outputs], 0)),
    };
    let transposed =
        || Some(patch.stored(patch.constant(stored)?.transposed([rows, columns], &[columns, rows])?));
    let weight = if has_row_for_each_output {
        stored
    } else {
        patch.shared((stored, "transposed matrix", 0), transposed)?
    };
    patch.finish(Node::ours(LINEAR, &[input, weight, bias]))
}

fn for_each_channel(graph: &Graph, value: Id, channels: usize) -> Option<Id> {
    (graph.constant(value)?.shape() == Some([channels]) && graph[value].dtype == Some(DType::F32))
        .then_some(value)
}

/// Over the last axis: the standard op, or the nine nodes that it is traced into.
pub fn adopt_layer_norm(patch: &Patch, context: &Context) -> Option<()> {
    let node = Some(patch.node).filter(|node| node.outputs.len() == 1)?;
    let ([input, scale, bias], epsilon) = match node.op.as_str() {
        "LayerNormalization"
            if node.is_standard() && is_last_axis(patch, node.input(0)?, &[node.int("axis", -1)?]) =>
        {
            (node.inputs[..].try_into().ok()?, node.float("epsilon", 1e-5)?)
        }
        "Add" if node.is_standard() => traced(patch, node)?,
        _ => return None,
    };
    require_adoptable(patch, context, input)?;
    let channels = patch.constant(scale)?.len();
    let fits = patch[input]
        .rank()
        .is_some_and(|rank| rank > 0 && patch[input].size(rank - 1) == Some(channels as i64));
    let terms = [scale, bias].map(|term| for_each_channel(patch, term, channels).filter(|_| fits));
    let [scale, bias] = patch
        .expect(terms[0].zip(terms[1]), "its scale and bias are not certain to fit its last axis")?
        .into();
    patch.finish(Node::ours("LayerNorm", &[input, scale, bias]).with("epsilon", epsilon).accepted()?)
}

fn is_last_axis(graph: &Graph, value: Id, axes: &[i64]) -> bool {
    matches!(*axes, [axis] if axis == -1 || graph[value].rank().is_some_and(|rank| axis == rank as i64 - 1))
}

/// The input, scale and bias, and epsilon.
fn traced(graph: &Graph, last: &Node) -> Option<([Id; 3], f32)> {
    let with_constant = |node: &Node| {
        let constant = *node.inputs.iter().find(|&&input| graph.constant(input).is_some())?;
        Some((node.other_input(constant)?, constant))
    };
    let before_mean = |value: Id| {
        let mean = graph.made_by(value, "ReduceMean").filter(|mean| mean.int("keepdims", 1) == Some(1))?;
        mean.input(0).filter(|&input| {
            graph.listed(mean, "axes", 1).is_some_and(|axes| is_last_axis(graph, input, &axes))
        })
    };
    let (scaled, bias) = with_constant(last)?;
    let (normalized, scale) = with_constant(graph.made_by(scaled, "Mul")?)?;
    let [centred, deviation] = graph.operands(normalized, "Div")?;
    let [input, mean] = graph.operands(centred, "Sub")?;
    let (variance, epsilon) = with_constant(graph.made_by(graph.before(deviation, "Sqrt")?, "Add")?)?;
    let squares = before_mean(variance)?;
    let is_square = graph.operands(squares, "Mul") == Some([centred; 2])
        || graph
            .operands(squares, "Pow")
            .is_some_and(|[base, power]| base == centred && graph.int(power) == Some(2));
    (is_square && before_mean(mean)? == input).then_some(([input, scale, bias], graph.real(epsilon)? as f32))
}
