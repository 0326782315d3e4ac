//! The innermost loops: rows times one panel of weights, a tile of registers at a time.
//!
//! A step of depth is one 32-bit word, which holds a float or a pair of 16-bit integers. So both precisions
//! have the same loops: broadcast a word of each row, and multiply it by a few vectors of the panel.

use fearless_simd::prelude::*;
use fearless_simd::{Level, dispatch};

use super::{Ahead, Precision};
use crate::cpu::math::clamp;
use crate::cpu::rows::{Rows, RowsMut};
use crate::cpu::simd::{lanes, load_partial, prefetch_address, read, store_partial, unrolled, write};

/// Rows multiplied at once. Their sums take 24 of 32 registers, or 12 of 16.
pub const TILE_ROWS: usize = 6;

const MOST_VECTORS: usize = 4;
const UNROLLED: usize = 4;

/// The columns of a full panel.
pub fn panel_width(level: Level) -> usize {
    lanes(level) * panel_vectors(lanes(level))
}

const fn panel_vectors(lanes: usize) -> usize {
    if lanes == 16 || cfg!(target_arch = "aarch64") { MOST_VECTORS } else { 2 }
}

/// `output = clamp(left x panel + output + addends)`, where the terms after the first are optional.
pub struct Product<'a> {
    pub precision: Precision,
    /// In int16, each row ends in its scale.
    pub left: Rows<'a>,
    /// A row of whole vectors for each word of `left`'s rows. In int16, the last has the columns' scales.
    pub panel: &'a [f32],
    pub accumulates: bool,
    pub addends: [Option<Rows<'a>>; 2],
    pub bounds: Option<[f32; 2]>,
    pub ahead: [Ahead; 3],
}

impl<'a> Product<'a> {
    pub fn plain(left: Rows<'a>, panel: &'a [f32]) -> Self {
        let (precision, ahead) = (Precision::Exact, [Ahead::NOTHING; 3]);
        Self { precision, left, panel, accumulates: false, addends: [None; 2], bounds: None, ahead }
    }

    pub fn write(&self, level: Level, output: &mut RowsMut) {
        dispatch!(level, simd => match self.precision {
            Precision::Exact => by_width::<_, false>(simd, self, output),
            Precision::Fast => by_width::<_, true>(simd, self, output),
        });
    }
}

#[inline(always)]
fn by_width<S: Simd, const PAIRS: bool>(simd: S, product: &Product, output: &mut RowsMut) {
    let is_wide = const { panel_vectors(S::f32s::LEN) == MOST_VECTORS };
    match output.shape()[1].div_ceil(S::f32s::LEN) {
        0 => {}
        1 => by_height::<S, 1, PAIRS>(simd, product, output),
        2 => by_height::<S, 2, PAIRS>(simd, product, output),
        3 if is_wide => by_height::<S, 3, PAIRS>(simd, product, output),
        4 if is_wide => by_height::<S, 4, PAIRS>(simd, product, output),
        _ => unreachable!("the output is wider than a panel"),
    }
}

/// How far a product has come.
struct Progress {
    row: usize,
    /// Addresses, and how far each moves in a turn of the unrolled loop.
    ahead: [(usize, usize); 3],
}

#[inline(always)]
fn by_height<S: Simd, const VECTORS: usize, const PAIRS: bool>(
    simd: S,
    product: &Product,
    output: &mut RowsMut,
) {
    let ([rows, words], shape) = (product.left.shape(), output.shape());
    assert!(
        shape[0] == rows && words >= PAIRS.into() && words * VECTORS * S::f32s::LEN <= product.panel.len()
    );
    assert!(product.addends.iter().flatten().all(|addend| addend.shape() == shape));
    if rows == 0 {
        return;
    }
    // A tile of very few rows would wait for its own sums, so the rows are shared out evenly.
    let tiles = rows.div_ceil(TILE_ROWS);
    let (height, taller) = (rows / tiles, rows % tiles);
    let turns = (tiles * (words / UNROLLED)).max(1);
    let pace = |Ahead { address, bytes }| match bytes {
        0 => (product.panel.as_ptr().addr(), 0),
        _ => (address, bytes.div_ceil(turns).min(128)),
    };
    let progress = &mut Progress {
        row: 0,
        ahead: [pace(product.ahead[0]), pace(product.ahead[1]), pace(product.ahead[2])],
    };
    for (height, count) in [(height + 1, taller), (height, tiles - taller)] {
        let multiply = match height {
            _ if count == 0 => continue,
            1 => multiply_tiles::<S, 1, VECTORS, PAIRS>,
            2 => multiply_tiles::<S, 2, VECTORS, PAIRS>,
            3 => multiply_tiles::<S, 3, VECTORS, PAIRS>,
            4 => multiply_tiles::<S, 4, VECTORS, PAIRS>,
            5 => multiply_tiles::<S, 5, VECTORS, PAIRS>,
            _ => multiply_tiles::<S, TILE_ROWS, VECTORS, PAIRS>,
        };
        // SAFETY: the shapes were checked above, and the tiles' heights add up to the rows.
        unsafe { multiply(simd, product, output, progress, count) };
    }
}

