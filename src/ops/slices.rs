//! Inputs of which an op reads only some channels, so that a Split or a Concat needs no copy.

use std::ops::Range;

use super::{Attributes, Call, Dim};
use crate::cpu::rows::Rows;
use crate::{Result, bail, ensure};

/// The attribute `slices`: a start and a count on the last axis, for each of several inputs.
pub struct Slices(Vec<Range<usize>>);

impl Slices {
    pub fn parse(attributes: &Attributes, most: usize) -> Result<Self> {
        let sizes = attributes.sizes("slices", 0)?.unwrap_or_default();
        let (pairs, []) = sizes.as_chunks() else { bail!("attribute 'slices' must hold pairs") };
        ensure!(pairs.len() <= most, "attribute 'slices' can hold {most} pairs at most");
        Ok(Self(pairs.iter().map(|&[start, count]| start..start + count).collect()))
    }

    pub fn count(&self) -> usize {
        self.0.len()
    }

    /// Here and below, an input with no slice is read whole.
    pub fn dim(&self, slice: usize, whole: Dim) -> Dim {
        self.0.get(slice).map_or(whole, |own| Dim::Fixed(own.len()))
    }

    pub fn channels<Device>(&self, slice: usize, call: &Call<Device>, input: usize) -> Result<Range<usize>> {
        let whole = call.input(input)?.shape().last().copied().unwrap_or(1);
        let own = self.0.get(slice).cloned().unwrap_or(0..whole);
        ensure!(own.end <= whole, "{} has no channels {own:?}", call.describe(input));
        Ok(own)
    }
}

/// A tensor of this shape as a matrix, whose rows are those channels.
pub fn rows_of<'a>(values: &'a [f32], shape: &[usize], channels: Range<usize>) -> Rows<'a> {
    let (&width, outer) = shape.split_last().unwrap_or((&1, &[]));
    Rows::new(values, [outer.iter().product(), width], width).columns(channels)
}
