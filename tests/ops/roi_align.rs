//! Holds the RoIAligns and deformable RoI pooling to their formula, computed naively in f64.

use proptest::array::uniform2;
use proptest::prelude::*;
use rustops::ops::Attribute;
use rustops::ops::standalone::Case;
use rustops::tensor::HostTensor;

use crate::common::{Expected, assert_outputs, assert_outputs_on_cpu_only, assert_refused, seeded};
use crate::support::batches::{assert_entries_run_alone, entry};
use crate::support::layers::with_channels_last;
use crate::support::sampling::{assert_bounded, input, input_mut, sample_clamped, tabulate, with_wild_input};

const UPRIGHT: &str = "MMCVRoiAlign";
const ROTATED: &str = "MMCVRoIAlignRotated";
const PYRAMID: &str = "MMCVMultiLevelRoiAlign";
const ROTATED_PYRAMID: &str = "MMCVMultiLevelRotatedRoiAlign";
const DEFORMABLE: &str = "MMCVDeformRoIPool";
const STANDARD: &str = "StandardRoiAlign";
const ROUTED: &str = "RoutedRoiAlign";
const ALL: [&str; 5] = [UPRIGHT, ROTATED, PYRAMID, ROTATED_PYRAMID, DEFORMABLE];

const FINEST_SCALE: f64 = 6.0;
const GAMMA: f64 = 0.25;

/// Level `l` has stride `2 << l`. An op ignores the fields that it has no attribute for.
#[derive(Clone, Copy, Debug)]
struct Layer {
    op: &'static str,
    images: usize,
    channels: usize,
    map: [usize; 2],
    levels: usize,
    rois: usize,
    bins: [usize; 2],
    sampling_ratio: usize,
    aligned: bool,
    max: bool,
    clockwise: bool,
    factor: f32,
    seed: u64,
}

const PLAIN: Layer = Layer {
    op: UPRIGHT,
    images: 2,
    channels: 3,
    map: [14, 19],
    levels: 3,
    rois: 6,
    bins: [3, 3],
    sampling_ratio: 0,
    aligned: true,
    max: false,
    clockwise: false,
    factor: 1.0,
    seed: 0,
};

prop_compose! {
    fn layers()(
        op in prop::sample::select(&ALL), images in 1..4usize, channels in 1..21usize, map in uniform2(1..24usize),
        levels in 1..4usize, rois in 1..7usize, bins in uniform2(1..7usize), sampling_ratio in 0..3usize,
        [aligned, max, clockwise] in any::<[bool; 3]>(), factor in prop::sample::select(&[-1.0f32, 1.0, 1.5]),
        seed in any::<u64>(),
    ) -> Layer {
        Layer { op, images, channels, map, levels, rois, bins, sampling_ratio, aligned, max, clockwise, factor, seed }
    }
}

impl Layer {
    fn is_rotated(&self) -> bool {
        [ROTATED, ROTATED_PYRAMID].contains(&self.op)
    }

    /// Where the RoIs are among the inputs, and where the maps are.
    fn ports(&self) -> (usize, std::ops::Range<usize>) {
        if [PYRAMID, ROTATED_PYRAMID].contains(&self.op) { (0, 1..1 + self.levels) } else { (1, 0..1) }
    }

    fn map(&self, level: usize) -> [usize; 2] {
        self.map.map(|side| side.div_ceil(1 << level))
    }

