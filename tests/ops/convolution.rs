//! Holds the CPU's channels-last convolutions to their formula in f64.

use fastrand::Rng;
use rustops::cpu::{Cpu, SerialHost};
use rustops::ops::standalone::Case;
use rustops::tensor::HostTensor;

use crate::common::{Expected, assert_outputs, assert_outputs_on_cpu_only, assert_refused, declaration};
use crate::support::layers::{ACTIVATIONS, activate, at, tabulate, text, with_activation, with_sizes};

const OP: &str = "ChannelsLastConv";
const EXACT: f64 = 2e-5;
/// Rounding both factors of a block of 512 to int16 leaves an error of about 1e-4 in outputs of this scale.
const FAST: f64 = 5e-4;

#[derive(Clone, Debug)]
struct Layer {
    pixels: [usize; 3],
    groups: usize,
    /// Of one group.
    inputs: usize,
    outputs: usize,
    kernel: [usize; 2],
    strides: [usize; 2],
    dilations: [usize; 2],
    pads: [usize; 4],
    spread: [usize; 2],
}

const POINTWISE: Layer = Layer {
    pixels: [1, 5, 7],
    groups: 1,
    inputs: 4,
    outputs: 6,
    kernel: [1, 1],
    strides: [1, 1],
    dilations: [1, 1],
    pads: [0; 4],
    spread: [1, 1],
};
const SAME: Layer = Layer { kernel: [3, 3], pads: [1; 4], ..POINTWISE };

fn sizes<const N: usize>(range: std::ops::Range<usize>, rng: &mut Rng) -> [usize; N] {
    std::array::from_fn(|_| rng.usize(range.clone()))
}

impl Layer {
    fn random(rng: &mut Rng) -> Self {
        Self {
            pixels: [rng.usize(1..3), rng.usize(9..12), rng.usize(9..18)],
            groups: rng.usize(1..3),
            inputs: rng.usize(1..20),
            outputs: rng.usize(1..36),
            kernel: sizes(1..5, rng),
            strides: sizes(1..4, rng),
            dilations: sizes(1..3, rng),
            pads: sizes(0..4, rng),
            spread: [1, 1],
        }
    }

    fn sums(&self, input: &Expected, weight: &Expected) -> Expected {
        let ([images, height, width], [kh, kw], [down, across]) = (self.pixels, self.kernel, self.spread);
        let side = |i: usize| {
            let padded = self.pixels[i + 1] + self.pads[i] + self.pads[i + 2];
            (padded - (self.kernel[i] - 1) * self.dilations[i] - 1) / self.strides[i] + 1
        };
        let channels = self.groups * self.outputs;
        tabulate([images, side(0) * down, side(1) * across, channels], |[image, y, x, channel]| {
            let row = (y % down * across + x % across) * channels + channel;
            let source = |i: usize, place: usize, tap: usize| {
                (place * self.strides[i] + tap * self.dilations[i]).checked_sub(self.pads[i])
            };
            let of_tap = |tap: usize| {
                let y = source(0, y / down, tap / kw).filter(|&y| y < height)?;
                let x = source(1, x / across, tap % kw).filter(|&x| x < width)?;
                let pixel = ((image * height + y) * width + x) * self.groups + channel / self.outputs;
                let weights = &weight.values[(row * kh * kw + tap) * self.inputs..][..self.inputs];
                Some(
                    weights.iter().zip(&input.values[pixel * self.inputs..]).map(|(a, b)| a * b).sum::<f64>(),
                )
            };
            (0..kh * kw).filter_map(of_tap).sum()
        })
    }

