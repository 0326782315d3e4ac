//! Holds the NMS ops that list indices to their definitions, and rotated IoU to polygon clipping.

use std::f32::consts::{FRAC_PI_2, FRAC_PI_4, PI};

use proptest::prelude::*;
use rustops::ops::find;
use rustops::ops::standalone::Case;
use rustops::tensor::{DType, HostTensor};

use crate::common::{Expected, assert_outputs, assert_refused, make_wild, run_everywhere, seeded, simulator};
use crate::support::boxes::{CROWD, Scene, floats, greedy, ranked, rotated_iou, scenes, upright_iou};
use crate::support::cases::{assert_follows, attribute, expected, input, with_input};

const ROTATED: &str = "NMSRotated";
const MATCH: &str = "NMSMatch";
const PLAIN: &str = "NonMaxSuppression";
const STANDARD: &str = "StandardNMS";
const SOFT: &str = "SoftNonMaxSuppression";

fn class_major(scene: &Scene, width: usize) -> Case {
    let Scene { images, boxes, classes, .. } = *scene;
    Case::default().input(scene.boxes(&[images, boxes, width])).input(scene.scores(&[images, classes, boxes]))
}

fn rotated_case(scene: &Scene, iou: f32, score: f32) -> Case {
    class_major(scene, 5).float("iou_threshold", iou).float("score_threshold", score)
}

fn match_case(scene: &Scene, iou: f32, score: f32) -> Case {
    class_major(scene, 4).input(floats(&[1], &[iou])).input(floats(&[], &[score]))
}

fn standard_case(scene: &Scene, keep: i64, iou: f32, score: Option<f32>) -> Case {
    let case = class_major(scene, 4).int("center_point_box", 0).input(HostTensor::new(&[1], &[keep]));
    case.input(floats(&[], &[iou])).input(score.map(|score| floats(&[1], &[score])))
}

/// Serves both the plain op and the soft one.
fn single_case(scene: &Scene, iou: f32, offset: i64) -> Case {
    let case = Case::default().input(scene.boxes(&[scene.boxes, 4])).input(scene.scores(&[scene.boxes]));
    let case = case.int("method", 1).float("sigma", 0.5).float("min_score", 0.1);
    case.float("iou_threshold", iou).int("offset", offset)
}

fn rows(width: usize, values: &[usize]) -> Vec<Expected> {
    vec![expected(&[values.len() / width, width], values.iter().map(|&value| value as f64))]
}

/// Joins what `list` gives for the boxes and scores of each image and class.
fn rows_by_class<const N: usize>(
    case: &Case,
    list: impl Fn(&[&[f64]], &[f64]) -> Vec<[usize; N]>,
) -> Vec<Expected> {
    let (boxes, scores) = (input(case, 0), input(case, 1));
    let (classes, count) = (scores.shape[1], scores.shape[2]);
    let boxes: Vec<_> = boxes.values.chunks(boxes.shape[2]).collect();
    let mut values = Vec::new();
    for (task, scores) in scores.values.chunks(count.max(1)).enumerate() {
        for row in list(&boxes[task / classes * count..][..count], scores) {
            values.extend([task / classes, task % classes].into_iter().chain(row));
        }
    }
    rows(2 + N, &values)
}

fn rotated_reference(case: &Case) -> Vec<Expected> {
    let (iou, least) = (attribute(case, "iou_threshold"), attribute(case, "score_threshold"));
    rows_by_class(case, |boxes, scores| {
        let candidates = ranked((0..scores.len()).filter(|&i| scores[i] > least), |i| scores[i]);
        greedy(candidates, |a, b| rotated_iou(boxes[a], boxes[b]) > iou).into_iter().map(|i| [i]).collect()
    })
}