type Tile<S, const ROWS: usize, const VECTORS: usize> = [[<S as Simd>::f32s; VECTORS]; ROWS];

/// Inlined, its loops would have to share the registers with the caller's.
///
/// # Safety
/// The operands fit each other, and have `count` more tiles of rows.
#[inline(never)]
unsafe fn multiply_tiles<S: Simd, const ROWS: usize, const VECTORS: usize, const PAIRS: bool>(
    simd: S,
    product: &Product,
    output: &mut RowsMut,
    progress: &mut Progress,
    count: usize,
) {
    simd.vectorize(
        #[inline(always)]
        || {
            for _ in 0..count {
                // SAFETY: as the caller promises.
                unsafe {
                    let sums = sum::<S, ROWS, VECTORS, PAIRS>(simd, product, progress);
                    match output.shape()[1].is_multiple_of(S::f32s::LEN) {
                        true => finish::<S, ROWS, VECTORS, false>(simd, sums, product, output, progress.row),
                        false => finish::<S, ROWS, VECTORS, true>(simd, sums, product, output, progress.row),
                    }
                }
                progress.row += ROWS;
            }
        },
    );
}

#[inline(always)]
unsafe fn sum<S: Simd, const ROWS: usize, const VECTORS: usize, const PAIRS: bool>(
    simd: S,
    product: &Product,
    progress: &mut Progress,
) -> Tile<S, ROWS, VECTORS> {
    let (lanes, stride) = (S::f32s::LEN, product.left.stride());
    let steps = product.left.shape()[1] - usize::from(PAIRS);
    let (mut sums, mut ahead) = ([[S::f32s::splat(simd, 0.0); VECTORS]; ROWS], progress.ahead);
    // SAFETY: each step reads one word of each of the tile's rows and one row of the panel, and so do the
    // scales.
    unsafe {
        let (mut left, mut right) = (product.left.start().add(progress.row * stride), product.panel.as_ptr());
        for _ in 0..steps / UNROLLED {
            for (address, pace) in &mut ahead {
                prefetch_address(std::ptr::without_provenance(*address));
                *address = address.wrapping_add(*pace);
            }
            for _ in 0..UNROLLED {
                step::<S, ROWS, VECTORS, PAIRS>(simd, left, stride, right, &mut sums);
                (left, right) = (left.add(1), right.add(VECTORS * lanes));
            }
        }
        for _ in 0..steps % UNROLLED {
            step::<S, ROWS, VECTORS, PAIRS>(simd, left, stride, right, &mut sums);
            (left, right) = (left.add(1), right.add(VECTORS * lanes));
        }
        if PAIRS {
            for (row, sums) in sums.iter_mut().enumerate() {
                for (vector, sum) in sums.iter_mut().enumerate() {
                    let whole: S::f32s = sum.bitcast::<S::i32s>().to_float();
                    *sum = whole * read(simd, right.add(vector * lanes)) * *left.add(row * stride);
                }
            }
        }
    }
    progress.ahead = ahead;
    sums
}

#[inline(always)]
unsafe fn step<S: Simd, const ROWS: usize, const VECTORS: usize, const PAIRS: bool>(
    simd: S,
    left: *const f32,
    stride: usize,
    right: *const f32,
    sums: &mut Tile<S, ROWS, VECTORS>,
) {
    let mut weights = sums[0];
    for (vector, weights) in weights.iter_mut().enumerate() {
        // SAFETY: as in `sum`.
        *weights = unsafe { read(simd, right.add(vector * S::f32s::LEN)) };
    }
    for (row, sums) in sums.iter_mut().enumerate() {
        // SAFETY: as in `sum`.
        let word = S::f32s::splat(simd, unsafe { *left.add(row * stride) });
        if PAIRS {
            add_pairs(simd, word, weights, sums);
            continue;
        }
        for (sum, &weights) in sums.iter_mut().zip(&weights) {
            *sum = word.mul_add(weights, *sum);
        }
    }
}

/// Adds the products of two pairs of 16-bit integers to a 32-bit one, in each lane.
#[inline(always)]
fn add_pairs<S: Simd, const VECTORS: usize>(
    simd: S,
    left: S::f32s,
    mut right: [S::f32s; VECTORS],
    sums: &mut [S::f32s; VECTORS],
) {
    // Left to itself, the compiler reorders loads and additions until the sums no longer fit in the
    // registers.
    #[cfg(target_arch = "x86_64")]
    match simd.level() {
        Level::Avx512(_) => {
            for (sum, &right) in sums.iter_mut().zip(&right) {
                // SAFETY: the level has that instruction, and vectors of that size.
                *sum = unsafe { x86::apply::<S, _, _>(x86::add_pairs_512, [left, right, *sum]) };
            }
            return;
        }
        // With a row's products before its additions, the core keeps its units a twentieth busier.
        Level::Avx2(_) => {
            for right in &mut right {
                // SAFETY: as above.
                *right = unsafe { x86::apply::<S, _, _>(x86::multiply_pairs_256, [left, *right]) };
            }
            for (sum, &products) in sums.iter_mut().zip(&right) {
                // SAFETY: as above.
                *sum = unsafe { x86::apply::<S, _, _>(x86::add_256, [*sum, products]) };
            }
            return;
        }
        _ => {}
    }
    for (sum, right) in sums.iter_mut().zip(&right) {
        let products = left.bitcast::<S::i16s>().pairwise_dot_product(right.bitcast::<S::i16s>());
        *sum = (sum.bitcast::<S::i32s>() + products).bitcast();
    }
}

