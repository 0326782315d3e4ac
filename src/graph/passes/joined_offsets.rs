//! DCNv2 gets its offsets and mask from one convolution, whose channels are then split, joined and squashed.
//! Our kernel can read that convolution's output as it is.

use std::ops::Range;

use super::Context;
use super::folding::{DEFORM_V2, fusible};
use crate::graph::{Graph, Id, Patch};

pub fn join(patch: &Patch, _: &Context) -> Option<()> {
    let (mut node, _) = fusible(Some(patch.node).filter(|node| node.is_ours(DEFORM_V2))?)?;
    let source = common_source(patch, node.inputs[1], node.inputs[2]);
    node.inputs[1..3]
        .fill(patch.expect(source, "they are not the first two thirds and the last of one map")?);
    patch.finish(node.with("mask", "logits"))
}

fn common_source(graph: &Graph, offsets: Id, mask: Id) -> Option<Id> {
    let (source, offsets) = joined_channels(graph, offsets)?;
    let (mask_source, logits) = channels(graph, graph.before(mask, "Sigmoid")?)?;
    let total = graph[source].size(1).filter(|total| total % 3 == 0)?;
    (mask_source == source && offsets == (0..total / 3 * 2) && logits == (offsets.end..total))
        .then_some(source)
}

/// As [`channels`], also through a Concat of neighbouring ranges.
fn joined_channels(graph: &Graph, value: Id) -> Option<(Id, Range<i64>)> {
    let Some(concat) = graph.made_by(value, "Concat") else { return channels(graph, value) };
    let [first, second] = graph.operands(value, "Concat")?.map(|part| channels(graph, part));
    let ((source, first), (other, second)) = (first?, second?);
    (concat.int("axis", 0)? == 1 && source == other && first.end == second.start)
        .then_some((source, first.start..second.end))
}

/// The map that a value is cut from by Slice or Split, and which of its channels it holds.
fn channels(graph: &Graph, value: Id) -> Option<(Id, Range<i64>)> {
    let node = graph.producer(value)?;
    let (source, count) = (node.input(0)?, graph[value].size(1)?);
    let number = |at| graph.int(node.input(at)?);
    let start = if node.is("Slice") {
        number(1).filter(|_| number(3) == Some(1) && (node.inputs.len() == 4 || number(4) == Some(1)))?
    } else {
        let mut earlier = node.outputs.iter().take_while(|&&output| output != value);
        (node.is("Split") && node.int("axis", 0)? == 1).then_some(())?;
        earlier.try_fold(0i64, |sum, &part| sum.checked_add(graph[part].size(1)?))?
    };
    (start >= 0 && count > 0 && graph[source].rank() == Some(4))
        .then_some((source, start..start.checked_add(count)?))
}
