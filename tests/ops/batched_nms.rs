//! Holds the batched NMS plugins to their definitions, computed naively in f64.

use proptest::prelude::*;
use rustops::ops::standalone::Case;
use rustops::tensor::HostTensor;

use crate::common::{Expected, assert_outputs, assert_refused, make_wild, run_everywhere, seeded};
use crate::support::batches::assert_images_run_alone;
use crate::support::boxes::{CROWD, Scene, floats, greedy, ranked, rotated_iou, scenes, upright_iou};
use crate::support::cases::{assert_follows, attribute, expected, input, with_input};

const UPRIGHT: &str = "TRTBatchedNMS";
const ROTATED: &str = "TRTBatchedRotatedNMS";
const BEV: &str = "TRTBatchedBEVNMS";
const NVIDIA: &str = "BatchedNMSDynamic_TRT";
const EFFICIENT: &str = "EfficientNMS_TRT";

#[derive(Clone, Debug)]
struct Head {
    scene: Scene,
    shares_boxes: bool,
    topk: i64,
    keep: i64,
    score: f32,
    iou: f32,
    background: i64,
    clips: bool,
}

const PLAIN: Head = Head {
    scene: CROWD,
    shares_boxes: true,
    topk: -1,
    keep: 60,
    score: 0.25,
    iou: 0.5,
    background: -1,
    clips: false,
};

prop_compose! {
    fn heads()(
        scene in scenes(), shares_boxes in any::<bool>(), topk in prop_oneof![Just(-1), 1..100i64],
        keep in prop_oneof![1..12i64, 1..300i64], score in 0..8, iou in 0.0..0.9f32, background in -1..3i64,
        clips in prop::bool::weighted(0.2),
    ) -> Head {
        Head { scene, shares_boxes, topk, keep, score: score as f32 / 8.0, iou, background, clips }
    }
}

impl Head {
    /// Has the attributes of every plugin, since each ignores the others'.
    fn case(&self, width: usize) -> Case {
        let Scene { images, boxes, classes, .. } = self.scene;
        let shape = [images, boxes, if self.shares_boxes { 1 } else { classes }, width];
        let mut case = Case::default()
            .input(self.scene.boxes(&shape))
            .input(self.scene.scores(&[images, boxes, classes]));
        let ints: [(&[_], i64); _] = [
            (&["num_classes", "numClasses"], classes as i64),
            (&["topk", "topK"], self.topk),
            (&["keep_topk", "keepTopK", "max_output_boxes"], self.keep),
            (&["background_label_id", "backgroundLabelId", "background_class"], self.background),
            (&["clip_boxes", "clipBoxes"], self.clips.into()),
            (&["isNormalized", "caffeSemantics", "return_index"], 1),
            (&["box_coding", "score_activation", "class_agnostic"], 0),
        ];
        for (names, value) in ints {
            case = names.iter().fold(case, |case, name| case.int(name, value));
        }
        let case = case.float("score_threshold", self.score).float("scoreThreshold", self.score);
        case.float("iou_threshold", self.iou).float("iouThreshold", self.iou)
    }

    /// One image and class, with the given boxes and scores.
    fn with(&self, boxes: &[[f32; 4]], scores: &[f32]) -> Case {
        let case = Head { scene: Scene { classes: 1, ..CROWD }, ..self.clone() }.case(4);
        let case = with_input(case, 0, floats(&[1, boxes.len(), 1, 4], boxes.as_flattened()));
        with_input(case, 1, floats(&[1, scores.len(), 1], scores))
    }
}

#[derive(Clone)]
struct Detection {
    index: usize,
    class: usize,
    score: f64,
    coordinates: Vec<f64>,
}

