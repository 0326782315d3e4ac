//! Reads taps straight from a plane. Neighbouring taps read neighbouring pixels, so one load serves two.

use bytemuck::{Pod, Zeroable};
use fearless_simd::prelude::*;

use super::simd::{MAX_LANES, load, prefetch, store};
use super::taps::Tap;
use super::{Cpu, Scratch};
use crate::Result;

/// The smallest plane that can be read.
pub const LEAST_AREA: usize = 2;

/// Pixels to fetch ahead: about as many as are read in the time that memory takes to answer.
const AHEAD: usize = 512;

/// Says that the points run along a row, so that two vectors hold all of their pixels.
const RUN: u32 = 1 << 31;

/// Two adjacent pixels for each point of a vector.
#[derive(Clone, Copy)]
#[repr(C, align(64))]
struct Pair {
    /// Lane 0 may carry the [`RUN`] flag.
    firsts: [u32; MAX_LANES],
    weights: [[f32; MAX_LANES]; 2],
}

// SAFETY: arrays of numbers, with no padding.
unsafe impl Zeroable for Pair {}
// SAFETY: as above.
unsafe impl Pod for Pair {}

/// The taps of several vectors of points, for planes of one size.
pub struct Gathers<'a, S> {
    simd: S,
    pairs: Scratch<'a, Pair>,
    /// The pairs that are set. Each lies inside `area`.
    len: usize,
    area: usize,
}

impl<'a, S: Simd> Gathers<'a, S> {
    pub fn new(simd: S, cpu: &Cpu<'a>, pairs: usize, area: usize) -> Result<Self> {
        Ok(Self {
            simd,
            pairs: cpu.scratch(&[pairs])?,
            len: 0,
            area: area.clamp(LEAST_AREA, i32::MAX as usize),
        })
    }

    pub fn clear(&mut self) {
        self.len = 0;
    }

    /// Adds the pixel at `first`, and the next one.
    #[inline(always)]
    pub fn push_pair(&mut self, first: S::u32s, weights: [S::f32s; 2]) {
        let pair = &mut self.pairs[self.len];
        let first = first.min((self.area - 2) as u32);
        first.store_slice(&mut pair.firsts[..S::f32s::LEN]);
        let start = first.as_slice()[0];
        if (first - start).simd_le(2 * S::f32s::LEN as u32 - 2).all_true() {
            pair.firsts[0] = start | RUN;
        }
        store::<S>(weights[0], &mut pair.weights[0]);
        store::<S>(weights[1], &mut pair.weights[1]);
        self.len += 1;
    }

    /// Adds a pair for each two taps, which are at most one pixel apart unless one is off the plane.
    #[inline(always)]
    pub fn push_taps(&mut self, taps: &[Tap]) {
        let (simd, lanes) = (self.simd, S::f32s::LEN);
        let zero = S::f32s::splat(simd, 0.0);
        for taps in taps.chunks(2) {
            let (left, right) = (&taps[0], &taps[taps.len() - 1]);
            let lefts: S::u32s = S::i32s::from_slice(simd, &left.pixels[..lanes]).bitcast();
            let rights: S::u32s = S::i32s::from_slice(simd, &right.pixels[..lanes]).bitcast();
            let right_weight = if taps.len() == 2 { load(simd, &right.weights) } else { zero };
            let first = lefts.min(rights).min((self.area - 2) as u32);
            let mut weights = [zero; 2];
            for (weight, pixel) in weights.iter_mut().zip([first, first + 1]) {
                *weight = lefts.simd_eq(pixel).select(load(simd, &left.weights), zero)
                    + rights.simd_eq(pixel).select(right_weight, zero);
            }
            self.push_pair(first, weights);
        }
    }

    /// Samples `plane` with the pairs in the order of their pushing.
    #[inline(always)]
    pub fn read<'p>(&'p self, plane: &'p [f32]) -> Reader<'p, S> {
        assert!(plane.len() >= self.area);
        Reader { simd: self.simd, pairs: &self.pairs[..self.len], plane }
    }
}

pub struct Reader<'a, S> {
    simd: S,
    pairs: &'a [Pair],
    plane: &'a [f32],
}

impl<S: Simd> Reader<'_, S> {
    /// The weighted sum of the next `count` pairs.
    #[inline(always)]
    pub fn sum(&mut self, count: usize) -> S::f32s {
        let pairs;
        (pairs, self.pairs) = self.pairs.split_at(count);
        // Points mostly run along a row, so the last pair's row is the one that is not yet in cache.
        if let Some(last) = pairs.last() {
            prefetch(self.plane, last.firsts[1] as usize + AHEAD);
        }
        let mut sums = [S::f32s::splat(self.simd, 0.0); 2];
        for pair in pairs {
            let pixels = match self.shuffled(pair) {
                Some(pixels) => pixels,
                None => self.gathered(pair),
            };
            for step in 0..2 {
                // A pixel that no tap names may be infinite.
                let weight = load(self.simd, &pair.weights[step]);
                sums[step] = weight.simd_eq(0.0).select(sums[step], pixels[step].mul_add(weight, sums[step]));
            }
        }
        sums[0] + sums[1]
    }

    /// A shuffle is far cheaper than a gather.
    #[inline(always)]
    fn shuffled(&self, pair: &Pair) -> Option<[S::f32s; 2]> {
        let (simd, lanes, start) = (self.simd, S::f32s::LEN, pair.firsts[0].checked_sub(RUN)?);
        let near = self.plane.get(start as usize..start as usize + 2 * lanes)?;
        let steps = (S::u32s::from_slice(simd, &pair.firsts[..lanes]) & !RUN) - start;
        let (low, high, bytes) =
            (load(simd, near), load(simd, &near[lanes..]), steps * 0x0404_0404 + 0x0302_0100);
        Some([
            low.concat_swizzle_dyn(high, bytes.to_bytes()),
            low.concat_swizzle_dyn(high, (bytes + 0x0404_0404).to_bytes()),
        ])
    }

    #[inline(always)]
    fn gathered(&self, pair: &Pair) -> [S::f32s; 2] {
        let half = S::f32s::LEN / 2;
        let mut halves = [S::f64s::splat(self.simd, 0.0); 2];
        for lane in 0..2 * half {
            let first = if lane == 0 { pair.firsts[0] & !RUN } else { pair.firsts[lane] };
            // SAFETY: `push_pair` kept both pixels inside the plane.
            let both = unsafe { self.plane.as_ptr().add(first as usize).cast::<f64>().read_unaligned() };
            halves[lane / half].as_mut_slice()[lane % half] = both;
        }
        halves[0].bitcast::<S::f32s>().deinterleave(halves[1].bitcast::<S::f32s>()).into()
    }
}
