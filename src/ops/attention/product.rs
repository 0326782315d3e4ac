//! A band of plain rows times a matrix.
//!
//! [`crate::cpu::gemm`] wants its left factor packed. Attention uses that factor once, so packing it, or
//! transposing the mask and the weights to make it the right factor, costs as much as the product.

use fearless_simd::prelude::*;
use fearless_simd::{Level, dispatch};

use crate::cpu::gemm::{BAND, widest_strip};
use crate::cpu::simd::{MAX_LANES, load, store};

pub struct Product<'a> {
    pub left: [&'a [f32]; BAND],
    /// The right factor, whole vectors wide, as strips of [`strip_width`] columns. The last may be narrower.
    pub strips: &'a [f32],
    /// Memory that is needed next. It is fetched while the arithmetic keeps the core busy.
    pub ahead: &'a [f32],
}

/// Columns whose sums, for one band, fill most of the registers.
#[inline(always)]
pub fn strip_width<S: Simd>() -> usize {
    S::f32s::LEN * widest_strip::<S>()
}

/// Writes [`BAND`] rows. Inlined, its loops would have to share the registers with the caller's.
#[inline(never)]
pub fn multiply(level: Level, product: &Product, rows: &mut [f32]) {
    match product.ahead {
        [] => dispatch!(level, simd => multiply_strips::<_, false>(simd, product, rows)),
        _ => dispatch!(level, simd => multiply_strips::<_, true>(simd, product, rows)),
    }
}

#[inline(always)]
fn multiply_strips<S: Simd, const FETCHES: bool>(simd: S, product: &Product, rows: &mut [f32]) {
    let (depth, width) = (product.left[0].len(), rows.len() / BAND);
    for (index, start) in (0..width).step_by(strip_width::<S>()).enumerate() {
        let columns = (width - start).min(strip_width::<S>());
        let strip = Product {
            left: product.left,
            strips: &product.strips[start * depth..][..columns * depth],
            ahead: product.ahead.get(index * depth * MAX_LANES..).unwrap_or(product.ahead),
        };
        match columns / S::f32s::LEN {
            1 => multiply_strip::<S, 1, FETCHES>(simd, &strip, &mut rows[start..], width),
            2 => multiply_strip::<S, 2, FETCHES>(simd, &strip, &mut rows[start..], width),
            3 => multiply_strip::<S, 3, FETCHES>(simd, &strip, &mut rows[start..], width),
            _ => multiply_strip::<S, 4, FETCHES>(simd, &strip, &mut rows[start..], width),
        }
    }
}

#[inline(always)]
fn multiply_strip<S: Simd, const VECTORS: usize, const FETCHES: bool>(
    simd: S,
    strip: &Product,
    rows: &mut [f32],
    stride: usize,
) {
    let (lanes, zeros) = (S::f32s::LEN, [S::f32s::splat(simd, 0.0); VECTORS]);
    let right = strip.strips.chunks_exact(VECTORS * lanes);
    // Known lengths spare the loop its bounds checks.
    assert!(strip.left.iter().all(|row| row.len() == right.len()));
    let mut sums = [zeros; BAND];
    for (step, right) in (0..right.len()).zip(right) {
        // One cache line at each step. Running past the end costs less than checking for it.
        if FETCHES {
            prefetch(strip.ahead.as_ptr().wrapping_add(step * MAX_LANES));
        }
        let mut vectors = zeros;
        for vector in 0..VECTORS {
            vectors[vector] = load(simd, &right[vector * lanes..]);
        }
        for (sums, left) in sums.iter_mut().zip(&strip.left) {
            let factor = S::f32s::splat(simd, left[step]);
            for vector in 0..VECTORS {
                sums[vector] = factor.mul_add(vectors[vector], sums[vector]);
            }
        }
    }
    for row in 0..BAND {
        let values = &mut rows[row * stride..][..VECTORS * lanes];
        for vector in 0..VECTORS {
            store::<S>(sums[row][vector], &mut values[vector * lanes..]);
        }
    }
}

#[inline(always)]
fn prefetch(_address: *const f32) {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: every x86-64 processor has the instruction, and it accepts any address.
    unsafe {
        use std::arch::x86_64::{_MM_HINT_T1, _mm_prefetch};
        _mm_prefetch::<_MM_HINT_T1>(_address.cast());
    }
}
