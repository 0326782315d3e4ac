//! Non-maximum suppression.

mod batched;
mod cuda;
mod examples;
mod greedy;
mod listed;
mod overlap;
mod plugins;
mod ranking;
mod rounds;
mod soft;
mod standard;

pub use listed::PlainNms;

use super::{Attributes, Declaration};
use crate::Result;

pub const OPS: &[Declaration] = &[
    listed::ROTATED,
    listed::MATCH,
    listed::PLAIN,
    soft::SOFT,
    plugins::UPRIGHT,
    plugins::ROTATED,
    plugins::BEV,
    plugins::EFFICIENT,
    plugins::EFFICIENT_INDEXED,
    plugins::EFFICIENT_ROTATED,
    plugins::NVIDIA_DYNAMIC,
    plugins::NVIDIA_STATIC,
];

pub const PRIVATE: &[Declaration] = &[standard::STANDARD];

const BOXES: usize = 0;
const SCORES: usize = 1;

/// A bound that a score or an IoU passes by being above it.
#[derive(Clone, Copy, Debug)]
struct Threshold {
    value: f32,
    /// Whether an equal value passes too.
    is_inclusive: bool,
}

impl Threshold {
    /// Everything but NaN passes.
    const NONE: Self = Self::at_least(f32::NEG_INFINITY);

    const fn above(value: f32) -> Self {
        Self { value, is_inclusive: false }
    }

    const fn at_least(value: f32) -> Self {
        Self { value, is_inclusive: true }
    }

    fn passes(self, value: f32) -> bool {
        value > self.value || (self.is_inclusive && value == self.value)
    }

    /// The bound that an IoU passes by being strictly above it.
    fn exclusive_iou(self) -> f32 {
        match self {
            Self { is_inclusive: false, value } => value,
            // Not the float below 0, which is subnormal, and may be read as 0.
            Self { value: 0.0, .. } => -1.0,
            Self { value, .. } => value.next_down(),
        }
    }
}

/// What becomes a candidate, and what suppresses it.
#[derive(Clone, Copy, Debug)]
struct Rules {
    score: Threshold,
    iou: Threshold,
    /// Only this many of the best in each class are candidates.
    per_class: usize,
    /// Only this many of the best in each image are candidates.
    per_image: usize,
    /// Whether a box suppresses those of other classes too.
    is_class_agnostic: bool,
}

impl Rules {
    fn new(score: Threshold, iou: Threshold) -> Self {
        Self { score, iou, per_class: usize::MAX, per_image: usize::MAX, is_class_agnostic: false }
    }

    /// How many of an image's best candidates need be looked at.
    fn most_walked(&self, classes: usize) -> usize {
        if classes == 1 { self.per_image.min(self.per_class) } else { self.per_image }
    }

    /// Two required attributes, which a score and an IoU must be above.
    fn strict(attributes: &Attributes, score: &str, iou: &str) -> Result<Self> {
        let read = |name| attributes.float(name, None).map(Threshold::above);
        Ok(Self::new(read(score)?, read(iou)?))
    }
}
