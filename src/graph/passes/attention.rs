//! `Softmax(Q K + mask) V` as one op, which reads the heads where the linear layers wrote them.

use super::Context;
use super::adoptions::require_adoptable;
use super::convolutions::require_wide_vectors;
use super::transposes::{reordering, through};
use crate::graph::queries::LONGEST_CHAIN;
use crate::graph::{Graph, Id, Node, Patch};

/// Between [batch, heads, tokens, depth] and [batch, tokens, heads, depth].
const SWAP_HEADS: [i64; 4] = [0, 2, 1, 3];

pub fn fuse(patch: &Patch, context: &Context) -> Option<()> {
    let [weights, value] = patch.node.inputs[..].try_into().ok().filter(|_| patch.node.is("MatMul"))?;
    let softmax = patch.sole_source(weights).filter(|node| node.is("Softmax"))?;
    let Scores { query, key, scale, masks } = Scores::of(patch, softmax.input(0)?)?;
    require_adoptable(patch, context, query)?;
    require_wide_vectors(patch, context)?;
    let rank = patch.expect(
        common_rank(patch, [query, key, value]),
        "its operands are not certain to share a batch and heads",
    )?;
    let axis = softmax.int("axis", if patch.opset() < 13 { 1 } else { -1 })?;
    let heads = if rank == 4 { patch[query].size(1).filter(|&heads| heads > 0)? } else { 1 };
    (axis == -1 || axis == rank as i64 - 1).then_some(())?;

    let orders: [&[i64]; 3] = if rank == 4 {
        [&SWAP_HEADS, &[0, 3, 1, 2], &SWAP_HEADS]
    } else {
        [&[0, 1, 2], &[0, 2, 1], &[0, 1, 2]]
    };
    let [query, key, value] =
        [(query, 0), (key, 1), (value, 2)].map(|(own, at)| Operand::of(patch, own, orders[at], at < 2));
    let (operands, mut slices) = ([query?, key?, value?], Vec::new());
    let mut inputs: Vec<_> = operands.iter().map(|own| own.tokens).collect();
    operands.iter().for_each(|own| slices.extend(own.channels));
    for mask in masks {
        inputs.push(patch.expect(mask.for_op(patch, rank), "its mask may be larger than its scores")?);
    }
    let scale = operands.iter().fold(scale, |scale, own| scale * own.scale) as f32;
    let fused = Node::ours("MultiHeadAttention", &inputs)
        .with("heads", heads)
        .with("scale", scale)
        .with("slices", slices);
    let fused = fused.accepted().filter(|_| scale.is_normal() && scale > 0.0)?;
    if rank == 3 {
        return patch.finish(fused);
    }
    let fused = patch.add(Node { name: patch.node.name.clone(), ..fused });
    let by_head = patch.op("Reshape", &[fused, patch.list(&[0, 0, heads, operands[2].channels[1] / heads])]);
    patch.push(Node { outputs: patch.node.outputs.clone(), ..reordering(by_head, &SWAP_HEADS) });
    Some(())
}

/// 3 or 4, if the axes before the last two are the same for all.
fn common_rank(graph: &Graph, operands: [Id; 3]) -> Option<usize> {
    let [query, key, value] =
        operands.map(|own| graph[own].shape.as_ref()?.split_last_chunk::<2>().map(|own| own.0));
    Some(query?.len() + 2).filter(|rank| (3..=4).contains(rank) && query == key && key == value)
}

/// `x` and a number, if the value is their product.
fn before_scaling(graph: &Graph, value: Id) -> Option<(Id, f64)> {
    let node = graph.sole_source(value).filter(|node| node.is_among("Mul Div"))?;
    let [left, right] = node.inputs[..] else { return None };
    match (graph.real(left), graph.real(right)) {
        (_, Some(number)) => Some((left, if node.is("Div") { 1.0 / number } else { number })),
        (number, _) => Some((right, number.filter(|_| node.is("Mul"))?)),
    }
}

struct Scores {
    query: Id,
    /// With the tokens last.
    key: Id,
    scale: f64,
    masks: Vec<Mask>,
}

struct Mask {
    value: Id,
    /// What it is added to. With five axes, the first two are the batch, cut into images and their windows.
    scores: Id,
}

impl Scores {
    fn of(graph: &Graph, value: Id) -> Option<Self> {
        Self::after_masks(graph, value, 2)
    }