/// Each image's pairs of a box and a class other than the background, box by box.
fn detections(case: &Case) -> Vec<Vec<Detection>> {
    let (boxes, scores) = (input(case, 0), input(case, 1));
    let [images, count, classes] = scores.shape[..] else { unreachable!() };
    let (width, own) =
        (*boxes.shape.last().unwrap(), if boxes.shape.len() == 4 { boxes.shape[2] } else { 1 });
    let detection = |image: usize, index: usize, class: usize| Detection {
        index,
        class,
        score: scores.values[(image * count + index) * classes + class],
        coordinates: boxes.values[((image * count + index) * own + class % own) * width..][..width].to_vec(),
    };
    let pairs =
        || (0..count * classes).filter(|pair| (pair % classes) as f64 != attribute(case, "background_class"));
    (0..images)
        .map(|image| pairs().map(|pair| detection(image, pair / classes, pair % classes)).collect())
        .collect()
}

/// Suppresses class by class, and then merges.
fn survivors(case: &Case, iou: impl Fn(&[f64], &[f64]) -> f64) -> Vec<Vec<Detection>> {
    let [classes, topk, least, bar, clips] =
        ["num_classes", "topk", "score_threshold", "iou_threshold", "clip_boxes"]
            .map(|name| attribute(case, name));
    let survive = |all: &Vec<Detection>| {
        let kept = (0..classes as usize).flat_map(|class| {
            let mut candidates =
                ranked(all.iter().filter(|d| d.class == class && d.score > least), |d| d.score);
            candidates.truncate(if topk > 0.0 { topk as usize } else { usize::MAX });
            greedy(candidates, |a, b| iou(&a.coordinates, &b.coordinates) > bar)
        });
        let mut merged: Vec<_> = ranked(kept, |d| d.score).into_iter().cloned().collect();
        if clips == 1.0 {
            merged
                .iter_mut()
                .flat_map(|d| &mut d.coordinates)
                .for_each(|value| *value = value.clamp(0.0, 1.0));
        }
        merged
    };
    detections(case).iter().map(survive).collect()
}

/// An output with `padding.len()` values for each of the places in each image.
fn padded(
    case: &Case,
    kept: &[Vec<Detection>],
    padding: &[f64],
    row: impl Fn(&Detection) -> Vec<f64>,
) -> Expected {
    let keep = attribute(case, "keep_topk") as usize;
    let places = kept.iter().flat_map(|image| (0..keep).map(|place| image.get(place)));
    let shape = [kept.len(), keep, padding.len()];
    expected(
        &shape[..if padding.len() == 1 { 2 } else { 3 }],
        places.flat_map(|d| d.map_or(padding.to_vec(), &row)),
    )
}

fn mmdeploy_reference(case: &Case) -> Vec<Expected> {
    let width = *input(case, 0).shape.last().unwrap();
    let kept = survivors(case, |a, b| if width == 4 { upright_iou(a, b, 0.0) } else { rotated_iou(a, b) });
    vec![
        padded(case, &kept, &vec![0.0; width + 1], |d| [&d.coordinates[..], &[d.score]].concat()),
        padded(case, &kept, &[-1.0], |d| vec![d.class as f64]),
        padded(case, &kept, &[-1.0], |d| vec![d.index as f64]),
    ]
}

fn counted_outputs(case: &Case, kept: &[Vec<Detection>], no_class: f64) -> Vec<Expected> {
    vec![
        expected(
            &[kept.len(), 1],
            kept.iter().map(|image| attribute(case, "keep_topk").min(image.len() as f64)),
        ),
        padded(case, kept, &[0.0; 4], |d| d.coordinates.clone()),
        padded(case, kept, &[0.0], |d| vec![d.score]),
        padded(case, kept, &[no_class], |d| vec![d.class as f64]),
    ]
}

fn ordered(c: &[f64]) -> [f64; 4] {
    [c[0].min(c[2]), c[1].min(c[3]), c[0].max(c[2]), c[1].max(c[3])]
}

fn nvidia_reference(case: &Case) -> Vec<Expected> {
    let offset = 1.0 - attribute(case, "isNormalized");
    let area = |c: [f64; 4], offset: f64| (c[2] - c[0] + offset) * (c[3] - c[1] + offset);
    let kept = survivors(case, |a, b| {
        let (a, b) = (ordered(a), ordered(b));
        let common = [a[0].max(b[0]), a[1].max(b[1]), a[2].min(b[2]), a[3].min(b[3])];
        let intersection = area(common, offset * attribute(case, "caffeSemantics"));
        if common == ordered(&common) {
            intersection / (area(a, offset) + area(b, offset) - intersection)
        } else {
            0.0
        }
    });
    counted_outputs(case, &kept, -1.0)
}

