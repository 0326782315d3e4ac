//! Some of ORT's CPU kernels trust the sizes and indices that they are given as inputs.

use super::check::Check;
use crate::graph::{Id, Node};
use crate::tensor::DType;

struct Weakness {
    op: &'static str,
    /// The input that the guard multiplies.
    carrier: usize,
    /// What the error says.
    fault: &'static str,
    /// A value that is true if the kernel must not run: a scalar, or of the carrier's shape.
    is_fatal: fn(&Check, &Node) -> Id,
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

pub fn guard(check: &Check, node: &mut Node, release: u32) -> Option<()> {
    let &Weakness { carrier, fault, is_fatal, mended, .. } =
        WEAKNESSES.iter().find(|weakness| node.is(weakness.op))?;
    let given = check.node.input(carrier).filter(|_| !node.is("GatherND") || batch_axes(node) > 0)?;
    // Only STFT also takes i32.
    let dtype = if node.is("STFT") { check[given].dtype? } else { DType::I64 };
    mended
        .is_none_or(|mended| release < mended)
        .then(|| check.stop_if(is_fatal(check, node), fault, node, carrier, dtype))
}

fn list(node: &Node, name: &str) -> Option<Vec<i64>> {
    Some(node.ints(name)).filter(|values| !values.is_empty())
}

/// Both ends' together, for each axis.
fn padding(node: &Node) -> Option<Vec<i64>> {
    let pads = list(node, "pads")?;
    let (before, after) = pads.split_at(pads.len() / 2);
    Some(before.iter().zip(after).map(|(before, after)| before.saturating_add(*after)).collect())
}

fn batch_axes(node: &Node) -> i64 {
    node.int("batch_dims", 0).unwrap_or(0).min(MOST_AXES)
}

fn has_empty_frame(check: &Check, node: &Node) -> Id {
    let window = node.input(2).map(|window| check.op("Size", &[window]));
    let length = node.input(3).map(|length| check.cast(length, DType::I64));
    check.any(window.into_iter().chain(length).map(|size| check.is_outside(size, 1, i64::MAX)))
}

/// The input must have one column for each place that a block takes in the image.
fn has_misfit_blocks(check: &Check, node: &Node) -> Id {
    let (image, block) = (node.inputs[1], node.inputs[2]);
    let [dilations, strides] =
        ["dilations", "strides"].map(|name| check.list(&list(node, name).unwrap_or(vec![1])));
    let (one, padding) = (check.scalar(1i64), check.list(&padding(node).unwrap_or(vec![0])));
    let reach = check.op("Mul", &[check.op("Sub", &[block, one]), dilations]);
    let starts = check.op("Sub", &[check.op("Add", &[image, padding]), reach]);
    let places = check.op("Add", &[check.op("Div", &[check.op("Sub", &[starts, one]), strides]), one]);
    let misfits = [
        check.differs(check.reduce("ReduceProd", places), check.size_along(node.inputs[0], 2)),
        check.differs(check.op("Size", &[image]), check.op("Size", &[block])),
    ];
    let sizes = [block, check.reduce("ReduceProd", block), starts];
    check.any(misfits.into_iter().chain(sizes.map(|sizes| check.is_outside(sizes, 1, LARGEST_SIZE))))
}

fn has_misfit_batch(check: &Check, node: &Node) -> Id {
    let axes = check.list(&(0..batch_axes(node)).collect::<Vec<_>>());
    let shapes = [0, 1].map(|at| check.op("Shape", &node.inputs[at..=at]));
    let [own, other] = shapes.map(|shape| check.op("Gather", &[shape, axes]));
    let is_short = check.is_outside(check.op("Size", &shapes[1..]), batch_axes(node) + 1, i64::MAX);
    // An empty input has a guard of its own.
    let has_data = check.is_outside(check.op("Size", &node.inputs[..1]), 0, 0);
    check.op("And", &[check.any([check.differs(own, other), is_short]), has_data])
}

fn has_wild_index(check: &Check, node: &Node) -> Id {
    let output_shape = node.input(2).unwrap_or_else(|| {
        let kernel = node.ints("kernel_shape");
        let strides = list(node, "strides").unwrap_or(vec![1; kernel.len()]);
        let axes = kernel.iter().zip(&strides).zip(padding(node).unwrap_or(vec![0; kernel.len()]));
        let extra =
            axes.map(|((kernel, stride), padding)| kernel.saturating_sub(*stride).saturating_sub(padding));
        let spread = check
            .op("Mul", &[check.op("Shape", &node.inputs[..1]), check.list(&[&[1, 1], &*strides].concat())]);
        check.op("Add", &[spread, check.list(&Vec::from_iter([0, 0].into_iter().chain(extra)))])
    });
    let is_past_start = check.op("Less", &[check.scalar(-1i64), node.inputs[1]]);
    let is_before_end = check.op("Less", &[node.inputs[1], check.reduce("ReduceProd", output_shape)]);
    check.op("Not", &[check.op("And", &[is_past_start, is_before_end])])
}

fn has_least_diagonal(check: &Check, node: &Node) -> Id {
    check.equals(node.inputs[1], i64::MIN)
}
