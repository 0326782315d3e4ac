//! Holds the normalisations to their formula, computed naively in f64.

use proptest::prelude::*;
use rustops::ops::standalone::Case;
use rustops::ops::{Attribute, find};
use rustops::tensor::HostTensor;

use crate::common::{Expected, assert_outputs, assert_refused, seeded};
use crate::support::batches::assert_images_run_alone;
use crate::support::cases::{assert_follows, expected, input, with_input};

const INSTANCE: &str = "TRTInstanceNormalization";
const LAYER: &str = "LayerNorm";
const TOLERANCE: f64 = 1e-5;

fn random_case(shape: &[usize], affine: &[usize], seed: u64) -> Case {
    let rng = &mut fastrand::Rng::with_seed(seed);
    let mut draw = |shape| HostTensor::random(shape, -1.0..3.0, rng);
    Case::default().input(draw(shape)).input(draw(affine)).input(draw(affine))
}

/// Normalises from `axis` on. `affine` gives the scale and the bias for a row and a column.
fn normalized(
    x: &Expected,
    axis: usize,
    epsilon: f64,
    affine: impl Fn(usize, usize) -> (f64, f64),
) -> Vec<Expected> {
    let len: usize = x.shape[axis..].iter().product();
    let mut values = Vec::new();
    for (index, row) in x.values.chunks(len.max(1)).enumerate() {
        let mean = row.iter().sum::<f64>() / len as f64;
        let variance = row.iter().map(|value| (value - mean).powi(2)).sum::<f64>() / len as f64;
        for (column, value) in row.iter().enumerate() {
            let (scale, bias) = affine(index, column);
            values.push((value - mean) / (variance + epsilon).sqrt() * scale + bias);
        }
    }
    vec![expected(&x.shape, values)]
}

fn instance_reference(case: &Case) -> Vec<Expected> {
    let (scale, bias) = (input(case, 1).values, input(case, 2).values);
    normalized(&input(case, 0), 2, 1e-5, |row, _| (scale[row % scale.len()], bias[row % bias.len()]))
}

fn layer_reference(case: &Case, axis: usize, epsilon: f64) -> Vec<Expected> {
    let (scale, bias) = (input(case, 1).values, input(case, 2).values);
    normalized(&input(case, 0), axis, epsilon, |_, column| (scale[column], bias[column]))
}

proptest! {
    #![proptest_config(seeded(24))]

    #[test]
    fn instance_norm_follows_its_formula(
        images in 0..3usize, channels in 1..6usize, sides in prop::collection::vec(1..90usize, 1..3), seed in any::<u64>(),
    ) {
        let case = random_case(&[&[images, channels], &sides[..]].concat(), &[channels], seed);
        assert_follows(INSTANCE, &case, instance_reference, TOLERANCE);
    }

    /// Two of the plugins compute only rows of 32, 256 or 768, in tensors of rank 3.
    #[test]
    fn layer_norm_follows_its_formula_at_any_shape(
        outer in prop::collection::vec(0..7usize, 0..3), inner in prop::collection::vec(2..80usize, 1..3),
        names_axis in any::<bool>(), seed in any::<u64>(),
    ) {
        let mut case = random_case(&[&outer[..], &inner].concat(), &inner, seed);
        if names_axis {
            case = case.int("axis", outer.len() as i64);
        }
        assert_follows(LAYER, &case, |case| layer_reference(case, outer.len(), 1e-5), TOLERANCE);
    }
}

/// Two of the plugins add its square.
#[test]
fn epsilon_is_added_to_the_variance() {
    let case = random_case(&[2, 3, 32], &[32], 0).float("epsilon", 0.25);
    assert_follows("TRTLayerNormalizationv2", &case, |case| layer_reference(case, 2, 0.25), TOLERANCE);
}

#[test]
fn scale_and_bias_come_from_inputs_or_attributes_or_are_left_out() {
    let full = random_case(&[2, 3, 21], &[21], 1);
    let outputs = layer_reference(&full, 2, 1e-5);
    let bare = Case::default().input(full.inputs[0].clone());
    let stored = |index: usize| Attribute::Floats(full.inputs[index].as_ref().unwrap().values().to_vec());
    for [scale, bias] in [["gamma", "beta"], ["weight", "bias"]] {
        assert_outputs(
            LAYER,
            &bare.clone().attribute(scale, stored(1)).attribute(bias, stored(2)),
            &outputs,
            TOLERANCE,
        );
        assert_outputs(
            LAYER,
            &full.clone().attribute(scale, stored(2)).float(bias, 9.0),
            &outputs,
            TOLERANCE,
        );
    }
    assert_follows(LAYER, &bare, |case| normalized(&input(case, 0), 2, 1e-5, |_, _| (1.0, 0.0)), TOLERANCE);
    assert_outputs(LAYER, &random_case(&[2, 3, 21], &[1, 1, 21], 1), &outputs, TOLERANCE);
}

#[test]
fn long_rows_with_a_large_mean_keep_their_precision() {
    let shifted = HostTensor::random(&[1, 2, 70_001], 999.0..1001.0, &mut fastrand::Rng::with_seed(2));
    let case = with_input(random_case(&[1], &[2], 2), 0, shifted);
    // Half a unit in the last place of the mean, times the largest gain.
    assert_outputs(INSTANCE, &case, &instance_reference(&case), 2e-4);
    let constant = with_input(case, 0, HostTensor::new(&[1, 2, 3000], &[1234.567f32; 6000]));
    assert_outputs(INSTANCE, &constant, &instance_reference(&constant), TOLERANCE);
}

#[test]
fn a_value_that_is_not_finite_spoils_only_its_row() {
    let mut case = random_case(&[1, 4, 50], &[4], 3);
    let values = case.inputs[0].as_mut().unwrap().values_mut::<f32>();
    (values[50], values[149]) = (f32::NAN, f32::INFINITY);
    assert_follows(INSTANCE, &case, instance_reference, TOLERANCE);
}

#[test]
fn a_batch_equals_its_images_run_singly() {
    assert_images_run_alone(INSTANCE, &random_case(&[3, 5, 70, 61], &[5], 4), &[0]);
    assert_images_run_alone(LAYER, &random_case(&[3, 130, 96], &[96], 4), &[0]);
}

#[test]
fn empty_rows_are_legal() {
    assert_outputs(INSTANCE, &random_case(&[2, 3, 0], &[3], 0), &[expected(&[2, 3, 0], [])], 0.0);
    assert_outputs(LAYER, &random_case(&[2, 0], &[0], 0), &[expected(&[2, 0], [])], 0.0);
}

#[test]
fn inconsistent_shapes_are_refused() {
    assert_refused(INSTANCE, &random_case(&[2, 3], &[3], 0), &["input [2, 3]", "3 axes"]);
    assert_refused(INSTANCE, &random_case(&[2, 3, 4], &[4], 0), &["scale [4]", "expected [3]"]);
    assert_refused(
        LAYER,
        &random_case(&[2, 3, 4], &[3], 0),
        &["gamma has 3 values", "input [2, 3, 4] has 4"],
    );
    assert_refused(LAYER, &random_case(&[2, 3, 4], &[4], 0).int("axis", 3), &["no axis 3"]);
}

#[test]
fn a_layer_norm_in_a_foreign_domain_is_not_ours() {
    assert!(
        find("", LAYER).is_some() && find("trt.plugins", LAYER).is_some() && find("my.ops", LAYER).is_none()
    );
}
