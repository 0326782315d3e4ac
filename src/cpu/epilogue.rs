//! The last step of a convolution: bias, residual and activation, on the way to the output.

use fearless_simd::f32x4;
use fearless_simd::prelude::*;

/// Scales negative values by `slope`, and then clamps. That covers Relu, LeakyRelu and Clip. NaN passes through.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Activation {
    pub slope: f32,
    pub low: f32,
    pub high: f32,
}

impl Activation {
    pub const NONE: Self = Self { slope: 1.0, low: f32::NEG_INFINITY, high: f32::INFINITY };

    #[inline(always)]
    pub fn apply(self, value: f32) -> f32 {
        let value = if value < 0.0 { value * self.slope } else { value };
        let value = if value < self.low { self.low } else { value };
        if value > self.high { self.high } else { value }
    }

    /// `output = activation(sums + bias + residual)`. The slices are equally long.
    #[inline(always)]
    pub fn finish<S: Simd>(
        self,
        simd: S,
        sums: &[f32],
        bias: f32,
        residual: Option<&[f32]>,
        output: &mut [f32],
    ) {
        if output.len() >= S::f32s::LEN {
            self.finish_vectors::<S, S::f32s>(simd, sums, bias, residual, output);
        } else if output.len() >= 4 {
            self.finish_vectors::<S, f32x4<S>>(simd, sums, bias, residual, output);
        } else {
            for (index, output) in output.iter_mut().enumerate() {
                *output = self.apply(sums[index] + bias + residual.map_or(0.0, |residual| residual[index]));
            }
        }
    }

    #[inline(always)]
    fn finish_vectors<S: Simd, V: SimdFloat<S, Element = f32>>(
        self,
        simd: S,
        sums: &[f32],
        bias: f32,
        residual: Option<&[f32]>,
        output: &mut [f32],
    ) {
        let (low, high) = (V::splat(simd, self.low), V::splat(simd, self.high));
        let only_raises = self.slope == 1.0 && self.high == f32::INFINITY;
        for vector in 0..output.len().div_ceil(V::LEN) {
            // The last vector overlaps the one before it, rather than running past the end.
            let start = (vector * V::LEN).min(output.len() - V::LEN);
            let mut value = V::from_slice(simd, &sums[start..][..V::LEN]) + bias;
            if let Some(residual) = residual {
                value += V::from_slice(simd, &residual[start..][..V::LEN]);
            }
            if !only_raises {
                value = value.simd_lt(0.0).select(value * self.slope, value);
            }
            value = value.simd_lt(low).select(low, value);
            if !only_raises {
                value = value.simd_gt(high).select(high, value);
            }
            value.store_slice(&mut output[start..][..V::LEN]);
        }
    }
}
