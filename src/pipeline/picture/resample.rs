//! Resizing by every filter but OpenCV's bilinear one, within one level of the library that it imitates.

use std::ops::Range;

use fearless_simd::prelude::*;
use fearless_simd::{Level, dispatch, f32x4};

use super::{Picture, Size, bilinear};
use crate::{Result, bail};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Filter {
    Nearest,
    Bilinear,
    Bicubic,
    Area,
    PillowNearest,
    PillowBilinear,
    PillowBicubic,
}

impl Filter {
    /// By mmcv's names.
    pub fn named(interpolation: &str, backend: &str) -> Result<Self> {
        Ok(match (backend, interpolation) {
            ("cv2", "nearest") => Self::Nearest,
            ("cv2", "bilinear") => Self::Bilinear,
            ("cv2", "bicubic") => Self::Bicubic,
            ("cv2", "area") => Self::Area,
            ("pillow", "nearest") => Self::PillowNearest,
            ("pillow", "bilinear") => Self::PillowBilinear,
            ("pillow", "bicubic") => Self::PillowBicubic,
            _ => bail!(
                "there is no interpolation '{interpolation}' of backend '{backend}'. Both cv2 and pillow \
                 have nearest, bilinear and bicubic, and cv2 has area"
            ),
        })
    }

    /// For those that are `wanted` of `to` pixels along an axis.
    fn spans(self, from: usize, to: usize, wanted: Range<usize>) -> Vec<Span> {
        let step = 1.0 / (to as f64 / from as f64);
        // Pillow widens its kernels by as much as the picture shrinks.
        let (width, size) = (step.max(1.0), from as f64);
        let span = |index| {
            let (start, center) = (index as f64 * step, (index as f64 + 0.5) * step);
            let inside = |reach: f64| {
                (center - reach + 0.5).floor().max(0.0)..(center + reach + 0.5).floor().min(size)
            };
            let around = (center - 0.5).floor();
            match self {
                Self::Nearest => Span::one(start, from),
                Self::PillowNearest => Span::one(center, from),
                Self::Area => Span::new(start.floor()..(start + step).ceil(), from, |at| {
                    (at + 1.0).min(start + step) - at.max(start)
                }),
                Self::Bicubic => {
                    Span::new(around - 1.0..around + 3.0, from, |at| cubic(at + 0.5 - center, -0.75))
                }
                Self::PillowBicubic => {
                    Span::new(inside(2.0 * width), from, |at| cubic((at + 0.5 - center) / width, -0.5))
                }
                Self::Bilinear | Self::PillowBilinear => {
                    Span::new(inside(width), from, |at| (1.0 - (at + 0.5 - center).abs() / width).max(0.0))
                }
            }
        };
        wanted.map(span).collect()
    }
}

/// Keys' kernel.
fn cubic(distance: f64, a: f64) -> f64 {
    match distance.abs() {
        x if x < 1.0 => ((a + 2.0) * x - (a + 3.0)) * x * x + 1.0,
        x if x < 2.0 => (((x - 5.0) * x + 8.0) * x - 4.0) * a,
        _ => 0.0,
    }
}

/// The weights of neighbouring source pixels, which sum to 1.
struct Span {
    first: usize,
    weights: Vec<f32>,
}

impl Span {
    fn one(position: f64, len: usize) -> Self {
        Self { first: (position as usize).min(len - 1), weights: vec![1.0] }
    }

    /// The weight of a pixel beyond an edge goes to the pixel at that edge.
    fn new(pixels: Range<f64>, len: usize, weight: impl Fn(f64) -> f64) -> Self {
        let clamp = |at: f64| (at as usize).min(len - 1);
        let first = clamp(pixels.start);
        let mut weights = vec![0.0; clamp(pixels.end - 1.0).max(first) - first + 1];
        for at in (pixels.start as isize..pixels.end as isize).map(|at| at as f64) {
            weights[clamp(at) - first] += weight(at);
        }
        let total: f64 = weights.iter().sum();
        Self { first, weights: weights.iter().map(|weight| (weight / total) as f32).collect() }
    }
}

impl Picture {
    /// Gives some columns and rows of the result.
    pub fn resize(&self, size: Size, filter: Filter, part: &[Range<usize>; 2]) -> Result<Self> {
        let mut target = Self::black([part[0].len(), part[1].len()], self.channels)?;
        if filter == Filter::Bilinear {
            bilinear::resize(self, size, part, &mut target);
            return Ok(target);
        }
        let [across, down] = [0, 1].map(|axis| filter.spans(self.size[axis], size[axis], part[axis].clone()));
        let level = Level::new();
        if matches!(filter, Filter::PillowBilinear | Filter::PillowBicubic) {
            // Pillow goes along x first, and rounds in between.
            let mut stretched = Self::black([across.len(), self.size[1]], self.channels)?;
            let mut sums = vec![0.0; self.row_len() + 1];
            let last = &down[down.len() - 1];
            for (y, row) in
                stretched.rows_mut().enumerate().take(last.first + last.weights.len()).skip(down[0].first)
            {
                dispatch!(level, _ => self.sum_rows(&Span::one(y as f64, self.size[1]), &mut sums));
                dispatch!(level, simd => sum_pixels(simd, &sums, &across, self.channels, row));
            }
            let mut sums = vec![0.0; target.row_len()];
            for (span, row) in down.iter().zip(target.rows_mut()) {
                dispatch!(level, _ => stretched.sum_rows(span, &mut sums));
                dispatch!(level, _ => row.iter_mut().zip(&sums).for_each(|(level, &sum)| *level = to_level(sum)));
            }
        } else {
            let mut sums = vec![0.0; self.row_len() + 1];
            for (span, row) in down.iter().zip(target.rows_mut()) {
                dispatch!(level, _ => self.sum_rows(span, &mut sums));
                dispatch!(level, simd => sum_pixels(simd, &sums, &across, self.channels, row));
            }
        }
        Ok(target)
    }

    #[inline(always)]
    fn sum_rows(&self, span: &Span, sums: &mut [f32]) {
        sums.fill(0.0);
        for (y, &weight) in (span.first..).zip(&span.weights) {
            sums.iter_mut().zip(self.row(y)).for_each(|(sum, &level)| *sum += f32::from(level) * weight);
        }
    }
}

/// `values` has one to spare, so that an RGB pixel can be read as a vector of four.
#[inline(always)]
fn sum_pixels<S: Simd>(simd: S, values: &[f32], spans: &[Span], channels: usize, row: &mut [u8]) {
    if channels == 1 {
        for (span, level) in spans.iter().zip(row) {
            *level = to_level(
                values[span.first..].iter().zip(&span.weights).map(|(value, weight)| value * weight).sum(),
            );
        }
        return;
    }
    for (span, pixel) in spans.iter().zip(row.as_chunks_mut::<3>().0) {
        let mut sums = f32x4::splat(simd, 0.0);
        for (source, weight) in values[3 * span.first..].array_windows::<4>().step_by(3).zip(&span.weights) {
            sums = f32x4::from_slice(simd, source).mul_add(*weight, sums);
        }
        *pixel = std::array::from_fn(|channel| to_level(sums[channel]));
    }
}

#[inline(always)]
fn to_level(value: f32) -> u8 {
    /// Adding 2^23 leaves the nearest whole number in the low bits, which vector code does faster than a cast.
    const ROUNDER: f32 = 8_388_608.0;
    /// Halves go up, as Pillow's do.
    const NUDGE: f32 = 1e-4;
    (value.clamp(0.0, 255.0) + NUDGE + ROUNDER).to_bits() as u8
}
