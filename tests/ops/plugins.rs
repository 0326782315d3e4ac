//! Other projects' plugins and mmcv's rarer ops, on every target, against what tests/oracles/make_plugins.py
//! recorded.

use std::collections::BTreeMap;
use std::sync::LazyLock;

use rustops::ops::standalone::Case;
use rustops::ops::{Attribute, Dim, Shapes, Uploaded, find};
use rustops::tensor::{DType, HostTensor};

use crate::common::simulator::plant_bug;
use crate::common::{
    Expected, assert_outputs, assert_outputs_by_device, assert_refused, declaration, rerun, run_everywhere,
    stream,
};
use crate::support::batches::assert_images_run_alone;
use crate::support::cases::with_input;
use crate::support::layers::{at, tabulate, text, with_sizes};
use crate::support::recorded::{self, Recording};
use crate::support::sampling::{assert_bounded, input, input_mut, with_wild_input};

static RECORDINGS: LazyLock<BTreeMap<String, Recording>> = LazyLock::new(|| recorded::load("plugins.npz"));

fn recorded(name: &str) -> (&'static str, Case) {
    (&RECORDINGS[name].op, RECORDINGS[name].case.clone())
}

fn floats(shape: &[usize]) -> HostTensor {
    HostTensor::filled(DType::F32, shape, 0)
}

#[test]
fn each_matches_its_oracle_in_both_types() {
    for (name, Recording { op, domain, case, outputs }) in &*RECORDINGS {
        println!("{name}");
        assert!(find(domain, op).is_some(), "{domain}::{op}");
        assert_outputs(op, case, outputs, 2e-5);
        // On CUDA a convolution's samples are rounded to f16 too.
        let on_cuda = if name.starts_with("dcn") { 3e-3 } else { 2e-5 };
        assert_outputs_by_device(op, &case.to_half(), outputs, [2e-5, on_cuda]);
    }
}

#[test]
fn a_batch_equals_its_images_run_singly() {
    let mut checked = 0;
    for Recording { op, case, .. } in RECORDINGS.values() {
        let dims = |input: &HostTensor| input.shape().iter().copied().map(Dim::Fixed).collect();
        let built = case.build(declaration(op)).unwrap();
        let batched =
            built.batched_inputs(&Shapes(case.inputs.iter().map(|own| own.as_ref().map(dims)).collect()));
        let given: Vec<_> = batched.iter().copied().filter(|&index| index < case.inputs.len()).collect();
        if !given.is_empty() && built.addressing_input().is_none() {
            assert_images_run_alone(op, case, &given);
            checked += 1;
        }
    }
    assert!(checked > 35, "{checked}");
}

#[test]
fn a_constant_weight_gives_the_same_on_cuda() {
    for name in ["dcn_plugin", "dcn_trt", "dcn_trt_no_bias", "dcn_contrib_separate", "masked"] {
        let ((op, case), stream) = (recorded(name), stream());
        let (mut built, uploaded) =
            (case.build(declaration(op)).unwrap(), Uploaded::new(&case, declaration(op), &stream));
        let (plain, uploaded) =
            (case.run_cuda(declaration(op), &*built, &stream).unwrap(), uploaded.unwrap());
        uploaded.prepare(&mut *built).unwrap();
        uploaded.queue(&*built, false).unwrap();
        assert_eq!(uploaded.download().unwrap(), plain, "{name}");
    }
}

/// The maps' values are within 1, so any mean or maximum of their samples is too.
#[test]
fn wild_coordinates_sample_only_the_map() {
    let coordinates = [
        ("pyramid", 0),
        ("pyramid_unshifted", 0),
        ("pyramid_legacy", 0),
        ("roi_align_1_0", 1),
        ("roi_align_0_0", 1),
        ("border", 1),
        ("attention_4", 2),
        ("attention_4", 3),
        ("rotate_0", 1),
        ("rotate_1", 2),
        ("grid_2_0", 1),
        ("grid_3_0", 1),
    ];
    for ((name, index), seed) in coordinates.into_iter().flat_map(|own| (0..6).map(move |seed| (own, seed))) {
        let (op, case) = recorded(name);
        assert_bounded(op, &with_wild_input(case, index, seed), 1.001);
    }
    for seed in 0..6 {
        let (op, case) = recorded("precise");
        let mut case = with_wild_input(case, 1, seed);
        input_mut(&mut case, 1).values_mut::<f32>().chunks_mut(5).for_each(|roi| roi[0] = 1.0);
        assert_bounded(op, &case, 1.001);
    }
}

