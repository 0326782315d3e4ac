//! f32 views of f32 and f16 tensors. Kernels compute in f32; f16 is only a way to store.

use std::ops::Deref;

use bytemuck::Pod;
use half::f16;
use half::slice::HalfFloatSliceExt;

use super::{Cpu, Scratch};
use crate::Result;

/// Elements converted by one task.
const CHUNK: usize = 1 << 16;

/// A tensor's own values, or a copy of them in a wider type.
pub enum Values<'a, T> {
    Borrowed(&'a [T]),
    Widened(Scratch<'a, T>),
}

pub type Floats<'a> = Values<'a, f32>;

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

impl<T: Pod> Deref for Values<'_, T> {
    type Target = [T];

    fn deref(&self) -> &[T] {
        match self {
            Self::Borrowed(values) => values,
            Self::Widened(values) => values,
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