fn standard_reference(case: &Case) -> Vec<Expected> {
    let (keep, iou) = (input(case, 2).values[0] as usize, input(case, 3).values[0]);
    let least = case.inputs[4].as_ref().map(|least| least.to_f64()[0]);
    let corners = |b: &[f64]| match attribute(case, "center_point_box") {
        0.0 => [b[0].min(b[2]), b[1].min(b[3]), b[0].max(b[2]), b[1].max(b[3])],
        _ => [b[0] - b[2] / 2.0, b[1] - b[3] / 2.0, b[0] + b[2] / 2.0, b[1] + b[3] / 2.0],
    };
    rows_by_class(case, |boxes, scores| {
        let boxes: Vec<_> = boxes.iter().map(|values| corners(values)).collect();
        let passing = (0..scores.len()).filter(|&i| least.is_none_or(|least| scores[i] > least));
        let kept =
            greedy(ranked(passing, |i| scores[i]), |a, b| upright_iou(&boxes[a], &boxes[b], 0.0) > iou);
        kept.into_iter().take(keep).map(|i| [i]).collect()
    })
}

fn match_reference(case: &Case) -> Vec<Expected> {
    let (iou, least) = (input(case, 2).values[0], input(case, 3).values[0]);
    rows_by_class(case, |boxes, scores| {
        let (mut unclaimed, mut pairs) = (ranked(0..scores.len(), |i| scores[i]), Vec::new());
        while let Some((&leader, rest)) = unclaimed.split_first() {
            let claimed: Vec<_>;
            (claimed, unclaimed) =
                rest.iter().partition(|&&i| upright_iou(boxes[leader], boxes[i], 0.0) >= iou);
            pairs.extend(claimed.into_iter().filter(|_| scores[leader] > least).map(|i| [leader, i]));
        }
        pairs
    })
}

fn plain_reference(case: &Case) -> Vec<Expected> {
    let (boxes, scores) = (input(case, 0).values, input(case, 1).values);
    let iou = |a: usize, b: usize| upright_iou(&boxes[4 * a..], &boxes[4 * b..], attribute(case, "offset"));
    let kept =
        greedy(ranked(0..scores.len(), |i| scores[i]), |a, b| iou(a, b) > attribute(case, "iou_threshold"));
    vec![expected(&[kept.len()], kept.iter().map(|&i| i as f64))]
}

fn soft_reference(case: &Case) -> Vec<Expected> {
    let boxes = input(case, 0).values;
    let [method, bar, sigma, least, offset] =
        ["method", "iou_threshold", "sigma", "min_score", "offset"].map(|name| attribute(case, name));
    let mut list: Vec<_> =
        input(case, 1).values.into_iter().enumerate().filter(|entry| !entry.1.is_nan()).collect();
    let mut done = 0;
    while done < list.len() {
        let best = ranked(done..list.len(), |position| list[position].1)[0];
        list.swap(done, best);
        let mut position = done + 1;
        while position < list.len() {
            let iou = upright_iou(&boxes[4 * list[done].0..], &boxes[4 * list[position].0..], offset);
            list[position].1 *= match method {
                2.0 => (-iou * iou / sigma).exp(),
                _ if iou < bar => 1.0,
                1.0 => 1.0 - iou,
                _ => 0.0,
            };
            if list[position].1 < least {
                list.swap_remove(position);
            } else {
                position += 1;
            }
        }
        done += 1;
    }
    let dets = list.iter().flat_map(|&(index, score)| boxes[4 * index..][..4].iter().copied().chain([score]));
    vec![expected(&[done, 5], dets), expected(&[done], list.iter().map(|entry| entry.0 as f64))]
}

/// One image and class of rotated boxes, best first.
fn in_order(boxes: &[[f32; 5]], iou: f32) -> Case {
    let scores: Vec<_> = (0..boxes.len()).map(|rank| 1.0 / (1 + rank) as f32).collect();
    let case = Case::default().input(floats(&[1, boxes.len(), 5], boxes.as_flattened()));
    case.input(floats(&[1, 1, boxes.len()], &scores))
        .float("iou_threshold", iou)
        .float("score_threshold", 0.0)
}

