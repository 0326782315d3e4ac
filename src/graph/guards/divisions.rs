//! The processor raises SIGFPE when an integer is divided by 0, or the least integer by -1.

use super::Risk;
use super::builder::Guard;
use crate::graph::onnx::Node;
use crate::graph::types::Scope;
use crate::tensor::DType;

pub fn is_division(node: &Node) -> bool {
    (node.is("Div") || node.is("Mod")) && node.input.len() == 2
}

pub fn risk(node: &Node, scope: &Scope) -> Option<Risk> {
    use DType::*;
    let dtype = scope.get(node.output.first().filter(|_| is_division(node))?).dtype;
    let dtype = dtype.filter(|dtype| matches!(dtype, I8 | I16 | I32 | I64 | U8 | U16 | U32 | U64));
    Some(Risk { dtype, is_safe: scope.input(node, 1).is_positive })
}

pub fn guard(node: &mut Node, dtype: DType, has_gpu: bool) -> Vec<Node> {
    // Narrower types are divided as i32.
    let can_overflow = matches!(dtype, DType::I32 | DType::I64);
    // A GPU may lack a kernel for the narrowest. The others are divided where their guard runs.
    let is_pinned_to_cpu = has_gpu && dtype.size() < 4;
    let mut guard = Guard::new(node, if can_overflow { dtype } else { DType::I64 }, is_pinned_to_cpu);
    let divisor = if can_overflow { node.input[1].clone() } else { guard.cast(&node.input[1], DType::I64) };
    let mut is_fatal = guard.equals(&divisor, 0);
    if can_overflow {
        let least = if dtype == DType::I32 { i32::MIN.into() } else { i64::MIN };
        let (is_least, negates) = (guard.equals(&node.input[0], least), guard.equals(&divisor, -1));
        let overflows = guard.add("And", &[&is_least, &negates]);
        is_fatal = guard.add("Or", &[&is_fatal, &overflows]);
    }
    let ones = guard.ones_unless(&is_fatal, "integer division by zero, or overflow,", node);
    let checked = guard.add("Mul", &[&divisor, &ones]);
    node.input[1] = if can_overflow { checked } else { guard.cast(&checked, dtype) };
    guard.nodes
}
