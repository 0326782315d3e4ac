//! f32 views of f32 and f16 tensors. Kernels compute in f32; f16 is only a way to store.

use std::ops::Deref;

use half::f16;
use half::slice::HalfFloatSliceExt;

use super::{Cpu, Scratch};
use crate::Result;

/// Elements converted by one task.
const CHUNK: usize = 1 << 16;

pub enum Floats<'a> {
    Borrowed(&'a [f32]),
    Widened(Scratch<'a, f32>),
}

impl<'a> Floats<'a> {
    pub fn widen(cpu: &Cpu<'a>, halves: &[f16]) -> Result<Self> {
        let mut floats = cpu.scratch(&[halves.len()])?;
        cpu.for_each_chunk(&mut floats, CHUNK, |index, chunk| {
            halves[index * CHUNK..][..chunk.len()].convert_to_f32_slice(chunk);
            Ok(())
        })?;
        Ok(Self::Widened(floats))
    }
}

impl Deref for Floats<'_> {
    type Target = [f32];

    fn deref(&self) -> &[f32] {
        match self {
            Self::Borrowed(floats) => floats,
            Self::Widened(floats) => floats,
        }
    }
}

/// Lets `fill` write f32 values, and rounds them into `halves`.
pub fn fill_halves(cpu: &Cpu, halves: &mut [f16], fill: impl FnOnce(&mut [f32]) -> Result<()>) -> Result<()> {
    let mut floats = cpu.scratch(&[halves.len()])?;
    fill(&mut floats)?;
    cpu.for_each_chunk(halves, CHUNK, |index, chunk| {
        chunk.convert_from_f32_slice(&floats[index * CHUNK..][..chunk.len()]);
        Ok(())
    })
}
