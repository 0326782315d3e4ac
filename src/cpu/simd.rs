//! Small additions to `fearless_simd`.
//!
//! A function that is generic over [`Simd`] must be `#[inline(always)]`, and so must any closure that
//! holds vectors: only code inlined into `dispatch!` is compiled for the chosen instruction set.

#[cfg(target_arch = "x86_64")]
use std::{arch::x86_64 as x86, mem::transmute_copy};

use fearless_simd::prelude::*;
use fearless_simd::{Level, dispatch};

/// Floats in the widest vector of any instruction set.
pub const MAX_LANES: usize = 16;

/// Floats in one vector.
pub fn lanes(level: Level) -> usize {
    fn of<S: Simd>(_: S) -> usize {
        S::f32s::LEN
    }
    dispatch!(level, simd => of(simd))
}

/// Every instruction set that this machine can run.
pub fn supported_levels() -> Vec<Level> {
    let best = Level::new();
    #[cfg(target_arch = "x86_64")]
    let levels = [
        best.as_avx512().map(Level::Avx512),
        best.as_avx2().map(Level::Avx2),
        best.as_sse4_2().map(Level::Sse4_2),
        best.as_sse2().map(Level::Sse2),
    ];
    #[cfg(not(target_arch = "x86_64"))]
    let levels = [Some(best)];
    levels.into_iter().flatten().collect()
}

/// The vector at the start of `values`.
#[inline(always)]
pub fn load<S: Simd>(simd: S, values: &[f32]) -> S::f32s {
    S::f32s::from_slice(simd, &values[..S::f32s::LEN])
}

/// Writes `vector` at the start of `values`.
#[inline(always)]
pub fn store<S: Simd>(vector: S::f32s, values: &mut [f32]) {
    vector.store_slice(&mut values[..S::f32s::LEN]);
}

/// As [`load`], with zeros in the lanes that `values` is too short for.
#[inline(always)]
pub fn load_partial<S: Simd>(simd: S, values: &[f32]) -> S::f32s {
    if values.len() >= S::f32s::LEN {
        return load(simd, values);
    }
    #[cfg(target_arch = "x86_64")]
    // SAFETY: each level has its instruction and vectors of that size, and only the lanes of `values` are
    // read.
    unsafe {
        match simd.level() {
            Level::Avx512(_) => {
                return transmute_copy(&x86::_mm512_maskz_loadu_ps((1 << values.len()) - 1, values.as_ptr()));
            }
            Level::Avx2(_) => {
                let lanes =
                    S::i32s::from_fn(simd, |lane| lane as i32).simd_lt(values.len() as i32).to_vector();
                return transmute_copy(&x86::_mm256_maskload_ps(values.as_ptr(), transmute_copy(&lanes)));
            }
            _ => {}
        }
    }
    let mut padded = [0.0; MAX_LANES];
    copy_few(values, &mut padded[..values.len()]);
    load(simd, &padded)
}

/// As [`store`], dropping the lanes that `values` is too short for.
#[inline(always)]
pub fn store_partial<S: Simd>(vector: S::f32s, values: &mut [f32]) {
    if values.len() >= S::f32s::LEN {
        return store::<S>(vector, values);
    }
    #[cfg(target_arch = "x86_64")]
    if let Level::Avx512(_) = vector.token().level() {
        // SAFETY: the level has that instruction and vectors of that size, and only the lanes of `values` are
        // written.
        return unsafe {
            x86::_mm512_mask_storeu_ps(values.as_mut_ptr(), (1 << values.len()) - 1, transmute_copy(&vector))
        };
    }
    // AVX2's masked store is slow on AMD's cores.
    let mut padded = [0.0; MAX_LANES];
    store::<S>(vector, &mut padded);
    copy_few(&padded[..values.len()], values);
}

/// Copies under sixteen values, as two runs of a fixed length that may overlap.
#[inline(always)]
fn copy_few(from: &[f32], to: &mut [f32]) {
    #[inline(always)]
    fn both_ends<const LEN: usize>(from: &[f32], to: &mut [f32]) {
        let last = to.len() - LEN;
        to[..LEN].copy_from_slice(&from[..LEN]);
        to[last..].copy_from_slice(&from[last..last + LEN]);
    }
    match to.len() {
        0 => {}
        1 => to[0] = from[0],
        2..4 => both_ends::<2>(from, to),
        4..8 => both_ends::<4>(from, to),
        _ => both_ends::<8>(from, to),
    }
}

/// The starts of vectors that cover `len` values, which are a vector's worth at least.
/// The last overlaps the one before it, rather than running past the end.
#[inline(always)]
pub fn covering<S: Simd>(len: usize) -> impl Iterator<Item = usize> {
    let last = len.strict_sub(S::f32s::LEN);
    (0..len.div_ceil(S::f32s::LEN)).map(move |vector| (vector * S::f32s::LEN).min(last))
}

/// # Safety
/// A vector's worth of values lies at `address`.
#[inline(always)]
pub unsafe fn read<S: Simd>(_: S, address: *const f32) -> S::f32s {
    const { assert!(size_of::<S::f32s>() == S::f32s::LEN * size_of::<f32>()) };
    // SAFETY: as the caller promises. A vector is its lanes and a token of no size, which the argument
    // attests.
    unsafe { address.cast::<S::f32s>().read_unaligned() }
}