    fn after_masks(graph: &Graph, value: Id, most_masks: usize) -> Option<Self> {
        let (product, scale) = before_scaling(graph, value).unwrap_or((value, 1.0));
        let node = graph.sole_source(product)?;
        if let (true, &[query, key]) = (node.is("MatMul"), &node.inputs[..]) {
            return Some(Self { query, key, scale, masks: Vec::new() });
        }
        let is_windowed = node.is("Reshape");
        let sum = if is_windowed { graph.sole_source(node.input(0)?)? } else { node };
        let [first, second] = sum.inputs[..].try_into().ok().filter(|_| sum.is("Add") && scale == 1.0)?;
        [[first, second], [second, first]].into_iter().find_map(|[scores, mask]| {
            let plain = if is_windowed { before_windows(graph, scores, product)? } else { scores };
            let mut found = Self::after_masks(graph, plain, most_masks.checked_sub(1)?)?;
            found.masks.push(Mask { value: mask, scores });
            Some(found)
        })
    }
}

/// The scores that were reshaped to `windows`, which are later reshaped back to `merged`.
fn before_windows(graph: &Graph, windows: Id, merged: Id) -> Option<Id> {
    let plain = graph.sole_source(windows).filter(|node| node.is("Reshape"))?.input(0)?;
    let [_, _, own @ ..] = graph[windows].sizes::<5>()?;
    [plain, merged]
        .iter()
        .all(|&other| graph[other].sizes::<4>().is_some_and(|sizes| sizes[1..] == own))
        .then_some(plain)
}

impl Mask {
    /// With axes that line up with [batch, heads, queries, keys].
    fn for_op(self, patch: &Patch, rank: usize) -> Option<Id> {
        let (own, scores) = (patch[self.value].shape.as_ref()?, patch[self.scores].shape.as_ref()?);
        let mut pairs = own.iter().rev().zip(scores.iter().rev());
        (own.len() <= scores.len() && pairs.all(|(own, scores)| own.size.is_one() || !scores.size.is_one()))
            .then_some(())?;
        match (own.len(), rank) {
            (5, _) => own[0].size.is_one().then(|| patch.along_axis("Squeeze", self.value, 0)),
            (3, 3) => Some(patch.along_axis("Unsqueeze", self.value, 1)),
            _ => Some(self.value),
        }
    }
}

/// A query, key or value as the op reads it.
struct Operand {
    /// [batch, tokens, channels]
    tokens: Id,
    /// The first that is its own, and their number.
    channels: [i64; 2],
    scale: f64,
}

impl Operand {
    /// `order` makes [batch, tokens, heads, depth] of the value, or [batch, tokens, depth].
    fn of(patch: &Patch, mut value: Id, order: &[i64], takes_scale: bool) -> Option<Self> {
        let sizes = order[2..].iter().map(|&axis| patch[value].size(axis as usize).filter(|&size| size > 0));
        let width = sizes.into_iter().try_fold(1i64, |width, size| width.checked_mul(size?))?;
        let (mut order, mut scale) = (order.to_vec(), 1.0);
        for _ in 0..LONGEST_CHAIN {
            if let Some((source, factor)) = before_scaling(patch, value).filter(|_| takes_scale) {
                (value, scale) = (source, scale * factor);
            } else if let Some(earlier) = through(patch, value, &order) {
                (value, order) = earlier;
            }
        }
        let merged = |value, width| patch.op("Reshape", &[value, patch.list(&[0, 0, width])]);
        if let Some((joint, part, parts)) = part_of_joint(patch, value, &order) {
            let tokens = patch
                .shared((joint, "merged heads", 0), || Some(merged(joint, parts.checked_mul(width)?)))?;
            return Some(Self { tokens, channels: [part * width, width], scale });
        }
        let ordered = if order.is_sorted() { value } else { patch.add(reordering(value, &order)) };
        Some(Self {
            tokens: if order.len() == 4 { merged(ordered, width) } else { ordered },
            channels: [0, width],
            scale,
        })
    }
}

/// One linear layer may give [batch, tokens, parts, heads, depth]: that, the part that the value is, and their number.
fn part_of_joint(graph: &Graph, value: Id, order: &[i64]) -> Option<(Id, i64, i64)> {
    let pick = graph.producer(value)?;
    let (stacked, part) = if pick.is("Gather") && pick.int("axis", 0)? == 0 {
        (pick.input(0)?, graph.int(pick.input(1).filter(|&index| graph.is_scalar(index))?)?)
    } else {
        // PyTorch's `unbind`.
        let slab =
            pick.input(0).filter(|_| pick.is("Squeeze") && graph.listed(pick, "axes", 1) == Some(vec![0]))?;
        let split = graph.made_by(slab, "Split").filter(|split| split.int("axis", 0) == Some(0))?;
        let whole =
            split.input(0).filter(|&whole| graph[whole].size(0) == Some(split.outputs.len() as i64))?;
        let is_even = split.outputs.iter().all(|&output| graph[output].size(0) == Some(1));
        (whole, split.outputs.iter().position(|&output| is_even && output == slab)? as i64)
    };
    let joint = graph.before_transpose(stacked, &[2, 0, 3, 1, 4]).filter(|_| order == SWAP_HEADS)?;
    graph[joint].size(2).filter(|&parts| (0..parts).contains(&part)).map(|parts| (joint, part, parts))
}
