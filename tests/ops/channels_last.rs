//! Holds the GPU's layers to their CPU forms, which convolution.rs and maps.rs hold to their formulas.

use fastrand::Rng;
use rustops::cpu::{Cpu, SerialHost};
use rustops::ops::standalone::Case;
use rustops::ops::{Attribute, private_registry};
use rustops::tensor::HostTensor;

use crate::common::simulator::plant_bug;
use crate::common::{Expected, assert_outputs, assert_refused, rerun};

const CASES: u64 = 24;

/// On seeded cases, in f32 and f16. `half_tolerance` is for an op that rounds before its last step.
fn check(op: &str, half_tolerance: f64, draw: impl Fn(&mut Rng) -> Case) {
    let declaration = private_registry().find(|own| own.name == op).unwrap();
    for seed in 0..CASES {
        let case = draw(&mut Rng::with_seed(seed));
        for (case, tolerance) in [(case.to_half(), half_tolerance), (case, 2e-5)] {
            // In f32, so that the expected values are not rounded.
            let mut wide = case.clone();
            for input in wide.inputs.iter_mut().flatten().filter(|input| input.dtype().size() == 2) {
                let values: Vec<_> = input.to_f64().into_iter().map(|value| value as f32).collect();
                *input = HostTensor::new(input.shape(), &values);
            }
            let expected =
                wide.run_cpu(declaration, &*wide.build(declaration).unwrap(), Cpu::new(&SerialHost));
            assert_outputs(op, &case, &[Expected::from(&expected.unwrap()[0])], tolerance);
        }
    }
}

/// Half of them fill whole vectors.
fn channels(rng: &mut Rng) -> usize {
    if rng.bool() { 8 * rng.usize(1..4) } else { rng.usize(1..12) }
}

fn shape(rng: &mut Rng) -> [usize; 4] {
    [rng.usize(1..3), rng.usize(3..10), rng.usize(3..10), channels(rng)]
}

fn map(shape: &[usize], rng: &mut Rng) -> HostTensor {
    HostTensor::random(shape, -1.0..1.0, rng)
}

fn broadcast(shape: [usize; 4], rng: &mut Rng) -> HostTensor {
    map(&shape.map(|size| if rng.u8(..4) == 0 { 1 } else { size }), rng)
}

fn with_activation(case: Case, rng: &mut Rng) -> Case {
    match rng.u8(..4) {
        0 => case,
        1 => case.float("slope", 0.1).float("high", 0.5),
        _ => case.float("low", 0.0),
    }
}

fn pair(range: std::ops::Range<usize>, rng: &mut Rng) -> [usize; 2] {
    [rng.usize(range.clone()), rng.usize(range)]
}

fn ints<const N: usize>(sizes: [usize; N]) -> [i64; N] {
    sizes.map(|size| size as i64)
}

#[test]
fn convolutions_match() {
    // Sums of up to 2 are rounded to f16 before a residual that broadcasts, or an activation that cuDNN
    // lacks.
    check("ChannelsLastConv", 2f64.powi(-10), |rng| {
        let ([images, height, width, inputs], groups) = (shape(rng), [1, 1, 3][rng.usize(..3)]);
        let (outputs, kernel, stride) = (groups * channels(rng), pair(1..4, rng), pair(1..3, rng));
        let dilation = if rng.u8(..4) == 0 { 2 } else { 1 };
        let padding = kernel.map(|kernel| dilation * (kernel / 2));
        let side = |at: usize, size: usize| {
            (size + 2 * padding[at] - dilation * (kernel[at] - 1) - 1) / stride[at] + 1
        };
        let scale = ((inputs * kernel[0] * kernel[1]) as f32).sqrt().recip();
        let case = with_activation(Case::default(), rng)
            .ints("strides", &ints(stride))
            .ints("pads", &ints(padding))
            .ints("dilations", &ints([dilation; 2]))
            .int("group", groups as i64)
            .input(map(&[images, height, width, groups * inputs], rng))
            .input(HostTensor::random(&[outputs, kernel[0], kernel[1], inputs], -scale..scale, rng))
            .input(HostTensor::random(&[outputs], -0.5..0.5, rng));
        match rng.u8(..4) {
            0 => case,
            1 => case.input(broadcast([2, side(0, height), side(1, width), outputs], rng)),
            _ => case.input(map(&[images, side(0, height), side(1, width), outputs], rng)),
        }
    });
}

#[test]
fn combinations_match() {
    check("CombineMaps", 2e-5, |rng| {
        let (shape, case) =
            (shape(rng), with_activation(Case::default(), rng).int("multiplies", rng.i64(0..2)));
        (0..rng.usize(2..4)).fold(case, |case, _| case.input(broadcast(shape, rng)))
    });
}

