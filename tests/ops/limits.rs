//! A small request cannot buy much memory or work: each limit refuses by name, on every device.

use std::ptr::NonNull;

use rustops::Result;
use rustops::cpu::{Cpu, Host, SerialHost};
use rustops::error::Kind;
use rustops::ops::standalone::Case;
use rustops::ops::{Attribute, Call, Outputs, find};
use rustops::tensor::{DType, HostTensor};

use crate::common::{Expected, assert_outputs, assert_refused};

const OUTPUT_LIMIT: &str = "output values are over the limit of";
const SAMPLE_LIMIT: &str = "samples are over the limit of";

fn zeros(shapes: &[&[usize]]) -> Case {
    shapes.iter().fold(Case::default(), |case, shape| case.input(HostTensor::filled(DType::F32, shape, 0)))
}

fn ints(values: impl IntoIterator<Item = usize>) -> HostTensor {
    let values: Vec<_> = values.into_iter().map(|value| value as i32).collect();
    HostTensor::new(&[values.len()], &values)
}

fn roi_align(map: [usize; 4], rois: usize, roi: &[f32]) -> Case {
    let case = zeros(&[&map]).input(HostTensor::new(&[rois, roi.len()], &roi.repeat(rois)));
    case.int("output_height", 1).int("output_width", 1).float("spatial_scale", 1.0)
}

fn padded_nms([images, boxes, classes]: [usize; 3], keep: i64) -> Case {
    let case = zeros(&[&[images, boxes, 1, 4], &[images, boxes, classes]]).int("num_classes", classes as i64);
    case.int("keep_topk", keep).int("topk", -1).float("score_threshold", 0.05).float("iou_threshold", 0.5)
}

/// Each interval is a start and a length. Point `p` names cell `p`, if there is one.
fn bev_pool(channels: usize, points: usize, intervals: &[[usize; 2]]) -> Case {
    zeros(&[&[1], &[1, channels]])
        .input(ints(vec![0; points]))
        .input(ints(vec![0; points]))
        .input(ints((0..points).map(|point| point % 4)))
        .input(ints(intervals.iter().map(|interval| interval[0])))
        .input(ints(intervals.iter().map(|interval| interval[1])))
        .int("out_height", 2)
        .int("out_width", 2)
}

fn bicubic(shape: [usize; 4], scales: [f32; 2]) -> Case {
    zeros(&[&shape]).attribute("scale_factor", Attribute::Floats(scales.to_vec()))
}

#[test]
fn a_tensor_has_fewer_than_2_to_the_31_elements() {
    assert_refused("Mark", &zeros(&[&[0, 1 << 16, 1 << 15]]), &["limit of 2147483647 elements"]);
}

#[test]
fn small_inputs_cannot_ask_for_a_huge_output() {
    for (op, case) in [
        ("GridPriorsTRT", zeros(&[&[9, 4], &[5000], &[5000]])),
        ("GatherTopk", zeros(&[&[1, 20_000]]).input(ints(vec![0; 20_000]))),
        ("TRTBicubicInterpolate", bicubic([1, 1, 4, 4], [5000.0; 2])),
        ("MMCVRoiAlign", roi_align([1, 1 << 28, 0, 0], 4, &[0.0; 5])),
        ("grid_sampler", zeros(&[&[1, 1 << 28, 0, 0], &[1, 2, 2, 2]])),
        ("ScaledDotProductAttentionTRT", zeros(&[&[1, 4, 1], &[1, 0, 1], &[1, 0, 1 << 28]])),
        ("TRTBatchedNMS", padded_nms([1 << 28, 0, 1], 1)),
        ("ChannelsLastConv", zeros(&[&[1, 1, 1, 1], &[1, 1, 1, 1], &[1]]).ints("pads", &[15_000; 4])),
    ] {
        assert_refused(op, &case, &[OUTPUT_LIMIT, "2^26"]);
    }
}

