//! How far a tensor is from its reference.

use rustops::tensor::{DType, HostTensor};
use serde::Serialize;

use crate::cli::tensors::{is_float, widened};

const DEFAULT: f64 = 1e-3;
/// f16 keeps three digits, and a deep network loses more than one of them.
const DEFAULT_FOR_HALF: f64 = 5e-2;

#[derive(Clone, Copy, clap::Args)]
pub struct Tolerance {
    /// A value agrees if |value - reference| <= atol + rtol * |reference|. Integers must be equal
    /// [default: as for --rtol, times the reference's root mean square if that is over 1]
    #[arg(long, value_parser = parse_tolerance)]
    atol: Option<f64>,
    /// See --atol [default: 0.001, or 0.05 with f16]
    #[arg(long, value_parser = parse_tolerance)]
    rtol: Option<f64>,
    /// Whether an earlier layer, on either side, was computed in f16.
    #[arg(skip)]
    pub after_half: bool,
}

fn parse_tolerance(text: &str) -> Result<f64, &'static str> {
    text.parse()
        .ok()
        .filter(|value| (0.0..f64::INFINITY).contains(value))
        .ok_or("expected a number from 0 up")
}

pub fn is_half(tensor: &HostTensor) -> bool {
    matches!(tensor.dtype(), DType::F16 | DType::BF16)
}

fn root_mean_square(tensor: &HostTensor) -> f64 {
    let squares = widened(tensor).flatten().map(|value| value * value).filter(|square| square.is_finite());
    (squares.sum::<f64>() / tensor.shape().iter().product::<usize>() as f64).sqrt()
}

#[derive(Default, Serialize)]
pub struct Difference {
    pub diverges: bool,
    /// The node chose otherwise among values that agree, and the model's outputs agree all the same.
    pub is_near_tie: bool,
    pub shape: Vec<usize>,
    pub reference_shape: Vec<usize>,
    /// Over the places where both are finite, like `relative_error`. `None` if the shapes differ.
    pub max_error: Option<f64>,
    /// The norm of the difference, over the larger of the two tensors' norms.
    pub relative_error: Option<f64>,
    /// Values beyond the tolerance.
    pub mismatched: usize,
    /// Those of them that are NaN or infinite on a side.
    pub non_finite: usize,
}

impl Difference {
    pub fn between(own: &HostTensor, reference: &HostTensor, tolerance: Tolerance) -> Self {
        let (shape, reference_shape) = (own.shape().to_vec(), reference.shape().to_vec());
        let found = Self { shape, reference_shape, ..Self::default() };
        if own.shape() != reference.shape() {
            return Self { diverges: true, ..found };
        }
        if own == reference {
            return Self { max_error: Some(0.0), relative_error: Some(0.0), ..found };
        }
        let has_half = tolerance.after_half || is_half(own) || is_half(reference);
        let has_float = is_float(own.dtype()) || is_float(reference.dtype());
        let default = if has_half { DEFAULT_FOR_HALF } else { DEFAULT };
        let [atol, rtol] = if has_float {
            // A value near 0 is often a sum of large terms, and has their rounding errors.
            let atol = tolerance.atol.unwrap_or_else(|| default * root_mean_square(reference).max(1.0));
            [atol, tolerance.rtol.unwrap_or(default)]
        } else {
            [0.0; 2]
        };

        let (mut largest, mut squares, mut beyond, mut non_finite) = (0f64, [0.0; 3], 0, 0);
        for (values, references) in widened(own).zip(widened(reference)) {
            for (value, reference) in values.into_iter().zip(references) {
                let error = (value - reference).abs();
                if error.is_finite() {
                    largest = largest.max(error);
                    squares = [
                        squares[0] + error * error,
                        squares[1] + value * value,
                        squares[2] + reference * reference,
                    ];
                    beyond += usize::from(error > atol + rtol * reference.abs());
                } else {
                    non_finite += usize::from(value != reference && !(value.is_nan() && reference.is_nan()));
                }
            }
        }
        let relative = (squares[0] / squares[1].max(squares[2]).max(f64::MIN_POSITIVE)).sqrt();
        let mismatched = beyond + non_finite;
        let (max_error, relative_error) = (Some(largest), Some(relative));
        Self { diverges: mismatched > 0, max_error, relative_error, mismatched, non_finite, ..found }
    }

    pub fn verdict(&self) -> String {
        let Self { shape, reference_shape, mismatched, non_finite, .. } = self;
        let count: usize = shape.iter().product();
        match (mismatched, non_finite) {
            _ if self.is_near_tie => "a near tie".to_owned(),
            _ if shape != reference_shape => format!("shape {shape:?}, not {reference_shape:?}"),
            (0, _) => "ok".to_owned(),
            (_, 0) => format!("{mismatched} of {count} differ"),
            _ => format!("{mismatched} of {count} differ, {non_finite} not finite"),
        }
    }
}
