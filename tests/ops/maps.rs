//! Holds the channels-last layers between convolutions to their formulas in f64.

use fastrand::Rng;
use rustops::ops::standalone::Case;
use rustops::tensor::HostTensor;

use crate::common::{Expected, assert_outputs, assert_outputs_on_cpu_only};
use crate::support::cases::input;
use crate::support::layers::{ACTIVATIONS, activate, at, tabulate, text, with_activation, with_sizes};

const TOLERANCE: f64 = 2e-6;

fn for_each_shape(check: impl Fn([usize; 4], &mut Rng)) {
    for mut rng in (0..24).map(Rng::with_seed) {
        let channels = if rng.bool() { rng.usize(1..5) } else { rng.usize(1..50) };
        check([rng.usize(1..3), rng.usize(4..12), rng.usize(4..12), channels], &mut rng);
    }
}

fn map(shape: [usize; 4], rng: &mut Rng) -> HostTensor {
    HostTensor::random(&shape, -1.0..1.0, rng)
}

#[test]
fn activations_hold_over_their_whole_range() {
    let steps = (-1500..1500).map(|step| step as f32 / 100.0);
    let values: Vec<_> =
        steps.chain([-1e30, -200.0, -88.0, 88.0, 200.0, 1e30, f32::INFINITY, f32::NAN]).collect();
    let shape = [1, 1, 1, values.len()];
    for name in ACTIVATIONS {
        let case = with_activation(Case::default(), name).input(HostTensor::new(&shape, &values));
        let expected = tabulate(shape, |[.., index]| activate(name, values[index].into()));
        let is_on_gpu = matches!(name, "none" | "clip" | "leaky");
        let assert = if is_on_gpu { assert_outputs } else { assert_outputs_on_cpu_only };
        assert("CombineMaps", &case, &[expected], 5e-7);
    }
}

#[test]
fn combinations_broadcast() {
    for_each_shape(|shape, rng| {
        let (multiplies, whole) = (rng.bool(), rng.usize(..3));
        let case = (0..3).fold(Case::default().int("multiplies", multiplies.into()), |case, index| {
            case.input(map(shape.map(|size| if index != whole && rng.bool() { 1 } else { size }), rng))
        });
        let operands = [0, 1, 2].map(|index| input(&case, index));
        let expected = tabulate(shape, |place| {
            let [first, second, third] = operands.each_ref().map(|operand| at(operand, &place));
            third + if multiplies { first * second } else { first + second }
        });
        assert_outputs("CombineMaps", &case, &[expected], TOLERANCE);
    });
}

#[test]
fn slices_are_joined() {
    for_each_shape(|shape @ [images, height, width, channels], rng| {
        let (start, first) = (rng.usize(..channels), rng.usize(..channels));
        let case = with_sizes(Case::default(), "slices", &[0, first, start, channels - start]);
        let case = case.input(map(shape, rng)).input(map(shape, rng));
        let parts = [input(&case, 0), input(&case, 1)];
        let expected =
            tabulate([images, height, width, first + channels - start], |[n, y, x, c]| match c < first {
                true => at(&parts[0], &[n, y, x, c]),
                false => at(&parts[1], &[n, y, x, c - first + start]),
            });
        assert_outputs_on_cpu_only("ChannelsLastConcat", &case, &[expected], 0.0);
    });
}

#[test]
fn channels_move_both_ways() {
    let check = |shape @ [images, second, third, last]: [usize; 4], rng: &mut Rng| {
        let case = Case::default().input(map(shape, rng));
        let values = input(&case, 0);
        let padded = |channels| {
            tabulate([images, third, last, channels], |[n, y, x, c]| {
                if c < second { at(&values, &[n, c, y, x]) } else { 0.0 }
            })
        };
        assert_outputs("MoveChannels", &case, &[padded(second)], 0.0);
        let planes = tabulate([images, last, second, third], |[n, c, y, x]| at(&values, &[n, y, x, c]));
        assert_outputs("MoveChannels", &case.clone().int("last", 0), &[planes], 0.0);
        let case = case.int("channels", second as i64).int("padded", second as i64 + 2);
        assert_outputs("PadChannelsLast", &case, &[padded(second + 2)], 0.0);
    };
    for_each_shape(check);
    check([2, 3, 70, 170], &mut Rng::with_seed(0));
    check([1, 1, 1, 1], &mut Rng::with_seed(0));
}

#[test]
fn quarters_are_spread() {
    for_each_shape(|[images, height, width, channels], rng| {
        let case = Case::default().input(map([images, height, width, 4 * channels], rng));
        let values = input(&case, 0);
        let expected = tabulate([images, 2 * height, 2 * width, channels], |[n, y, x, c]| {
            at(&values, &[n, y / 2, x / 2, (y % 2 * 2 + x % 2) * channels + c])
        });
        assert_outputs("ChannelsLastSpread", &case, &[expected], 0.0);
    });
}