#[cfg(target_arch = "x86_64")]
mod x86 {
    use std::arch::asm;
    use std::arch::x86_64::{__m256, __m512};
    use std::mem::transmute_copy;

    use fearless_simd::Simd;

    /// # Safety
    /// `Register` is as large as a vector, and the processor can run `operation`.
    #[inline(always)]
    pub unsafe fn apply<S: Simd, Register, const COUNT: usize>(
        operation: unsafe fn([Register; COUNT]) -> Register,
        vectors: [S::f32s; COUNT],
    ) -> S::f32s {
        // SAFETY: as the caller promises.
        unsafe { transmute_copy(&operation(transmute_copy(&vectors))) }
    }

    #[inline]
    #[target_feature(enable = "avx512f,avx512vnni")]
    pub fn add_pairs_512([left, right, mut sums]: [__m512; 3]) -> __m512 {
        // SAFETY: it touches only these registers.
        unsafe {
            asm!(
                "vpdpwssd {}, {}, {}",
                inout(zmm_reg) sums, in(zmm_reg) left, in(zmm_reg) right,
                options(nostack, preserves_flags),
            );
        }
        sums
    }

    #[inline]
    #[target_feature(enable = "avx2")]
    pub fn multiply_pairs_256([left, right]: [__m256; 2]) -> __m256 {
        let products;
        // SAFETY: it touches only these registers.
        unsafe {
            asm!(
                "vpmaddwd {}, {}, {}",
                lateout(ymm_reg) products, in(ymm_reg) left, in(ymm_reg) right,
                options(nostack, preserves_flags),
            );
        }
        products
    }

    #[inline]
    #[target_feature(enable = "avx2")]
    pub fn add_256([mut sums, terms]: [__m256; 2]) -> __m256 {
        // SAFETY: it touches only these registers.
        unsafe {
            asm!("vpaddd {0}, {0}, {1}", inout(ymm_reg) sums, in(ymm_reg) terms, options(nostack, preserves_flags));
        }
        sums
    }
}

/// Only the last vector of a `RAGGED` tile may have fewer columns than lanes.
#[inline(always)]
unsafe fn finish<S: Simd, const ROWS: usize, const VECTORS: usize, const RAGGED: bool>(
    simd: S,
    mut sums: Tile<S, ROWS, VECTORS>,
    product: &Product,
    output: &mut RowsMut,
    first: usize,
) {
    let (lanes, target) = (S::f32s::LEN, output.view());
    // SAFETY: each addend has the output's shape, which holds the tile.
    unsafe {
        if product.accumulates {
            add::<S, ROWS, VECTORS, RAGGED>(simd, &mut sums, target, first);
        }
        for addend in product.addends.iter().flatten() {
            add::<S, ROWS, VECTORS, RAGGED>(simd, &mut sums, *addend, first);
        }
    }
    if let Some(bounds) = product.bounds {
        for sums in &mut sums {
            for sum in sums {
                *sum = clamp(simd, *sum, bounds);
            }
        }
    }
    let rest = target.shape()[1] % lanes;
    unrolled!(
        ROWS,
        #[inline(always)]
        |row| {
            for (vector, &sum) in sums[row].iter().enumerate() {
                // SAFETY: the output holds the tile, and is borrowed mutably.
                unsafe {
                    let place =
                        target.start().add((first + row) * target.stride() + vector * lanes).cast_mut();
                    match RAGGED && vector == VECTORS - 1 {
                        true => store_partial::<S>(sum, std::slice::from_raw_parts_mut(place, rest)),
                        false => write::<S>(sum, place),
                    }
                }
            }
        },
    );
}

#[inline(always)]
unsafe fn add<S: Simd, const ROWS: usize, const VECTORS: usize, const RAGGED: bool>(
    simd: S,
    sums: &mut Tile<S, ROWS, VECTORS>,
    addend: Rows,
    first: usize,
) {
    let (lanes, rest) = (S::f32s::LEN, addend.shape()[1] % S::f32s::LEN);
    for (row, sums) in sums.iter_mut().enumerate() {
        for (vector, sum) in sums.iter_mut().enumerate() {
            // SAFETY: the addend holds the tile, as the caller promises.
            *sum += unsafe {
                let place = addend.start().add((first + row) * addend.stride() + vector * lanes);
                match RAGGED && vector == VECTORS - 1 {
                    true => load_partial(simd, std::slice::from_raw_parts(place, rest)),
                    false => read(simd, place),
                }
            };
        }
    }
}
