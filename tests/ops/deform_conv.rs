//! Holds deformable convolution to its formula, computed naively in f64.

use proptest::array::uniform2;
use proptest::prelude::*;
use rustops::ops::standalone::Case;
use rustops::ops::{Attribute, Op, Uploaded, find};
use rustops::tensor::HostTensor;

use crate::common::simulator::plant_bug;
use crate::common::{
    Expected, assert_outputs, assert_outputs_by_device, assert_outputs_on_cpu_only, assert_refused,
    make_wild, rerun, sample_with_zeros, seeded,
};

const V1: &str = "MMCVDeformConv2d";
const V2: &str = "MMCVModulatedDeformConv2d";

#[derive(Clone, Debug)]
struct Layer {
    images: usize,
    channels: usize,
    output_channels: usize,
    groups: usize,
    deform_groups: usize,
    output: [usize; 2],
    kernel: [usize; 2],
    stride: [usize; 2],
    padding: [usize; 2],
    dilation: [usize; 2],
    seed: u64,
}

const PLAIN: Layer = Layer {
    images: 1,
    channels: 4,
    output_channels: 6,
    groups: 1,
    deform_groups: 1,
    output: [5, 7],
    kernel: [3, 3],
    stride: [1, 1],
    padding: [1, 1],
    dilation: [1, 1],
    seed: 0,
};

prop_compose! {
    fn layers()(
        images in 1..4usize, groups in 1..4usize, deform_groups in 1..4usize,
        channels in 1..40usize, outputs in 1..15usize, output in uniform2(1..12usize),
        kernel in uniform2(1..4usize), stride in uniform2(1..3usize), padding in uniform2(0..3usize),
        dilation in uniform2(1..3usize), seed in any::<u64>(),
    ) -> Layer {
        let fits = |count: &usize| count.is_multiple_of(groups) && count.is_multiple_of(deform_groups);
        let channels = (channels..).find(fits).unwrap();
        // No more padding than leaves an input of at least one pixel.
        let padding = [0, 1].map(|i| padding[i].min(((output[i] - 1) * stride[i] + (kernel[i] - 1) * dilation[i]) / 2));
        let output_channels = outputs * groups;
        Layer { images, channels, output_channels, groups, deform_groups, output, kernel, stride, padding, dilation, seed }
    }
}

impl Layer {
    fn input(&self) -> [usize; 2] {
        let span =
            |i: usize| (self.output[i] - 1) * self.stride[i] + (self.kernel[i] - 1) * self.dilation[i] + 1;
        [0, 1].map(|i| span(i) - 2 * self.padding[i])
    }

    /// Inputs: image, offset, mask, weight, bias.
    fn case(&self) -> Case {
        let rng = &mut fastrand::Rng::with_seed(self.seed);
        let ([height, width], [rows, columns], [kh, kw]) = (self.input(), self.output, self.kernel);
        let (points, inputs) = (self.deform_groups * kh * kw, self.channels / self.groups);
        let scale = ((inputs * kh * kw) as f32).sqrt().recip();
        let pair = |values: [usize; 2]| values.map(|value| value as i64);
        Case::default()
            .ints("stride", &pair(self.stride))
            .ints("padding", &pair(self.padding))
            .ints("dilation", &pair(self.dilation))
            .int("groups", self.groups as i64)
            .int("deform_groups", self.deform_groups as i64)
            .input(HostTensor::random(&[self.images, self.channels, height, width], -1.0..1.0, rng))
            .input(HostTensor::random(&[self.images, 2 * points, rows, columns], -3.0..3.0, rng))
            .input(HostTensor::random(&[self.images, points, rows, columns], -0.5..1.5, rng))
            .input(HostTensor::random(&[self.output_channels, inputs, kh, kw], -scale..scale, rng))
            .input(HostTensor::random(&[self.output_channels], -1.0..1.0, rng))
    }

    fn reference(&self, case: &Case) -> Expected {
        let values = |input: usize| case.inputs[input].as_ref().map_or(Vec::new(), HostTensor::to_f64);
        let [image, offset, mask, weight, bias] = [0, 1, 2, 3, 4].map(values);
        let (size, [rows, columns], [kh, kw]) = (self.input(), self.output, self.kernel);
        let (pixels, taps, inputs) = (rows * columns, kh * kw, self.channels / self.groups);
        let coordinate = |axis: usize, position: usize, tap: usize| {
            (position * self.stride[axis] + tap * self.dilation[axis]) as f64 - self.padding[axis] as f64
        };
        let element = |index: usize| {
            let (pixel, m) = (index % pixels, index / pixels % self.output_channels);
            let n = index / pixels / self.output_channels;
            let mut sum = bias.get(m).copied().unwrap_or(0.0);
            for local in 0..inputs {
                let channel = m / (self.output_channels / self.groups) * inputs + local;
                let plane = &image[(n * self.channels + channel) * size[0] * size[1]..];
                for tap in 0..taps {
                    let t = (n * self.deform_groups + channel / (self.channels / self.deform_groups)) * taps
                        + tap;
                    let y = coordinate(0, pixel / columns, tap / kw) + offset[2 * t * pixels + pixel];
                    let x = coordinate(1, pixel % columns, tap % kw) + offset[(2 * t + 1) * pixels + pixel];
                    let scale = mask.get(t * pixels + pixel).copied().unwrap_or(1.0);
                    sum += weight[(m * inputs + local) * taps + tap]
                        * scale
                        * sample_with_zeros(plane, size, y, x);
                }
            }
            sum
        };
        let shape = vec![self.images, self.output_channels, rows, columns];
        Expected { values: (0..shape.iter().product()).map(element).collect(), shape }
    }

