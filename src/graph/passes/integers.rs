//! Works out the small integer sums that exporters write for channel counts.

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
    if let Some(constant) = editor.constant(value).filter(|constant| constant.dtype() == DType::I64) {
        return if let &[number] = constant.values() { Some(number) } else { None };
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