#[test]
fn pools_follow_their_formula() {
    for_each_shape(|shape, rng| {
        let [kernel, strides] = [1..5, 1..4].map(|range| [rng.usize(range.clone()), rng.usize(range)]);
        let pads = [0, 1, 0, 1].map(|axis| rng.usize(..kernel[axis]));
        let [averages, counts_padding, rounds_up] = [rng.bool(), rng.bool(), rng.bool()];
        let case = with_sizes(with_sizes(Case::default(), "kernel_shape", &kernel), "strides", &strides);
        let case = with_sizes(case, "pads", &pads).int("averages", averages.into()).input(map(shape, rng));
        let case = case.int("count_include_pad", counts_padding.into()).int("ceil_mode", rounds_up.into());
        let padded = [0, 1].map(|i| shape[i + 1] + pads[i] + pads[i + 2]);
        let side = |i: usize| {
            let steps = (padded[i] - kernel[i]) as f64 / strides[i] as f64;
            let steps = if rounds_up { steps.ceil() } else { steps.floor() } as usize;
            (0..=steps).filter(|step| step * strides[i] < pads[i] + shape[i + 1]).count()
        };
        let values = input(&case, 0);
        let expected = tabulate([shape[0], side(0), side(1), shape[3]], |[n, y, x, c]| {
            let span = |i: usize, at: usize| at * strides[i]..padded[i].min(at * strides[i] + kernel[i]);
            let inside = |i: usize, at| {
                span(i, at).filter_map(move |at| at.checked_sub(pads[i]).filter(|&at| at < shape[i + 1]))
            };
            let places = inside(0, y).flat_map(|y| inside(1, x).map(move |x| [n, y, x, c]));
            let window: Vec<_> = places.map(|place| at(&values, &place)).collect();
            let count = if counts_padding { span(0, y).len() * span(1, x).len() } else { window.len() };
            if averages {
                window.iter().sum::<f64>() / count as f64
            } else {
                window.into_iter().fold(f64::MIN, f64::max)
            }
        });
        let assert = if rounds_up { assert_outputs_on_cpu_only } else { assert_outputs };
        assert("ChannelsLastPool", &case, &[expected], TOLERANCE);
    });
}

#[test]
fn means_follow_their_formula() {
    for_each_shape(|shape @ [images, height, width, channels], rng| {
        let case = Case::default().input(map(shape, rng));
        let (values, pixels) = (input(&case, 0), height * width);
        let expected = tabulate([images, 1, 1, channels], |[n, _, _, c]| {
            (0..pixels).map(|pixel| at(&values, &[n, pixel / width, pixel % width, c])).sum::<f64>()
                / pixels as f64
        });
        assert_outputs("ChannelsLastMean", &case, &[expected], TOLERANCE);
    });
}

#[test]
fn resizes_follow_their_formula() {
    for_each_shape(|shape @ [images, height, width, channels], rng| {
        let mode = ["half_pixel", "align_corners", "asymmetric"][rng.usize(..3)];
        let is_nearest = mode == "asymmetric";
        // Whole factors, since f32 may put another's sample on either side of a pixel's edge.
        let size = if is_nearest { [2 * height, 4 * width] } else { [rng.usize(2..20), rng.usize(2..20)] };
        let case = Case::default()
            .attribute("mode", text(if is_nearest { "nearest" } else { "linear" }))
            .attribute("coordinate_transformation_mode", text(mode))
            .attribute("nearest_mode", text("floor"))
            .input(map(shape, rng))
            .input(HostTensor::new(&[4], &[images, channels, size[0], size[1]].map(|size| size as i64)));
        let values: Expected = input(&case, 0);
        let position = |i: usize, index: usize| {
            let (index, from, to) = (index as f64, shape[i + 1] as f64, size[i] as f64);
            match mode {
                "half_pixel" => ((index + 0.5) * from / to - 0.5).clamp(0.0, from - 1.0),
                "align_corners" => index * (from - 1.0) / (to - 1.0),
                _ => (index * from / to).floor(),
            }
        };
        let expected = tabulate([images, size[0], size[1], channels], |[n, y, x, c]| {
            let taps = |at: f64| [(at as usize, 1.0 - at.fract()), (at as usize + 1, at.fract())];
            let of_row = |y| {
                taps(position(1, x)).iter().map(|&(x, share)| share * at(&values, &[n, y, x, c])).sum::<f64>()
            };
            taps(position(0, y)).iter().map(|&(y, share)| share * of_row(y)).sum()
        });
        assert_outputs("ChannelsLastResize", &case, &[expected], 1e-5);
    });
}
