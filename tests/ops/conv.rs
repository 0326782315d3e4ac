//! Holds our plain convolutions, direct and Winograd, to their formula in f64.

use proptest::array::{uniform2, uniform4};
use proptest::prelude::*;
use rustops::ops::standalone::Case;
use rustops::tensor::HostTensor;

use crate::common::{Expected, assert_outputs, assert_refused, declaration, seeded};

#[derive(Clone, Debug)]
struct Layer {
    input: [usize; 4],
    outputs: usize,
    kernel: [usize; 2],
    strides: [usize; 2],
    dilations: [usize; 2],
    pads: [usize; 4],
    /// For each axis of a residual, whether it is 1.
    residual: Option<[bool; 4]>,
    /// Slope, low, high.
    activation: [f32; 3],
    seed: u64,
}

const SAME: Layer = Layer {
    input: [1, 4, 5, 7],
    outputs: 6,
    kernel: [3, 3],
    strides: [1, 1],
    dilations: [1, 1],
    pads: [1; 4],
    residual: None,
    activation: [1.0, f32::NEG_INFINITY, f32::INFINITY],
    seed: 0,
};

prop_compose! {
    fn layers()(
        input in (1..4usize, 1..9usize, 1..14usize, 1..80usize), outputs in 1..15usize,
        kernel in uniform2(1..5usize), strides in uniform2(1..4usize), dilations in uniform2(1..3usize),
        pads in uniform4(0..4usize), seed in any::<u64>(),
        residual in prop_oneof![Just(None), Just(Some([false; 4])), any::<[bool; 4]>().prop_map(Some)],
        activation in prop::sample::select(vec![SAME.activation, [1.0, 0.0, f32::INFINITY], [0.1, -0.05, 0.5]]),
    ) -> Layer {
        let side = |axis: usize, size: usize| size.max((kernel[axis] - 1) * dilations[axis] + 1);
        let input = [input.0, input.1, side(0, input.2), side(1, input.3)];
        Layer { input, outputs, kernel, strides, dilations, pads, residual, activation, seed }
    }
}

impl Layer {
    fn shape(&self) -> [usize; 4] {
        let side = |i: usize| {
            let padded = self.input[i + 2] + self.pads[i] + self.pads[i + 2];
            (padded - (self.kernel[i] - 1) * self.dilations[i] - 1) / self.strides[i] + 1
        };
        [self.input[0], self.outputs, side(0), side(1)]
    }

    /// The case, and what it must give when `sum` is each output's product.
    fn case(
        &self,
        shape: [usize; 4],
        [image, weight]: [HostTensor; 2],
        sum: impl Fn([usize; 4]) -> f64,
    ) -> (Case, Expected) {
        let rng = &mut fastrand::Rng::with_seed(!self.seed);
        let bias = HostTensor::random(&[self.outputs], -1.0..1.0, rng);
        let residual = self.residual.map(|ones| {
            HostTensor::random(&[0, 1, 2, 3].map(|i| if ones[i] { 1 } else { shape[i] }), -1.0..1.0, rng)
        });
        let [slope, low, high] = self.activation;
        let element = |index: usize| {
            let at =
                [0, 1, 2, 3].map(|axis| index / shape[axis + 1..].iter().product::<usize>() % shape[axis]);
            let added = residual.as_ref().map_or(0.0, |residual| {
                residual.values::<f32>()
                    [residual.shape().iter().zip(at).fold(0, |index, (size, i)| index * size + i % size)]
            });
            let value = sum(at) + f64::from(bias.values::<f32>()[at[1]]) + f64::from(added);
            (if value < 0.0 { value * f64::from(slope) } else { value }).clamp(low.into(), high.into())
        };
        let expected =
            Expected { values: (0..shape.iter().product()).map(element).collect(), shape: shape.to_vec() };
        let mut case = Case::default().float("slope", slope).float("low", low).float("high", high);
        case.inputs = [image, weight, bias].into_iter().chain(residual).map(Some).collect();
        (case, expected)
    }

    /// A weight that keeps the outputs at the inputs' scale.
    fn operands(&self, weight: [usize; 4], depth: usize) -> [HostTensor; 2] {
        let (rng, scale) = (&mut fastrand::Rng::with_seed(self.seed), (depth as f32).sqrt().recip());
        [HostTensor::random(&self.input, -1.0..1.0, rng), HostTensor::random(&weight, -scale..scale, rng)]
    }