fn decoded(given: &[f64], anchor: Option<&[f64]>, is_centred: bool) -> Vec<f64> {
    let corners = |[x, y, w, h]: [f64; 4]| vec![x - w / 2.0, y - h / 2.0, x + w / 2.0, y + h / 2.0];
    match (anchor, is_centred) {
        (None, false) => given.to_vec(),
        (None, true) => corners(given.try_into().unwrap()),
        (Some(anchor), false) => (0..4).map(|i| ordered(given)[i] + ordered(anchor)[i]).collect(),
        (Some(a), true) => corners([
            given[0] * a[2] + a[0],
            given[1] * a[3] + a[1],
            a[2] * given[2].exp(),
            a[3] * given[3].exp(),
        ]),
    }
}

fn efficient_reference(case: &Case) -> Vec<Expected> {
    let [least, bar, coding, activation, agnostic] =
        ["score_threshold", "iou_threshold", "box_coding", "score_activation", "class_agnostic"]
            .map(|name| attribute(case, name));
    let anchors = (case.inputs.len() == 3).then(|| input(case, 2));
    let survive = |(image, mut all): (usize, Vec<Detection>)| {
        for d in &mut all {
            let anchor =
                anchors.as_ref().map(|a| &a.values[(image % a.shape[0] * a.shape[1] + d.index) * 4..][..4]);
            d.coordinates = decoded(&d.coordinates, anchor, coding == 1.0);
            d.score = if activation == 1.0 { 1.0 / (1.0 + (-d.score).exp()) } else { d.score };
        }
        let candidates = ranked(all.iter().filter(|d| d.score >= least), |d| d.score).into_iter().take(5000);
        let kept = greedy(candidates, |a, b| {
            (agnostic == 1.0 || a.class == b.class)
                && upright_iou(&ordered(&a.coordinates), &ordered(&b.coordinates), 0.0) >= bar
        });
        kept.into_iter().cloned().collect()
    };
    counted_outputs(case, &detections(case).into_iter().enumerate().map(survive).collect::<Vec<_>>(), 0.0)
}

fn with_some_corners_swapped(mut case: Case) -> Case {
    for (index, corners) in
        case.inputs[0].as_mut().unwrap().values_mut::<f32>().chunks_mut(4).enumerate().step_by(3)
    {
        corners.swap(index % 2, index % 2 + 2);
    }
    case
}

type Reference = fn(&Case) -> Vec<Expected>;

const EVERY_OP: [(&str, usize, Reference); 4] = [
    (UPRIGHT, 4, mmdeploy_reference),
    (BEV, 5, mmdeploy_reference),
    (NVIDIA, 4, nvidia_reference),
    (EFFICIENT, 4, efficient_reference),
];

proptest! {
    #![proptest_config(seeded(24))]

    #[test]
    fn upright_follows_its_definition(head in heads()) {
        assert_follows(UPRIGHT, &head.case(4), mmdeploy_reference, 0.0);
    }

    #[test]
    fn rotated_follows_its_definition(head in heads()) {
        assert_follows(ROTATED, &head.case(5), mmdeploy_reference, 0.0);
    }

    #[test]
    fn nvidia_follows_its_definition(head in heads(), is_normalized in 0..2i64, caffe in 0..2i64) {
        let case = head.case(4).int("isNormalized", is_normalized).int("caffeSemantics", caffe);
        assert_follows(NVIDIA, &with_some_corners_swapped(case), nvidia_reference, 0.0);
    }

    #[test]
    fn efficient_follows_its_definition(head in heads(), [coding, activation, agnostic] in [0..2i64, 0..2, 0..2]) {
        let case = head.case(4).int("box_coding", coding).int("score_activation", activation);
        let case = with_some_corners_swapped(case.int("class_agnostic", agnostic));
        assert_follows(EFFICIENT, &case, efficient_reference, 4e-6);
    }

    #[test]
    fn efficient_decodes_with_anchors(head in heads(), coding in 0..2i64, shares_anchors in any::<bool>()) {
        let Scene { images, boxes, seed, .. } = head.scene;
        let deltas = HostTensor::random(&[images, boxes, 4], -0.3..0.3, &mut fastrand::Rng::with_seed(seed));
        let anchors = head.scene.boxes(&[if shares_anchors { 1 } else { images }, boxes, 4]);
        let case = with_input(head.case(4), 0, deltas).input(anchors).int("box_coding", coding);
        assert_follows(EFFICIENT, &case, efficient_reference, 1e-5);
    }
}

