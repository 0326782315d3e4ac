//! Reads the small integers that exporters write for axes and sizes, and works out their sums.

use super::Editor;
use super::convolutions::CONV;
use crate::graph::onnx::Node;
use crate::ops::Attributes;
use crate::tensor::DType;

/// The channels that a 2-D convolution with a constant weight gives.
pub fn output_channels(editor: &Editor, value: &str) -> Option<i64> {
    let node = editor.producer(value).filter(|node| node.is("Conv") || node.is_ours(CONV))?;
    let &[channels, _, _, _] = &editor.constant_tensor(node.input.get(1)?)?.dims[..] else { return None };
    Some(channels)
}

/// The value of a one-element integer tensor, if it is the same in every run.
pub fn evaluate(editor: &Editor, value: &str) -> Option<i64> {
    /// Deep enough for PyTorch's `chunk`. A malformed graph may have a cycle.
    const DEPTH: usize = 8;
    evaluate_within(editor, value, DEPTH)
}

fn evaluate_within(editor: &Editor, value: &str, depth: usize) -> Option<i64> {
    if let Some(&[number]) = constant_ints(editor, value).as_deref() {
        return Some(number);
    }
    let node = editor.producer(value).filter(|node| node.is_standard())?;
    let input = |at: usize| evaluate_within(editor, node.input.get(at)?, depth.checked_sub(1)?);
    match node.op_type() {
        "Add" => input(0)?.checked_add(input(1)?),
        "Sub" => input(0)?.checked_sub(input(1)?),
        "Mul" => input(0)?.checked_mul(input(1)?),
        "Div" => input(0)?.checked_div(input(1)?),
        "Unsqueeze" => input(0),
        "Gather" if input(1)? == 1 => {
            let shape = editor
                .producer(&node.input[0])
                .filter(|node| node.is("Shape") && node.attribute.is_empty())?;
            output_channels(editor, shape.input.first()?)
        }
        _ => None,
    }
}

pub fn int_attribute(node: &Node, name: &str, default: i64) -> Option<i64> {
    Attributes(&|name| node.get(name)).int(name, Some(default)).ok()
}

pub fn is_scalar(editor: &Editor, value: &str) -> bool {
    editor.constant_tensor(value).is_some_and(|tensor| tensor.dims.is_empty())
}

/// A constant of any type that has one element, and at most one axis.
pub fn single_number(editor: &Editor, value: &str) -> Option<f64> {
    matches!(editor.constant_tensor(value)?.dims[..], [] | [1]).then_some(())?;
    editor.constant(value)?.to_f64().pop()
}

/// A constant integer scalar, or a vector short enough to be a shape or the sizes of a Split.
pub fn constant_ints(editor: &Editor, value: &str) -> Option<Vec<i64>> {
    let tensor = editor.constant_tensor(value)?;
    (tensor.data_type() == DType::I64 as i32 && matches!(tensor.dims[..], [] | [..=64])).then_some(())?;
    Some(editor.constant(value)?.values().to_vec())
}

/// A list that is an attribute in early opsets, and the input `at` in later ones.
pub fn listed_ints(editor: &Editor, node: &Node, name: &str, at: usize) -> Option<Vec<i64>> {
    match node.input.get(at) {
        Some(input) => constant_ints(editor, input),
        None => Attributes(&|name| node.get(name)).ints(name).ok()?,
    }
}
