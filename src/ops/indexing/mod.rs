//! Ops that only move or lay out values.

mod gather;
mod mark;
mod priors;

use super::Declaration;
use crate::tensor::DType;

pub const OPS: &[Declaration] = &[gather::GATHER_TOPK, priors::GRID_PRIORS, mark::MARK];

/// Every type whose elements are just bytes to copy.
const PLAIN_TYPES: &[DType] = {
    use DType::*;
    &[F32, F16, BF16, F64, I8, I16, I32, I64, U8, U16, U32, U64, Bool]
};

/// Enough bytes written to be worth a thread's waking.
const BYTES_PER_TASK: usize = 1 << 18;
