//! What the tests of the sampling ops share.

use rustops::ops::standalone::Case;
use rustops::tensor::HostTensor;

use crate::common::{Expected, make_wild, run_everywhere, sample_with_zeros};

pub fn input(case: &Case, index: usize) -> &HostTensor {
    case.inputs[index].as_ref().unwrap()
}

pub fn input_mut(case: &mut Case, index: usize) -> &mut HostTensor {
    case.inputs[index].as_mut().unwrap()
}

pub fn with_wild_input(mut case: Case, index: usize, seed: u64) -> Case {
    make_wild(input_mut(&mut case, index), &mut fastrand::Rng::with_seed(seed));
    case
}

/// The tensor whose element at each position is `element(position)`.
pub fn tabulate<const RANK: usize>(shape: [usize; RANK], element: impl Fn([usize; RANK]) -> f64) -> Expected {
    let position = |mut index: usize| {
        let mut position = [0; RANK];
        for axis in (0..RANK).rev() {
            (position[axis], index) = (index % shape[axis], index / shape[axis]);
        }
        position
    };
    Expected {
        shape: shape.to_vec(),
        values: (0..shape.iter().product()).map(position).map(element).collect(),
    }
}

/// Bilinear interpolation of a plane whose edge reaches one pixel further.
pub fn sample_clamped(plane: &[f64], size: [usize; 2], y: f64, x: f64) -> f64 {
    let [height, width] = size.map(|side| side as f64);
    if !((-1.0..=height).contains(&y) && (-1.0..=width).contains(&x)) {
        return 0.0;
    }
    sample_with_zeros(plane, size, y.max(0.0).min(height - 1.0), x.max(0.0).min(width - 1.0))
}

/// The four pixels around `coordinate`, with their weights under Keys' kernel.
pub fn cubic_taps(coordinate: f64) -> [(f64, f64); 4] {
    const A: f64 = -0.75;
    [-1.0, 0.0, 1.0, 2.0].map(|step| {
        let t = (coordinate - coordinate.floor() - step).abs();
        let weight = if t <= 1.0 {
            (A + 2.0) * t.powi(3) - (A + 3.0) * t * t + 1.0
        } else {
            A * (t.powi(3) - 5.0 * t * t + 8.0 * t - 4.0)
        };
        (coordinate.floor() + step, weight)
    })
}

/// Asserts that every target runs the case, and writes only values of at most this size.
#[track_caller]
pub fn assert_bounded(op: &str, case: &Case, bound: f64) {
    for (target, outputs) in run_everywhere(op, case) {
        let outputs = outputs.unwrap_or_else(|error| panic!("{target}: {error}"));
        let beyond = outputs[0].to_f64().into_iter().find(|value| !(-bound..=bound).contains(value));
        assert_eq!(beyond, None, "{target}");
    }
}