/// Finds the IoU from the threshold at which one box begins to suppress the other.
#[track_caller]
fn assert_iou(a: [f32; 5], b: [f32; 5], iou: f32) {
    for pair in [[a, b], [b, a]] {
        assert_outputs(ROTATED, &in_order(&pair, iou - 1e-5), &rows(3, &[0, 0, 0]), 0.0);
        assert_outputs(ROTATED, &in_order(&pair, iou + 1e-5), &rows(3, &[0, 0, 0, 0, 0, 1]), 0.0);
    }
}

prop_compose! {
    /// Often on a grid and at right angles, so that edges and corners coincide.
    fn rotated_boxes()(
        sizes in proptest::array::uniform4(prop_oneof![(1..6).prop_map(|n| n as f32), 0.05..6f32]),
        angle in prop_oneof![(-4..5).prop_map(|n| n as f32 * FRAC_PI_4), -7.0..7f32, -1e-4..1e-4f32],
    ) -> [f32; 5] {
        [sizes[0] + 3000.0, sizes[1] - 500.0, sizes[2] * 2.0, sizes[3] * 2.0, angle]
    }
}

proptest! {
    #![proptest_config(seeded(24))]

    #[test]
    fn rotated_follows_its_definition(scene in scenes(), iou in 0.0..0.9f32, score in 0..8) {
        assert_follows(ROTATED, &rotated_case(&scene, iou, score as f32 / 8.0), rotated_reference, 0.0);
    }

    #[test]
    fn standard_follows_its_definition(
        scene in scenes(), keep in prop_oneof![-1..9i64, Just(i64::MAX)], iou in 0.0..0.9f32,
        score in prop::option::of(0..8), centred in 0..2i64,
    ) {
        let mut case = standard_case(&scene, keep, iou, score.map(|score| score as f32 / 8.0));
        let corners = case.inputs[0].as_mut().unwrap().values_mut::<f32>();
        corners.chunks_mut(4).step_by(3).for_each(|corners| corners.swap(0, 2));
        let case = case.int("center_point_box", centred);
        assert_outputs(STANDARD, &case, &standard_reference(&case), 0.0);
    }

    #[test]
    fn match_follows_its_definition(scene in scenes(), iou in 0.0..0.9f32, score in 0..8) {
        assert_follows(MATCH, &match_case(&scene, iou, score as f32 / 8.0), match_reference, 0.0);
    }

    #[test]
    fn plain_follows_its_definition(scene in scenes(), iou in 0.0..0.9f32, offset in 0..2i64) {
        assert_follows(PLAIN, &single_case(&scene, iou, offset), plain_reference, 0.0);
    }

    #[test]
    fn soft_follows_its_definition(scene in scenes(), iou in 0.0..0.9f32, offset in 0..2i64, method in 0..3i64) {
        assert_follows(SOFT, &single_case(&scene, iou, offset).int("method", method), soft_reference, 2e-6);
    }

    #[test]
    fn rotated_iou_agrees_with_clipping(pairs in prop::collection::vec([rotated_boxes(), rotated_boxes()], 12)) {
        for [a, b] in pairs {
            assert_iou(a, b, rotated_iou(&a.map(f64::from), &b.map(f64::from)) as f32);
        }
    }
}

/// From 512 boxes on, of which 256 may be kept, the whole GPU compares them.
#[test]
fn many_survivors_are_kept_in_order() {
    // The output has room to spare; fills in the round; and is still short when the round is over.
    for (images, boxes, keep, iou) in [(2, 700, 700, 0.8), (1, 1500, 1100, 0.9), (1, 2400, 256, 0.55)] {
        let scene = Scene { images, boxes, classes: images, levels: 300, objects: 30, seed: 3 };
        let case = standard_case(&scene, keep, iou, Some(0.01));
        assert_outputs(STANDARD, &case, &standard_reference(&case), 0.0);
    }
    let case = rotated_case(&Scene { images: 1, boxes: 530, classes: 2, ..CROWD }, 0.6, 0.1);
    assert_outputs(ROTATED, &case, &rotated_reference(&case), 0.0);
}

