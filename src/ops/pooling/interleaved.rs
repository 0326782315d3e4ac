//! A copy of feature maps in which a vector's worth of channels lie side by side at each pixel.

use fearless_simd::dispatch;
use fearless_simd::prelude::*;

use crate::Result;
use crate::cpu::pixels::Pixels;
use crate::cpu::planes::{Planes, interleave_run};
use crate::cpu::simd::{MAX_LANES, lanes};
use crate::cpu::{Cpu, Scratch};

pub struct Interleaved<'a> {
    values: Scratch<'a, f32>,
    channels: usize,
    area: usize,
    /// Of each map.
    pub blocks: usize,
    block_len: usize,
}

impl<'a> Interleaved<'a> {
    /// From `input`, of this shape, which has at least one channel.
    pub fn new(cpu: &Cpu<'a>, input: &[f32], [maps, channels, area]: [usize; 3]) -> Result<Self> {
        let lanes = lanes(cpu.level);
        let blocks = channels.div_ceil(lanes);
        // With no pixels there is nothing to read, however many maps there are.
        let block_len =
            if area == 0 { 0 } else { (area * channels.min(lanes)).next_multiple_of(MAX_LANES) + MAX_LANES };
        let mut values = cpu.scratch(&[maps, blocks, block_len])?;
        cpu.for_each_chunk(&mut values, block_len, |block, values| {
            let first = block % blocks * lanes;
            let source = &input[(block / blocks * channels + first) * area..];
            let planes = Planes { values: source, area, channels: lanes.min(channels - first) };
            dispatch!(cpu.level, simd => interleave_run(simd, planes, area, values));
            Ok(())
        })?;
        Ok(Self { values, channels, area, blocks, block_len })
    }

    /// One block of one map's channels. The lanes after the last channel are arbitrary.
    #[inline(always)]
    pub fn pixels<S: Simd>(&self, simd: S, map: usize, block: usize) -> Pixels<'_, S, 1> {
        let channels = S::f32s::LEN.min(self.channels - block * S::f32s::LEN);
        Pixels::new(simd, &self.values[(map * self.blocks + block) * self.block_len..], channels, self.area)
    }
}
