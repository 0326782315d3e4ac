//! Holds grid_sampler to its formula, computed naively in f64.

use proptest::array::uniform3;
use proptest::prelude::*;
use rustops::ops::standalone::Case;
use rustops::tensor::HostTensor;

use crate::common::{Expected, assert_outputs, assert_refused, seeded};
use crate::support::batches::assert_images_run_alone;
use crate::support::sampling::{assert_bounded, cubic_taps, input, input_mut, tabulate, with_wild_input};

const OP: &str = "grid_sampler";
const NEAREST: i64 = 1;
const BICUBIC: i64 = 2;
const ZEROS: i64 = 0;
const BORDER: i64 = 1;

#[derive(Clone, Debug)]
struct Layer {
    images: usize,
    channels: usize,
    input: Vec<usize>,
    output: Vec<usize>,
    interpolation: i64,
    padding: i64,
    align_corners: bool,
    seed: u64,
}

fn plain() -> Layer {
    Layer {
        images: 1,
        channels: 1,
        input: vec![4, 5],
        output: vec![3, 7],
        interpolation: 0,
        padding: ZEROS,
        align_corners: false,
        seed: 0,
    }
}

prop_compose! {
    fn layers()(
        images in 1..3usize, channels in prop_oneof![1..4usize, 4..36usize], axes in 2..4usize,
        input in uniform3(1..8usize), output in uniform3(1..8usize), interpolation in 0..3i64,
        padding in 0..3i64, align_corners in any::<bool>(), seed in any::<u64>(),
    ) -> Layer {
        let axes = if interpolation == BICUBIC { 2 } else { axes };
        let (input, output) = (input[..axes].to_vec(), output[..axes].to_vec());
        Layer { images, channels, input, output, interpolation, padding, align_corners, seed }
    }
}

impl Layer {
    fn case(&self) -> Case {
        let rng = &mut fastrand::Rng::with_seed(self.seed);
        let image =
            HostTensor::random(&[&[self.images, self.channels], &*self.input].concat(), -1.0..1.0, rng);
        let shape = [&[self.images], &*self.output, &[self.input.len()]].concat();
        let mut grid = HostTensor::random(&shape, -1.0..1.0, rng);
        // Coordinates that f32 holds exactly, so that ties are real. One in four may be several periods out.
        for value in grid.values_mut::<f32>() {
            *value = (*value * if rng.u8(..4) == 0 { 1500.0 } else { 256.0 }).round() / 256.0;
        }
        Case::default()
            .int("interpolation_mode", self.interpolation)
            .int("padding_mode", self.padding)
            .int("align_corners", self.align_corners.into())
            .input(image)
            .input(grid)
    }

    fn pad(&self, u: f64, size: f64) -> f64 {
        let (low, length) = if self.align_corners { (0.0, size - 1.0) } else { (-0.5, size) };
        let phase = (u - low).abs() % (2.0 * length);
        match self.padding {
            ZEROS => u,
            BORDER => u.clamp(0.0, size - 1.0),
            _ if length == 0.0 => 0.0,
            _ => (low + phase.min(2.0 * length - phase)).clamp(0.0, size - 1.0),
        }
    }

    /// The pixels on the axis that a grid value reads, with their weights.
    fn taps(&self, value: f64, size: usize) -> Vec<(usize, f64)> {
        let size = size as f64;
        let u =
            if self.align_corners { (value + 1.0) * (size - 1.0) } else { (value + 1.0) * size - 1.0 } / 2.0;
        let u = if self.padding != ZEROS && u.is_nan() { 0.0 } else { u.clamp(-1e12, 1e12) };
        let padded = self.pad(u, size);
        let taps = match self.interpolation {
            NEAREST => vec![(padded.round_ties_even(), 1.0)],
            BICUBIC => cubic_taps(u).map(|(pixel, weight)| (self.pad(pixel, size), weight)).to_vec(),
            _ => [padded.floor(), padded.floor() + 1.0]
                .map(|pixel| (pixel, 1.0 - (padded - pixel).abs()))
                .to_vec(),
        };
        let inside = taps.into_iter().filter(|(pixel, _)| (0.0..size).contains(pixel));
        inside.map(|(pixel, weight)| (pixel as usize, weight)).collect()
    }

