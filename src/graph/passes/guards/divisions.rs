//! The processor raises SIGFPE when an integer is divided by 0, or the least integer by -1.

use super::check::Check;
use crate::graph::{Attribute, Graph, Id, Node, Patch};
use crate::tensor::DType::{self, *};

/// Larger constants are not read.
const LARGEST_READ: usize = 256;
/// Up to here, a cast to f32 and back keeps a whole number.
const LARGEST_EXACT: f64 = (1 << 24) as f64;

pub fn guarded(patch: &Patch, mut node: Node, has_gpu: bool) -> Option<Node> {
    let [dividend, divisor] = node.inputs[..] else { return None };
    let dtype = patch[node.outputs[0]]
        .dtype
        .filter(|own| matches!(own, I8 | I16 | I32 | I64 | U8 | U16 | U32 | U64))?;
    is_positive(patch, divisor).is_none().then_some(())?;
    // A GPU may lack a kernel for the narrowest. The others are divided where their guard runs.
    let mut check = Check::new(patch, has_gpu && dtype.size() < 4);
    let checked = |check: &Check, divisor, is_fatal| {
        check.op("Mul", &[divisor, check.ones_unless(is_fatal, "integer division by zero, or overflow,")])
    };
    // Narrower types are divided as i32, and cannot overflow.
    node.inputs[1] = if let I32 | I64 = dtype {
        check.integer = dtype;
        let least = if dtype == I32 { i32::MIN.into() } else { i64::MIN };
        let overflows = check.op("And", &[check.equals(dividend, least), check.equals(divisor, -1)]);
        checked(&check, divisor, check.op("Or", &[check.equals(divisor, 0), overflows]))
    } else {
        let wide = check.cast(divisor, I64);
        check.cast(checked(&check, wide, check.equals(wide, 0)), dtype)
    };
    Some(node)
}

/// Whether every element is at least 1. Sizes do not count, since ORT may take them from a false declaration.
fn is_positive(graph: &Graph, mut value: Id) -> Option<()> {
    let is_wide = |dtype: Option<DType>| matches!(dtype, Some(I32 | I64 | F32 | F64));
    for _ in 0..2 {
        value = graph.behind(value, "Expand Identity Reshape Squeeze Unsqueeze");
        value = graph.before(value, "Cast").filter(|_| is_wide(graph[value].dtype)).unwrap_or(value);
    }
    let tensor = match graph.made_by(value, "ConstantOfShape").and_then(|fill| fill.attribute("value")) {
        Some(Attribute::Tensor(filling)) => filling,
        _ => graph.constant(value).filter(|tensor| tensor.len() <= LARGEST_READ)?,
    };
    tensor.to_host()?.to_f64().iter().all(|own| (1.0..=LARGEST_EXACT).contains(own)).then_some(())
}