    #[track_caller]
    fn check(&self, case: &Case) {
        assert_outputs(V2, case, &[self.reference(case)], 2e-5);
    }

    /// The CPU rounds only the output. CUDA also rounds the samples, which tensor cores take as f16.
    #[track_caller]
    fn check_half(&self) {
        let case = self.case().to_half();
        assert_outputs_by_device(V2, &case, &[self.reference(&case)], [2e-5, 2e-5 + 2f64.powi(-11)]);
    }
}

/// The values of an `[n, c, h, w]` tensor as `[n, h, w, c]`.
fn channels_last<T: Copy>(shape: &[usize], values: &[T]) -> (Vec<usize>, Vec<T>) {
    let (channels, pixels) = (shape[1], shape[2] * shape[3]);
    let source =
        |at: usize| (at / channels / pixels * channels + at % channels) * pixels + at / channels % pixels;
    (vec![shape[0], shape[2], shape[3], channels], (0..values.len()).map(|at| values[source(at)]).collect())
}

impl Layer {
    /// The form that rewriting gives it for a GPU, with the mask's logits after the offsets, and a LeakyRelu.
    fn check_fused(&self, has_channels_last: bool) {
        let mut case = self.case();
        let [offset, logits] = [1, 2].map(|input| case.inputs[input].clone().unwrap());
        let mask: Vec<f32> =
            logits.values::<f32>().iter().map(|logit| 1.0 / (1.0 + (-logit).exp())).collect();
        case.inputs[2] = Some(HostTensor::new(logits.shape(), &mask));
        let mut expected = self.reference(&case);
        expected.values.iter_mut().filter(|value| **value < 0.0).for_each(|value| *value *= 0.25);

        let (len, mut shape) = (mask.len() / self.images, logits.shape().to_vec());
        let images = offset.values::<f32>().chunks(2 * len).zip(logits.values::<f32>().chunks(len));
        let joined: Vec<_> = images.flat_map(|(offset, logits)| [offset, logits].concat()).collect();
        shape[1] *= 3;
        case.inputs[1..3].fill(Some(HostTensor::new(&shape, &joined)));
        for tensor in case.inputs[if has_channels_last { 0..4 } else { 3..4 }].iter_mut().flatten() {
            let (shape, values) = channels_last(tensor.shape(), tensor.values::<f32>());
            *tensor = HostTensor::new(&shape, &values);
        }
        if has_channels_last {
            (expected.shape, expected.values) = channels_last(&expected.shape, &expected.values);
        }
        let case = case.attribute("mask", Attribute::Text("logits".into())).float("slope", 0.25);
        let case = case.int("weight_channels_last", 1).int("channels_last", has_channels_last.into());
        let expected = [expected];
        assert_outputs("FusedDeformConv", &case, &expected, 2e-5);
        let case = case.attribute("precision", Attribute::Text("fast".into()));
        assert_outputs_on_cpu_only("FusedDeformConv", &case, &expected, 5e-4);
    }
}

proptest! {
    #![proptest_config(seeded(40))]

    #[test]
    fn modulated_matches_the_formula(layer in layers()) {
        layer.check(&layer.case());
    }

    #[test]
    fn the_fused_form_matches_the_formula(layer in layers(), has_channels_last in any::<bool>()) {
        layer.check_fused(has_channels_last);
    }

    #[test]
    fn half_precision_sums_in_f32(layer in layers()) {
        layer.check_half();
    }

    #[test]
    fn wild_offsets_sample_zero(layer in layers()) {
        let mut case = layer.case();
        make_wild(case.inputs[1].as_mut().unwrap(), &mut fastrand::Rng::with_seed(layer.seed));
        layer.check(&case);
    }

    #[test]
    fn version_1_has_no_mask_or_bias(layer in layers()) {
        let [rows, columns] = layer.padding.map(|size| size as i64);
        let mut case = layer.case().ints("padding", &[rows, rows, columns, columns]);
        (case.inputs[2], case.inputs[4]) = (None, None);
        let expected = layer.reference(&case);
        case.inputs.retain(Option::is_some);
        assert_outputs(V1, &case, &[expected], 2e-5);
    }
}

