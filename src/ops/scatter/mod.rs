//! Ops that move values onto a larger map of zeros. Each output value is written once.

mod pillars;
mod psa_mask;

use super::Declaration;

pub const OPS: &[Declaration] = &[pillars::PILLAR_SCATTER, pillars::SCATTER_BEV, psa_mask::PSA_MASK];