#[test]
fn rois_cannot_cover_the_map_without_end() {
    let whole = roi_align([1, 1, 300, 300], 5000, &[0.0, 0.0, 0.0, 300.0, 300.0]);
    assert_refused("MMCVRoiAlign", &whole, &[SAMPLE_LIMIT, "2^32"]);
    assert_refused("MMCVRoiAlign", &whole.int("sampling_ratio", 64).int("output_width", 30), &[SAMPLE_LIMIT]);
    // A thin map casts a long shadow on both axes of a turned RoI.
    let turned = |width, rois| roi_align([1, 1, 1, width], rois, &[0.0, 0.0, 0.0, 1e5, 1e5, 0.8]);
    assert_refused("MMCVRoIAlignRotated", &turned(3000, 100), &[SAMPLE_LIMIT]);
    assert_refused("MMCVRoIAlignRotated", &turned(9000, 1), &["RoI 0", "limit of 16777216 sampling points"]);
}

#[test]
fn points_times_channels_are_limited() {
    const MANY: usize = 160_000;
    let attention = |points| {
        let mut case = zeros(&[&[1, 0, 1, MANY], &[1, 1, 1, MANY, points, 2], &[1, 1, 1, MANY, points]]);
        let levels = [&[MANY, 2][..], &[MANY]].map(|shape| Some(HostTensor::filled(DType::I32, shape, 0)));
        case.inputs.splice(1..1, levels);
        case
    };
    let mut dcnv3 = zeros(&[&[1, 1, 1, MANY], &[1, 1, 1, 2 * 301 * 301], &[1, 1, 1, 301 * 301]]);
    for (names, value) in [
        (["kernel_h", "kernel_w"], 301),
        (["pad_h", "pad_w"], 150),
        (["stride_h", "stride_w"], 1),
        (["dilation_h", "dilation_w"], 1),
        (["group", "offset_scale"], 1),
    ] {
        dcnv3 = dcnv3.int(names[0], value).int(names[1], value);
    }
    let carafe = zeros(&[&[1, MANY, 1, 1], &[1, 301 * 301, 1, 1]]).int("kernel_size", 301);
    let deform_conv = zeros(&[&[1, MANY, 0, 0], &[1, 2, 300, 300], &[1, MANY, 1, 1]]).int("padding", 150);
    for (op, case) in [
        ("MMCVMultiScaleDeformableAttention", attention(1)),
        ("MMCVMultiScaleDeformableAttention", attention(0)),
        ("TRTDCNv3", dcnv3.int("group_channels", MANY as i64)),
        ("MMCVCARAFE", carafe.int("group_size", 1).int("scale_factor", 1)),
        ("MMCVDeformConv2d", deform_conv),
        ("bev_pool_v2", bev_pool(MANY, MANY, &[[0, MANY]])),
    ] {
        assert_refused(op, &case, &[SAMPLE_LIMIT]);
    }
}

#[test]
fn intervals_cannot_each_sum_every_point() {
    let case = bev_pool(1, 100, &[[0, 99], [1, 99]]);
    assert_refused("bev_pool_v2", &case, &["intervals overlap", "limit of 100"]);
}

#[test]
fn attention_scores_are_limited() {
    // The node leaves out the weights, which would be too large an output.
    let error = run_without_memory("ScaledDotProductAttentionTRT", &zeros(&[&[1, 50_000, 1][..]; 3]));
    assert!(error.message.contains("2500000000 scores are over the limit of 2147483648"), "{error}");
}

#[test]
fn box_comparisons_add_up_over_images_and_classes() {
    for sizes in [[4, 100_000, 1], [1, 1000, 300]] {
        assert_refused(
            "TRTBatchedNMS",
            &padded_nms(sizes, 100_000),
            &["box comparisons are over the limit", "2^34"],
        );
    }
}

#[test]
fn sides_are_limited_to_what_f32_can_count() {
    let side = (1 << 23) + 1;
    let case = zeros(&[&[0, 1, 1, side], &[0, 2, 1, side], &[1, 1, 1, 1]]);
    assert_refused("MMCVDeformConv2d", &case, &["limit of 2^23 pixels a side"]);
    assert_refused(
        "TRTBicubicInterpolate",
        &bicubic([1, 1, 1, 4], [1.0, 3e6]),
        &["limit of 2^23 pixels a side"],
    );
}

