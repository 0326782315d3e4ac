//! Holds deformable attention and DCNv3 to their formulas, computed naively in f64.

use proptest::array::uniform2;
use proptest::prelude::*;
use rustops::ops::standalone::Case;
use rustops::tensor::HostTensor;

use crate::common::{Expected, assert_outputs, assert_refused, sample_with_zeros, seeded};
use crate::support::batches::assert_images_run_alone;
use crate::support::sampling::{input, input_mut, tabulate, with_wild_input};

const MMCV: &str = "MMCVMultiScaleDeformableAttention";
const NVIDIA: &str = "MultiscaleDeformableAttnPlugin_TRT";
const TRACED: &str = "TracedDeformableAttention";
const DCNV3: &str = "TRTDCNv3";

/// The planes of a [images, pixels, channels] tensor, for each image and channel in turn.
fn planes(tensor: &HostTensor, images: usize, channels: usize) -> Vec<Vec<f64>> {
    let values = tensor.to_f64();
    let plane = |index: usize| {
        let image = &values[index / channels * values.len() / images..][..values.len() / images];
        image.iter().skip(index % channels).step_by(channels).copied().collect()
    };
    (0..images * channels).map(plane).collect()
}

#[derive(Clone, Debug)]
struct Attention {
    images: usize,
    queries: usize,
    heads: usize,
    channels: usize,
    maps: Vec<[usize; 2]>,
    points: usize,
    seed: u64,
}

fn attention() -> Attention {
    Attention {
        images: 1,
        queries: 5,
        heads: 2,
        channels: 32,
        maps: vec![[4, 6], [2, 3]],
        points: 4,
        seed: 0,
    }
}

prop_compose! {
    fn attentions()(
        images in 1..3usize, queries in 1..9usize, heads in 1..5usize,
        channels in prop_oneof![1..90usize, Just(16), Just(32)], maps in prop::collection::vec(uniform2(1..9usize), 1..5),
        points in 1..6usize, seed in any::<u64>(),
    ) -> Attention {
        Attention { images, queries, heads, channels, maps, points, seed }
    }
}

impl Attention {
    /// A pixel that no level owns lies between each two.
    fn start(&self, level: usize) -> usize {
        self.maps[..level].iter().map(|[height, width]| height * width + 1).sum()
    }

    fn case(&self) -> Case {
        let (rng, levels) = (&mut fastrand::Rng::with_seed(self.seed), self.maps.len());
        let weights = [self.images, self.queries, self.heads, levels, self.points];
        let shapes: Vec<_> = self.maps.as_flattened().iter().map(|&side| side as i64).collect();
        let starts: Vec<_> = (0..levels).map(|level| self.start(level) as i32).collect();
        let pixels = self.start(levels).saturating_sub(1);
        Case::default()
            .input(HostTensor::random(&[self.images, pixels, self.heads, self.channels], -1.0..1.0, rng))
            .input(HostTensor::new(&[levels, 2], &shapes))
            .input(HostTensor::new(&[levels], &starts))
            .input(HostTensor::random(&[&weights[..], &[2]].concat(), -0.3..1.3, rng))
            .input(HostTensor::random(&weights, -0.2..0.6, rng))
    }

    #[track_caller]
    fn check(&self, case: &Case) {
        let Self { images, queries, heads, channels, points, .. } = *self;
        let planes = planes(input(case, 0), images, heads * channels);
        let (locations, weights) = (input(case, 3).to_f64(), input(case, 4).to_f64());
        let expected = tabulate([images, queries, heads, channels], |[n, query, head, c]| {
            let term = |point: usize| {
                let index = ((n * queries + query) * heads + head) * self.maps.len() * points + point;
                let map = self.maps[point / points];
                let [y, x] = [0, 1].map(|axis| locations[2 * index + 1 - axis] * map[axis] as f64 - 0.5);
                let plane = &planes[(n * heads + head) * channels + c][self.start(point / points)..];
                weights[index] * sample_with_zeros(plane, map, y, x)
            };
            (0..self.maps.len() * points).map(term).sum()
        });
        let merged = Expected { shape: vec![images, queries, heads * channels], ..expected.clone() };
        assert_outputs(MMCV, case, std::slice::from_ref(&merged), 1e-5);
        assert_outputs(NVIDIA, case, &[expected], 1e-5);
        if !self.maps.is_empty() {
            assert_outputs(TRACED, &self.traced(case), &[merged], 1e-5);
        }
    }