    /// With a random epilogue, and the input cut at random into slices of wider maps.
    fn case(&self, rng: &mut Rng) -> (Case, Expected) {
        let ([images, height, width], [kh, kw]) = (self.pixels, self.kernel);
        let (channels, outputs) = (self.groups * self.inputs, self.groups * self.outputs);
        let mut cuts = vec![0, channels];
        cuts.extend((0..rng.usize(..3)).map(|_| rng.usize(..=channels)));
        cuts.sort();
        let (mut maps, mut slices) = (Vec::new(), Vec::new());
        for count in cuts.windows(2).map(|cut| cut[1] - cut[0]) {
            let [before, after] = if rng.bool() { [0, 0] } else { sizes(0..4, rng) };
            maps.push(HostTensor::random(&[images, height, width, before + count + after], -1.0..1.0, rng));
            slices.extend([before, count]);
        }
        let parts: Vec<_> = maps.iter().map(Expected::from).collect();
        let input = tabulate([images, height, width, channels], |[image, y, x, channel]| {
            let part = cuts.iter().rposition(|&cut| cut <= channel).unwrap();
            at(&parts[part], &[image, y, x, slices[2 * part] + channel - cuts[part]])
        });
        let scale = ((kh * kw * self.inputs) as f32).sqrt().recip();
        let shape = [outputs * self.spread[0] * self.spread[1], kh, kw, self.inputs];
        let (weight, bias) =
            (HostTensor::random(&shape, -scale..scale, rng), HostTensor::random(&[outputs], -1.0..1.0, rng));
        let sums = self.sums(&input, &Expected::from(&weight));

        let shape: [usize; 4] = sums.shape.clone().try_into().unwrap();
        let (activation, adds_last) = (ACTIVATIONS[rng.usize(..ACTIVATIONS.len())], rng.bool());
        let mut case = with_activation(Case::default(), activation).int("adds_last", adds_last.into());
        let mut own =
            if rng.u8(..4) == 0 { shape.map(|size| if rng.bool() { 1 } else { size }) } else { shape };
        let start = rng.usize(..3);
        if start > 0 {
            (own[3], case) = (outputs + 3, case.int("residual_start", start as i64));
        }
        let residual = (rng.u8(..4) > 0).then(|| HostTensor::random(&own, -1.0..1.0, rng));
        let (biases, residuals) = (bias.to_f64(), residual.as_ref().map(Expected::from));
        let expected = tabulate(shape, |place @ [image, y, x, channel]| {
            let sum = at(&sums, &place) + biases[channel];
            let added =
                residuals.as_ref().map_or(0.0, |residual| at(residual, &[image, y, x, start + channel]));
            if adds_last { activate(activation, sum) + added } else { activate(activation, sum + added) }
        });
        maps.splice(1..1, [weight, bias]);
        case.inputs = maps.into_iter().chain(residual).map(Some).collect();
        let lists: [(_, &[usize]); 6] = [
            ("group", &[self.groups]),
            ("strides", &self.strides),
            ("dilations", &self.dilations),
            ("pads", &self.pads),
            ("spread", &self.spread),
            ("slices", &slices),
        ];
        (lists.into_iter().fold(case, |case, (name, sizes)| with_sizes(case, name, sizes)), expected)
    }

    #[track_caller]
    fn check(&self, rng: &mut Rng) {
        println!("{self:?}");
        let (case, expected) = self.case(rng);
        let expected = [expected];
        assert_outputs_on_cpu_only(OP, &case, &expected, EXACT);
        assert_outputs_on_cpu_only(OP, &case.attribute("precision", text("fast")), &expected, FAST);
    }
}

fn check_each(count: u64, draw: impl Fn(Layer, &mut Rng) -> Layer) {
    for rng in &mut (0..count).map(Rng::with_seed).collect::<Vec<_>>() {
        draw(Layer::random(rng), rng).check(rng);
    }
}

#[test]
fn any_kernel_matches_the_formula() {
    check_each(40, |layer, _| layer);
}

#[test]
fn pointwise_and_transposed_layers_match_the_formula() {
    check_each(24, |Layer { pixels, .. }, rng| {
        let spread = if rng.bool() { [1, 1] } else { sizes(1..4, rng) };
        let pixels = [pixels[0], pixels[1] - 8, pixels[2] - 8];
        Layer { pixels, inputs: rng.usize(1..70), outputs: rng.usize(1..90), spread, ..POINTWISE }
    });
}

#[test]
fn wide_3x3_layers_match_the_formula() {
    check_each(24, |layer, rng| Layer {
        inputs: rng.usize(24..50),
        kernel: [3, 3],
        strides: [1, 1],
        ..layer
    });
}

