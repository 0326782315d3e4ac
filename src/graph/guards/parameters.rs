//! Some of ORT's CPU kernels trust the sizes and indices that they are given as inputs.

use super::Risk;
use super::builder::Guard;
use crate::graph::onnx::Node;
use crate::graph::types::Scope;
use crate::ops::{Attribute, Attributes};
use crate::tensor::DType;

struct Weakness {
    op: &'static str,
    /// The input that the guard multiplies.
    carrier: usize,
    /// What the error says.
    fault: &'static str,
    /// A value that is true if the kernel must not run: a scalar, or of the carrier's shape.
    is_fatal: fn(&mut Guard, &Node) -> String,
    /// The first release that is known to do without a guard.
    mended: Option<u32>,
}

const WEAKNESSES: &[Weakness] = &[
    Weakness { op: "STFT", carrier: 1, fault: "an empty frame", is_fatal: has_empty_frame, mended: None },
    Weakness {
        op: "Col2Im",
        carrier: 2,
        fault: "blocks that do not fit",
        is_fatal: has_misfit_blocks,
        mended: Some(32),
    },
    Weakness {
        op: "GatherND",
        carrier: 1,
        fault: "batch axes that differ",
        is_fatal: has_misfit_batch,
        mended: Some(32),
    },
    Weakness {
        op: "MaxUnpool",
        carrier: 1,
        fault: "an index out of range",
        is_fatal: has_wild_index,
        mended: Some(32),
    },
    Weakness {
        op: "Trilu",
        carrier: 1,
        fault: "a diagonal of -2^63",
        is_fatal: has_least_diagonal,
        mended: Some(32),
    },
];

/// Keeps the guards' own arithmetic from overflowing.
const LARGEST_SIZE: i64 = i32::MAX as i64;
const MOST_AXES: i64 = 64;

fn weakness(node: &Node) -> Option<&'static Weakness> {
    let found =
        WEAKNESSES.iter().find(|weakness| node.is(weakness.op) && input(node, weakness.carrier).is_some());
    found.filter(|_| !node.is("GatherND") || batch_axes(node) > 0)
}

pub fn risk(node: &Node, scope: &Scope, release: u32) -> Option<Risk> {
    let weakness = weakness(node).filter(|weakness| weakness.mended.is_none_or(|mended| release < mended))?;
    // Only STFT also takes i32.
    let dtype = if node.is("STFT") { scope.input(node, weakness.carrier).dtype } else { Some(DType::I64) };
    Some(Risk { dtype, is_safe: false })
}

pub fn guard(guard: &mut Guard, node: &mut Node, dtype: DType) {
    let Some(&Weakness { carrier, fault, is_fatal, .. }) = weakness(node) else { return };
    let is_fatal = is_fatal(guard, node);
    guard.stop_if(&is_fatal, fault, node, carrier, dtype);
}

fn input(node: &Node, index: usize) -> Option<&str> {
    node.input.get(index).map(String::as_str).filter(|name| !name.is_empty())
}

fn list(node: &Node, name: &str) -> Option<Vec<i64>> {
    match node.get(name) {
        Some(Attribute::Ints(values)) if !values.is_empty() => Some(values),
        _ => None,
    }
}

/// Both ends' together, for each axis.
fn padding(node: &Node) -> Option<Vec<i64>> {
    let pads = list(node, "pads")?;
    let (before, after) = pads.split_at(pads.len() / 2);
    Some(before.iter().zip(after).map(|(before, after)| before.saturating_add(*after)).collect())
}

fn batch_axes(node: &Node) -> i64 {
    Attributes(&|name| node.get(name)).int("batch_dims", None).unwrap_or(0).min(MOST_AXES)
}

fn has_empty_frame(guard: &mut Guard, node: &Node) -> String {
    let window = input(node, 2).map(|window| guard.add("Size", &[window]));
    let length = input(node, 3).map(|length| guard.cast(length, DType::I64));
    let faults: Vec<_> =
        window.iter().chain(&length).map(|size| guard.is_outside(size, 1, i64::MAX)).collect();
    guard.any(&faults)
}

