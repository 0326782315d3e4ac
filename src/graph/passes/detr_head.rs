//! Repairs mmdeploy's DETR head.
//!
//! It picks each picture's best boxes from all pictures' boxes, laid end to end, at `query + picture * max_per_img`.
//! But a picture has `num_queries` boxes, so every picture after the first gets another's.

use super::Editor;
use super::integers::{constant_ints, evaluate, int_attribute};
use crate::graph::fragment::Fragment;
use crate::graph::onnx::Node;
use crate::tensor::DType;

const KEEPS_VALUES: &[&str] = &["Cast", "Expand", "Flatten", "Identity", "Reshape", "Unsqueeze"];
/// From a score's place to its query. PyTorch's floor division subtracts 1 from a negative quotient.
const DIVIDES: &[&str] = &["Cast", "Div", "Floor", "Identity", "Sub"];

pub fn repair(editor: &mut Editor, index: usize) -> Option<()> {
    let gather =
        editor.node(index).filter(|node| node.is("Gather") && int_attribute(node, "axis", 0) == Some(0))?;
    let [table, rows] = &gather.input[..] else { return None };
    made_by(editor, table, "Reshape", &["Cast"]).or(made_by(editor, table, "Flatten", &["Cast"]))?;
    let flatten = made_by(editor, rows, "Reshape", &["Cast"]);
    let sum = made_by(editor, flatten.map_or(Some(rows), |node| node.input.first())?, "Add", &["Cast"])?;
    let [first, second] = &sum.input[..] else { return None };
    let is_mistaken = |&[queries, offsets]: &[&String; 2]| {
        let best = made_by(editor, queries, "TopK", DIVIDES)
            .filter(|node| matches!(int_attribute(node, "axis", -1), Some(1 | -1)));
        let kept = best.and_then(|best| most_kept(editor, best.input.get(1)?, 6));
        kept.is_some_and(|kept| steps_by(editor, offsets, kept).is_some())
    };
    let [queries, _] = [[first, second], [second, first]].into_iter().find(is_mistaken)?;

    let mut fragment = Fragment::replacing(gather);
    let [boxes, pictures] = [table, queries].map(|value| fragment.size_along(value, 0));
    let stride = fragment.add("Div", &[&boxes, &pictures]);
    let [zero, one] = [0i64, 1].map(|number| fragment.constant(&[], &[number]));
    let pictures = fragment.add("Range", &[&zero, &pictures, &one]);
    let starts = fragment.add("Mul", &[&pictures, &stride]);
    let starts = fragment.reshape(&starts, &[-1, 1]);
    let queries = fragment.push(Node::of("", "Cast", &[queries], &[]).with_int("to", DType::I64 as i64));
    let mut rows = fragment.add("Add", &[&queries, &starts]);
    if let Some(flatten) = flatten {
        rows = fragment.add("Reshape", &[&rows, flatten.input.get(1)?]);
    }
    editor.replace(index, fragment.ending_in(Node { input: vec![table.clone(), rows], ..gather.clone() }));
    Some(())
}

/// The node of type `op` that a value comes from, through any of `passed`.
fn made_by<'a>(editor: &'a Editor, value: &str, op: &str, passed: &[&str]) -> Option<&'a Node> {
    // Bounded, since a malformed graph may have a cycle.
    let chain = std::iter::successors(editor.producer(value), |node| editor.producer(node.input.first()?));
    chain.take(16).find(|node| !passed.iter().any(|op| node.is(op))).filter(|node| node.is(op))
}

/// `max_per_img`, from TopK's count. Exports for ORT take the smaller of it and the number of scores.
fn most_kept(editor: &Editor, count: &str, depth: usize) -> Option<i64> {
    evaluate(editor, count).or_else(|| {
        let (node, depth) =
            (editor.producer(count).filter(|node| node.is_standard())?, depth.checked_sub(1)?);
        let sources = match node.op_type() {
            "Cast" | "Identity" | "Reshape" | "Unsqueeze" => node.input.get(..1)?,
            "Min" => node.input.get(..2)?,
            "Where" => node.input.get(1..3)?,
            _ => return None,
        };
        sources.iter().filter_map(|source| most_kept(editor, source, depth)).min()
    })
}

/// Whether the value is each picture's number times `stride`. With a fixed batch, it may be folded into a constant.
fn steps_by(editor: &Editor, value: &str, stride: i64) -> Option<()> {
    if let Some(tensor) =
        editor.constant_tensor(value).filter(|tensor| tensor.data_type() == DType::I64 as i32)
    {
        let &[2..=i64::MAX, width] = &tensor.dims[..] else { return None };
        let (offsets, width) =
            (editor.constant(value)?, usize::try_from(width).ok().filter(|&width| width > 0)?);
        let is_start =
            |(row, picture): (&[i64], i64)| row.iter().all(|&own| Some(own) == picture.checked_mul(stride));
        return offsets.values::<i64>().chunks(width).zip(0..).all(is_start).then_some(());
    }
    let [first, second] = &made_by(editor, value, "Mul", KEEPS_VALUES)?.input[..] else { return None };
    let is_numbering = |value: &str| {
        let range = made_by(editor, value, "Range", KEEPS_VALUES).map(|range| &range.input[..]);
        let is_counted = |numbers: Vec<i64>| numbers.into_iter().zip(0..).all(|(own, place)| own == place);
        matches!(range, Some([start, _, step]) if evaluate(editor, start) == Some(0) && evaluate(editor, step) == Some(1))
            || constant_ints(editor, value).is_some_and(is_counted)
    };
    let fits =
        |[numbers, factor]: [&String; 2]| is_numbering(numbers) && evaluate(editor, factor) == Some(stride);
    [[first, second], [second, first]].into_iter().any(fits).then_some(())
}