/// Each box suppresses only the next, so whether the last survives depends on all the others.
#[test]
fn a_long_chain_of_suppression_keeps_every_other_box() {
    let chain: Vec<_> = (0..1100).map(|step| [step as f32, 0.0, 1.5, 1.0, 0.0]).collect();
    // The first stands apart, so that a survivor is at the end of each warp.
    let boxes = [&[[-9.0, 0.0, 1.0, 1.0, 0.0]], &chain[..]].concat();
    let kept: Vec<_> =
        [0].into_iter().chain((1..boxes.len()).step_by(2)).flat_map(|index| [0, 0, index]).collect();
    assert_outputs(ROTATED, &in_order(&boxes, 0.1), &rows(3, &kept), 0.0);
}

#[test]
fn standard_has_the_defaults_and_the_range_that_onnx_gives_it() {
    let mut case = standard_case(&CROWD, 5, 0.0, None);
    case.inputs[1].as_mut().unwrap().values_mut::<f32>()[..CROWD.boxes].fill(f32::NEG_INFINITY);
    let expected = standard_reference(&case);
    assert_outputs(STANDARD, &with_input(case.clone(), 4, floats(&[0], &[])), &expected, 0.0);
    case.inputs.truncate(3);
    assert_outputs(STANDARD, &case, &expected, 0.0);
    assert_outputs(STANDARD, &class_major(&CROWD, 4), &rows(3, &[]), 0.0);
    for iou in [-0.1, 1.1, f32::NAN] {
        assert_refused(
            STANDARD,
            &standard_case(&CROWD, 5, iou, None),
            &["iou_threshold must be from 0 to 1"],
        );
    }
    assert_refused(STANDARD, &case.int("center_point_box", 2), &["'center_point_box'"]);
}

#[test]
fn standard_counts_only_the_boxes_that_it_may_keep_against_the_limit() {
    let scene = Scene { images: 1, boxes: 140_000, classes: 1, ..CROWD };
    assert_refused(STANDARD, &standard_case(&scene, 130_000, 0.5, None), &["18200000000 box comparisons"]);
    let case = standard_case(&scene, 1, 0.0, None);
    assert_outputs(STANDARD, &case, &standard_reference(&case), 0.0);
}

#[test]
fn on_the_simulator_a_list_takes_one_wait() {
    let op = rustops::ops::private_registry().find(|op| op.name == STANDARD).unwrap();
    // The second has so many boxes that the comparisons are counted too.
    for scene in [CROWD, Scene { images: 1, boxes: 140_000, classes: 1, ..CROWD }] {
        let (case, stream) = (standard_case(&scene, i64::MAX, 0.5, Some(0.999)), crate::common::stream());
        let uploaded = rustops::ops::Uploaded::new(&case, op, &stream).unwrap();
        simulator().take_activity();
        uploaded.queue(&*case.build(op).unwrap(), false).unwrap();
        assert_eq!(simulator().take_activity().stream_waits, 1);
    }
}

#[test]
fn rotated_iou_copes_with_identical_boxes_and_shared_edges() {
    let slanted = [5.0, 7.0, 6.0, 2.0, 0.3];
    assert_iou(slanted, slanted, 1.0);
    assert_iou(slanted, [5.0, 7.0, 6.0, 2.0, 0.3 + PI], 1.0);
    assert_iou(slanted, [5.0, 7.0, 2.0, 6.0, 0.3 - FRAC_PI_2], 1.0);
    assert_iou(slanted, [5.0, 7.0, 3.0, 2.0, 0.3], 0.5);
    assert_iou([0.0, 0.0, 2.0, 2.0, 0.0], [2.0, 0.0, 2.0, 2.0, 0.0], 0.0);
    assert_iou([0.0, 0.0, 2.0, 2.0, 0.0], [0.0, 0.0, 2.0, 2.0, FRAC_PI_4], 0.5f32.sqrt());
}

