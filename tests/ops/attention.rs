//! Holds scaled dot-product attention to its formula, computed naively in f64.

use proptest::prelude::*;
use rustops::ops::find;
use rustops::ops::standalone::Case;
use rustops::tensor::HostTensor;

use crate::common::{
    Expected, assert_outputs, assert_outputs_by_device, assert_refused, seeded, simulator, stream,
};
use crate::support::batches::assert_images_run_alone;
use crate::support::cases::{expected, input, with_input};

const OP: &str = "ScaledDotProductAttentionTRT";
const TOLERANCE: f64 = 1e-5;

/// On a GPU, cuBLAS takes the weights of an f16 node in f16. Each is off by up to 2^-11, and no value is above 2.
const HALF_WEIGHTS: f64 = 2.0 / 2048.0;

#[track_caller]
fn assert_follows_formula(case: &Case) {
    assert_outputs(OP, case, &reference(case), TOLERANCE);
    let half = case.to_half();
    assert_outputs_by_device(OP, &half, &reference(&half), [TOLERANCE, TOLERANCE + HALF_WEIGHTS]);
}

fn random_case(
    [batch, queries, keys]: [usize; 3],
    depths: [usize; 2],
    mask: Option<&[usize]>,
    seed: u64,
) -> Case {
    let rng = &mut fastrand::Rng::with_seed(seed);
    let mut draw = |shape: &[usize]| HostTensor::random(shape, -2.0..2.0, rng);
    let case =
        Case::default().input(draw(&[batch, queries, depths[0]])).input(draw(&[batch, keys, depths[0]]));
    case.input(draw(&[batch, keys, depths[1]])).input(mask.map(draw))
}

fn reference(case: &Case) -> Vec<Expected> {
    let [query, key, value] = [0, 1, 2].map(|index| input(case, index));
    let (&[batch, queries, depth], &[_, keys, value_depth]) = (&query.shape[..], &value.shape[..]) else {
        unreachable!()
    };
    let mask = case.inputs[3].as_ref().map_or(expected(&[], [0.0]), Expected::from);
    let masked = |place: [usize; 3]| {
        let axes = mask.shape.iter().zip(&place[3 - mask.shape.len()..]);
        mask.values[axes.fold(0, |offset, (size, index)| offset * size + index % size)]
    };
    let (mut output, mut weights) = (Vec::new(), Vec::new());
    for (row, query) in query.values.chunks(depth).enumerate() {
        let first = row / queries * keys;
        let dot =
            |k: usize| query.iter().zip(&key.values[(first + k) * depth..]).map(|(a, b)| a * b).sum::<f64>();
        let scores: Vec<_> = (0..keys)
            .map(|k| dot(k) / (depth as f64).sqrt() + masked([row / queries, row % queries, k]))
            .collect();
        let highest = scores.iter().copied().fold(f64::NEG_INFINITY, f64::max);
        let total: f64 = scores.iter().map(|score| (score - highest).exp()).sum();
        let own: Vec<_> = scores.iter().map(|score| (score - highest).exp() / total).collect();
        let blend = |channel| {
            (0..keys).map(|k| own[k] * value.values[(first + k) * value_depth + channel]).sum::<f64>()
        };
        output.extend((0..value_depth).map(blend));
        weights.extend(own);
    }
    vec![expected(&[batch, queries, value_depth], output), expected(&[batch, queries, keys], weights)]
}

proptest! {
    #![proptest_config(seeded(24))]

    #[test]
    fn follows_its_formula(
        sizes in [1..3usize, 1..80, 1..120], depths in [1..40usize, 1..40], mask_rank in 0..4usize,
        broadcast in proptest::array::uniform3(prop::bool::weighted(0.25)), seed in any::<u64>(),
    ) {
        let mask = [0, 1, 2].map(|axis| if broadcast[axis] { 1 } else { sizes[axis] });
        let case = random_case(sizes, depths, (mask_rank > 0).then(|| &mask[3 - mask_rank..]), seed);
        assert_follows_formula(&case);
    }
}

#[test]
fn many_keys_and_deep_heads_work() {
    assert_follows_formula(&random_case([1, 20, 300], [150, 140], Some(&[20, 300]), 0));
}

/// A GPU takes 16,384 rows at a time: half a head of the first, and two heads of the second.
#[test]
fn long_heads_are_cut_into_chunks() {
    for sizes in [[2, 16_385, 2], [3, 5500, 2]] {
        let case = random_case(sizes, [1, 1], Some(&sizes), 7);
        assert_outputs(OP, &case, &reference(&case), TOLERANCE);
    }
}

#[test]
fn on_the_simulator_a_small_cache_does_not_cut_short_heads_apart() {
    let (case, op) = (random_case([8, 100, 100], [2, 2], None, 0), find("mmdeploy", OP).unwrap());
    simulator().take_activity();
    case.run_cuda(op, &*case.build(op).unwrap(), &stream()).unwrap();
    assert_eq!(simulator().take_activity().launches, 1);
}

#[test]
fn masked_keys_have_no_weight_and_a_wholly_masked_row_is_nan() {
    let (queries, keys) = (5, 200);
    let hide = |index: usize| if index % keys < index / keys * 50 { f32::NEG_INFINITY } else { 0.0 };
    let mask = HostTensor::new(&[queries, keys], &(0..queries * keys).map(hide).collect::<Vec<_>>());
    let case = with_input(random_case([2, queries, keys], [8, 8], None, 1), 3, mask);
    assert!(reference(&case)[0].values[4 * 8].is_nan());
    assert_follows_formula(&case);
}

#[test]
fn huge_scores_do_not_overflow_and_nan_stays_in_its_row() {
    let mut case = random_case([1, 20, 30], [4, 4], Some(&[20, 30]), 2);
    let mask = case.inputs[3].as_mut().unwrap().values_mut::<f32>();
    (mask[3], mask[40], mask[65], mask[100]) = (1e30, -1e30, f32::NAN, 500.0);
    assert_outputs(OP, &case, &reference(&case), TOLERANCE);
}

#[test]
fn a_batch_equals_its_heads_run_singly() {
    assert_images_run_alone(OP, &random_case([3, 70, 40], [16, 16], Some(&[3, 70, 40]), 3), &[0, 1, 2, 3]);
}

#[test]
fn f16_keys_and_values_may_accompany_f32_queries() {
    let case = random_case([2, 9, 40], [8, 8], Some(&[9, 40]), 6);
    let mixed = with_input(case.to_half(), 0, case.inputs[0].clone().unwrap());
    assert_outputs(OP, &mixed, &reference(&mixed), TOLERANCE);
}

#[test]
fn empty_inputs_are_legal() {
    for (sizes, value_depth) in [([0, 3, 4], 8), ([2, 0, 4], 8), ([2, 3, 0], 8), ([2, 3, 4], 0)] {
        assert_follows_formula(&random_case(sizes, [8, value_depth], Some(&sizes), 4));
    }
}

#[test]
fn inconsistent_shapes_are_refused() {
    let case = |mask| random_case([2, 3, 4], [8, 8], mask, 5);
    assert_refused(OP, &case(Some(&[4, 3])), &["mask [4, 3]", "[2, 3, 4]"]);
    assert_refused(OP, &case(Some(&[1, 2, 3, 4])), &["mask [1, 2, 3, 4]"]);
    let short = HostTensor::new(&[2, 3, 8], &[0f32; 48]);
    assert_refused(OP, &with_input(case(None), 2, short), &["value [2, 3, 8]", "key [2, 4, 8]"]);
}