#[test]
fn a_batch_equals_its_images_run_singly() {
    for (op, width, _) in EVERY_OP {
        assert_images_run_alone(op, &Head { shares_boxes: false, ..PLAIN }.case(width), &[0, 1]);
    }
}

#[test]
fn nothing_to_keep_gives_all_padding() {
    for scene in [Scene { images: 0, ..CROWD }, Scene { boxes: 0, ..CROWD }, CROWD] {
        for (op, width, reference) in EVERY_OP {
            assert_follows(
                op,
                &Head { scene: scene.clone(), score: 1.5, ..PLAIN }.case(width),
                reference,
                0.0,
            );
        }
    }
}

/// Enough scores to be split among threads, on so few objects that the output never fills.
#[test]
fn large_images_are_ranked_exactly() {
    for (boxes, classes, levels, topk) in [(4000, 70, 1 << 20, 40), (7000, 1, 8, -1)] {
        let scene = Scene { images: 1, boxes, classes, levels, objects: 2, seed: 5 };
        let case = Head { scene, topk, keep: 300, iou: 0.05, score: 0.0, ..PLAIN }.case(4);
        assert_outputs(UPRIGHT, &case, &mmdeploy_reference(&case), 0.0);
        assert_outputs(EFFICIENT, &case, &efficient_reference(&case), 0.0);
    }
}

/// A GPU takes two rounds over these, and each class reaches `topk` in the second.
#[test]
fn thousands_of_survivors_are_kept_in_order() {
    let scene = Scene { images: 1, boxes: 500, classes: 10, objects: 20, ..CROWD };
    let case = Head { scene, topk: 470, keep: 4000, iou: 0.7, score: 0.0, ..PLAIN }.case(4);
    assert_outputs(UPRIGHT, &case, &mmdeploy_reference(&case), 0.0);
}

#[test]
fn wild_scores_rank_as_numbers_do_and_wild_boxes_leave_the_outputs_whole() {
    let rng = &mut fastrand::Rng::with_seed(3);
    for (op, width, reference) in EVERY_OP {
        let mut case = Head { keep: 400, score: f32::NEG_INFINITY, ..PLAIN }.case(width);
        make_wild(case.inputs[1].as_mut().unwrap(), rng);
        assert_outputs(op, &case, &reference(&case), 0.0);
        make_wild(case.inputs[0].as_mut().unwrap(), rng);
        for (target, outputs) in run_everywhere(op, &case) {
            let labels = outputs.unwrap()[if matches!(op, UPRIGHT | BEV) { 1 } else { 3 }].to_f64();
            assert!(
                labels.contains(&2.0) && labels.iter().all(|label| (-1.0..3.0).contains(label)),
                "{target}"
            );
        }
    }
}

/// The plugin writes nothing when there are fewer boxes than places, and ranks padding above negative scores.
#[test]
fn padding_fills_the_last_places() {
    let case = Head { keep: 3, topk: 2, score: -1.0, ..PLAIN }.with(&[[0.0, 0.0, 2.0, 2.0]], &[-0.5]);
    let dets = expected(&[1, 3, 5], [0.0, 0.0, 2.0, 2.0, -0.5].into_iter().chain([0.0; 10]));
    let first_only = expected(&[1, 3], [0.0, -1.0, -1.0]);
    assert_outputs(UPRIGHT, &case, &[dets, first_only.clone(), first_only], 0.0);
}

