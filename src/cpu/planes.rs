//! Puts a few planes side by side, so that one vector load reads a pixel of every channel.

use fearless_simd::prelude::*;

use super::simd::{for_each_lane, load_partial, prefetch, square_from, store, store_partial, transpose};

/// Values ahead to fetch in each plane. The processor's own prefetcher loses track of so many streams.
const PREFETCH_DISTANCE: usize = 128;

/// f32 coordinates tell pixels apart up to here.
pub const MAX_SIDE: usize = 1 << 23;

/// A vector's worth of planes at most, from some pixel of the first one on.
#[derive(Clone, Copy)]
pub struct Planes<'a> {
    pub values: &'a [f32],
    pub area: usize,
    pub channels: usize,
}

impl Planes<'_> {
    #[inline(always)]
    pub fn skip(self, pixels: usize) -> Self {
        Self { values: &self.values[pixels..], ..self }
    }
}

/// Copies `count` pixels of `planes` into the channels-last `run`.
/// Up to a vector after them is overwritten, where `run` is that long.
#[inline(always)]
pub fn interleave_run<S: Simd>(simd: S, planes: Planes, count: usize, run: &mut [f32]) {
    let (lanes, Planes { values, area, channels }) = (S::f32s::LEN, planes);
    assert!((1..=lanes).contains(&channels));
    for first in (0..count).step_by(lanes) {
        let square = square_from::<S>(
            simd,
            #[inline(always)]
            |channel| {
                // Spare lanes repeat the last channel, which saves a branch.
                let start = channel.min(channels - 1) * area + first;
                prefetch(values, start + PREFETCH_DISTANCE);
                load_partial(simd, &values[start..])
            },
        );
        let square = transpose::<S>(square);
        if channels == lanes && first + lanes <= count {
            let run = &mut run[first * lanes..][..lanes * lanes];
            for_each_lane::<S>(
                #[inline(always)]
                |pixel| store::<S>(square[pixel], &mut run[pixel * lanes..]),
            );
            continue;
        }
        for_each_lane::<S>(
            #[inline(always)]
            |pixel| {
                if first + pixel < count {
                    store_partial::<S>(square[pixel], &mut run[(first + pixel) * channels..]);
                }
            },
        );
    }
}