    /// `boxes` are (image, centre x, centre y, width, height, angle).
    fn case_with(&self, boxes: &[[f32; 6]]) -> Case {
        let rng = &mut fastrand::Rng::with_seed(self.seed);
        let (rois_port, maps) = self.ports();
        let strides = (0..self.levels).map(|level| (2 << level) as f32).collect();
        let mut case = Case::default()
            .attribute("featmap_strides", Attribute::Floats(strides))
            .attribute("mode", Attribute::Text(if self.max { "max" } else { "avg" }.into()))
            .int("pool_mode", (!self.max).into())
            .int("sampling_ratio", self.sampling_ratio as i64)
            .int("aligned", self.aligned.into())
            .int("clockwise", self.clockwise.into())
            .int("finest_scale", FINEST_SCALE as i64)
            .float("roi_scale_factor", self.factor)
            .float("spatial_scale", 0.5)
            .float("gamma", GAMMA as f32);
        let names = if self.op == DEFORMABLE {
            ["pooled_height", "pooled_width"]
        } else {
            ["output_height", "output_width"]
        };
        case = case.int(names[0], self.bins[0] as i64).int(names[1], self.bins[1] as i64);
        for level in 0..maps.len() {
            let [height, width] = self.map(level);
            case =
                case.input(HostTensor::random(&[self.images, self.channels, height, width], -1.0..1.0, rng));
        }
        let rois = if self.is_rotated() {
            HostTensor::new(&[boxes.len(), 6], boxes.as_flattened())
        } else {
            let corners =
                |&[n, x, y, w, h, _]: &[f32; 6]| [n, x - w / 2.0, y - h / 2.0, x + w / 2.0, y + h / 2.0];
            HostTensor::new(&[boxes.len(), 5], &boxes.iter().flat_map(corners).collect::<Vec<_>>())
        };
        case.inputs.insert(rois_port, Some(rois));
        if self.op == DEFORMABLE {
            case =
                case.input(HostTensor::random(&[boxes.len(), 2, self.bins[0], self.bins[1]], -2.0..2.0, rng));
        }
        case
    }

    /// Some RoIs hang over the edge, and some have a negative size.
    fn case(&self) -> Case {
        let rng = &mut fastrand::Rng::with_seed(!self.seed);
        let draw = |_| {
            let [y, x] = self.map.map(|side| (rng.f32() * 2.4 - 0.2) * side as f32);
            let [width, height] = [(); 2].map(|()| rng.f32().powi(2) * 60.0 - 2.0);
            [rng.usize(..self.images) as f32, x, y, width, height, rng.f32() * 8.0 - 4.0]
        };
        self.case_with(&(0..self.rois).map(draw).collect::<Vec<_>>())
    }

    fn reference(&self, case: &Case) -> Expected {
        self.routed_reference(case, None)
    }

    /// `routes` has each RoI's level, unless its size decides that.
    fn routed_reference(&self, case: &Case, routes: Option<&[i64]>) -> Expected {
        let (rois_port, maps) = self.ports();
        let (count, rois) = (input(case, rois_port).shape()[0], input(case, rois_port).to_f64());
        let maps: Vec<_> = maps.map(|port| input(case, port).to_f64()).collect();
        let offset = case.inputs.get(2).filter(|_| self.op == DEFORMABLE).cloned().flatten();
        let offset = offset.map_or(Vec::new(), |offset| offset.to_f64());
        let (aligned, max) =
            (self.aligned || self.op == DEFORMABLE, self.max && [UPRIGHT, PYRAMID].contains(&self.op));
        let factor = if maps.len() > 1 && self.factor > 0.0 { self.factor.into() } else { 1.0 };
        tabulate([count, self.channels, self.bins[0], self.bins[1]], |[k, c, p, q]| {
            let roi = &rois[k * rois.len() / count..];
            let (centre, size, angle) = if self.is_rotated() {
                ([roi[2], roi[1]], [roi[4], roi[3]], if self.clockwise { -roi[5] } else { roi[5] })
            } else {
                ([(roi[2] + roi[4]) / 2.0, (roi[1] + roi[3]) / 2.0], [roi[4] - roi[2], roi[3] - roi[1]], 0.0)
            };
            let level = (((size[0] * size[1]).sqrt() / FINEST_SCALE + 1e-6).log2().floor() as usize)
                .min(maps.len() - 1);
            let level = routes.map_or(level, |routes| routes[k] as usize);
            if level >= maps.len() {
                return 0.0;
            }
            let stride = f64::from(2 << level);
            let centre = centre.map(|value| value / stride - if aligned { 0.5 } else { 0.0 });
            let [down, across] = [0, 1].map(|axis| {
                let given = size[axis] * factor / stride;
                let side = if aligned { given } else { given.max(1.0) };
                // An upright RoI is widened from its corner, and a rotated one about its centre.
                let start = if self.is_rotated() { -side / 2.0 } else { -given / 2.0 };
                let moved = offset.get(((2 * k + 1 - axis) * self.bins[0] + p) * self.bins[1] + q);
                let (start, bin) =
                    (start + moved.map_or(0.0, |by| by * GAMMA * side), side / self.bins[axis] as f64);
                let samples = if self.sampling_ratio > 0 { self.sampling_ratio } else { bin.ceil() as usize };
                let at = |i| start + ([p, q][axis] as f64 + (i as f64 + 0.5) / samples as f64) * bin;
                (0..samples).map(at).collect::<Vec<_>>()
            });
            let ([height, width], (sin, cos)) = (self.map(level), angle.sin_cos());
            let plane = &maps[level][(roi[0] as usize * self.channels + c) * height * width..];
            let samples =
                down.iter().flat_map(|v| across.iter().map(move |u| (v * cos - u * sin, v * sin + u * cos)));
            let samples =
                samples.map(|(y, x)| sample_clamped(plane, [height, width], centre[0] + y, centre[1] + x));
            if max {
                let is_half = input(case, 0).dtype() == rustops::tensor::DType::F16;
                samples.fold(if is_half { f64::NEG_INFINITY } else { f32::MIN.into() }, f64::max)
            } else {
                samples.sum::<f64>() / (down.len() * across.len()).max(1) as f64
            }
        })
    }

