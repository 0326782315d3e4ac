//! Holds the running extremes to PyTorch's rule, applied one value at a time.

use proptest::prelude::*;
use rustops::ops::standalone::Case;
use rustops::tensor::HostTensor;

use crate::common::{Expected, assert_outputs, assert_refused, make_wild, seeded};
use crate::support::batches::assert_images_run_alone;
use crate::support::cases::{assert_follows, expected, input};

const POOL: &str = "MMCVCornerPool";

/// Few distinct values, so that there are many ties.
fn random_case(shape: &[usize], is_wild: bool, seed: u64) -> Case {
    let rng = &mut fastrand::Rng::with_seed(seed);
    let mut tensor = HostTensor::random(shape, -30.0..10.0, rng);
    tensor.values_mut::<f32>().iter_mut().for_each(|value| *value = value.round());
    if is_wild {
        make_wild(&mut tensor, rng);
    }
    Case::default().input(tensor)
}

fn reference(case: &Case, axis: usize, sign: f64, is_backward: bool) -> Vec<Expected> {
    let Expected { shape, values } = input(case, 0);
    let (len, stride) = (shape[axis], shape[axis + 1..].iter().product::<usize>());
    let extreme = |index: usize| {
        let own = index / stride % len;
        let at = |position: usize| values[index - own * stride + position * stride];
        let takes_over = |best, next| at(next).is_nan() || sign * at(next) >= sign * at(best);
        let range = if is_backward { own..len } else { 0..own + 1 };
        let best = range.reduce(|best, next| if takes_over(best, next) { next } else { best }).unwrap();
        (at(best), best as f64)
    };
    let (extremes, positions): (Vec<_>, Vec<_>) = (0..values.len()).map(extreme).unzip();
    vec![expected(&shape, extremes), expected(&shape, positions)]
}

proptest! {
    #![proptest_config(seeded(48))]

    #[test]
    fn cumulative_extremes_follow_their_definition(
        shape in prop::collection::vec(0..36usize, 1..4), dim in -3..3i64, is_minimum in any::<bool>(),
        is_wild in any::<bool>(), seed in any::<u64>(),
    ) {
        let (rank, (op, sign)) = (shape.len() as i64, if is_minimum { ("cummin", -1.0) } else { ("cummax", 1.0) });
        let case = random_case(&shape, is_wild, seed).int("dim", dim % rank);
        assert_follows(op, &case, |case| reference(case, dim.rem_euclid(rank) as usize, sign, false), 0.0);
    }

    #[test]
    fn corner_pooling_follows_its_definition(
        shape in [0..3usize, 1..4, 1..40, 1..40], mode in 0..4usize, is_wild in any::<bool>(), seed in any::<u64>(),
    ) {
        let case = random_case(&shape, is_wild, seed).int("mode", mode as i64);
        assert_follows(POOL, &case, |case| reference(case, 2 + mode / 2, 1.0, mode % 2 == 0)[..1].to_vec(), 0.0);
    }
}

/// mmcv's kernel skips it.
#[test]
fn nan_takes_over_and_the_later_position_wins_a_tie() {
    let case = Case::default().input(HostTensor::new(&[5], &[1.0, 1.0, 0.0, f32::NAN, 5.0])).int("dim", 0);
    let outputs =
        [expected(&[5], [1.0, 1.0, 1.0, f64::NAN, f64::NAN]), expected(&[5], [0.0, 1.0, 1.0, 3.0, 3.0])];
    assert_outputs("cummax", &case, &outputs, 0.0);
}

#[test]
fn wide_slabs_work_and_a_batch_equals_its_images_run_singly() {
    let case = random_case(&[3, 2, 9, 1100], false, 0).int("dim", 2).int("mode", 2);
    assert_follows("cummax", &case, |case| reference(case, 2, 1.0, false), 0.0);
    assert_images_run_alone("cummin", &case, &[0]);
    assert_images_run_alone(POOL, &case, &[0]);
}

#[test]
fn a_missing_axis_or_mode_is_refused() {
    let case = random_case(&[2, 3], false, 0);
    assert_refused("cummax", &case.clone().int("dim", -3), &["input [2, 3] has no axis -3"]);
    assert_refused(POOL, &case.clone().int("mode", 0), &["input [2, 3] must have 4 axes"]);
    assert_refused(POOL, &case.int("mode", 4), &["'mode'"]);
}