/// These would take minutes or gigabytes if the other side counted.
#[test]
fn a_map_with_no_pixels_costs_nothing_however_long_its_other_side() {
    let nothing =
        |shape: &[usize]| [Expected { shape: shape.to_vec(), values: vec![0.0; shape.iter().product()] }];
    for map in [[1, 1, 0, 1 << 30], [1, 1, 1 << 30, 0]] {
        let case =
            roi_align(map, 50, &[0.0, 0.0, 0.0, 1e9, 1e9]).attribute("mode", Attribute::Text("max".into()));
        assert_outputs("MMCVRoiAlign", &case, &nothing(&[50, 1, 1, 1]), 0.0);
    }
    let case = zeros(&[&[16, 16, 0, (1 << 23) - 1], &[16, 2, 1, 1], &[1, 16, 1, 1]]);
    assert_outputs(
        "MMCVDeformConv2d",
        &case.int("padding", 1).int("stride", 1 << 30),
        &nothing(&[16, 1, 1, 1]),
        0.0,
    );
}

/// Runs no tasks, and has no memory for outputs. So an op gets as far as its last check, and no further.
struct Idle;

// SAFETY: no memory is given out.
unsafe impl Outputs for Idle {
    fn is_wanted(&self, index: usize) -> bool {
        index == 0
    }

    fn allocate(&self, _: usize, _: DType, _: &[usize]) -> Result<*mut u8> {
        Err(rustops::Error::unavailable("no outputs"))
    }
}

// SAFETY: the memory is `SerialHost`'s, and a loop that fails need not have run.
unsafe impl Host for Idle {
    fn parallel_for(&self, _: usize, _: &(dyn Fn(usize) + Sync)) -> Result<()> {
        Err(rustops::Error::unavailable("no threads"))
    }

    fn allocate(&self, bytes: usize) -> Option<NonNull<u8>> {
        SerialHost.allocate(bytes)
    }

    unsafe fn free(&self, memory: NonNull<u8>) {
        // SAFETY: as the caller promises.
        unsafe { SerialHost.free(memory) }
    }
}

fn run_without_memory(op: &str, case: &Case) -> rustops::Error {
    let declaration = find("mmdeploy", op).unwrap();
    let op = case.build(declaration).unwrap();
    Call::new(Cpu::new(&Idle), declaration, &*op, case.tensors(), &Idle)
        .and_then(|call| op.run_cpu(&call))
        .unwrap_err()
}

/// The tensors are zeros that nothing reads, so they take no memory.
#[test]
fn ten_times_the_usual_sizes_are_within_the_limits() {
    let mut rotated = zeros(&[&[1, 250_000, 5], &[1, 80, 250_000]]).float("score_threshold", 0.05);
    rotated.inputs[1]
        .as_mut()
        .unwrap()
        .values_mut::<f32>()
        .iter_mut()
        .step_by(20)
        .for_each(|score| *score = 0.5);
    let whole_image = roi_align([1, 256, 157, 250], 10_000, &[0.0, 0.0, 0.0, 250.0, 157.0]);
    for (op, case) in [
        ("MMCVRoiAlign", whole_image.int("output_height", 7).int("output_width", 7)),
        ("TRTBatchedNMS", padded_nms([8, 250_000, 80], 3000)),
        ("TRTBatchedNMS", padded_nms([80, 25_000, 80], 10_000)),
        ("NMSRotated", rotated.float("iou_threshold", 0.1)),
        ("GridPriorsTRT", zeros(&[&[9, 4], &[625], &[1000]])),
        ("ScaledDotProductAttentionTRT", zeros(&[&[8, 40_000, 32][..]; 3])),
        ("MMCVDeformConv2d", zeros(&[&[1, 128, 313, 500], &[1, 18, 311, 498], &[128, 128, 3, 3]])),
    ] {
        let error = run_without_memory(op, &case);
        assert_eq!(error.kind, Kind::Unavailable, "{op}: {error}");
    }
}