#[test]
fn wide_grouped_and_depthwise_layers() {
    for layer in [
        Layer { channels: 48, output_channels: 130, output: [9, 15], ..PLAIN },
        Layer { channels: 128, output_channels: 128, groups: 32, deform_groups: 2, ..PLAIN },
        Layer { channels: 70, output_channels: 70, groups: 70, ..PLAIN },
        Layer { channels: 6, deform_groups: 6, kernel: [7, 5], ..PLAIN },
        Layer { images: 35, output: [2, 2], ..PLAIN },
        Layer { images: 0, ..PLAIN },
        // On a GPU these are cut into parts of an image, and into sets of images.
        Layer { images: 2, channels: 16, groups: 2, output: [23, 29], ..PLAIN },
        Layer { images: 7, channels: 16, groups: 2, output: [13, 13], ..PLAIN },
    ] {
        layer.check(&layer.case());
        layer.check_half();
    }
}

#[test]
fn on_the_simulator_planted_bugs_fail_the_property() {
    for (right, wrong) in [
        ("tap / p.x.kernel", "tap / p.y.kernel"),
        ("p.mask.at(image, field, pixel)", "p.mask.at(image, field, pixel + 1)"),
        ("int channels, groups, deform_groups;", "int channels, deform_groups, groups;"),
        ("Field offset, mask;", "Field mask, offset;"),
        ("    __syncthreads();\n", ""),
    ] {
        let mut property = rerun("modulated_matches_the_formula").unwrap();
        let failure = plant_bug(&mut property, "deform_conv.cu", right, wrong);
        assert!(failure.contains("MMCVModulatedDeformConv2d on CUDA: "), "{failure}");
    }
}

#[test]
fn on_the_simulator_a_mask_that_stays_logits_fails_the_fused_form() {
    let mut property = rerun("the_fused_form_matches_the_formula").unwrap();
    let failure = plant_bug(&mut property, "deform_conv.cu", "expf(-mask)", "expf(mask)");
    assert!(failure.contains("FusedDeformConv on CUDA: "), "{failure}");
}

#[test]
fn on_the_simulator_a_constant_weight_is_laid_out_once() {
    let (declaration, case, stream) = (find("mmdeploy", V2).unwrap(), PLAIN.case(), crate::common::stream());
    let mut op = case.build(declaration).unwrap();
    let uploaded = Uploaded::new(&case, declaration, &stream).unwrap();
    let run = |op: &dyn Op| {
        crate::common::simulator().take_activity();
        uploaded.queue(op, false).unwrap();
        (uploaded.download().unwrap(), crate::common::simulator().take_activity().launches)
    };
    let (outputs, launches) = run(&*op);
    uploaded.prepare(&mut *op).unwrap();
    assert_eq!([run(&*op), run(&*op)], [(outputs.clone(), launches - 1), (outputs, launches - 1)]);
}

#[test]
fn an_absent_or_empty_bias_is_no_bias() {
    for bias in [None, Some(HostTensor::new::<f32>(&[0], &[]))] {
        let mut case = PLAIN.case();
        case.inputs[4] = bias;
        PLAIN.check(&case);
    }
}

#[test]
fn an_infinite_pixel_stays_in_its_group() {
    let layer = Layer { groups: 2, ..PLAIN };
    let mut case = layer.case();
    case.inputs[0].as_mut().unwrap().values_mut::<f32>()[0] = f32::INFINITY;
    layer.check(&case);
}

#[test]
fn every_attribute_spelling_is_read() {
    let layer = Layer { groups: 2, deform_groups: 4, stride: [2, 2], ..PLAIN };
    for deform_groups in ["deformable_groups", "deformable_group"] {
        let attributes =
            Case::default().int("stride", 2).int("padding", 1).int("group", 2).int(deform_groups, 4);
        layer.check(&Case { inputs: layer.case().inputs, ..attributes });
    }
}

#[test]
fn mismatched_shapes_are_named() {
    let other = Layer { output: [4, 7], channels: 5, output_channels: 7, ..PLAIN }.case();
    for (input, parts) in [
        (0, ["input [1, 5, 4, 7]", "weight [6, 4, 3, 3]"]),
        (1, ["offset [1, 18, 4, 7]", "input [1, 4, 5, 7]"]),
        (2, ["mask [1, 9, 4, 7]", "input [1, 4, 5, 7]"]),
        (4, ["bias [7]", "weight [6, 4, 3, 3]"]),
    ] {
        let mut case = PLAIN.case();
        case.inputs[input] = other.inputs[input].clone();
        assert_refused(V2, &case, &parts);
    }
}

#[test]
fn impossible_attributes_are_named() {
    assert_refused(V2, &PLAIN.case().ints("stride", &[0, 1]), &["'stride'", "not 0"]);
    assert_refused(V2, &PLAIN.case().ints("padding", &[1, 2, 1, 2]), &["'padding'"]);
    assert_refused(V2, &PLAIN.case().int("deform_groups", 3), &["3 deform groups"]);
    assert_refused(V2, &PLAIN.case().int("dilation", 9), &["smaller than the kernel"]);
}