#[test]
fn rearrangements_match() {
    check("PadChannelsLast", 0.0, |rng| {
        let shape = [2, rng.usize(1..4), rng.usize(1..9), rng.usize(1..9)];
        Case::default().int("channels", shape[1] as i64).int("padded", 8).input(map(&shape, rng))
    });
    check("ChannelsLastSpread", 0.0, |rng| {
        let [images, height, width, channels] = shape(rng);
        Case::default().input(map(&[images, height, width, 4 * channels], rng))
    });
    check("ChannelsLastConcat", 0.0, |rng| {
        let ([images, height, width, _], step) = (shape(rng), if rng.bool() { 8 } else { 1 });
        let part = |case: Case, _| case.input(map(&[images, height, width, step * rng.usize(0..4)], rng));
        (0..8).fold(Case::default(), part)
    });
}

#[test]
fn pools_match() {
    check("ChannelsLastPool", 2e-5, |rng| {
        let kernel = pair(1..4, rng);
        Case::default()
            .ints("kernel_shape", &ints(kernel))
            .ints("pads", &ints([0, 1, 0, 1].map(|axis| rng.usize(..kernel[axis]))))
            .ints("strides", &ints(pair(1..4, rng)))
            .int("averages", rng.i64(0..2))
            .int("count_include_pad", rng.i64(0..2))
            .input(map(&shape(rng), rng))
    });
    check("ChannelsLastMean", 2e-5, |rng| {
        let shape = [rng.usize(1..3), rng.usize(1..30), rng.usize(1..30), channels(rng) * rng.usize(1..8)];
        Case::default().input(map(&shape, rng))
    });
}

#[test]
fn resizes_match() {
    check("ChannelsLastResize", 2e-5, |rng| {
        let text = |text: &str| Attribute::Text(text.into());
        let (shape, choice) = (shape(rng), rng.usize(..6));
        let modes = ["half_pixel", "pytorch_half_pixel", "align_corners"];
        let case = Case::default()
            .attribute("mode", text(if choice < 4 { "linear" } else { "nearest" }))
            .attribute("coordinate_transformation_mode", text(modes.get(choice).unwrap_or(&"asymmetric")))
            .attribute("nearest_mode", text("floor"))
            .input(map(&shape, rng));
        let channels = if choice == 5 { channels(rng) } else { shape[3] };
        match rng.bool() {
            true => case.attribute("scales", Attribute::Floats(vec![2.0, 0.5 + 2.0 * rng.f32()])),
            false => case.input(HostTensor::new(
                &[4],
                &ints([shape[0], channels, rng.usize(1..20), rng.usize(1..20)]),
            )),
        }
    });
}

#[test]
fn shapes_that_do_not_fit_are_named() {
    let rng = &mut Rng::with_seed(0);
    let mut case =
        |shapes: &[&[usize]]| shapes.iter().fold(Case::default(), |case, shape| case.input(map(shape, rng)));
    let conv = case(&[&[1, 4, 4, 3], &[8, 1, 1, 4], &[8]]);
    assert_refused("ChannelsLastConv", &conv, &["3 channels", "takes 4"]);
    let conv = case(&[&[1, 2, 4, 4], &[8, 3, 3, 4], &[8]]);
    assert_refused("ChannelsLastConv", &conv, &["[2, 4] pixels", "[3, 3]"]);
    let maps = case(&[&[1, 4, 4, 8], &[1, 4, 5, 8]]);
    assert_refused("CombineMaps", &maps, &["[1, 4, 4, 8] and [1, 4, 5, 8]"]);
    assert_refused("ChannelsLastConcat", &maps, &["[1, 4, 4] and [1, 4, 5]"]);
    let resize = case(&[&[1, 4, 4, 8]]).attribute("mode", Attribute::Text("linear".into()));
    for (sizes, cause) in [([1i64, 8, -1, 4], "not negative"), ([1, 8, 1 << 40, 1 << 40], "limit")] {
        assert_refused("ChannelsLastResize", &resize.clone().input(HostTensor::new(&[4], &sizes)), &[cause]);
    }
}

#[test]
fn on_the_simulator_a_planted_bug_in_each_kernel_is_caught() {
    for (test, right, wrong) in [
        ("convolutions_match", "value += third.values[i];", ""),
        ("combinations_match", "place.row * strides[1]", "place.column * strides[1]"),
        ("rearrangements_match", "channel - p.starts[part];", "0;"),
        ("pools_match", "(bottom - top) * (right - left)", "(bottom - top) * p.x.kernel"),
        ("pools_match", "    __syncthreads();\n", ""),
        ("resizes_match", "divisor) - shift", "divisor)"),
    ] {
        let failure = plant_bug(&mut rerun(test).unwrap(), "channels_last.cu", right, wrong);
        assert!(failure.contains(" on CUDA: "), "{failure}");
    }
}