#[test]
fn depthwise_and_narrow_groups_match_the_formula() {
    check_each(60, |layer, rng| {
        let (members, side) = ([1, 1, 1, 1, 2, 4, 8, 16][rng.usize(..8)], [3, 3, 5, 7][rng.usize(..4)]);
        let layer =
            Layer { groups: rng.usize(16..40).div_ceil(members), inputs: members, outputs: members, ..layer };
        let pixels = [layer.pixels[0], rng.usize(1..6), rng.usize(1..20)];
        let square = Layer {
            kernel: [side; 2],
            strides: sizes(1..3, rng),
            dilations: [1, 1],
            pads: [side / 2; 4],
            pixels,
            ..layer
        };
        if rng.u8(..4) == 0 { layer } else { square }
    });
}

/// The kernel that slides along lines, with more padding than it reaches over, and with less.
#[test]
fn square_depthwise_kernels_match_the_formula() {
    check_each(40, |layer, rng| Layer {
        groups: rng.usize(16..50),
        inputs: 1,
        outputs: 1,
        kernel: [[3, 5, 7][rng.usize(..3)]; 2],
        strides: [layer.strides[0], rng.usize(1..3)],
        dilations: [1, 1],
        pads: sizes(0..9, rng),
        ..layer
    });
}

#[test]
fn deep_tiny_and_empty_layers_match_the_formula() {
    for layer in [
        Layer { pixels: [2, 5, 5], inputs: 1201, outputs: 29, ..POINTWISE },
        Layer { pixels: [1, 8, 8], inputs: 301, outputs: 70, ..SAME },
        Layer { pixels: [1, 40, 41], inputs: 16, outputs: 16, ..SAME },
        Layer { pixels: [1, 6, 6], inputs: 140, outputs: 24, strides: [2, 2], ..SAME },
        Layer { pixels: [1, 1, 1], inputs: 140, ..SAME },
        Layer { pixels: [70, 1, 1], ..POINTWISE },
        Layer { pixels: [1, 20, 90], inputs: 3, kernel: [7, 7], strides: [2, 2], pads: [3; 4], ..SAME },
        Layer { pixels: [2, 70, 75], groups: 40, inputs: 1, outputs: 1, dilations: [2, 1], ..SAME },
        Layer { pixels: [1, 3, 0], groups: 16, inputs: 1, outputs: 1, pads: [2; 4], ..SAME },
        Layer { pixels: [0, 5, 7], ..SAME },
        Layer { pixels: [1, 0, 0], pads: [2; 4], ..SAME },
    ] {
        layer.check(&mut Rng::with_seed(1));
    }
}

#[test]
fn separable_blocks_match_their_layers_formulas() {
    for rng in &mut (0..24).map(Rng::with_seed).collect::<Vec<_>>() {
        // Tall maps are shared out by lines, and a task takes wide ones in several steps.
        let pixels = [[2, 9, 11], [1, 150, 10], [2, 40, 52]][rng.usize(..3)];
        let (groups, [before, after]) = (rng.usize(3..70), sizes(1..9, rng));
        let depthwise = Layer { groups, inputs: 1, outputs: 1, ..Layer::random(rng) };
        let layers = [
            Layer { inputs: before, outputs: groups, ..POINTWISE },
            depthwise,
            Layer { inputs: groups, outputs: after, ..POINTWISE },
        ];
        let layers = &layers[[0..3, 0..2, 1..3][rng.usize(..3)].clone()];
        let input = HostTensor::random(
            &[&pixels[..], &[layers[0].groups * layers[0].inputs]].concat(),
            -1.0..1.0,
            rng,
        );
        let mut map = Expected::from(&input);
        let mut case = Case::default().int("layers", layers.len() as i64).input(input);
        for (index, layer) in layers.iter().enumerate() {
            let (outputs, [height, width]) = (layer.groups * layer.outputs, layer.kernel);
            let weight = HostTensor::random(&[outputs, height, width, layer.inputs], -0.3..0.3, rng);
            let (bias, low) = (HostTensor::random(&[outputs], -1.0..1.0, rng), -rng.f32());
            let pixels = [map.shape[0], map.shape[1], map.shape[2]];
            map = Layer { pixels, ..layer.clone() }.sums(&map, &Expected::from(&weight));
            let biases = bias.to_f64().into_iter().cycle();
            map.values.iter_mut().zip(biases).for_each(|(sum, bias)| *sum = (*sum + bias).max(low.into()));
            case.inputs.splice(1..1, [Some(weight), Some(bias)]);
            let own = |name| &*("earlier_".repeat(layers.len() - 1 - index) + name).leak();
            let lists: [(_, &[usize]); 4] = [
                ("group", &[layer.groups]),
                ("strides", &layer.strides),
                ("dilations", &layer.dilations),
                ("pads", &layer.pads),
            ];
            case = lists
                .into_iter()
                .fold(case.float(own("low"), low), |case, (name, sizes)| with_sizes(case, own(name), sizes));
        }
        let residual = HostTensor::random(&map.shape, -1.0..1.0, rng);
        map.values.iter_mut().zip(residual.to_f64()).for_each(|(value, term)| *value += term);
        assert_outputs("SeparableConv", &case.int("adds_last", 1).input(residual), &[map], EXACT);
    }
}

