//! Some of ORT's CPU kernels divide by a size of an empty input, or read from it.

use super::Risk;
use super::builder::Guard;
use crate::graph::onnx::Node;
use crate::graph::types::Scope;
use crate::ops::{Attribute, Attributes};
use crate::tensor::DType;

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

fn weakness(node: &Node) -> Option<Weakness> {
    let found =
        *WEAKNESSES.iter().find(|weakness| node.is(weakness.op) && node.input.len() > weakness.carrier)?;
    match found.op {
        "ConvTranspose" if node.input.get(2).is_some_and(|bias| !bias.is_empty()) => {
            Some(Weakness { carrier: 2, ..found })
        }
        "GridSample" => {
            let mut modes = node.attribute.iter().filter(|own| own.name() == "padding_mode");
            modes.any(|mode| mode.s() != b"zeros").then_some(found)
        }
        "Unique" => node.get("axis").and(Some(found)),
        _ => Some(found),
    }
}

pub fn risk(node: &Node, scope: &Scope, release: u32) -> Option<Risk> {
    use DType::*;
    let weakness = weakness(node).filter(|weakness| weakness.mended.is_none_or(|mended| release < mended))?;
    let dtype = scope.input(node, weakness.carrier).dtype;
    Some(Risk { dtype: dtype.filter(|dtype| matches!(dtype, F16 | F32 | F64 | I32 | I64)), is_safe: false })
}

pub fn guard(guard: &mut Guard, node: &mut Node, dtype: DType) {
    let Some(Weakness { carrier, work, .. }) = weakness(node) else { return };
    let along = |guard: &mut Guard, axis| {
        let (shape, axis) = (guard.add("Shape", &[&node.input[0]]), guard.constant(&[], axis));
        guard.add("Gather", &[&shape, &axis])
    };
    let mut size = match work {
        Work::OtherAxes => along(guard, Attributes(&|name| node.get(name)).int("axis", None).unwrap_or(-1)),
        _ => guard.add("Size", &[&node.input[0]]),
    };
    for operand in node.input.iter().skip(1).filter(|_| node.is("Einsum")) {
        let own = guard.add("Size", &[operand]);
        size = guard.add("Mul", &[&size, &own]);
    }
    let mut is_fatal = guard.equals(&size, 0);
    let divides_by_batch = matches!(node.get("batch_dims"), Some(Attribute::Ints(axes)) if axes != [0]);
    let work = match work {
        Work::Batch => Some(along(guard, 0)),
        Work::Planes => {
            let (batch, channels) = (along(guard, 0), along(guard, 1));
            Some(guard.add("Mul", &[&batch, &channels]))
        }
        Work::ElementsOf(at) if !divides_by_batch => Some(guard.add("Size", &[&node.input[at]])),
        Work::ValueOf(at) => Some(node.input[at].clone()),
        _ => None,
    };
    if let Some(work) = work {
        let is_idle = guard.equals(&work, 0);
        let has_work = guard.add("Not", &[&is_idle]);
        is_fatal = guard.add("And", &[&is_fatal, &has_work]);
    }
    guard.stop_if(&is_fatal, "an empty input", node, carrier, dtype);
}