    #[track_caller]
    fn check(&self, case: &Case) {
        assert_in_both_layouts(self.op, case, self.ports().1, self.reference(case));
    }
}

/// `maps` are the inputs that have a layout.
#[track_caller]
fn assert_in_both_layouts(op: &str, case: &Case, maps: std::ops::Range<usize>, expected: Expected) {
    let (expected, mut moved) = ([expected], case.clone().int("channels_last", 1));
    assert_outputs(op, case, &expected, 2e-5);
    for map in moved.inputs[maps].iter_mut().flatten() {
        *map = with_channels_last(map);
    }
    assert_outputs_on_cpu_only(op, &moved, &expected, 2e-5);
}

proptest! {
    #![proptest_config(seeded(100))]

    #[test]
    fn every_op_matches_the_formula(layer in layers()) {
        layer.check(&layer.case());
    }

    #[test]
    fn the_standard_form_takes_the_images_apart(layer in layers()) {
        let layer = Layer { op: UPRIGHT, ..layer };
        let mut case = layer.case();
        let (expected, rois) = (layer.reference(&case), input(&case, 1).values::<f32>().to_vec());
        let images: Vec<_> = rois.chunks(5).map(|roi| roi[0] as i64).collect();
        let corners: Vec<_> = rois.chunks(5).flat_map(|roi| &roi[1..]).copied().collect();
        case.inputs[1] = Some(HostTensor::new(&[layer.rois, 4], &corners));
        assert_in_both_layouts(STANDARD, &case.input(HostTensor::new(&[layer.rois], &images)), 0..1, expected);
    }

    #[test]
    fn a_routed_roi_is_pooled_on_its_level_or_not_at_all(
        layer in layers(), routes in prop::collection::vec(prop_oneof![4 => -1..4i64, 1 => Just(1 << 32)], 7),
    ) {
        let op = if layer.is_rotated() { ROTATED_PYRAMID } else { PYRAMID };
        let (layer, routes) = (Layer { op, factor: 1.0, ..layer }, &routes[..layer.rois]);
        let mut case = layer.case().int("rotated", layer.is_rotated().into());
        let expected = layer.routed_reference(&case, Some(routes));
        case.inputs.insert(1, Some(HostTensor::new(&[layer.rois], routes)));
        let scales = Attribute::Floats([0.5, 0.25, 0.125][..layer.levels].to_vec());
        assert_in_both_layouts(ROUTED, &case.attribute("spatial_scales", scales), 2..2 + layer.levels, expected);
    }

    #[test]
    fn half_precision_only_rounds_the_output(layer in layers()) {
        layer.check(&layer.case().to_half());
    }

    #[test]
    fn a_roi_gives_the_same_alone_with_its_image(layer in layers()) {
        let (case, (rois, maps)) = (layer.case(), layer.ports());
        assert_entries_run_alone(layer.op, &case, |index| {
            let mut single = case.clone();
            let image = entry(input(&case, rois), index).values::<f32>()[0] as usize;
            for port in 0..case.inputs.len() {
                single.inputs[port] = Some(entry(input(&case, port), if maps.contains(&port) { image } else { index }));
            }
            input_mut(&mut single, rois).values_mut::<f32>()[0] = 0.0;
            single
        });
    }

    #[test]
    fn wild_rois_are_harmless(layer in layers()) {
        let (layer, rois) = (Layer { max: false, ..layer }, layer.ports().0);
        let mut case = with_wild_input(layer.case(), rois, layer.seed);
        let len = input(&case, rois).shape()[1];
        input_mut(&mut case, rois).values_mut::<f32>().iter_mut().step_by(len).for_each(|image| *image = 0.0);
        assert_bounded(layer.op, &case, 1.0 + 1e-5);
    }

    #[test]
    fn wild_offsets_sample_zero(layer in layers()) {
        let layer = Layer { op: DEFORMABLE, ..layer };
        layer.check(&with_wild_input(layer.case(), 2, layer.seed));
    }
}

