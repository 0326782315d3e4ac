//! The last step of a layer: bias, residual and activation, on the way to the output.

use std::ops::Range;

use fearless_simd::prelude::*;
use fearless_simd::{Level, dispatch, f32x16};

use super::math::{clamp, gate, gelu};
use super::rows::{Rows, RowsMut};
use super::simd::{MAX_LANES, copy, load, load_partial, store, store_partial};

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Curve {
    Sigmoid,
    Silu,
    Gelu,
    /// GELU's approximation by tanh.
    TanhGelu,
    HardSigmoid {
        alpha: f32,
        beta: f32,
    },
    HardSwish,
}

/// Applies a curve, scales negative values by `slope`, and then clamps. NaN passes through.
///
/// Relu, LeakyRelu and Clip need no curve.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Activation {
    pub curve: Option<Curve>,
    pub slope: f32,
    pub low: f32,
    pub high: f32,
}

impl Activation {
    pub const NONE: Self = Self { curve: None, slope: 1.0, low: f32::NEG_INFINITY, high: f32::INFINITY };

    fn only_clamps(self) -> bool {
        self.curve.is_none() && self.slope == 1.0
    }

    fn bounds(self) -> Option<[f32; 2]> {
        Some([self.low, self.high]).filter(|&bounds| bounds != [Self::NONE.low, Self::NONE.high])
    }

    pub fn apply_to(self, level: Level, values: &mut RowsMut) {
        dispatch!(level, simd => self.apply_with(simd, values));
    }

    #[inline(always)]
    fn apply_with<S: Simd>(self, simd: S, values: &mut RowsMut) {
        /// The argument of tanh, doubled, is `x * (LINEAR + CUBIC * x^2)`.
        const LINEAR: f32 = 1.595_769;
        const CUBIC: f32 = 0.044_715 * LINEAR;
        // Each has a loop of its own, with its constants in registers.
        macro_rules! update {
            ($x:ident => $value:expr) => {
                update(
                    simd,
                    values,
                    #[inline(always)]
                    |$x| $value,
                )
            };
        }
        match self.curve {
            None => {}
            Some(Curve::Sigmoid) => update!(x => gate(simd, f32x16::splat(simd, 1.0), x)),
            Some(Curve::Silu) => update!(x => gate(simd, x, x)),
            Some(Curve::Gelu) => update!(x => gelu(simd, x)),
            Some(Curve::TanhGelu) => update!(x => gate(simd, x, x * (x * x).mul_add(CUBIC, LINEAR))),
            Some(Curve::HardSigmoid { alpha, beta }) => {
                update!(x => clamp(simd, x.mul_add(alpha, beta), [0.0, 1.0]))
            }
            Some(Curve::HardSwish) => update!(x => x * clamp(simd, x.mul_add(1.0 / 6.0, 0.5), [0.0, 1.0])),
        }
        if self.slope != 1.0 {
            update!(x => x.simd_lt(0.0).select(x * self.slope, x));
        }
        if let Some(bounds) = self.bounds() {
            update!(x => clamp(simd, x, bounds));
        }
    }
}

/// Each step of a curve waits for the one before, so several of the processor's vectors go through it together.
#[inline(always)]
fn update<S: Simd>(simd: S, values: &mut RowsMut, change: impl Fn(f32x16<S>) -> f32x16<S>) {
    let mut values = values.as_few_rows();
    for row in 0..values.shape()[0] {
        let (vectors, rest) = values.row(row).as_chunks_mut();
        for vector in vectors {
            change(f32x16::load_array_ref(simd, vector)).store_array(vector);
        }
        if !rest.is_empty() {
            let mut padded = [0.0; MAX_LANES];
            for start in (0..rest.len()).step_by(S::f32s::LEN) {
                store::<S>(load_partial(simd, &rest[start..]), &mut padded[start..]);
            }
            change(f32x16::load_array(simd, padded)).store_array(&mut padded);
            copy(simd, &padded[..rest.len()], rest);
        }
    }
}

/// For code under `dispatch!`, which cannot name the type.
#[inline(always)]
fn store_partial_with<S: Simd>(_: S, vector: S::f32s, values: &mut [f32]) {
    store_partial::<S>(vector, values);
}