/// The input must have one column for each place that a block takes in the image.
fn has_misfit_blocks(guard: &mut Guard, node: &Node) -> String {
    let (image, block) = (&node.input[1], &node.input[2]);
    let [dilations, strides] =
        ["dilations", "strides"].map(|name| guard.list(&list(node, name).unwrap_or(vec![1])));
    let (one, padding) = (guard.constant(&[], 1), guard.list(&padding(node).unwrap_or(vec![0])));
    let gaps = guard.add("Sub", &[block, &one]);
    let reach = guard.add("Mul", &[&gaps, &dilations]);
    let padded = guard.add("Add", &[image, &padding]);
    let starts = guard.add("Sub", &[&padded, &reach]);
    let last = guard.add("Sub", &[&starts, &one]);
    let steps = guard.add("Div", &[&last, &strides]);
    let places = guard.add("Add", &[&steps, &one]);
    let (places, area) = (guard.product(&places), guard.product(block));
    let (shape, last_axis) = (guard.add("Shape", &[&node.input[0]]), guard.constant(&[], 2));
    let columns = guard.add("Gather", &[&shape, &last_axis]);
    let ranks = [image, block].map(|sizes| guard.add("Size", &[sizes]));
    let mut faults = vec![guard.differs(&places, &columns), guard.differs(&ranks[0], &ranks[1])];
    faults.extend([block, &area, &starts].map(|sizes| guard.is_outside(sizes, 1, LARGEST_SIZE)));
    guard.any(&faults)
}

fn has_misfit_batch(guard: &mut Guard, node: &Node) -> String {
    let axes = guard.list(&(0..batch_axes(node)).collect::<Vec<_>>());
    let shapes = [0, 1].map(|index| guard.add("Shape", &[&node.input[index]]));
    let batches = shapes.each_ref().map(|shape| guard.add("Gather", &[shape, &axes]));
    let rank = guard.add("Size", &[&shapes[1]]);
    let faults =
        [guard.differs(&batches[0], &batches[1]), guard.is_outside(&rank, batch_axes(node) + 1, i64::MAX)];
    let (is_misfit, size) = (guard.any(&faults), guard.add("Size", &[&node.input[0]]));
    // An empty input has a guard of its own.
    let has_data = guard.is_outside(&size, 0, 0);
    guard.add("And", &[&is_misfit, &has_data])
}

fn has_wild_index(guard: &mut Guard, node: &Node) -> String {
    let output_shape = input(node, 2).map(str::to_owned).unwrap_or_else(|| {
        let kernel = list(node, "kernel_shape").unwrap_or_default();
        let strides = list(node, "strides").unwrap_or(vec![1; kernel.len()]);
        let padding = padding(node).unwrap_or(vec![0; kernel.len()]);
        let axes = kernel.iter().zip(&strides).zip(padding);
        let extra: Vec<_> =
            axes.map(|((kernel, stride), padding)| (kernel - stride).saturating_sub(padding)).collect();
        let (strides, extra) =
            (guard.list(&[&[1, 1], &*strides].concat()), guard.list(&[&[0, 0], &*extra].concat()));
        let shape = guard.add("Shape", &[&node.input[0]]);
        let spread = guard.add("Mul", &[&shape, &strides]);
        guard.add("Add", &[&spread, &extra])
    });
    let (count, before_first) = (guard.product(&output_shape), guard.constant(&[], -1));
    let bounds =
        [guard.add("Less", &[&before_first, &node.input[1]]), guard.add("Less", &[&node.input[1], &count])];
    let is_inside = guard.add("And", &[&bounds[0], &bounds[1]]);
    guard.add("Not", &[&is_inside])
}

fn has_least_diagonal(guard: &mut Guard, node: &Node) -> String {
    guard.equals(&node.input[1], i64::MIN)
}