#[test]
fn rois_far_larger_than_the_map_skip_only_samples_that_miss() {
    let boxes = [
        [0.0, 20.3, 9.1, 700.7, 500.3, 0.6],
        [1.0, -150.2, 30.7, 380.9, 90.1, -0.2],
        [1.0, 900.0, 0.0, 99.0, 99.0, 1.0],
    ];
    for (op, max, bins) in [
        (UPRIGHT, false, [2, 3]),
        (UPRIGHT, true, [5, 4]),
        (ROTATED, false, [5, 4]),
        (DEFORMABLE, false, [2, 3]),
    ] {
        let layer = Layer { op, max, bins, ..PLAIN };
        layer.check(&layer.case_with(&boxes));
    }
}

#[test]
fn an_enormous_roi_averages_to_zero_but_keeps_its_maximum() {
    let boxes = [[0.0, 0.0, 0.0, 4e7, 4e7, 0.0], [1.0, 0.0, 0.0, 1e30, 1e30, 0.0]];
    for (max, value) in [(false, 0.0), (true, 3.0)] {
        let mut case = Layer { max, bins: [1, 1], ..PLAIN }.case_with(&boxes);
        input_mut(&mut case, 0).values_mut::<f32>().fill(3.0);
        // With a corner on the map, f32 can still place the samples there.
        for roi in input_mut(&mut case, 1).values_mut::<f32>().chunks_mut(5) {
            roi[1..3].fill(0.0);
        }
        assert_outputs(UPRIGHT, &case, &[Expected { shape: vec![2, 3, 1, 1], values: vec![value; 6] }], 1e-6);
    }
}

#[test]
fn many_rois_no_rois_and_empty_maps() {
    for op in ALL {
        for layer in [
            Layer { op, rois: 40, map: [150, 40], channels: 17, bins: [7, 7], ..PLAIN },
            Layer { op, rois: 0, ..PLAIN },
            Layer { op, rois: 0, images: 0, ..PLAIN },
            Layer { op, map: [0, 5], ..PLAIN },
            Layer { op, map: [5, 0], ..PLAIN },
        ] {
            layer.check(&layer.case());
        }
    }
}

/// The RoI's samples are moved onto the first column, and give the second a weight of 0.
#[test]
fn an_infinite_neighbour_counts_whatever_other_rois_cover() {
    let layer = Layer { images: 1, bins: [1, 1], sampling_ratio: 1, ..PLAIN };
    let edge = [0.0, -0.8, 9.0, 0.1, 4.0, 0.0];
    for boxes in [&[edge][..], &[edge, [0.0, 9.0, 9.0, 9.0, 9.0, 0.0]]] {
        let mut case = layer.case_with(boxes);
        input_mut(&mut case, 0).values_mut::<f32>()[4 * layer.map[1] + 1] = f32::INFINITY;
        for (target, outputs) in crate::common::run_everywhere(UPRIGHT, &case) {
            assert!(outputs.unwrap()[0].values::<f32>()[0].is_nan(), "{target}");
        }
    }
}

