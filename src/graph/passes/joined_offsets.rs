//! DCNv2 gets its offsets and mask from one convolution, whose channels are then split, joined and squashed.
//! Our kernel can read that convolution's output as it is.

use std::ops::Range;

use super::Editor;
use super::folding::fusible;
use super::integers::{evaluate, int_attribute, listed_ints, output_channels};

pub fn join(editor: &mut Editor, index: usize) -> Option<()> {
    let (mut node, _) =
        fusible(editor.node(index).filter(|node| node.is_ours("MMCVModulatedDeformConv2d"))?)?;
    let sigmoid = editor.producer(&node.input[2]).filter(|node| node.is("Sigmoid"))?;
    let (source, offsets) = joined_channels(editor, &node.input[1])?;
    let (mask_source, logits) = channels(editor, sigmoid.input.first()?)?;
    let total = output_channels(editor, source).filter(|total| total % 3 == 0)?;
    (mask_source == source && offsets == (0..total / 3 * 2) && logits == (offsets.end..total))
        .then_some(())?;
    node.input[1..3].fill(source.to_owned());
    editor.put(index, node.with_text("mask", "logits"));
    Some(())
}

/// As [`channels`], also through a Concat of neighbouring ranges.
fn joined_channels<'a>(editor: &'a Editor, value: &str) -> Option<(&'a str, Range<i64>)> {
    let Some(concat) = editor.producer(value).filter(|node| node.is("Concat")) else {
        return channels(editor, value);
    };
    let [first, second] = &concat.input[..] else { return None };
    let ((source, first), (other, second)) = (channels(editor, first)?, channels(editor, second)?);
    (int_attribute(concat, "axis", 0)? == 1 && source == other && first.end == second.start)
        .then_some((source, first.start..second.end))
}

/// The convolution output that a value is cut from by Slice or Split, and which of its channels it holds.
fn channels<'a>(editor: &'a Editor, value: &str) -> Option<(&'a str, Range<i64>)> {
    let node = editor.producer(value)?;
    let source = node.input.first()?;
    let total = output_channels(editor, source)?;
    let range = if node.is("Slice") {
        let input = |at: usize| evaluate(editor, node.input.get(at)?);
        (input(3)? == 1 && (node.input.len() == 4 || input(4)? == 1))
            .then_some(input(1)?..input(2)?.min(total))?
    } else {
        (node.is("Split") && int_attribute(node, "axis", 0)? == 1).then_some(())?;
        let is_even = node.input.len() == 1 && node.get("split").is_none();
        let even = is_even.then(|| vec![total / node.output.len() as i64; node.output.len()]);
        let sizes = listed_ints(editor, node, "split", 1).or(even)?;
        let position = node.output.iter().position(|output| output == value)?;
        let sum =
            |count: usize| sizes.get(..count)?.iter().try_fold(0i64, |sum, &size| sum.checked_add(size));
        sum(position)?..sum(position + 1)?
    };
    (0 <= range.start && range.start < range.end).then_some((source, range))
}
