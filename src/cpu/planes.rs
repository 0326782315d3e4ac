//! Feature maps rearranged for sampling: a few channels side by side, inside a border of zeros.
//!
//! One vector load then reads a pixel of every channel, and the four corners of a sample need no bounds test.

use fearless_simd::prelude::*;
use fearless_simd::{Level, dispatch};

use super::simd::{
    MAX_LANES, for_each_lane, load_partial, prefetch, square_from, store, store_partial, transpose,
};
use crate::{Result, ensure};

/// Values ahead to fetch in each plane. The processor's own prefetcher loses track of so many streams.
const PREFETCH_DISTANCE: usize = 128;

/// f32 coordinates tell pixels apart up to here.
pub const MAX_SIDE: usize = 1 << 23;

/// The size of a plane, and where its pixels lie once it has a border.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Frame {
    height: usize,
    width: usize,
}

impl Frame {
    pub fn new(height: usize, width: usize) -> Result<Self> {
        let frame = Self { height, width };
        ensure!(
            height.max(width) <= MAX_SIDE && i32::try_from(frame.positions()).is_ok(),
            "a {height} x {width} feature map is over the limit of 2^23 pixels a side and 2^31 in all"
        );
        Ok(frame)
    }

    #[inline(always)]
    pub fn height(self) -> usize {
        self.height
    }

    #[inline(always)]
    pub fn width(self) -> usize {
        self.width
    }

    /// Positions from one row to the next. One zero serves as the end of a row and the start of the next.
    #[inline(always)]
    pub fn stride(self) -> usize {
        self.width + 1
    }

    #[inline(always)]
    pub fn position(self, y: usize, x: usize) -> usize {
        (y + 1) * self.stride() + x + 1
    }

    /// The top left of four zeros, for samples that miss the plane.
    #[inline(always)]
    pub fn void(self) -> usize {
        (self.height + 1) * self.stride()
    }

    #[inline(always)]
    pub fn positions(self) -> usize {
        self.void() + self.stride() + 2
    }
}

/// Interleaves `source`, which holds `channels` planes (one vector's worth at most), into `block`.
pub fn interleave(level: Level, frame: Frame, channels: usize, source: &[f32], block: &mut [f32]) {
    assert_eq!(source.len(), channels * frame.height * frame.width);
    assert_eq!(block.len(), channels * frame.positions());
    dispatch!(level, simd => interleave_rows(simd, frame, channels, source, block));
}

#[inline(always)]
fn interleave_rows<S: Simd>(simd: S, frame: Frame, channels: usize, source: &[f32], block: &mut [f32]) {
    let Frame { height, width } = frame;
    let planes = Planes { values: source, area: height * width, channels };
    block[..frame.position(0, 0) * channels].fill(0.0);
    for y in 0..height {
        // What a row spills is overwritten by the next.
        interleave_run(simd, planes.skip(y * width), width, &mut block[frame.position(y, 0) * channels..]);
        store_partial::<S>(S::f32s::splat(simd, 0.0), &mut block[frame.position(y, width) * channels..]);
    }
    block[frame.void() * channels..].fill(0.0);
}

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

/// Planes that [`interleave`] wrote.
#[derive(Clone, Copy)]
pub struct Block<'a> {
    values: &'a [f32],
    frame: Frame,
    channels: usize,
}

impl<'a> Block<'a> {
    /// Values that must follow a block, since a narrow one is still read a whole vector at a time.
    pub const SLACK: usize = MAX_LANES;

    /// The block at the start of `values`.
    pub fn new(values: &'a [f32], frame: Frame, channels: usize) -> Self {
        Self { values: &values[..frame.positions() * channels + Self::SLACK], frame, channels }
    }

    #[inline(always)]
    pub fn frame(&self) -> Frame {
        self.frame
    }

    #[inline(always)]
    pub fn channels(&self) -> usize {
        self.channels
    }

    /// Every channel at `position`. The lanes after them are arbitrary.
    ///
    /// # Safety
    /// `position` is below the frame's `positions()`.
    #[inline(always)]
    pub unsafe fn pixel<S: Simd>(&self, simd: S, position: usize) -> S::f32s {
        let start = position * self.channels;
        // SAFETY: `new` checked that a whole vector follows the start of the last position.
        S::f32s::from_slice(simd, unsafe { self.values.get_unchecked(start..start + S::f32s::LEN) })
    }

    /// The [`pixel`](Self::pixel) at `position`, and those to its right, below it, and below to the right.
    ///
    /// # Safety
    /// `position` is at most the frame's `void()`.
    #[inline(always)]
    pub unsafe fn corners<S: Simd>(&self, simd: S, position: usize) -> [S::f32s; 4] {
        let (right, below) = (self.channels, self.channels * self.frame.stride());
        let mut corners = [S::f32s::splat(simd, 0.0); 4];
        for (corner, step) in corners.iter_mut().zip([0, right, below, below + right]) {
            // SAFETY: the frame ends with the void's four corners, and `new` checked that a vector follows.
            let values = unsafe {
                let start = self.values.as_ptr().add(step).add(position * self.channels);
                std::slice::from_raw_parts(start, S::f32s::LEN)
            };
            *corner = S::f32s::from_slice(simd, values);
        }
        corners
    }
}
