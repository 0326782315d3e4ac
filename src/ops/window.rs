//! What our convolutions share: how a kernel slides, and the activation that was folded in.

use super::Attributes;
use crate::cpu::epilogue::{Activation, Curve};
use crate::{Result, bail};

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

    /// How many elements a kernel spans. An empty or endless one spans more than any input has.
    pub fn reach(self, kernel: usize) -> usize {
        kernel.checked_sub(1).map_or(usize::MAX, |gaps| gaps.saturating_mul(self.dilation).saturating_add(1))
    }

    pub fn output_size(self, input: usize, kernel: usize) -> Option<usize> {
        let padded = input.checked_add(self.padding + self.end_padding)?;
        Some(padded.checked_sub(self.reach(kernel))? / self.stride + 1)
    }
}

pub fn activation(attributes: &Attributes) -> Result<Activation> {
    let Activation { slope, low, high, .. } = Activation::NONE;
    let read = |name, default| attributes.float(name, Some(default));
    let curve = match attributes.text("activation", Some("none"))?.as_str() {
        "none" => None,
        "sigmoid" => Some(Curve::Sigmoid),
        "silu" => Some(Curve::Silu),
        "gelu" => Some(Curve::Gelu),
        "gelu_tanh" => Some(Curve::TanhGelu),
        "hard_sigmoid" => Some(Curve::HardSigmoid { alpha: read("alpha", 0.2)?, beta: read("beta", 0.5)? }),
        "hard_swish" => Some(Curve::HardSwish),
        other => bail!("attribute 'activation' cannot be '{other}'"),
    };
    Ok(Activation { curve, slope: read("slope", slope)?, low: read("low", low)?, high: read("high", high)? })
}

/// The first of a node's attributes that the op's CUDA form does not implement.
#[derive(Clone, Copy, Default)]
pub struct CpuOnly(Option<&'static str>);

impl CpuOnly {
    pub fn among(attributes: &Attributes, names: &[&'static str]) -> Self {
        Self(names.iter().copied().find(|name| attributes.0(name).is_some()))
    }

    pub fn refuse(self) -> Result<()> {
        self.0.map_or(Ok(()), |name| bail!("attribute '{name}' is only for the CPU"))
    }
}