/// # Safety
/// There is room for a vector at `address`, which nothing else uses.
#[inline(always)]
pub unsafe fn write<S: Simd>(vector: S::f32s, address: *mut f32) {
    // SAFETY: as in `read`.
    unsafe { address.cast::<S::f32s>().write_unaligned(vector) }
}

/// Gives each lane the value of the lane that `sources` names for it.
#[inline(always)]
pub fn permute<S: Simd>(simd: S, values: S::f32s, sources: S::u32s) -> S::f32s {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: each level has its instruction, and vectors of that size.
    unsafe {
        match simd.level() {
            Level::Avx512(_) => {
                let (values, sources) = (transmute_copy(&values), transmute_copy(&sources));
                return transmute_copy(&x86::_mm512_permutexvar_ps(sources, values));
            }
            Level::Avx2(_) => {
                let (values, sources) = (transmute_copy(&values), transmute_copy(&sources));
                return transmute_copy(&x86::_mm256_permutevar8x32_ps(values, sources));
            }
            _ => {}
        }
    }
    let bytes = sources * S::u32s::splat(simd, 0x0404_0404) + 0x0302_0100;
    values.bitcast::<S::u8s>().swizzle_dyn(bytes.bitcast::<S::u8s>()).bitcast()
}

/// Copies a short run, for which calling `memcpy` would take longer.
#[inline(always)]
pub fn copy<S: Simd>(simd: S, from: &[f32], to: &mut [f32]) {
    let (len, lanes) = (to.len(), S::f32s::LEN);
    assert_eq!(from.len(), len);
    if len < lanes {
        return if lanes > 8 { store_partial::<S>(load_partial(simd, from), to) } else { copy_few(from, to) };
    }
    for start in covering::<S>(len) {
        // SAFETY: the vector lies in both slices.
        unsafe { write::<S>(read(simd, from.as_ptr().add(start)), to.as_mut_ptr().add(start)) };
    }
}

/// Asks for the cache line of `values[index]` to be brought near. Any index is harmless.
#[inline(always)]
pub fn prefetch(values: &[f32], index: usize) {
    prefetch_address(values.as_ptr().wrapping_add(index).cast());
}

#[inline(always)]
pub(super) fn prefetch_address(address: *const u8) {
    // SAFETY: a prefetch never faults, and SSE is part of x86-64.
    #[cfg(target_arch = "x86_64")]
    unsafe {
        std::arch::x86_64::_mm_prefetch::<{ std::arch::x86_64::_MM_HINT_T1 }>(address.cast());
    }
    #[cfg(not(target_arch = "x86_64"))]
    let _ = address;
}

/// As many vectors as one has lanes. Any entries after those are ignored.
pub type Square<S> = [<S as Simd>::f32s; MAX_LANES];

#[inline(always)]
pub fn zero_square<S: Simd>(simd: S) -> Square<S> {
    [S::f32s::splat(simd, 0.0); MAX_LANES]
}

/// Calls a closure with each index under a constant count, up to 20, in a loop that is certain to be
/// unrolled.
/// What it indexes can then stay in registers.
macro_rules! unrolled {
    ($count:expr, $body:expr $(,)?) => {
        unrolled!($count, $body; 0 1 2 3 4 5 6 7 8 9 10 11 12 13 14 15 16 17 18 19)
    };
    ($count:expr, $body:expr; $($index:literal)+) => {{
        const { assert!($count <= 20) };
        let mut body = $crate::cpu::simd::as_body($body);
        $(if const { $index < $count } { body($index) })+
    }};
}
pub(crate) use unrolled;

/// Gives a closure's argument its type.
#[inline(always)]
pub(crate) fn as_body(body: impl FnMut(usize)) -> impl FnMut(usize) {
    body
}

#[inline(always)]
pub fn for_each_lane<S: Simd>(body: impl FnMut(usize)) {
    unrolled!(S::f32s::LEN, body);
}

#[inline(always)]
pub fn square_from<S: Simd>(simd: S, mut row: impl FnMut(usize) -> S::f32s) -> Square<S> {
    let mut square = zero_square(simd);
    for_each_lane::<S>(
        #[inline(always)]
        |lane| square[lane] = row(lane),
    );
    square
}

#[inline(always)]
pub fn transpose<S: Simd>(square: Square<S>) -> Square<S> {
    // One round for each halving of the lanes. Written out, so that the square stays in registers.
    let mut square = shuffle::<S>(shuffle::<S>(square));
    if S::f32s::LEN >= 8 {
        square = shuffle::<S>(square);
    }
    if S::f32s::LEN >= 16 {
        square = shuffle::<S>(square);
    }
    square
}

#[inline(always)]
fn shuffle<S: Simd>(square: Square<S>) -> Square<S> {
    let half = S::f32s::LEN / 2;
    let mut shuffled = square;
    for row in 0..half {
        (shuffled[2 * row], shuffled[2 * row + 1]) = square[row].interleave(square[row + half]);
    }
    shuffled
}
