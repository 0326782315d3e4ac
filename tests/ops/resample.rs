//! Holds bicubic resizing, CARAFE and rotated feature alignment to their formulas, computed naively in f64.

use proptest::array::uniform2;
use proptest::prelude::*;
use rustops::ops::Attribute;
use rustops::ops::standalone::Case;
use rustops::tensor::HostTensor;

use crate::common::{assert_outputs, assert_refused, seeded};
use crate::support::batches::assert_images_run_alone;
use crate::support::sampling::{
    assert_bounded, cubic_taps, input, input_mut, sample_clamped, tabulate, with_wild_input,
};

const BICUBIC: &str = "TRTBicubicInterpolate";
const CARAFE: &str = "MMCVCARAFE";
const FEATURE_ALIGN: &str = "MMCVRotatedFeatureAlign";

type Shape = [usize; 4];

fn shapes() -> impl Strategy<Value = Shape> {
    [1..3usize, 1..20usize, 1..9usize, 1..40usize]
}

fn features(shape: Shape, seed: u64) -> Case {
    Case::default().input(HostTensor::random(&shape, -1.0..1.0, &mut fastrand::Rng::with_seed(seed)))
}

fn shape_of(case: &Case) -> Shape {
    input(case, 0).shape().try_into().unwrap()
}

fn bicubic(shape: Shape, scale: [f32; 2], seed: u64) -> Case {
    features(shape, seed).attribute("scale_factor", Attribute::Floats(scale.to_vec()))
}

#[track_caller]
fn check_bicubic(case: &Case, scale: [f32; 2], output: [usize; 2], align_corners: bool) {
    let ([images, channels, height, width], image) = (shape_of(case), input(case, 0).to_f64());
    let taps = |axis: usize, position: usize| {
        let (position, last) = (position as f64, [height, width][axis] as f64 - 1.0);
        let coordinate = match align_corners {
            true => position * last / (output[axis] - 1).max(1) as f64,
            false => (position + 0.5) / f64::from(scale[axis]) - 0.5,
        };
        cubic_taps(coordinate).map(|(pixel, weight)| (pixel.clamp(0.0, last) as usize, weight))
    };
    let expected = tabulate([images, channels, output[0], output[1]], |[n, c, y, x]| {
        let row = |i: usize| &image[((n * channels + c) * height + i) * width..];
        taps(0, y)
            .into_iter()
            .flat_map(|(i, down)| taps(1, x).map(|(j, across)| row(i)[j] * down * across))
            .sum()
    });
    assert_outputs(BICUBIC, case, &[expected], 2e-5);
}

/// `filter` is the kernel's size, the groups and the scale.
fn carafe(shape: Shape, filter: [usize; 3], seed: u64) -> Case {
    let ([images, channels, height, width], [kernel, groups, scale]) = (shape, filter);
    let masks = [images, groups * kernel * kernel, height * scale, width * scale];
    features([images, channels * groups, height, width], seed)
        .int("kernel_size", kernel as i64)
        .int("group_size", groups as i64)
        .float("scale_factor", scale as f32)
        .input(HostTensor::random(&masks, -0.2..0.6, &mut fastrand::Rng::with_seed(!seed)))
}

#[track_caller]
fn check_carafe(case: &Case, [kernel, groups, scale]: [usize; 3]) {
    let [images, channels, height, width] = shape_of(case);
    let (image, masks, taps) = (input(case, 0).to_f64(), input(case, 1).to_f64(), kernel * kernel);
    let expected = tabulate([images, channels, height * scale, width * scale], |[n, c, y, x]| {
        let term = |tap: usize| {
            let i = (y / scale + tap / kernel).checked_sub(kernel / 2).filter(|&i| i < height)?;
            let j = (x / scale + tap % kernel).checked_sub(kernel / 2).filter(|&j| j < width)?;
            let mask = (n * groups + c / (channels / groups)) * taps + tap;
            let weight = masks[(mask * height * scale + y) * width * scale + x];
            Some(weight * image[((n * channels + c) * height + i) * width + j])
        };
        (0..taps).filter_map(term).sum()
    });
    assert_outputs(CARAFE, case, &[expected], 1e-5);
}

fn feature_align(shape: Shape, points: i64, seed: u64) -> Case {
    let [images, _, height, width] = shape;
    let mut boxes =
        HostTensor::random(&[images, height, width, 5], -0.2..1.2, &mut fastrand::Rng::with_seed(!seed));
    let ranges = [4.0 * height as f32, 4.0 * width as f32, 20.0, 20.0, 6.0];
    boxes
        .values_mut::<f32>()
        .iter_mut()
        .zip(ranges.iter().cycle())
        .for_each(|(value, range)| *value *= range);
    features(shape, seed).float("spatial_scale", 0.25).int("points", points).input(boxes)
}

#[track_caller]
fn check_feature_align(case: &Case, points: i64) {
    let shape @ [_, channels, height, width] = shape_of(case);
    let (image, boxes) = (input(case, 0).to_f64(), input(case, 1).to_f64());
    let expected = tabulate(shape, |[n, c, i, j]| {
        let plane = &image[(n * channels + c) * height * width..];
        let [y, x, w, h, angle] = boxes.as_chunks().0[(n * height + i) * width + j];
        let sample =
            |dy: f64, dx: f64| sample_clamped(plane, [height, width], (y + dy) / 4.0, (x + dx) / 4.0);
        let corner =
            |(u, v): (f64, f64)| sample(u * angle.sin() + v * angle.cos(), u * angle.cos() - v * angle.sin());
        let corners = [(w, h), (w, -h), (-w, h), (-w, -h)].map(|(w, h)| corner((w / 2.0, h / 2.0)));
        plane[i * width + j] + sample(0.0, 0.0) + corners[..points as usize - 1].iter().sum::<f64>()
    });
    assert_outputs(FEATURE_ALIGN, case, &[expected], 2e-5);
}