    /// The same case for the op whose levels lie end to end.
    fn traced(&self, case: &Case) -> Case {
        let (value, levels) = (input(case, 0), self.maps.len());
        let (pixels, size) = (value.shape()[1], self.heads * self.channels * value.dtype().size());
        let is_owned = |pixel: usize| (1..levels).all(|level| pixel + 1 != self.start(level));
        let owned = (0..self.images * pixels).filter(|index| is_owned(index % pixels));
        let bytes: Vec<_> = owned.flat_map(|index| &value.bytes()[index * size..][..size]).copied().collect();
        let shape = [self.images, pixels + 1 - levels, self.heads, self.channels];
        let maps =
            self.maps.iter().flat_map(|&[height, width]| [shape[0] * shape[2], shape[3], height, width]);
        Case::default()
            .int("levels", levels as i64)
            .input(HostTensor::from_bytes(value.dtype(), &shape, &bytes))
            .input(input(case, 3).clone())
            .input(input(case, 4).clone())
            .input(HostTensor::new(&[4 * levels], &maps.map(|size| size as i64).collect::<Vec<_>>()))
    }
}

#[derive(Clone, Copy, Debug)]
struct Dcn {
    images: usize,
    groups: usize,
    channels: usize,
    map: [usize; 2],
    kernel: [usize; 2],
    stride: [usize; 2],
    padding: [usize; 2],
    dilation: [usize; 2],
    remove_center: bool,
    seed: u64,
}

const DCN: Dcn = Dcn {
    images: 1,
    groups: 2,
    channels: 16,
    map: [6, 7],
    kernel: [3, 3],
    stride: [1, 1],
    padding: [1, 1],
    dilation: [1, 1],
    remove_center: false,
    seed: 0,
};
const OFFSET_SCALE: f64 = 1.5;

prop_compose! {
    fn dcns()(
        images in 1..3usize, groups in 1..4usize, channels in 1..20usize, map in uniform2(7..10usize),
        kernel in uniform2(1..5usize), stride in uniform2(1..3usize), padding in uniform2(0..3usize),
        dilation in uniform2(1..3usize), remove_center in prop::bool::weighted(0.3), seed in any::<u64>(),
    ) -> Dcn {
        let kernel = if remove_center { [3, 3] } else { kernel };
        Dcn { images, groups, channels, map, kernel, stride, padding, dilation, remove_center, seed }
    }
}

impl Dcn {
    fn output(&self) -> [usize; 2] {
        let reach = |i: usize| self.dilation[i] * (self.kernel[i] - 1) + 1;
        [0, 1].map(|i| (self.map[i] + 2 * self.padding[i] - reach(i)) / self.stride[i] + 1)
    }

    /// Each tap's row and column.
    fn taps(&self) -> Vec<[usize; 2]> {
        let [height, width] = self.kernel;
        let all = (0..width).flat_map(|column| (0..height).map(move |row| [row, column]));
        all.filter(|&tap| !self.remove_center || tap != [height / 2, width / 2]).collect()
    }

    fn case(&self) -> Case {
        let rng = &mut fastrand::Rng::with_seed(self.seed);
        let ([rows, columns], points) = (self.output(), self.groups * self.taps().len());
        let mut case = Case::default()
            .int("group", self.groups as i64)
            .int("group_channels", self.channels as i64)
            .int("remove_center", self.remove_center.into())
            .float("offset_scale", OFFSET_SCALE as f32);
        for (names, [down, across]) in [
            (["kernel_h", "kernel_w"], self.kernel),
            (["stride_h", "stride_w"], self.stride),
            (["pad_h", "pad_w"], self.padding),
            (["dilation_h", "dilation_w"], self.dilation),
        ] {
            case = case.int(names[0], down as i64).int(names[1], across as i64);
        }
        let shape = [self.images, self.map[0], self.map[1], self.groups * self.channels];
        case.input(HostTensor::random(&shape, -1.0..1.0, rng))
            .input(HostTensor::random(&[self.images, rows, columns, 2 * points], -2.0..2.0, rng))
            .input(HostTensor::random(&[self.images, rows, columns, points], -0.2..0.6, rng))
    }

