//! Reads the pixels that taps name. A position that is out of range reads zero, so no tap can do harm.

use std::hint::{assert_unchecked, select_unpredictable};

use fearless_simd::prelude::*;

use super::simd::{MAX_LANES, store_partial};
use super::{Cpu, Scratch};
use crate::Result;

/// The most vectors that are read from a pixel at once.
const WIDEST: usize = 4;

static ZEROS: [f32; WIDEST * MAX_LANES] = [0.0; WIDEST * MAX_LANES];

/// A channels-last map, of which `VECTORS` vectors are read at each pixel.
#[derive(Clone, Copy)]
pub struct Pixels<'a, S, const VECTORS: usize> {
    simd: S,
    values: &'a [f32],
    channels: usize,
    count: usize,
}

impl<'a, S: Simd, const VECTORS: usize> Pixels<'a, S, VECTORS> {
    /// `count` pixels, `channels` apart. `values` has room for whole vectors at the last one.
    #[inline(always)]
    pub fn new(simd: S, values: &'a [f32], channels: usize, count: usize) -> Self {
        assert!(VECTORS <= WIDEST && count.max(channels) <= i32::MAX as usize);
        assert!(count == 0 || (count - 1) * channels + VECTORS * S::f32s::LEN <= values.len());
        Self { simd, values, channels, count }
    }

    /// `sums += weight * pixel`.
    #[inline(always)]
    pub fn add(&self, pixel: i32, weight: f32, sums: &mut [S::f32s; VECTORS]) {
        let (pixel, lanes) = (pixel as u32 as usize, S::f32s::LEN);
        let own = self.values.as_ptr().wrapping_add(pixel * self.channels);
        let start = select_unpredictable(pixel < self.count, own, ZEROS.as_ptr());
        // SAFETY: `new` checked that this many values follow each pixel, and that ZEROS has as many.
        let values = unsafe {
            // Or each tap is tested for null.
            assert_unchecked(!start.is_null());
            std::slice::from_raw_parts(start, VECTORS * lanes)
        };
        for (vector, sum) in sums.iter_mut().enumerate() {
            *sum = S::f32s::from_slice(self.simd, &values[vector * lanes..][..lanes]).mul_add(weight, *sum);
        }
    }
}

/// Pixels and their weights, in groups of `N` that are summed apart to hide the latency of an addition.
pub trait Terms<const N: usize> {
    fn groups(&self) -> usize;

    fn group(&self, index: usize) -> [(i32, f32); N];
}

/// Sets `output`, which is one pixel, to a weighted sum of the first `count` pixels of `values`.
/// Unless the channels fill whole vectors, `values` must come from [`with_slack`].
#[inline(always)]
pub fn sum_pixels<S: Simd, const N: usize>(
    simd: S,
    values: &[f32],
    count: usize,
    terms: &impl Terms<N>,
    output: &mut [f32],
) {
    let (channels, lanes) = (output.len(), S::f32s::LEN);
    let mut done = 0;
    while done < channels {
        let (values, output) = (values.get(done..).unwrap_or_default(), &mut output[done..]);
        done += match output.len().div_ceil(lanes) {
            1 => sum_vectors(Pixels::<S, 1>::new(simd, values, channels, count), terms, output),
            2 | 3 => sum_vectors(Pixels::<S, 2>::new(simd, values, channels, count), terms, output),
            _ => sum_vectors(Pixels::<S, WIDEST>::new(simd, values, channels, count), terms, output),
        };
    }
}

#[inline(always)]
fn sum_vectors<S: Simd, const VECTORS: usize, const N: usize>(
    pixels: Pixels<S, VECTORS>,
    terms: &impl Terms<N>,
    output: &mut [f32],
) -> usize {
    let mut sums = [[S::f32s::splat(pixels.simd, 0.0); VECTORS]; N];
    for index in 0..terms.groups() {
        let group = terms.group(index);
        for term in 0..N {
            pixels.add(group[term].0, group[term].1, &mut sums[term]);
        }
    }
    for vector in 0..VECTORS {
        let mut total = sums[0][vector];
        for sums in &sums[1..] {
            total += sums[vector];
        }
        store_partial::<S>(total, &mut output[vector * S::f32s::LEN..]);
    }
    VECTORS * S::f32s::LEN
}

/// A longer copy of a channels-last map, if a vector at its last pixel would run past its end.
pub fn with_slack<'a>(cpu: &Cpu<'a>, values: &[f32], channels: usize) -> Result<Option<Scratch<'a, f32>>> {
    if channels.is_multiple_of(super::simd::lanes(cpu.level)) {
        return Ok(None);
    }
    let mut longer = cpu.scratch(&[values.len() + MAX_LANES])?;
    longer[..values.len()].copy_from_slice(values);
    Ok(Some(longer))
}