/// With few pixels chosen, with most, and with a NaN that only its neighbours may see.
#[test]
fn a_masked_layer_matches_the_formula() {
    let (layer, rng) =
        (Layer { pixels: [1, 17, 19], inputs: 32, outputs: 35, ..SAME }, &mut Rng::with_seed(0));
    for (share, first) in [(0.1, 0.5), (0.9, 0.5), (0.9, f32::NAN)] {
        let [mut input, weight] =
            [[1, 17, 19, 32], [35, 3, 3, 32]].map(|shape| HostTensor::random(&shape, -0.3..0.3, rng));
        input.values_mut()[0] = first;
        let (mask, sums) = (
            HostTensor::random(&[1, 17, 19], share - 1.0..share, rng),
            layer.sums(&(&input).into(), &(&weight).into()),
        );
        let is_chosen = |y: usize, x: usize| mask.values::<f32>()[19 * y + x] > 0.0;
        let expected =
            tabulate(
                [1, 35, 17, 19],
                |[_, channel, y, x]| if is_chosen(y, x) { at(&sums, &[0, y, x, channel]) } else { 0.0 },
            );
        let as_planes = |map: &HostTensor| {
            let (&[count, height, width, channels], map) = (map.shape(), Expected::from(map)) else {
                unreachable!()
            };
            let planes = tabulate([count, channels, height, width], |[entry, channel, y, x]| {
                at(&map, &[entry, y, x, channel])
            });
            HostTensor::new(
                &planes.shape,
                &planes.values.iter().map(|&value| value as f32).collect::<Vec<_>>(),
            )
        };
        let case =
            Case::default().int("padding", 1).input(as_planes(&input)).input(mask).input(as_planes(&weight));
        assert_outputs("MMCVMaskedConv2d", &case, &[expected], EXACT);
    }
}

#[test]
fn a_weight_that_the_graph_holds_packed_gives_the_same_bits() {
    let (op, rng) = (declaration(OP), &mut Rng::with_seed(0));
    let run = |case: &Case| case.run_cpu(op, &*case.build(op).unwrap(), Cpu::new(&SerialHost));
    for precision in ["exact", "fast"] {
        let plain = Layer { inputs: 50, outputs: 30, ..POINTWISE }
            .case(rng)
            .0
            .attribute("precision", text(precision));
        let marked = plain.clone().ints("weight_shape", &[30, 1, 1, 50]);
        assert!(run(&marked).unwrap_err().message.contains("was not packed"));
        assert_eq!(run(&marked.packed(op).unwrap()).unwrap(), run(&plain).unwrap());
    }
}

#[test]
fn slices_and_spreads_that_do_not_fit_are_named() {
    let zeros = |shape: &[usize]| HostTensor::new(shape, &vec![0f32; shape.iter().product()]);
    let case = Case::default().input(zeros(&[1, 2, 2, 4])).input(zeros(&[6, 1, 1, 4])).input(zeros(&[6]));
    assert_refused(OP, &case.clone().attribute("precision", text("rough")), &["exact or fast"]);
    for (case, cause) in [
        (case.clone().ints("slices", &[1, 4]), "no channels 1..5"),
        (case.clone().ints("spread", &[2, 2]), "cannot be spread"),
        (case.input(zeros(&[1, 2, 2, 7])).int("residual_start", 2), "no channels 2..8"),
    ] {
        let op = declaration(OP);
        let error = case.run_cpu(op, &*case.build(op).unwrap(), Cpu::new(&SerialHost)).unwrap_err();
        assert!(error.message.contains(cause), "{error}");
    }
}
