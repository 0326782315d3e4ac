//! Arithmetic between two broadcast operands, such as each box's distance to each pixel.

use super::Context;
use super::transposes::{order_of, reordering};
use crate::graph::{Id, Node, Patch};

/// ORT broadcasts one run of the last axis at a time, and a run this short costs more to start than to do.
const SHORT_RUN: i64 = 4;

/// Moves a Transpose from the large result to its small operands, if that puts a longer axis last.
pub fn transpose_operands(patch: &Patch, _: &Context) -> Option<()> {
    let (order, result) = (order_of(patch.node)?, patch.node.input(0)?);
    let node = patch.sole_source(result).filter(|node| node.is_among("Add Sub Mul Div"))?;
    let rank = patch[result].rank().filter(|&rank| rank == order.len() && patch.opset() >= 8)?;
    let is_short = |axis: usize| patch[result].size(axis).is_some_and(|size| size <= SHORT_RUN);
    (is_short(rank - 1) && !is_short(order[rank - 1] as usize)).then_some(())?;
    let transposed = |&operand: &Id| {
        let lacking = rank.checked_sub(patch[operand].rank()?)?;
        let repeats = |axis: usize| axis < lacking || patch[operand].size(axis - lacking) == Some(1);
        (0..rank).find(|&axis| repeats(axis) && !is_short(axis))?;
        // Expand adds the axes in every opset's way.
        let whole =
            if lacking > 0 { patch.op("Expand", &[operand, patch.list(&vec![1; rank])]) } else { operand };
        Some(patch.add(reordering(whole, &order)))
    };
    let operands: Vec<_> = node.inputs.iter().map(transposed).collect::<Option<_>>()?;
    patch.finish(Node::standard(&node.op, &operands))
}