#[test]
fn f32_rois_go_with_f16_features() {
    let mut case = PLAIN.case();
    case.inputs[0] = Some(input(&case, 0).to_half());
    PLAIN.check(&case);
}

#[test]
fn a_quarter_turn_goes_the_way_that_mmdeploy_turns_it() {
    let layer = Layer { op: ROTATED, images: 1, bins: [2, 2], sampling_ratio: 1, ..PLAIN };
    let mut case = layer.case_with(&[[0.0, 4.0, 4.0, 4.0, 4.0, std::f32::consts::FRAC_PI_2]]);
    case.inputs[0] = Some(HostTensor::new(&[1, 1, 4, 4], &std::array::from_fn::<f32, 16, _>(|n| n as f32)));
    for (clockwise, values) in [(0, [9.0, 5.0, 10.0, 6.0]), (1, [6.0, 10.0, 5.0, 9.0])] {
        let expected = Expected { shape: vec![1, 1, 2, 2], values: values.to_vec() };
        assert_outputs(ROTATED, &case.clone().int("clockwise", clockwise), &[expected], 1e-6);
    }
}

/// mmcv's CPU kernel starts its maximum at -10000.
#[test]
fn the_maximum_of_very_negative_features() {
    let layer = Layer { max: true, ..PLAIN };
    let mut case = layer.case_with(&[[0.0, 15.0, 12.0, 9.0, 9.0, 0.0]]);
    input_mut(&mut case, 0).values_mut::<f32>().iter_mut().for_each(|value| *value -= 50_000.0);
    layer.check(&case);
}

/// The TensorRT plugins take the maximum when `pool_mode` is absent, add a pixel before they rescale,
/// rescale with one level, clamp negative sizes, and widen a small aligned rotated RoI.
#[test]
fn pyramids_follow_pytorch_and_not_the_plugins() {
    let boxes = [
        [0.0, 15.0, 12.0, 9.0, 7.0, 0.3],
        [1.0, 15.0, 12.0, -6.0, -5.0, 0.3],
        [1.0, 9.0, 8.0, 0.4, 0.3, 1.0],
    ];
    for (op, levels) in [(PYRAMID, 1), (PYRAMID, 3), (ROTATED_PYRAMID, 1), (ROTATED_PYRAMID, 3)] {
        let layer = Layer { op, levels, factor: 1.5, sampling_ratio: 2, bins: [2, 5], ..PLAIN };
        let mut case = layer.case_with(&boxes);
        case.attributes.retain(|(name, _)| *name != "pool_mode");
        layer.check(&case);
    }
}

/// mmdeploy's exporter swaps the two sizes.
#[test]
fn a_pyramid_with_unequal_output_sizes_warns() {
    // Whether a log line is wanted is cached for the whole process, where other tests race to decide it.
    if let Some(mut alone) = crate::common::rerun("a_pyramid_with_unequal_output_sizes_warns") {
        let run = alone.output().unwrap();
        return assert!(String::from_utf8_lossy(&run.stdout).contains("1 passed"), "{run:?}");
    }
    let log_of = |op, bins| {
        let log = tempfile::NamedTempFile::new().unwrap();
        let subscriber = tracing_subscriber::fmt().with_writer(log.reopen().unwrap()).finish();
        let layer = Layer { op, bins, ..PLAIN };
        tracing::subscriber::with_default(subscriber, || layer.check(&layer.case()));
        std::fs::read_to_string(log).unwrap()
    };
    for op in [PYRAMID, ROTATED_PYRAMID] {
        assert!(log_of(op, [2, 5]).contains("swaps output_height and output_width"));
        assert_eq!(log_of(op, [3, 3]), "");
    }
}