    #[track_caller]
    fn check(&self, case: &Case) {
        let (channels, taps, [rows, columns]) = (self.groups * self.channels, self.taps(), self.output());
        let planes = planes(input(case, 0), self.images, channels);
        let (offset, mask) = (input(case, 1).to_f64(), input(case, 2).to_f64());
        let expected = tabulate([self.images, rows, columns, channels], |[n, row, column, c]| {
            let first =
                (((n * rows + row) * columns + column) * self.groups + c / self.channels) * taps.len();
            let term = |(index, tap): (usize, &[usize; 2])| {
                let [y, x] = [0, 1].map(|i| {
                    let radius = (self.dilation[i] * (self.kernel[i] - 1) / 2) as f64;
                    let centre = ([row, column][i] * self.stride[i]) as f64 - self.padding[i] as f64 + radius;
                    centre
                        + OFFSET_SCALE
                            * ((tap[i] * self.dilation[i]) as f64 - radius + offset[2 * index + 1 - i])
                });
                mask[index] * sample_with_zeros(&planes[n * channels + c], self.map, y, x)
            };
            (first..).zip(&taps).map(term).sum()
        });
        assert_outputs(DCNV3, case, &[expected], 1e-5);
    }
}

proptest! {
    #![proptest_config(seeded(32))]

    #[test]
    fn attention_matches_the_formula(layer in attentions()) {
        layer.check(&layer.case());
        layer.check(&layer.case().to_half());
    }

    /// The plugin has no `remove_center`, and InternImage's PyTorch form swaps unequal paddings.
    #[test]
    fn dcnv3_matches_the_formula(layer in dcns()) {
        layer.check(&layer.case());
        layer.check(&layer.case().to_half());
    }

    #[test]
    fn wild_points_sample_zero(attention in attentions(), dcn in dcns()) {
        attention.check(&with_wild_input(attention.case(), 3, attention.seed));
        dcn.check(&with_wild_input(dcn.case(), 1, dcn.seed));
    }

    #[test]
    fn a_batch_equals_its_images(attention in attentions(), dcn in dcns()) {
        assert_images_run_alone(MMCV, &Attention { images: 3, ..attention }.case(), &[0, 3, 4]);
        assert_images_run_alone(DCNV3, &Dcn { images: 3, ..dcn }.case(), &[0, 1, 2]);
    }
}

#[test]
fn large_and_empty_layers() {
    for layer in [
        Attention { images: 2, queries: 700, channels: 3, ..attention() },
        Attention { images: 0, ..attention() },
        Attention { queries: 0, ..attention() },
        Attention { points: 0, ..attention() },
        Attention { maps: vec![], ..attention() },
        Attention { maps: vec![[0, 3]], ..attention() },
    ] {
        layer.check(&layer.case());
    }
    for layer in [Dcn { images: 2, map: [20, 30], channels: 2, ..DCN }, Dcn { images: 0, ..DCN }] {
        layer.check(&layer.case());
    }
}

#[test]
fn a_level_outside_the_value_is_refused() {
    for (shape, start) in
        [([2, 3], 26), ([2, 3], -1), ([-2, -3], 25), ([1 << 32, 1 << 32], 25), ([i64::MAX, 2], 0)]
    {
        let mut case = attention().case();
        input_mut(&mut case, 1).values_mut::<i64>()[2..].copy_from_slice(&shape);
        input_mut(&mut case, 2).values_mut::<i32>()[1] = start;
        assert_refused(MMCV, &case, &["level 1", "does not lie in"]);
    }
}

#[test]
fn bad_shapes_and_attributes_are_named() {
    let other = Attention { heads: 3, maps: vec![[2, 2]], ..attention() }.case();
    for (port, name) in
        [(1, "spatial_shapes"), (2, "level_start_index"), (3, "sampling_locations"), (4, "attention_weights")]
    {
        let mut case = attention().case();
        case.inputs[port] = other.inputs[port].clone();
        assert_refused(MMCV, &case, &[name, "does not fit"]);
    }
    assert_refused(DCNV3, &DCN.case().int("group", 3), &["input [1, 6, 7, 32]", "3 groups of 16"]);
    assert_refused(DCNV3, &DCN.case().int("remove_center", 1), &["mask [1, 6, 7, 18]"]);
    assert_refused(DCNV3, &DCN.case().int("remove_center", 1).int("kernel_w", 5), &["square kernel"]);
    assert_refused(DCNV3, &DCN.case().int("dilation_h", 9), &["smaller than the kernel"]);
}

#[test]
fn traced_levels_must_lie_in_the_value() {
    for (place, size, level) in [(2, -4, "level 0"), (7, 4, "level 1"), (6, i64::MAX, "level 1")] {
        let mut case = attention().traced(&attention().case());
        input_mut(&mut case, 3).values_mut::<i64>()[place] = size;
        assert_refused(TRACED, &case, &[level, "30 pixels"]);
    }
}
