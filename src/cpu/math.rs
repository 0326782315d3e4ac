//! Elementary functions on vectors.

use fearless_simd::prelude::*;

/// e to the `x`, with a relative error under 4e-7. It is exactly 1 at 0, and 0 below -86.5.
#[inline(always)]
pub fn exp<S: Simd>(simd: S, x: S::f32s) -> S::f32s {
    const OVERFLOWS: f32 = 89.0;
    // A selection, unlike `min`, keeps NaN on every instruction set.
    exp_without_overflow(simd, x.simd_gt(OVERFLOWS).select(S::f32s::splat(simd, OVERFLOWS), x))
}

/// A quicker [`exp`] for an `x` that is at most 89, as in a softmax.
#[inline(always)]
pub fn exp_without_overflow<S: Simd>(simd: S, x: S::f32s) -> S::f32s {
    /// Adding 1.5 * 2^23 rounds to a whole number n. The 126 leaves the exponent of 2^(n-1) in the low bits.
    const ROUNDER: f32 = 12_582_912.0 + 126.0;
    /// ln 2 in two parts. The first is so short that its product with n is exact.
    const LN_2: [f32; 2] = [355.0 / 512.0, (std::f64::consts::LN_2 - 355.0 / 512.0) as f32];
    /// Taylor's series, doubled, because 2^n itself overflows just before the result does.
    const SERIES: [f32; 7] = [2.0 / 720.0, 2.0 / 120.0, 2.0 / 24.0, 2.0 / 6.0, 1.0, 2.0, 2.0];
    const UNDERFLOWS: f32 = -86.5;

    let rounded = x.mul_add(std::f32::consts::LOG2_E, ROUNDER);
    let whole = rounded - ROUNDER;
    let rest = whole.mul_add(-LN_2[1], whole.mul_add(-LN_2[0], x));
    let mut series = S::f32s::splat(simd, SERIES[0]);
    for &coefficient in &SERIES[1..] {
        series = series.mul_add(rest, coefficient);
    }
    let power = S::f32s::from_bits(rounded.to_bits() << (f32::MANTISSA_DIGITS - 1));
    x.simd_lt(UNDERFLOWS).select(S::f32s::splat(simd, 0.0), series * power)
}

#[inline(always)]
pub fn sigmoid<S: Simd>(simd: S, x: S::f32s) -> S::f32s {
    S::f32s::splat(simd, 1.0) / (exp(simd, -x) + 1.0)
}

/// NaN passes through: x86 gives the second operand if either is NaN, and Arm gives NaN.
#[inline(always)]
pub fn clamp<S: Simd, V: SimdFloat<S, Element = f32>>(simd: S, x: V, [low, high]: [f32; 2]) -> V {
    at_most(simd, at_least(simd, x, low), high)
}

#[inline(always)]
fn at_least<S: Simd, V: SimdFloat<S, Element = f32>>(simd: S, x: V, low: f32) -> V {
    V::splat(simd, low).max(x)
}

#[inline(always)]
fn at_most<S: Simd, V: SimdFloat<S, Element = f32>>(simd: S, x: V, high: f32) -> V {
    V::splat(simd, high).min(x)
}

/// From the highest power down.
#[inline(always)]
fn polynomial<S: Simd, V: SimdFloat<S, Element = f32>, const TERMS: usize>(
    simd: S,
    x: V,
    coefficients: [f32; TERMS],
) -> V {
    let mut sum = V::splat(simd, coefficients[0]);
    for &coefficient in &coefficients[1..] {
        sum = sum.mul_add(x, coefficient);
    }
    sum
}

/// 2 to an `x` from -126 to 128, with a relative error under 3e-7. It overflows from 127.5 on.
#[inline(always)]
pub fn exp2<S: Simd, V: SimdFloat<S, Element = f32>>(simd: S, x: V) -> V {
    /// Adding 1.5 * 2^23 rounds to a whole number n. The 127 leaves the exponent of 2^n in the low bits.
    const ROUNDER: f32 = 12_582_912.0 + 127.0;
    /// A minimax fit from -0.5 to 0.5, in which the linear term is only near ln 2.
    #[allow(clippy::approx_constant)]
    const FIT: [f32; 6] = [0.001_326_469_3, 0.009_671_523, 0.055_507_34, 0.240_222_42, 0.693_147, 1.0];
    let rounded = x + ROUNDER;
    let power = V::from_bits(rounded.to_bits() << (f32::MANTISSA_DIGITS - 1));
    polynomial(simd, x - (rounded - ROUNDER), FIT) * power
}

/// `scale * sigmoid(x)`, which is quicker than [`sigmoid`], and as close except in its far tail.
#[inline(always)]
pub fn gate<S: Simd, V: SimdFloat<S, Element = f32>>(simd: S, scale: V, x: V) -> V {
    scale / (exp2(simd, clamp(simd, x * -std::f32::consts::LOG2_E, [-126.0, 128.0])) + 1.0)
}

/// `x` times the normal distribution's share below it, within 3e-7 and rounding.
#[inline(always)]
pub fn gelu<S: Simd, V: SimdFloat<S, Element = f32>>(simd: S, x: V) -> V {
    /// A minimax fit to the base-2 logarithm of the distribution's tail, weighted by what the tail adds.
    const TAIL: [f32; 7] =
        [2.798_389_3e-5, -7.229_082e-4, 0.007_922_419, -0.053_156_212, -0.458_971, -1.151_133_8, -1.0];
    let distance = at_most(simd, x.abs(), 10.0);
    (-distance).mul_add(exp2(simd, polynomial(simd, distance, TAIL)), at_least(simd, x, 0.0))
}

#[cfg(test)]
mod tests {
    use fearless_simd::dispatch;

    use super::*;
    use crate::cpu::simd::supported_levels;

    #[inline(always)]
    fn both<S: Simd>(simd: S, x: f32) -> [f32; 2] {
        let x = S::f32s::splat(simd, x);
        [exp(simd, x)[0], sigmoid(simd, x)[0]]
    }

    #[test]
    fn agree_with_f64_over_the_whole_range() {
        for level in supported_levels() {
            for x in (-8600..8600).map(|step| step as f32 / 100.0).chain([-86.4, 88.7]) {
                let [exp, sigmoid] = dispatch!(level, simd => both(simd, x)).map(f64::from);
                let exact = f64::from(x).exp();
                assert!((exp / exact - 1.0).abs() < 4e-7, "exp({x}) on {level:?}");
                assert!((sigmoid * (1.0 + 1.0 / exact) - 1.0).abs() < 5e-7, "sigmoid({x}) on {level:?}");
            }
        }
    }

    #[test]
    fn reach_their_limits() {
        for level in supported_levels() {
            let at = |x: f32| dispatch!(level, simd => both(simd, x));
            assert_eq!(at(0.0), [1.0, 0.5]);
            assert_eq!([89.0, 1e30, f32::INFINITY].map(at), [[f32::INFINITY, 1.0]; 3]);
            assert_eq!([-100.0, -1e30, f32::NEG_INFINITY].map(at), [[0.0, 0.0]; 3]);
            assert!(at(f32::NAN).iter().all(|value| value.is_nan()));
        }
    }
}