#[test]
fn a_roi_on_the_boundary_of_two_levels_takes_the_coarser() {
    let layer = Layer { op: PYRAMID, ..PLAIN };
    layer.check(
        &layer.case_with(&[11.99, 12.0, 23.99, 24.0, 48.0].map(|side| [0.0, 16.0, 16.0, side, side, 0.0])),
    );
}

#[test]
fn an_absent_or_empty_offset_moves_nothing() {
    let layer = Layer { op: DEFORMABLE, ..PLAIN };
    for offset in [None, Some(HostTensor::new::<f32>(&[0], &[]))] {
        let mut case = layer.case();
        case.inputs[2] = offset;
        layer.check(&case);
    }
}

#[test]
fn an_image_index_out_of_range_is_refused() {
    for op in ALL {
        for image in [2.0, -1.0, 1e30, f32::NAN] {
            let case = Layer { op, ..PLAIN }.case_with(&[[1.0; 6], [image, 5.0, 5.0, 4.0, 4.0, 0.0]]);
            assert_refused(op, &case, &["RoI 1", "batch"]);
        }
    }
}

#[test]
fn bad_shapes_and_attributes_are_named() {
    assert_refused(ROTATED, &PLAIN.case(), &["rois [6, 5] must have 6 values"]);
    assert_refused(
        UPRIGHT,
        &PLAIN.case().attribute("mode", Attribute::Text("sum".into())),
        &["'mode'", "sum"],
    );
    assert_refused(UPRIGHT, &PLAIN.case().int("sampling_ratio", 65), &["'sampling_ratio'", "limit of 64"]);
    assert_refused(
        DEFORMABLE,
        &Layer { op: DEFORMABLE, ..PLAIN }.case().int("pooled_width", 4),
        &["offset [6, 2, 3, 3]"],
    );
    let mut pyramid = Layer { op: PYRAMID, ..PLAIN }.case();
    assert_refused(PYRAMID, &pyramid.clone().int("pool_mode", 2), &["'pool_mode'", "not 2"]);
    assert_refused(PYRAMID, &pyramid.clone().float("featmap_strides", 4.0), &["3 feature maps", "1 values"]);
    assert_refused(PYRAMID, &pyramid.clone().float("featmap_strides", 0.0), &["positive strides"]);
    pyramid.inputs[3] = Some(entry(input(&pyramid, 3), 0));
    assert_refused(PYRAMID, &pyramid, &["level2 [1, 3, 4, 5]", "level0 [2, 3, 14, 19]"]);
}

/// What mmdeploy's exports before opset 16 ask for. The map's value is its column.
#[test]
fn an_aligned_roi_may_still_be_widened() {
    let case = Case::default().int("output_height", 1).int("output_width", 1).int("sampling_ratio", 1);
    let case = (case.attribute("spatial_scales", Attribute::Floats(vec![0.5])))
        .input(HostTensor::new(&[1, 5], &[0f32, 3.0, 1.0, 3.5, 1.5]))
        .input(HostTensor::new(&[1], &[0i64]))
        .input(HostTensor::new(&[1, 1, 1, 4], &[0f32, 1.0, 2.0, 3.0]));
    for (always_widens, centre) in [(0, 1.125), (1, 1.5)] {
        let expected = Expected { shape: vec![1; 4], values: vec![centre] };
        assert_outputs(ROUTED, &case.clone().int("always_widens", always_widens), &[expected], 0.0);
    }
}

#[test]
fn the_standard_form_refuses_images_that_do_not_fit() {
    let case = Case::default()
        .input(HostTensor::new(&[2, 1, 1, 1], &[1f32, 2.0]))
        .input(HostTensor::new(&[2, 4], &[0f32; 8]));
    for image in [-1, 2, 1i64 << 32] {
        let case = case.clone().input(HostTensor::new(&[2], &[0, image]));
        assert_refused(STANDARD, &case, &["RoI 1 is outside the batch of 2"]);
    }
    assert_refused(
        STANDARD,
        &case.input(HostTensor::new(&[1], &[0i64])),
        &["batch_indices [1]", "expected [2]"],
    );
}