    fn conv(&self) -> (Case, Expected) {
        let ([_, channels, height, width], [kh, kw]) = (self.input, self.kernel);
        let [image, weight] = self.operands([self.outputs, channels, kh, kw], channels * kh * kw);
        let (pixels, weights) = (image.to_f64(), weight.to_f64());
        let sum = |[n, m, y, x]: [usize; 4]| {
            let product = |k: usize| {
                let source = |axis: usize, at: usize, tap: usize| {
                    (at * self.strides[axis] + tap * self.dilations[axis]).checked_sub(self.pads[axis])
                };
                let (y, x) = (
                    source(0, y, k / kw % kh).filter(|&y| y < height)?,
                    source(1, x, k % kw).filter(|&x| x < width)?,
                );
                Some(
                    weights[m * channels * kh * kw + k]
                        * pixels[((n * channels + k / (kh * kw)) * height + y) * width + x],
                )
            };
            (0..channels * kh * kw).filter_map(product).sum()
        };
        let (case, expected) = self.case(self.shape(), [image, weight], sum);
        let case = case.packed(declaration("PackedConv")).unwrap();
        let ints = |sizes: &[usize]| sizes.iter().map(|&size| size as i64).collect::<Vec<_>>();
        (
            case.ints("strides", &ints(&self.strides))
                .ints("dilations", &ints(&self.dilations))
                .ints("pads", &ints(&self.pads)),
            expected,
        )
    }

    #[track_caller]
    fn check(&self) {
        let (case, expected) = self.conv();
        assert_outputs("PackedConv", &case, &[expected], 2e-5);
    }
}

proptest! {
    #![proptest_config(seeded(40))]

    #[test]
    fn any_kernel_matches_the_formula(layer in layers()) {
        layer.check();
    }

    #[test]
    fn wide_3x3_layers_match_the_formula(layer in layers(), channels in 24..40usize, outputs in 24..40usize) {
        let input = [layer.input[0], channels, layer.input[2] + 2, layer.input[3] + 2];
        Layer { input, outputs, kernel: [3, 3], strides: [1, 1], dilations: [1, 1], ..layer }.check();
    }

    #[test]
    fn up_convolution_matches_the_formula(layer in layers()) {
        let ([images, channels, height, width], outputs) = (layer.input, layer.outputs);
        let [image, weight] = layer.operands([channels, outputs, 2, 2], channels);
        let (pixels, weights) = (image.to_f64(), weight.to_f64());
        let sum = |[n, m, y, x]: [usize; 4]| {
            let pixel = |c: usize| pixels[((n * channels + c) * height + y / 2) * width + x / 2];
            (0..channels).map(|c| weights[(c * outputs + m) * 4 + y % 2 * 2 + x % 2] * pixel(c)).sum()
        };
        let (case, expected) = layer.case([images, outputs, 2 * height, 2 * width], [image, weight], sum);
        let case = case.packed(declaration("PackedUpConv")).unwrap();
        assert_outputs("PackedUpConv", &case, &[expected], 2e-5);
    }
}

#[test]
fn deep_tiny_and_empty_layers() {
    let pointwise = Layer { kernel: [1, 1], pads: [0; 4], ..SAME };
    for layer in [
        Layer { input: [2, 1200, 9, 9], outputs: 13, residual: Some([false; 4]), ..pointwise.clone() },
        Layer { input: [1, 140, 20, 21], outputs: 32, ..SAME },
        Layer { input: [1, 140, 3, 3], ..SAME },
        Layer { input: [70, 5, 1, 1], ..pointwise.clone() },
        Layer { input: [1, 3, 40, 300], kernel: [7, 7], strides: [2, 2], pads: [3; 4], ..SAME },
        Layer { input: [0, 4, 5, 7], ..SAME },
    ] {
        layer.check();
    }
}

#[test]
fn mismatched_shapes_are_named() {
    let (mut case, _) = SAME.conv();
    assert_refused(
        "PackedConv",
        &case.clone().input(HostTensor::new(&[1, 2, 1, 1], &[0f32; 2])),
        &["residual [1, 2, 1, 1]", "[1, 6, 5, 7]"],
    );
    case.inputs[0] = Some(HostTensor::new(&[1, 1, 1, 1], &[0f32]));
    assert_refused("PackedConv", &case, &["input [1, 1, 1, 1]", "weight [6, 4, 3, 3]"]);
}
