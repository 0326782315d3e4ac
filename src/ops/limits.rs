//! How much memory and work one call may ask for.
//!
//! Each limit is a fixed amount, or so much for each input value if that is more. So a small request stays cheap,
//! and a large one is not refused for being large.

use crate::{Result, ensure};

/// The most elements that an op takes or gives in one tensor, so that kernels may index with 32 bits.
pub const MAX_ELEMENTS: usize = i32::MAX as usize;

#[derive(Clone, Copy)]
pub struct Allowance {
    unit: &'static str,
    least: usize,
    per_input: usize,
}

pub const OUTPUT_VALUES: Allowance = Allowance { unit: "output values", least: 1 << 26, per_input: 1 << 11 };
/// A sample is one channel at one point.
pub const SAMPLES: Allowance = Allowance { unit: "samples", least: 1 << 32, per_input: 1 << 14 };
pub const ATTENTION_SCORES: Allowance = Allowance { unit: "scores", least: 1 << 31, per_input: 1 << 11 };
pub const BOX_COMPARISONS: Allowance =
    Allowance { unit: "box comparisons", least: 1 << 34, per_input: 1 << 14 };

/// An allowance, for a call whose inputs hold this many values.
#[derive(Clone, Copy)]
pub struct Limit {
    pub allowance: Allowance,
    pub inputs: usize,
}

impl Limit {
    pub fn most(self) -> usize {
        self.allowance.least.max(self.inputs.saturating_mul(self.allowance.per_input))
    }

    /// Refuses a call that needs the product of `factors`.
    pub fn check(self, factors: &[usize]) -> Result<()> {
        let needed = factors.iter().fold(1, |product, &factor| factor.saturating_mul(product));
        ensure!(needed <= self.most(), "{}", self.refusal(needed));
        Ok(())
    }

    pub fn refusal(self, needed: usize) -> String {
        let Allowance { unit, least, per_input } = self.allowance;
        format!(
            "{needed} {unit} are over the limit of {}, which is the larger of 2^{} and {per_input} for each of \
             the {} input values",
            self.most(),
            least.ilog2(),
            self.inputs
        )
    }
}
