//! Bilinear sampling with zeros outside the plane, for a tile of points and many channels.

use fearless_simd::prelude::*;
use fearless_simd::{Level, dispatch};

use super::gemm::{Row, TILE};
use super::planes::{Block, Frame};
use super::simd::{for_each_lane, square_from, store, transpose};

/// Where a tile's points lie and what their corners weigh: worked out once, and used for every channel.
#[derive(Clone)]
#[repr(align(64))]
pub struct Points {
    /// Top left, top right, bottom left, bottom right.
    weights: [Row; 4],
    /// Positions of the top left corners. All four corners are always inside `frame`.
    corners: [i32; TILE],
    frame: Frame,
}

impl Points {
    pub fn new(frame: Frame) -> Self {
        Self { weights: [[0.0; TILE]; 4], corners: [0; TILE], frame }
    }

    /// Sets one vector of points from `start` on. Each sample will be multiplied by `scale`.
    #[inline(always)]
    pub fn set<S: Simd>(&mut self, simd: S, start: usize, y: S::f32s, x: S::f32s, scale: S::f32s) {
        let frame = self.frame;
        let zero = S::f32s::splat(simd, 0.0);
        // NaN fails these tests too, so only small numbers become integers.
        let inside = y.simd_gt(-1.0)
            & y.simd_lt(frame.height() as f32)
            & x.simd_gt(-1.0)
            & x.simd_lt(frame.width() as f32);
        let (y, x) = (inside.select(y, zero), inside.select(x, zero));
        let (top, left) = (y.floor(), x.floor());
        let corner = (top.to_int::<S::i32s>() + 1) * frame.stride() as i32 + left.to_int::<S::i32s>() + 1;
        let corner = inside.select(corner, S::i32s::splat(simd, frame.void() as i32));
        corner.store_slice(&mut self.corners[start..start + S::f32s::LEN]);

        let one = S::f32s::splat(simd, 1.0);
        let (lower, right) = (y - top, x - left);
        let (upper, lower) = ((one - lower) * scale, lower * scale);
        let weights = [upper * (one - right), upper * right, lower * (one - right), lower * right];
        for (weight, row) in weights.into_iter().zip(&mut self.weights) {
            store::<S>(weight, &mut row[start..]);
        }
    }

    /// Every channel of `block` at one point.
    #[inline(always)]
    pub fn sample<S: Simd>(&self, simd: S, block: &Block, point: usize) -> S::f32s {
        assert!(block.frame() == self.frame);
        // SAFETY: `set` gives no position past the void, and the frame is the block's.
        let corners = unsafe { block.corners(simd, self.corners[point] as u32 as usize) };
        let mut sum = corners[0] * self.weights[0][point];
        for (corner, weights) in corners[1..].iter().zip(&self.weights[1..]) {
            sum = corner.mul_add(weights[point], sum);
        }
        sum
    }
}

/// Samples `block` at the first `pixels` points of each tap, into row `channel * taps.len() + tap` of `panel`.
pub fn fill_panel(level: Level, block: Block, taps: &[Points], pixels: usize, panel: &mut [Row]) {
    assert!(pixels <= TILE && panel.len() == block.channels() * taps.len());
    dispatch!(level, simd => fill_rows(simd, block, taps, pixels, panel));
}

#[inline(always)]
fn fill_rows<S: Simd>(simd: S, block: Block, taps: &[Points], pixels: usize, panel: &mut [Row]) {
    let lanes = S::f32s::LEN;
    // Taps innermost, since the taps of a few pixels read the same cache lines.
    for vector in 0..pixels.div_ceil(lanes).min(TILE / lanes) {
        let start = vector * lanes;
        for (tap, points) in taps.iter().enumerate() {
            assert!(block.frame() == points.frame);
            let square = square_from::<S>(
                simd,
                #[inline(always)]
                |point| points.sample(simd, &block, start + point),
            );
            let square = transpose::<S>(square);
            for_each_lane::<S>(
                #[inline(always)]
                |channel| {
                    if channel < block.channels() {
                        store::<S>(square[channel], &mut panel[channel * taps.len() + tap][start..]);
                    }
                },
            );
        }
    }
}