fn add(level: Level, addend: Rows, values: &mut RowsMut) {
    dispatch!(level, _ => for row in 0..values.shape()[0] {
        values.row(row).iter_mut().zip(addend.row(row)).for_each(|(value, addend)| *value += addend);
    });
}

/// `activation(sums + bias + residual)`, or `activation(sums + bias) + residual`.
///
/// A kernel does the linear part while its sums are in registers, and has the rest done while they are in the cache.
#[derive(Clone, Copy)]
pub struct Epilogue<'a> {
    pub bias: Option<&'a [f32]>,
    pub residual: Option<Rows<'a>>,
    pub adds_last: bool,
    pub activation: Activation,
}

impl<'a> Epilogue<'a> {
    pub const NONE: Self =
        Self { bias: None, residual: None, adds_last: false, activation: Activation::NONE };

    #[inline]
    pub fn part(self, rows: Range<usize>, columns: Range<usize>) -> Self {
        let bias = self.bias.map(|bias| &bias[columns.clone()]);
        Self { bias, residual: self.residual.map(|residual| residual.rows(rows).columns(columns)), ..self }
    }

    /// What to add to this many rows of sums, and the bounds to clamp them to then.
    #[inline]
    pub fn linear_part(self, rows: usize) -> ([Option<Rows<'a>>; 2], Option<[f32; 2]>) {
        let addends =
            [self.bias.map(|bias| Rows::repeated(bias, rows)), self.residual.filter(|_| !self.adds_last)];
        (addends, self.activation.bounds().filter(|_| self.activation.only_clamps()))
    }

    /// Does the linear part for a column of vectors, and stores as many as `output` has rows.
    #[inline(always)]
    pub fn store<S: Simd, const ROWS: usize>(
        &self,
        simd: S,
        mut sums: [S::f32s; ROWS],
        column: usize,
        output: &mut RowsMut,
    ) {
        let ([rows, width], lanes) = (output.shape(), S::f32s::LEN);
        if rows < ROWS || width < column + lanes {
            let mut spilled = [[0.0; MAX_LANES]; ROWS];
            for (&sum, spilled) in sums.iter().zip(&mut spilled) {
                store::<S>(sum, spilled);
            }
            return self.store_ragged(simd.level(), &spilled[..rows], column, output);
        }
        if let Some(bias) = self.bias {
            let bias = load(simd, &bias[column..]);
            for sum in &mut sums {
                *sum += bias;
            }
        }
        if let (Some(residual), false) = (&self.residual, self.adds_last) {
            let residual = residual.rows(0..ROWS).columns(column..column + lanes);
            for (row, sum) in sums.iter_mut().enumerate() {
                *sum += load(simd, residual.row(row));
            }
        }
        if self.activation.only_clamps() {
            for sum in &mut sums {
                *sum = clamp(simd, *sum, [self.activation.low, self.activation.high]);
            }
        }
        let mut output = output.part(0..ROWS, column..column + lanes);
        for (row, &sum) in sums.iter().enumerate() {
            store::<S>(sum, output.row(row));
        }
    }

    #[inline(never)]
    fn store_ragged(&self, level: Level, sums: &[[f32; MAX_LANES]], column: usize, output: &mut RowsMut) {
        let (addends, bounds) = self.linear_part(sums.len());
        dispatch!(level, simd => for (row, sums) in sums.iter().enumerate() {
            let mut sum = load(simd, sums);
            for addend in addends.iter().flatten() {
                sum += load_partial(simd, &addend.row(row)[column..]);
            }
            if let Some(bounds) = bounds {
                sum = clamp(simd, sum, bounds);
            }
            store_partial_with(simd, sum, &mut output.row(row)[column..]);
        });
    }

    /// What [`linear_part`](Self::linear_part) leaves.
    #[inline]
    pub fn finish_rest(&self, level: Level, values: &mut RowsMut) {
        if !self.activation.only_clamps() {
            self.activation.apply_to(level, values);
        }
        if let Some(residual) = self.residual.filter(|_| self.adds_last) {
            add(level, residual, values);
        }
    }

    /// All of it, for sums that a kernel left bare.
    pub fn finish(self, level: Level, values: &mut RowsMut) {
        let (addends, bounds) = self.linear_part(values.shape()[0]);
        addends.into_iter().flatten().for_each(|addend| add(level, addend, values));
        if bounds.is_some() {
            self.activation.apply_to(level, values);
        }
        self.finish_rest(level, values);
    }
}