proptest! {
    #![proptest_config(seeded(32))]

    #[test]
    fn bicubic_matches_the_formula(
        shape in shapes(), eighths in uniform2(1..30usize), align_corners in any::<bool>(), seed in any::<u64>(),
    ) {
        let (scale, output) = (eighths.map(|n| n as f32 / 8.0), [0, 1].map(|i| shape[2 + i] * eighths[i] / 8));
        let case = bicubic(shape, scale, seed).int("align_corners", align_corners.into());
        check_bicubic(&case, scale, output, align_corners);
        check_bicubic(&case.to_half(), scale, output, align_corners);
        assert_images_run_alone(BICUBIC, &case, &[0]);
    }

    #[test]
    fn carafe_matches_the_formula(
        [images, channels, height, width] in shapes(), radius in 0..3usize, groups in 1..3usize, scale in 1..4usize,
        seed in any::<u64>(),
    ) {
        let filter = [2 * radius + 1, groups, scale];
        let case = carafe([images, channels, height, width.div_ceil(scale)], filter, seed);
        check_carafe(&case, filter);
        check_carafe(&case.to_half(), filter);
        assert_images_run_alone(CARAFE, &case, &[0, 1]);
    }

    #[test]
    fn feature_align_matches_the_formula(shape in shapes(), points in prop::sample::select(&[1, 5]), seed in any::<u64>()) {
        let case = feature_align(shape, points, seed);
        check_feature_align(&case, points);
        check_feature_align(&case.to_half(), points);
        assert_images_run_alone(FEATURE_ALIGN, &case, &[0, 1]);
    }

    #[test]
    fn wild_boxes_add_nothing(shape in shapes(), seed in any::<u64>()) {
        check_feature_align(&with_wild_input(feature_align(shape, 1, seed), 1, seed), 1);
        assert_bounded(FEATURE_ALIGN, &with_wild_input(feature_align(shape, 5, seed), 1, seed), 6.0);
    }
}

/// The TensorRT plugin truncates the scale to 1, and aligns corners unless told not to.
#[test]
fn bicubic_takes_fractional_scales_and_does_not_align_corners_by_default() {
    check_bicubic(&bicubic([1, 2, 4, 7], [1.5, 1.5], 0), [1.5, 1.5], [6, 10], false);
}

#[test]
fn a_scale_rounded_from_a_target_size_gives_that_size() {
    let scale = [7.0 / 3.0, 7.0 / 10.0];
    assert!(f64::from(scale[0]) * 3.0 < 7.0 && f64::from(scale[1]) * 10.0 < 7.0);
    check_bicubic(&bicubic([1, 1, 3, 10], scale, 0), scale, [7, 7], false);
}

#[test]
fn tall_and_empty_inputs() {
    for shape @ [_, _, height, width] in [[2, 3, 70, 21], [0, 2, 3, 3], [1, 0, 3, 3], [1, 2, 0, 3]] {
        check_bicubic(&bicubic(shape, [4.0, 4.0], 0), [4.0, 4.0], [4 * height, 4 * width], false);
        check_carafe(&carafe(shape, [3, 1, 2], 0), [3, 1, 2]);
        check_feature_align(&feature_align(shape, 5, 0), 5);
    }
}

#[test]
fn wild_features_spread_no_further_than_the_kernel() {
    let mut case = carafe([1, 3, 6, 11], [3, 1, 2], 0);
    input_mut(&mut case, 0).values_mut::<f32>()[21..23].copy_from_slice(&[f32::NAN, f32::INFINITY]);
    check_carafe(&case, [3, 1, 2]);
}

#[test]
fn boxes_may_be_a_flat_list() {
    let mut case = feature_align([2, 3, 4, 5], 5, 0);
    case.inputs[1] = Some(HostTensor::new(&[40, 5], input(&case, 1).values::<f32>()));
    check_feature_align(&case, 5);
}

#[test]
fn bad_shapes_and_attributes_are_named() {
    let shape = [1, 4, 3, 3];
    for scale in [0.0, -2.0, f32::NAN, f32::INFINITY] {
        assert_refused(BICUBIC, &bicubic(shape, [2.0, scale], 0), &["'scale_factor'"]);
    }
    assert_refused(BICUBIC, &bicubic(shape, [1e30, 1e30], 0), &["over the limit"]);
    let case = carafe(shape, [3, 1, 2], 0);
    assert_refused(CARAFE, &case.clone().int("kernel_size", 4), &["'kernel_size' must be odd"]);
    assert_refused(CARAFE, &case.clone().int("group_size", 3), &["3 groups"]);
    assert_refused(CARAFE, &case.clone().float("scale_factor", 1.5), &["'scale_factor' must hold integers"]);
    assert_refused(CARAFE, &case.int("scale_factor", 3), &["masks [1, 9, 6, 6]", "input [1, 4, 3, 3]"]);
    assert_refused(FEATURE_ALIGN, &feature_align(shape, 3, 0), &["'points' must be 1 or 5"]);
    let mut case = feature_align(shape, 1, 0);
    case.inputs[1] = feature_align([1, 4, 3, 2], 1, 0).inputs[1].clone();
    assert_refused(FEATURE_ALIGN, &case, &["boxes [1, 3, 2, 5]", "input [1, 4, 3, 3]"]);
}