#[test]
fn a_rotated_box_that_is_not_finite_or_has_no_area_suppresses_nothing() {
    let (op, case) = recorded("nms_rotated");
    let usual = [5.0, 5.0, 4.0, 2.0, 0.5];
    let odd =
        [[5.0, 5.0, 0.0, 2.0, 0.5], [f32::NAN, 5.0, 4.0, 2.0, 0.5], [5.0, 5.0, f32::INFINITY, 2.0, 0.5]];
    let boxes = [odd[0], odd[1], odd[2], [5.0, 5.0, 4.0, 2.0, f32::INFINITY], usual, usual];
    let scores = HostTensor::new(&[1, 6, 1], &[0.9f32, 0.8, 0.7, 0.6, 0.5, 0.4]);
    let case = with_input(with_input(case, 0, HostTensor::new(&[1, 6, 5], boxes.as_flattened())), 1, scores);
    for (target, outputs) in run_everywhere(op, &case) {
        assert_eq!(outputs.unwrap()[0].values::<i32>(), [5], "{target}");
    }
}

#[test]
fn anchors_leave_a_rotated_box_its_angle() {
    let (op, case) = recorded("nms_rotated");
    let inputs = [([1.0f32, 0.5, 0.0, 0.0, 0.25], 5), ([0.5; 5], 1), ([10.0, 20.0, 4.0, 2.0, 9.0], 5)];
    let inputs = inputs.map(|(values, len)| Some(HostTensor::new(&[1, 1, len], &values[..len])));
    let case = Case { inputs: inputs.into(), ..case }.int("max_output_boxes", 1);
    for (coding, expected) in [(1, [12.0, 20.0, 16.0, 22.0, 0.25]), (0, [4.0, 2.0, 11.0, 20.5, 0.25])] {
        for (target, outputs) in run_everywhere(op, &case.clone().int("box_coding", coding)) {
            assert_eq!(outputs.unwrap()[1].values::<f32>(), expected, "{target}");
        }
    }
}

#[test]
fn a_singular_matrix_spoils_only_its_own_inverse() {
    let matrices = [1.0, 2.0, 2.0, 4.0, f32::NAN, 0.0, 0.0, 1.0, 0.0, 2.0, 4.0, 0.0];
    for (target, outputs) in
        run_everywhere("InverseTRT", &Case::default().input(HostTensor::new(&[3, 2, 2], &matrices)))
    {
        let values = outputs.unwrap()[0].to_f64();
        assert!(
            values[..8].chunks(4).all(|inverse| inverse.iter().any(|value| !value.is_finite())),
            "{target}"
        );
        assert_eq!(values[8..], [0.0, 0.25, 0.5, 0.0], "{target}");
    }
}

#[test]
fn a_matrix_times_its_inverse_is_the_identity() {
    for side in 1..=10 {
        let mut matrices = HostTensor::random(&[37, side, side], -1.0..1.0, &mut fastrand::Rng::with_seed(0));
        // Each matrix has its large values elsewhere, and so swaps other rows than its neighbours.
        for (row, values) in matrices.values_mut::<f32>().chunks_mut(side).enumerate() {
            values[(row + row / side) % side] += 12.0;
        }
        let given = Expected::from(&matrices);
        for (target, outputs) in run_everywhere("InverseTRT", &Case::default().input(matrices)) {
            let inverses = Expected::from(&outputs.unwrap()[0]);
            let errors = tabulate([37, side, side], |[matrix, row, column]| {
                let term = |step| at(&given, &[matrix, row, step]) * at(&inverses, &[matrix, step, column]);
                (0..side).map(term).sum::<f64>() - f64::from(row == column)
            });
            assert!(errors.values.iter().all(|error| error.abs() < 1e-5), "{target}, side {side}");
        }
    }
}

