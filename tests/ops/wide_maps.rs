//! f16 tensors on a map far wider than f16 can count. Coordinates must be worked out in f32.

use rustops::ops::standalone::Case;
use rustops::tensor::HostTensor;

use crate::common::{Expected, assert_outputs, sample_with_zeros};

const WIDTH: usize = 4096;

fn halves(shape: &[usize], range: std::ops::Range<f32>) -> HostTensor {
    HostTensor::random(shape, range, &mut fastrand::Rng::with_seed(shape.len() as u64)).to_half()
}

fn floats(shape: &[usize], values: impl IntoIterator<Item = f64>) -> HostTensor {
    HostTensor::new(shape, &values.into_iter().map(|value| value as f32).collect::<Vec<_>>()).to_half()
}

/// Asserts that the op samples its first input, a single row, at `columns`.
#[track_caller]
fn assert_samples(op: &str, case: &Case, shape: &[usize], columns: impl Iterator<Item = f64>) {
    let row = case.inputs[0].as_ref().unwrap().to_f64();
    let values = columns.map(|x| sample_with_zeros(&row, [1, WIDTH], 0.0, x)).collect();
    // f32 places a point here to a 4000th of a pixel. f16 would be off by a whole one.
    assert_outputs(op, case, &[Expected { shape: shape.to_vec(), values }], 2e-3);
}

#[test]
fn grid_sample_and_deformable_attention() {
    let places = halves(&[100], 0.0..1.0).to_f64();
    let points = |shape, y| floats(shape, places.iter().flat_map(|&x| [x, y]));
    let case =
        Case::default().input(halves(&[1, 1, 1, WIDTH], -1.0..1.0)).input(points(&[1, 1, 100, 2], 0.0));
    let columns = places.iter().map(|x| (x + 1.0) * WIDTH as f64 / 2.0 - 0.5);
    assert_samples("grid_sampler", &case, &[1, 1, 1, 100], columns);

    let case = Case::default()
        .input(halves(&[1, WIDTH, 1, 1], -1.0..1.0))
        .input(HostTensor::new(&[1, 2], &[1, WIDTH as i64]))
        .input(HostTensor::new(&[1], &[0i64]))
        .input(points(&[1, 100, 1, 1, 1, 2], 0.5))
        .input(floats(&[1, 100, 1, 1, 1], [1.0; 100]));
    let columns = places.iter().map(|x| x * WIDTH as f64 - 0.5);
    assert_samples("MMCVMultiScaleDeformableAttention", &case, &[1, 100, 1], columns);
}

#[test]
fn deformable_convolution() {
    let (shape, offsets) = ([1, 1, 1, WIDTH], halves(&[WIDTH], -2.0..2.0).to_f64());
    let case = Case::default()
        .input(halves(&shape, -1.0..1.0))
        .input(floats(&[1, 2, 1, WIDTH], [0.0; WIDTH].into_iter().chain(offsets.clone())))
        .input(floats(&[1; 4], [1.0]));
    let columns = offsets.iter().enumerate().map(|(x, offset)| x as f64 + offset);
    assert_samples("MMCVDeformConv2d", &case, &shape, columns);
}

#[test]
fn roi_align() {
    let case = Case::default()
        .input(halves(&[1, 1, 1, WIDTH], -1.0..1.0))
        .input(floats(&[1, 5], [0.0, 3000.0, 0.0, 3010.0, 1.0]))
        .int("output_height", 1)
        .int("sampling_ratio", 1);
    let columns = (0..7).map(|bin| 2999.5 + (f64::from(bin) + 0.5) * 10.0 / 7.0);
    assert_samples("MMCVRoiAlign", &case, &[1, 1, 1, 7], columns);
}