/// The plugin has added offsets for the image and for the class.
#[test]
fn the_index_is_the_position_within_the_image() {
    let scene = Scene { images: 2, boxes: 2, classes: 2, ..CROWD };
    let case = Head { scene, shares_boxes: false, keep: 1, ..PLAIN }.case(5);
    let case = with_input(case, 1, floats(&[2, 2, 2], &[0.0, 0.9, 0.0, 0.0, 0.0, 0.0, 0.0, 0.9]));
    let mut outputs = mmdeploy_reference(&case);
    outputs[2] = expected(&[2, 1], [0.0, 1.0]);
    assert_outputs(BEV, &case, &outputs, 0.0);
}

#[track_caller]
fn assert_count(op: &str, case: &Case, count: i32) {
    for (target, outputs) in run_everywhere(op, case) {
        assert_eq!(outputs.unwrap()[0].values::<i32>(), [count], "{target}");
    }
}

/// The plugin gives them an intersection of one pixel.
#[test]
fn boxes_that_do_not_touch_do_not_overlap() {
    let boxes = [[0.0, 0.0, 0.5, 0.5], [0.75, 0.0, 1.25, 0.5], [50.0, 50.0, 50.5, 50.5]];
    assert_count(
        NVIDIA,
        &Head { iou: 0.1, ..PLAIN }.with(&boxes, &[0.9, 0.8, 0.7]).int("isNormalized", 0),
        3,
    );
}

#[test]
fn only_efficient_includes_its_thresholds() {
    let halves = [[0.0, 0.0, 4.0, 2.0], [0.0, 0.0, 2.0, 2.0]];
    for (op, at_iou, at_score) in [(EFFICIENT, 1, 1), (NVIDIA, 2, 0)] {
        assert_count(op, &PLAIN.with(&halves, &[0.9, 0.8]), at_iou);
        assert_count(op, &PLAIN.with(&halves, &[0.25, 0.1]), at_score);
    }
}

#[test]
fn efficient_takes_5000_candidates() {
    let (mut boxes, scores) = (vec![[0.0, 0.0, 1.0, 1.0]; 5001], vec![0.5; 5001]);
    (boxes[4999], boxes[5000]) = ([5.0, 5.0, 6.0, 6.0], [8.0, 8.0, 9.0, 9.0]);
    assert_count(EFFICIENT, &PLAIN.with(&boxes, &scores), 2);
}

#[test]
fn the_static_plugin_has_a_flat_count() {
    let case = PLAIN.case(4);
    let mut outputs = nvidia_reference(&case);
    outputs[0].shape.pop();
    assert_outputs("BatchedNMS_TRT", &case, &outputs, 0.0);
}

#[test]
fn inconsistent_inputs_and_attributes_are_refused() {
    assert_refused(UPRIGHT, &PLAIN.case(5), &["boxes [2, 150, 1, 5]", "scores [2, 150, 3]"]);
    assert_refused(UPRIGHT, &with_input(PLAIN.case(4), 0, CROWD.boxes(&[2, 150, 2, 4])), &["1 or 3"]);
    assert_refused(ROTATED, &PLAIN.case(5).int("num_classes", 4), &["scores [2, 150, 3]", "4 classes"]);
    assert_refused(NVIDIA, &PLAIN.case(4).int("keepTopK", 0), &["'keepTopK'"]);
    assert_refused(EFFICIENT, &PLAIN.case(4).int("box_coding", 2), &["'box_coding'"]);
    assert_refused(EFFICIENT, &PLAIN.case(4).input(CROWD.boxes(&[2, 149, 4])), &["anchors [2, 149, 4]"]);
    let scene = Scene { images: 1, boxes: 140_000, classes: 1, ..CROWD };
    assert_refused(
        UPRIGHT,
        &Head { scene, keep: 140_000, ..PLAIN }.case(4),
        &["box comparisons are over the limit"],
    );
}