#[test]
fn a_window_of_attention_may_have_any_size() {
    for mut rng in (0..24).map(fastrand::Rng::with_seed) {
        let ([height, width, rows, columns], distributes) =
            ([5, 6, 12, 15].map(|most| rng.usize(1..most)), rng.bool());
        let windows = HostTensor::random(&[2, rows * columns, height, width], -1.0..1.0, &mut rng);
        let given = Expected::from(&windows);
        let expected = tabulate([2, height * width, height, width], |[image, plane, y, x]| {
            let pixels = [[plane / width, plane % width], [y, x]];
            let (own, seen) = (pixels[usize::from(!distributes)], pixels[usize::from(distributes)]);
            let place = |axis: usize, side: usize| {
                (seen[axis] + (side - 1) / 2).checked_sub(own[axis]).filter(|&at| at < side)
            };
            place(0, rows)
                .zip(place(1, columns))
                .map_or(0.0, |(row, column)| at(&given, &[image, row * columns + column, own[0], own[1]]))
        });
        let case =
            with_sizes(Case::default().int("psa_type", distributes.into()), "mask_size", &[rows, columns]);
        assert_outputs("MMCVPSAMask", &case.input(windows), &[expected], 0.0);
    }
}

#[test]
fn on_the_simulator_a_planted_bug_in_each_kernel_is_caught() {
    for (file, right, wrong) in [
        ("inverse.cu", "best = row;", "{}"),
        ("scatter.cu", "(p.window[1] - 1) / 2", "p.window[1] / 2"),
        ("scatter.cu", "owner < 0 ? 0", "owner <= 0 ? 0"),
        ("pooling.cu", "index <= p.steps", "index < p.steps"),
        ("pooling.cu", "ceilf(end) + 1", "ceilf(end)"),
    ] {
        let failure =
            plant_bug(&mut rerun("each_matches_its_oracle_in_both_types").unwrap(), file, right, wrong);
        assert!(failure.contains(" on CUDA: "), "{failure}");
    }
}

#[test]
fn the_last_pillar_takes_a_shared_cell_and_a_count_may_be_an_integers_bits() {
    let case = Case::default()
        .ints("dense_shape", &[1, 2])
        .input(HostTensor::new(&[3, 1], &[1.0, f32::INFINITY, 3.0]))
        .input(HostTensor::new(&[1, 1, 3, 4], &[0f32, 0.0, 0.0, 1.0].repeat(3)))
        .input(HostTensor::new(&[5], &[0.0, 0.0, 0.0, 0.0, f32::from_bits(2)]));
    assert_outputs(
        "ScatterBEV",
        &case,
        &[Expected { shape: vec![1, 1, 1, 2], values: vec![0.0, f64::INFINITY] }],
        0.0,
    );
}

#[test]
fn bad_values_are_refused() {
    let (op, case) = recorded("pillars");
    for count in [-1, 13] {
        let counts = HostTensor::new(&[3], &[0i32, count, 0]);
        assert_refused(op, &with_input(case.clone(), 2, counts), &["count of image 1", "12 pillars"]);
    }
    assert_refused(
        op,
        &with_input(case, 2, HostTensor::new(&[3], &[11i64, 0, 0])),
        &["pillar 10", "70 x 61"],
    );
    for wild in [f32::NAN, 3e9, -1.0] {
        for (index, place, message) in [(1, 3, "pillar 0"), (2, 4, "count of image 0")] {
            let (op, mut case) = recorded("scatter_bev");
            input_mut(&mut case, index).values_mut::<f32>()[place] = wild;
            assert_refused(op, &case, &[message]);
        }
        let (op, mut case) = recorded("precise");
        input_mut(&mut case, 1).values_mut::<f32>()[5] = wild;
        assert_refused(op, &case, &["RoI 1", "batch of 2"]);
    }
    let (op, case) = recorded("attention_4");
    for shapes in [[4i64, 5, 2, 4], [4, 5, -2, -3], [4, 5, i64::MAX, 2]] {
        assert_refused(op, &with_input(case.clone(), 1, HostTensor::new(&[2, 2], &shapes)), &["level 1"]);
    }
    let (op, case) = recorded("aten");
    assert_refused(op, &with_input(case, 3, HostTensor::new(&[], &[3i64])), &["'padding_mode'", "not 3"]);
}

