//! Some of ORT's CPU kernels divide by a size of an empty input, or read from it.

use super::check::Check;
use crate::graph::Node;
use crate::tensor::DType::{F16, F32, F64, I32, I64};

/// What, if it is 0, leaves the kernel nothing to do. A detector that finds nothing relies on that.
#[derive(Clone, Copy)]
enum Work {
    /// An empty input is always fatal.
    Unknown,
    /// The first input's first size.
    Batch,
    /// The product of its first two.
    Planes,
    ElementsOf(usize),
    ValueOf(usize),
    /// Any size but that along the node's `axis`, which is the last by default.
    OtherAxes,
}

#[derive(Clone, Copy)]
struct Weakness {
    op: &'static str,
    /// The input that the guard multiplies: a small one, where there is one.
    carrier: usize,
    work: Work,
    /// The first release that is known to do without a guard.
    mended: Option<u32>,
}

const WEAKNESSES: &[Weakness] = &[
    Weakness { op: "ConvTranspose", carrier: 0, work: Work::Batch, mended: None },
    Weakness { op: "InstanceNormalization", carrier: 1, work: Work::Batch, mended: None },
    Weakness { op: "RoiAlign", carrier: 2, work: Work::ElementsOf(2), mended: None },
    Weakness { op: "GRU", carrier: 0, work: Work::Unknown, mended: None },
    Weakness { op: "LSTM", carrier: 0, work: Work::Unknown, mended: None },
    Weakness { op: "Unique", carrier: 0, work: Work::Batch, mended: None },
    Weakness { op: "DFT", carrier: 0, work: Work::Batch, mended: Some(32) },
    Weakness { op: "Einsum", carrier: 0, work: Work::Unknown, mended: Some(32) },
    Weakness { op: "GatherND", carrier: 1, work: Work::ElementsOf(1), mended: Some(32) },
    Weakness { op: "GridSample", carrier: 1, work: Work::Planes, mended: Some(32) },
    Weakness { op: "LpNormalization", carrier: 0, work: Work::OtherAxes, mended: Some(32) },
    Weakness { op: "LRN", carrier: 0, work: Work::Batch, mended: Some(32) },
    Weakness { op: "OneHot", carrier: 0, work: Work::Unknown, mended: Some(32) },
    Weakness { op: "RNN", carrier: 0, work: Work::Unknown, mended: Some(32) },
    Weakness { op: "TopK", carrier: 1, work: Work::ValueOf(1), mended: Some(32) },
];

pub fn guard(check: &Check, node: &mut Node, release: u32) -> Option<()> {
    let &Weakness { mut carrier, work, mended, .. } =
        WEAKNESSES.iter().find(|weakness| node.is(weakness.op))?;
    let is_weak = match node.op.as_str() {
        "GridSample" => node.text("padding_mode", "zeros").is_none_or(|mode| mode != "zeros"),
        "Unique" => node.has("axis"),
        _ => true,
    };
    if node.is("ConvTranspose") && node.input(2).is_some() {
        carrier = 2;
    }
    let dtype =
        check[node.input(carrier)?].dtype.filter(|dtype| matches!(dtype, F16 | F32 | F64 | I32 | I64))?;
    (is_weak && mended.is_none_or(|mended| release < mended)).then_some(())?;

    let along = |axis| check.size_along(node.inputs[0], axis);
    let elements = |at: usize| check.op("Size", &node.inputs[at..=at]);
    let size =
        if let Work::OtherAxes = work { along(node.int("axis", -1).unwrap_or(-1)) } else { elements(0) };
    let operands = 1..if node.is("Einsum") { node.inputs.len() } else { 0 };
    let is_empty = check.equals(operands.fold(size, |size, at| check.op("Mul", &[size, elements(at)])), 0);
    let work = match work {
        Work::Batch => Some(along(0)),
        Work::Planes => Some(check.op("Mul", &[along(0), along(1)])),
        Work::ElementsOf(at) if node.int("batch_dims", 0) == Some(0) => Some(elements(at)),
        Work::ValueOf(at) => Some(node.inputs[at]),
        _ => None,
    };
    let is_fatal =
        work.map_or(is_empty, |work| check.op("And", &[is_empty, check.op("Not", &[check.equals(work, 0)])]));
    check.stop_if(is_fatal, "an empty input", node, carrier, dtype);
    Some(())
}