#[test]
fn rounding_takes_no_iou_past_0_or_1() {
    assert_follows(ROTATED, &rotated_case(&CROWD, 0.0, 0.0), rotated_reference, 0.0);
    let twins: Vec<_> = (0..40).map(|step| [1.0, 2.0, 3.3, 1.7, (step / 2) as f32 * 0.37]).collect();
    let all: Vec<_> = (0..twins.len()).flat_map(|index| [0, 0, index]).collect();
    assert_outputs(ROTATED, &in_order(&twins, 1.0), &rows(3, &all), 0.0);
}

/// mmdeploy's kernels let it remove every other box.
#[test]
fn a_rotated_box_of_no_size_suppresses_nothing() {
    let case =
        in_order(&[[1.0, 1.0, 0.0, 0.0, 0.0], [1.0, 1.0, 4.0, 4.0, 0.0], [90.0, 9.0, 4.0, 4.0, 1.0]], 0.1);
    assert_outputs(ROTATED, &case, &rows(3, &[0, 0, 0, 0, 0, 1, 0, 0, 2]), 0.0);
}

/// mmcv's CPU kernel suppresses here, and the CUDA kernel that models are trained with does not.
#[test]
fn a_rotated_iou_at_the_threshold_does_not_suppress() {
    let case = in_order(&[[0.0, 0.0, 4.0, 2.0, 0.0], [0.0, 0.0, 2.0, 2.0, 0.0]], 0.5);
    assert_outputs(ROTATED, &case, &rows(3, &[0, 0, 0, 0, 0, 1]), 0.0);
}

#[test]
fn match_claims_at_the_threshold_and_omits_lone_and_borderline_leaders() {
    let pair = |x: f32| [x, 0.0, x + 4.0, 2.0, x, 0.0, x + 2.0, 2.0];
    let boxes = [&pair(0.0)[..], &pair(10.0), &[20.0, 0.0, 22.0, 2.0]].concat();
    let case = with_input(match_case(&CROWD, 0.5, 0.25), 0, floats(&[1, 5, 4], &boxes));
    let case = with_input(case, 1, floats(&[1, 1, 5], &[0.1, 0.9, 0.25, 0.2, 0.8]));
    assert_outputs(MATCH, &case, &rows(4, &[0, 0, 1, 0]), 0.0);
    assert_follows(MATCH, &match_case(&CROWD, 0.0, 0.5), match_reference, 0.0);
}

#[test]
fn soft_emits_the_best_box_even_below_the_least_score() {
    let case = single_case(&CROWD, 0.5, 0).float("min_score", 2.0);
    assert_eq!(soft_reference(&case)[1].shape, [1]);
    assert_follows(SOFT, &case, soft_reference, 0.0);
}

#[test]
fn nothing_to_keep_gives_no_rows() {
    for scene in
        [Scene { images: 0, ..CROWD }, Scene { boxes: 0, ..CROWD }, Scene { classes: 0, ..CROWD }, CROWD]
    {
        assert_outputs(ROTATED, &rotated_case(&scene, 0.5, 1.0), &rows(3, &[]), 0.0);
        assert_outputs(MATCH, &match_case(&scene, 0.5, 1.0), &rows(4, &[]), 0.0);
    }
    let none = single_case(&Scene { boxes: 0, ..CROWD }, 0.5, 0);
    assert_outputs(PLAIN, &none, &[expected(&[0], [])], 0.0);
    assert_outputs(SOFT, &none, &[expected(&[0, 5], []), expected(&[0], [])], 0.0);
}

