//! Holds GatherTopk, GridPriorsTRT and Mark to their definitions.

use fastrand::Rng;
use proptest::prelude::*;
use rustops::ops::standalone::Case;
use rustops::tensor::{DType, HostTensor};

use crate::common::{Expected, assert_outputs, assert_refused, seeded};
use crate::support::batches::assert_images_run_alone;
use crate::support::cases::{assert_follows, expected, input};

const GATHER: &str = "GatherTopk";
const PRIORS: &str = "GridPriorsTRT";

fn gather_case(images: &[usize], [rows, taken]: [usize; 2], rest: &[usize], seed: u64) -> Case {
    let rng = &mut Rng::with_seed(seed);
    let shape = [images, &[taken]].concat();
    let indices: Vec<_> = (0..shape.iter().product()).map(|_| rng.i64(-(rows as i64)..rows as i64)).collect();
    let data = HostTensor::random(&[images, &[rows], rest].concat(), -9.0..9.0, rng);
    Case::default().input(data).input(HostTensor::new(&shape, &indices))
}

fn gather_reference(case: &Case) -> Vec<Expected> {
    let (data, indices) = (input(case, 0), input(case, 1));
    let (axis, rest) = (indices.shape.len() - 1, &data.shape[indices.shape.len()..]);
    let (rows, len) = (data.shape[axis], rest.iter().product::<usize>());
    let values = indices.values.iter().enumerate().flat_map(|(place, index)| {
        let row = place / indices.shape[axis] * rows + index.rem_euclid(rows as f64) as usize;
        data.values[row * len..][..len].to_vec()
    });
    vec![expected(&[&indices.shape, rest].concat(), values)]
}

fn priors_case([rows, columns, anchors]: [usize; 3], width: usize) -> Case {
    let base = HostTensor::random(&[anchors, width], -50.0..50.0, &mut Rng::with_seed(0));
    let side = |len| HostTensor::filled(DType::I64, &[len], 0xa5);
    Case::default().input(base).input(side(rows)).input(side(columns))
}

fn priors_reference(case: &Case, [down, across]: [i64; 2]) -> Vec<Expected> {
    let (base, rows, columns) = (input(case, 0).values, input(case, 1).shape[0], input(case, 2).shape[0]);
    let values = (0..rows * columns).flat_map(|cell| {
        let shift = [(cell % columns) as i64 * across, (cell / columns) as i64 * down];
        base.iter().enumerate().map(move |(field, value)| value + shift[field % 2] as f64)
    });
    vec![expected(&[rows * columns * base.len() / 4, 4], values)]
}

proptest! {
    #![proptest_config(seeded(40))]

    #[test]
    fn gather_follows_its_definition(
        images in prop::collection::vec(0..4usize, 0..3), sizes in [1..30usize, 0..40],
        rest in prop::collection::vec(0..9usize, 0..3), seed in any::<u64>(),
    ) {
        assert_follows(GATHER, &gather_case(&images, sizes, &rest, seed), gather_reference, 0.0);
    }

    #[test]
    fn priors_follow_their_definition(sizes in [0..12usize, 0..12, 0..10], stride in [1..65i64, 1..65]) {
        let case = priors_case(sizes, 4).int("stride_h", stride[0]).int("stride_w", stride[1]);
        assert_follows(PRIORS, &case, |case| priors_reference(case, stride), 1e-7);
    }
}

#[test]
fn large_outputs_are_cut_into_tasks() {
    assert_follows(GATHER, &gather_case(&[3], [50, 700], &[81], 0), gather_reference, 0.0);
    assert_follows(PRIORS, &priors_case([50, 76, 9], 4), |case| priors_reference(case, [1, 1]), 1e-7);
}

#[test]
fn a_gathered_batch_equals_its_images_run_singly() {
    assert_images_run_alone(GATHER, &gather_case(&[3], [20, 7], &[5], 1), &[0, 1]);
}

/// The plugin reads before the image's first row.
#[test]
fn a_negative_index_counts_from_the_end_in_any_integer_type() {
    let values = [10i64, 11, 12, 20, 21, 22];
    for data in
        [HostTensor::new(&[2, 3], &values), HostTensor::new(&[2, 3], &values.map(|value| value as i32))]
    {
        let case = Case::default().input(data).input(HostTensor::new(&[2, 2], &[-1i32, 0, -3, 1]));
        assert_outputs(GATHER, &case, &[expected(&[2, 2], [12.0, 10.0, 20.0, 21.0])], 0.0);
    }
}

#[test]
fn an_index_out_of_range_is_refused() {
    for index in [5, -6, i64::MAX, i64::MIN, 1 << 32] {
        let mut case = gather_case(&[2], [5, 3], &[4], 2);
        case.inputs[1].as_mut().unwrap().values_mut()[4] = index;
        assert_refused(GATHER, &case, &["out of range", "5 rows of data [2, 5, 4]"]);
    }
}

#[test]
fn inconsistent_shapes_are_refused() {
    let mut case = gather_case(&[2], [5, 3], &[4], 3);
    case.inputs[1] = Some(HostTensor::new(&[3, 1], &[0i64; 3]));
    assert_refused(GATHER, &case, &["data [2, 5, 4]", "indices [3, 1]"]);
    assert_refused(PRIORS, &priors_case([2, 2, 3], 5), &["base_anchors [3, 5]"]);
    assert_refused(PRIORS, &priors_case([40_000, 40_000, 3], 4), &["over the limit"]);
}

#[test]
fn mark_returns_its_input() {
    let large = HostTensor::random(&[3, 30_001], -1.0..1.0, &mut Rng::with_seed(4));
    let others = [
        HostTensor::filled(DType::Bool, &[3], 1),
        HostTensor::new(&[], &[7i64]),
        HostTensor::new::<i32>(&[0, 2], &[]),
    ];
    for tensor in others.into_iter().chain([large]) {
        assert_follows(
            "Mark",
            &Case::default().input(tensor).int("func_id", 1),
            |case| vec![input(case, 0)],
            0.0,
        );
    }
}
