//! What our convolutions share: how a kernel slides, and the activation that was folded in.

use super::Attributes;
use crate::Result;
use crate::cpu::epilogue::Activation;

/// How the kernel moves along the height or the width.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Axis {
    pub stride: usize,
    /// Before the first element.
    pub padding: usize,
    pub end_padding: usize,
    pub dilation: usize,
}

impl Axis {
    /// With the same padding at both ends.
    pub fn even(stride: usize, padding: usize, dilation: usize) -> Self {
        Self { stride, padding, end_padding: padding, dilation }
    }

    pub fn output_size(self, input: usize, kernel: usize) -> Option<usize> {
        let reach = self.dilation.checked_mul(kernel.checked_sub(1)?)?.checked_add(1)?;
        Some(input.checked_add(self.padding + self.end_padding)?.checked_sub(reach)? / self.stride + 1)
    }
}

pub fn activation(attributes: &Attributes) -> Result<Activation> {
    let Activation { slope, low, high } = Activation::NONE;
    let read = |name, default| attributes.float(name, Some(default));
    Ok(Activation { slope: read("slope", slope)?, low: read("low", low)?, high: read("high", high)? })
}