fn every_op(scene: &Scene) -> [(&'static str, Case); 4] {
    let single = single_case(scene, 0.4, 0);
    [
        (ROTATED, rotated_case(scene, 0.4, -1.0)),
        (MATCH, match_case(scene, 0.4, 0.5)),
        (PLAIN, single.clone()),
        (SOFT, single),
    ]
}

#[test]
fn wild_scores_rank_as_numbers_do_and_nan_is_no_candidate() {
    let references = [rotated_reference, match_reference, plain_reference, soft_reference];
    for ((op, mut case), reference) in every_op(&CROWD).into_iter().zip(references) {
        let scores = case.inputs[1].as_mut().unwrap();
        make_wild(scores, &mut fastrand::Rng::with_seed(1));
        scores.values_mut::<f32>()[..4].copy_from_slice(&[-0.0, 0.0, -0.0, -0.5]);
        assert_outputs(op, &case, &reference(&case), 2e-6);
    }
}

#[test]
fn wild_boxes_give_valid_indices() {
    for (op, mut case) in every_op(&CROWD) {
        make_wild(case.inputs[0].as_mut().unwrap(), &mut fastrand::Rng::with_seed(2));
        for (target, outputs) in run_everywhere(op, &case) {
            let indices = outputs.unwrap().pop().unwrap().to_f64();
            let is_valid = |index| (0.0..CROWD.boxes as f64).contains(index);
            assert!(!indices.is_empty() && indices.iter().all(is_valid), "{target}");
        }
    }
}

#[test]
fn a_box_that_is_not_finite_overlaps_nothing() {
    for (field, wild) in (0..5).flat_map(|field| [(field, f32::NAN), (field, f32::INFINITY)]) {
        let mut boxes = [[1.0, 1.0, 4.0, 4.0, 0.5]; 4];
        (boxes[0][field], boxes[2][field]) = (wild, wild);
        assert_outputs(ROTATED, &in_order(&boxes, 0.1), &rows(3, &[0, 0, 0, 0, 0, 1, 0, 0, 2]), 0.0);
    }
}

#[test]
fn too_many_candidates_are_refused() {
    for (op, case) in every_op(&Scene { images: 1, boxes: 190_000, classes: 1, ..CROWD }) {
        assert_refused(op, &case, &["box comparisons are over the limit of", "2^34"]);
    }
    // No one class is too much.
    for (op, case) in &every_op(&Scene { images: 1, boxes: 120_000, classes: 3, ..CROWD })[..2] {
        assert_refused(op, case, &["box comparisons are over the limit of 17179869184"]);
    }
}

#[test]
fn boxes_below_the_threshold_do_not_count_against_the_limit() {
    let scene = Scene { images: 1, boxes: 140_000, classes: 2, ..CROWD };
    let case = rotated_case(&scene, 0.4, 0.999);
    assert_outputs(ROTATED, &case, &rotated_reference(&case), 0.0);
}

#[test]
fn inconsistent_inputs_and_attributes_are_refused() {
    for (op, case) in every_op(&CROWD) {
        assert_refused(
            op,
            &with_input(case, 0, HostTensor::filled(DType::F32, &[2, 149, 4], 0)),
            &["boxes [2, 149, 4]"],
        );
    }
    let case = with_input(match_case(&CROWD, 0.5, 0.5), 2, floats(&[2], &[0.5; 2]));
    assert_refused(MATCH, &case, &["iou_threshold [2]", "one value"]);
    assert_refused(ROTATED, &class_major(&CROWD, 5), &["'score_threshold' is missing"]);
    assert_refused(PLAIN, &single_case(&CROWD, 0.5, 2), &["'offset'"]);
    assert_refused(SOFT, &single_case(&CROWD, 0.5, 0).int("method", 3), &["'method'"]);
}

#[test]
fn the_standard_op_of_the_same_name_is_not_ours() {
    assert!(find("", PLAIN).is_none() && find("ai.onnx", PLAIN).is_none() && find("mmcv", PLAIN).is_some());
}