    fn reference(&self, case: &Case) -> Expected {
        let (image, grid) = (input(case, 0).to_f64(), input(case, 1).to_f64());
        let (points, axes) = (self.output.iter().product(), self.input.len());
        let flat = tabulate([self.images, self.channels, points], |[n, c, point]| {
            let mut terms = vec![(n * self.channels + c, 1.0)];
            for (axis, &size) in self.input.iter().enumerate() {
                let taps = self.taps(grid[(n * points + point) * axes + axes - 1 - axis], size);
                let extend = |(index, weight): (usize, f64)| {
                    taps.iter().map(move |tap| (index * size + tap.0, weight * tap.1))
                };
                terms = terms.into_iter().flat_map(extend).collect();
            }
            terms.into_iter().map(|(index, weight)| image[index] * weight).sum()
        });
        Expected { shape: [&[self.images, self.channels], &*self.output].concat(), ..flat }
    }

    #[track_caller]
    fn check(&self, case: &Case) {
        assert_outputs(OP, case, &[self.reference(case)], 1e-5);
    }
}

proptest! {
    #![proptest_config(seeded(96))]

    #[test]
    fn every_mode_matches_the_formula(layer in layers()) {
        layer.check(&layer.case());
    }

    #[test]
    fn half_precision_only_rounds_the_output(layer in layers()) {
        layer.check(&layer.case().to_half());
    }

    /// ONNX Runtime's GridSample gives edge values here, even with zeros padding.
    #[test]
    fn wild_coordinates_follow_the_padding(layer in layers()) {
        let case = with_wild_input(layer.case(), 1, layer.seed);
        if layer.padding <= BORDER {
            layer.check(&case);
        } else {
            // f32 cannot tell which pixel is reflected so far out. Bicubic weights add up to under 2 in size.
            assert_bounded(OP, &case, 2.0);
        }
    }

    #[test]
    fn a_batch_equals_its_images(layer in layers()) {
        assert_images_run_alone(OP, &Layer { images: 3, ..layer }.case(), &[0, 1]);
    }
}

#[test]
fn large_sparse_and_empty_layers() {
    for layer in [
        Layer { channels: 35, input: vec![70, 130], output: vec![75, 61], ..plain() },
        Layer { images: 2, output: vec![90, 101], ..plain() },
        Layer { channels: 40, input: vec![50, 50], output: vec![1, 3], ..plain() },
        Layer { images: 0, ..plain() },
        Layer { channels: 0, ..plain() },
        Layer { output: vec![0, 3], ..plain() },
        Layer { input: vec![0, 3], ..plain() },
    ] {
        layer.check(&layer.case());
    }
}

#[test]
fn an_infinite_pixel_reaches_only_the_points_that_read_it() {
    for channels in [1, 20] {
        let layer = Layer { channels, output: vec![9, 9], ..plain() };
        let mut case = layer.case();
        input_mut(&mut case, 0).values_mut::<f32>()[0] = f32::INFINITY;
        input_mut(&mut case, 0).values_mut::<f32>()[19] = f32::INFINITY;
        layer.check(&case);
    }
}

/// mmdeploy's TensorRT plugin rounds away from zero, and runs bicubic as bilinear.
#[test]
fn nearest_rounds_half_to_even_and_bicubic_overshoots() {
    let case = Case::default()
        .int("align_corners", 1)
        .input(HostTensor::new(&[1, 1, 1, 5], &[0.0f32, 0.0, 8.0, 8.0, 16.0]))
        .input(HostTensor::new(&[1, 1, 3, 2], &[-0.75f32, 0.0, -0.25, 0.0, 0.75, 0.0]));
    for (mode, values) in [(NEAREST, [0.0, 8.0, 16.0]), (BICUBIC, [-0.75, 4.0, 13.5])] {
        let expected = Expected { shape: vec![1, 1, 1, 3], values: values.to_vec() };
        assert_outputs(OP, &case.clone().int("interpolation_mode", mode), &[expected], 1e-6);
    }
}

#[test]
fn bad_shapes_and_modes_are_named() {
    let volume = Layer { input: vec![2, 3, 4], output: vec![2, 2, 2], ..plain() }.case();
    assert_refused(OP, &volume.clone().int("interpolation_mode", BICUBIC), &["4 axes for bicubic"]);
    assert_refused(OP, &plain().case().int("interpolation_mode", 3), &["'interpolation_mode'", "not 3"]);
    assert_refused(OP, &plain().case().int("padding_mode", -1), &["'padding_mode'", "not -1"]);
    let mut case = plain().case();
    case.inputs[1] = volume.inputs[1].clone();
    assert_refused(OP, &case, &["grid [1, 2, 2, 2, 3] must have 4 axes"]);
    case.inputs[1] = Layer { images: 2, ..plain() }.case().inputs[1].clone();
    assert_refused(OP, &case, &["grid [2, 3, 7, 2]", "input [1, 1, 4, 5]"]);
}