#[test]
fn bad_shapes_are_refused() {
    let refusals: [(_, _, &[usize], _); 16] = [
        ("dcn_plugin", 1, &[2, 36, 3, 5], "expected [2, 54, 3, 5]"),
        ("masked", 1, &[2, 11, 13], "expected [2, 11, 14]"),
        ("masked", 2, &[7, 3, 3, 3], "another size than the mask"),
        ("nms_rotated", 0, &[2, 48, 4], "1 or 3, 5]"),
        ("pyramid", 0, &[1, 7, 4], "expected [2, 7, 4]"),
        ("pyramid", 3, &[2, 4, 4, 6], "p4 [2, 4, 4, 6] does not fit p2"),
        ("attention_4", 2, &[2, 5, 1, 6], "2 levels and 3 reference points"),
        ("rotate_0", 1, &[2], "angle [2] must hold one value"),
        ("grid_2_0", 1, &[2, 3, 7, 2], "expected [2, 2, 7, 2]"),
        ("inverse_4", 0, &[3, 4], "must be square"),
        ("inverse_4", 0, &[513, 513], "limit of 512 rows"),
        ("pillars", 1, &[3, 12, 3], "expected [3, 12, 4]"),
        ("scatter_bev", 2, &[4], "must hold 5 values"),
        ("psa_0_3", 0, &[2, 11, 4, 5], "each of 3 x 4 places"),
        ("border", 0, &[2, 6, 4, 5], "4 sides"),
        ("precise", 1, &[3, 4], "5 values for each RoI"),
    ];
    for (name, index, shape, message) in refusals {
        let (op, case) = recorded(name);
        assert_ne!(input(&case, index).shape(), shape);
        assert_refused(op, &with_input(case, index, floats(shape)), &[message]);
    }
}

#[test]
fn bad_attributes_are_refused() {
    let int = |value| Attribute::Ints(vec![value]);
    for (name, attribute, value, message) in [
        ("dcn_plugin", "name", text("HSwish"), "not \"HSwish\""),
        ("dcn_plugin", "info", text("[1]"), "'info' must be a JSON object"),
        ("dcn_plugin", "info", text(r#"{"stride": "wide"}"#), "'stride' must hold integers"),
        ("dcn_contrib", "info", text(r#"{"stride": [0, 1]}"#), "'stride' must be from 1"),
        ("masked", "stride", int(2), "'stride' must be 1"),
        ("roi_align_1_1", "mode", int(2), "'mode' must be 0 (max) or 1 (avg), not 2"),
        ("pyramid", "roi_coords_transform", int(3), "must be -1 to 2"),
        ("pyramid", "roi_coords_transform", int(-1), "'sampling_ratio' must be 1"),
        ("rotate_0", "interpolation", int(2), "0 (bilinear) or 1 (nearest)"),
        ("pillars", "dense_shape", Attribute::Ints(vec![1, 2, 3]), "(height, width)"),
        ("psa_0_3", "psa_type", int(-1), "0 (collect) or 1 (distribute)"),
        ("border", "pool_size", int(0), "'pool_size' must be from 1"),
        ("aten", "operator", text("embedding_bag"), "not \"embedding_bag\""),
    ] {
        let (op, case) = recorded(name);
        assert_refused(op, &case.attribute(attribute, value), &[message]);
    }
}
