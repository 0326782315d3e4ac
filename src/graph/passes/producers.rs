//! Steps backwards through a pattern, from a value to the standard node that gives it.

use super::Editor;
use super::integers::listed_ints;
use crate::graph::onnx::Node;

/// The node has at least one input.
pub fn made_by<'a>(editor: &'a Editor, value: &str, op: &str) -> Option<&'a Node> {
    editor.producer(value).filter(|node| node.is(op) && !node.input.is_empty())
}

pub fn before<'a>(editor: &'a Editor, value: &str, op: &str) -> Option<&'a str> {
    Some(&made_by(editor, value, op)?.input[0])
}

pub fn before_transpose<'a>(editor: &'a Editor, value: &str, order: &[i64]) -> Option<&'a str> {
    let node = made_by(editor, value, "Transpose")?;
    (listed_ints(editor, node, "perm", 1)? == order).then_some(&node.input[0])
}
