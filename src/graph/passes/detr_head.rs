//! Repairs mmdeploy's DETR head.
//!
//! It picks each picture's best boxes from all pictures' boxes, laid end to end, at `query + picture * max_per_img`.
//! But a picture has `num_queries` boxes, so every picture after the first gets another's.

use super::Context;
use crate::graph::{Graph, Id, Node, Patch};
use crate::tensor::DType;

const KEEPS_VALUES: &str = "Cast Expand Flatten Identity Reshape Unsqueeze";
/// From a score's place to its query. PyTorch's floor division subtracts 1 from a negative quotient.
const DIVIDES: &str = "Cast Div Floor Identity Sub";

pub fn repair(patch: &Patch, _: &Context) -> Option<()> {
    let gather = Some(patch.node).filter(|node| node.is("Gather") && node.int("axis", 0) == Some(0))?;
    let [table, rows] = gather.inputs[..] else { return None };
    patch.producer(patch.behind(table, "Cast")).filter(|node| node.is_among("Reshape Flatten"))?;
    let flatten = patch.operands::<2>(patch.behind(rows, "Cast"), "Reshape");
    let [first, second] =
        patch.operands(patch.behind(flatten.map_or(rows, |[sum, _]| sum), "Cast"), "Add")?;
    let is_mistaken = |&[queries, offsets]: &[Id; 2]| {
        let best = patch.made_by(patch.behind(queries, DIVIDES), "TopK");
        let count =
            best.filter(|node| matches!(node.int("axis", -1), Some(1 | -1))).and_then(|node| node.input(1));
        count
            .into_iter()
            .flat_map(|count| limits(patch, count, 6))
            .any(|kept| steps_by(patch, offsets, kept).is_some())
    };
    let [queries, _] = [[first, second], [second, first]].into_iter().find(is_mistaken)?;

    let [boxes, pictures] = [table, queries].map(|value| patch.size_along(value, 0));
    let numbers = patch.op("Range", &[patch.scalar(0i64), pictures, patch.scalar(1i64)]);
    let starts = patch.op("Mul", &[numbers, patch.op("Div", &[boxes, pictures])]);
    let starts = patch.op("Reshape", &[starts, patch.list(&[-1, 1])]);
    let rows = patch.op("Add", &[patch.cast(queries, DType::I64), starts]);
    let rows = flatten.map_or(rows, |[_, sizes]| patch.op("Reshape", &[rows, sizes]));
    patch.finish(Node { inputs: vec![table, rows], ..gather.clone() })
}

/// What may be `max_per_img`, from TopK's count. Exports for ORT take the smaller of it and the number of scores.
fn limits(graph: &Graph, count: Id, depth: usize) -> Vec<i64> {
    let sources = match graph.producer(count).filter(|_| depth > 0) {
        Some(node) if node.is_among("Cast Identity Reshape Unsqueeze") => node.inputs.get(..1),
        Some(node) if node.is("Min") => node.inputs.get(..2),
        Some(node) if node.is("Where") => node.inputs.get(1..3),
        _ => return Vec::from_iter(graph.int(count)),
    };
    sources.into_iter().flatten().flat_map(|&source| limits(graph, source, depth - 1)).collect()
}

/// Whether the value is each picture's number times `stride`. With a fixed batch, it may be folded into a constant.
fn steps_by(graph: &Graph, value: Id, stride: i64) -> Option<()> {
    if let Some(tensor) = graph.constant(value).filter(|tensor| tensor.dtype() == Some(DType::I64)) {
        let [(2..), width @ (1..)] = tensor.shape()? else { return None };
        let is_start =
            |(row, picture): (&[i64], i64)| row.iter().all(|&own| Some(own) == picture.checked_mul(stride));
        return tensor.to_host()?.values::<i64>().chunks(width).zip(0..).all(is_start).then_some(());
    }
    let [first, second] = graph.operands(graph.behind(value, KEEPS_VALUES), "Mul")?;
    let is_numbering = |value: Id| match graph.operands(graph.behind(value, KEEPS_VALUES), "Range") {
        Some([start, _, step]) => (graph.int(start), graph.int(step)) == (Some(0), Some(1)),
        None => {
            graph.ints(value).is_some_and(|numbers| numbers.into_iter().zip(0..).all(|(own, at)| own == at))
        }
    };
    let fits = |[numbers, factor]: [Id; 2]| is_numbering(numbers) && graph.int(factor) == Some(stride);
    [[first, second], [second, first]].into_iter().any(fits).then_some(())
}
