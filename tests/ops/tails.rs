//! Holds the ops that end a segmentation to their formulas in f64.

use fastrand::Rng;
use rustops::ops::Attribute;
use rustops::ops::standalone::Case;
use rustops::tensor::HostTensor;

use crate::common::{Expected, assert_outputs, assert_refused, make_wild, run_everywhere};
use crate::support::layers::{ACTIVATIONS, activate, at, tabulate, with_activation, with_channels_last};

const ARG_MAX: &str = "ResizedArgMax";
const PLANES: &str = "ResizePlanes";
const MASK: &str = "ResizedMask";
const NEAREST: &str = "nearest";

/// `mode` is a linear Resize's coordinates, or else nearest.
struct Resize {
    input: HostTensor,
    mode: &'static str,
    to: [usize; 2],
    has_scales: bool,
}

impl Resize {
    /// Small whole numbers, and factors that are powers of two, so that f32 is exact and ties abound.
    fn exact(rng: &mut Rng) -> Self {
        let shape = [rng.usize(1..3), rng.usize(1..20), 2 * rng.usize(1..5), 2 * rng.usize(1..20)];
        let values: Vec<_> = (0..shape.iter().product()).map(|_| f32::from(rng.i8(-3..4))).collect();
        Self {
            input: HostTensor::new(&shape, &values),
            mode: ["half_pixel", "pytorch_half_pixel", "asymmetric", NEAREST][rng.usize(..4)],
            to: [shape[2], shape[3]].map(|side| (side / 2) << rng.usize(..5)),
            has_scales: rng.bool(),
        }
    }

    fn rounded(rng: &mut Rng) -> Self {
        let shape = [rng.usize(1..3), rng.usize(1..20), rng.usize(1..9), rng.usize(1..40)];
        Self {
            input: HostTensor::random(&shape, -1.0..1.0, rng),
            mode: ["half_pixel", "pytorch_half_pixel", "asymmetric", "align_corners"][rng.usize(..4)],
            to: [rng.usize(1..30), rng.usize(1..70)],
            has_scales: false,
        }
    }

    fn shape(&self) -> [usize; 4] {
        self.input.shape().try_into().unwrap()
    }

    fn case(&self, is_channels_last: bool) -> Case {
        let ([images, channels, height, width], is_nearest) = (self.shape(), self.mode == NEAREST);
        let case = Case::default()
            .text("mode", if is_nearest { NEAREST } else { "linear" })
            .text("coordinate_transformation_mode", if is_nearest { "asymmetric" } else { self.mode })
            .text("nearest_mode", "floor")
            .int("channels_last", is_channels_last.into())
            .input(match is_channels_last {
                true => with_channels_last(&self.input),
                false => self.input.clone(),
            });
        let scales = vec![self.to[0] as f32 / height as f32, self.to[1] as f32 / width as f32];
        let sizes = [images, channels, self.to[0], self.to[1]].map(|size| size as i64);
        match self.has_scales {
            true => case.attribute("scales", Attribute::Floats(scales)),
            false => case.input(HostTensor::new(&[4], &sizes)),
        }
    }

    /// The pixels that an index reads, with their weights.
    fn taps(&self, axis: usize, index: usize) -> Vec<(usize, f64)> {
        let (index, from, to) = (index as f64, self.shape()[2 + axis] as f64, self.to[axis] as f64);
        let position = match self.mode {
            "pytorch_half_pixel" | "align_corners" if to == 1.0 => 0.0,
            "align_corners" => index * (from - 1.0) / (to - 1.0),
            "asymmetric" | NEAREST => index * from / to,
            _ => (index + 0.5) * from / to - 0.5,
        };
        let position = position.clamp(0.0, from - 1.0);
        let first = position as usize;
        if self.mode == NEAREST || position == from - 1.0 || self.shape()[2..] == self.to {
            return vec![(first, 1.0)];
        }
        vec![(first, 1.0 - position.fract()), (first + 1, position.fract())]
    }

    fn reference(&self, finish: impl Fn(f64) -> f64) -> Expected {
        let ([images, channels, ..], values) = (self.shape(), Expected::from(&self.input));
        tabulate([images, channels, self.to[0], self.to[1]], |[n, c, y, x]| {
            let row =
                |y| self.taps(1, x).iter().map(|&(x, share)| share * at(&values, &[n, c, y, x])).sum::<f64>();
            finish(self.taps(0, y).iter().map(|&(y, share)| share * row(y)).sum())
        })
    }

    /// What `choose` makes of each pixel's channels.
    fn per_pixel(&self, choose: impl Fn(usize, &[f64]) -> f64) -> Expected {
        let ([images, channels, ..], [height, width]) = (self.shape(), self.to);
        let resized = self.reference(|value| value);
        tabulate([images, 1, height, width], |[n, _, y, x]| {
            let scores: Vec<_> = (0..channels).map(|c| at(&resized, &[n, c, y, x])).collect();
            choose((n * height + y) * width + x, &scores)
        })
    }
}

fn arg_max(scores: &[f64], prefers_last: bool) -> usize {
    let leads = |own: f64, most: f64| own > most || (prefers_last && own == most);
    (0..scores.len()).fold(0, |best, own| if leads(scores[own], scores[best]) { own } else { best })
}

#[test]
fn labels_break_ties_and_treat_wild_values_as_arg_max_does() {
    for mut rng in (0..60).map(Rng::with_seed) {
        let mut resize = Resize::exact(&mut rng);
        let (prefers_last, has_softmax, keeps_axis) = (rng.bool(), rng.bool(), rng.bool());
        for value in resize.input.values_mut::<f32>() {
            *value = [f32::NAN, f32::INFINITY, f32::NEG_INFINITY]
                .get(rng.usize(..150))
                .map_or(*value, |wild| *wild);
        }
        let mut expected = resize.per_pixel(|_, scores| {
            let most = scores.iter().copied().fold(f64::NEG_INFINITY, f64::max);
            let sum: f64 = scores.iter().map(|score| (score - most).exp()).sum();
            let shares: Vec<_> = scores.iter().map(|score| (score - most).exp() / sum).collect();
            arg_max(if has_softmax { &shares } else { scores }, prefers_last) as f64
        });
        if !keeps_axis {
            expected.shape.remove(1);
        }
        let case = resize.case(rng.bool()).int("select_last_index", prefers_last.into());
        let case = case.int("softmax", has_softmax.into()).int("keepdims", keeps_axis.into());
        assert_outputs(ARG_MAX, &case, &[expected], 0.0);
    }
}

#[test]
fn a_label_is_the_best_channel_at_any_size() {
    for mut rng in (0..16).map(Rng::with_seed) {
        let resize = Resize::rounded(&mut rng);
        let runs = run_everywhere(ARG_MAX, &resize.case(rng.bool()));
        let labels: Vec<_> = runs.into_iter().map(|(_, outputs)| outputs.unwrap()[0].to_f64()).collect();
        let losses = resize.per_pixel(|pixel, scores| {
            let loss = |labels: &Vec<f64>| scores[arg_max(scores, false)] - scores[labels[pixel] as usize];
            labels.iter().map(loss).fold(0.0, f64::max)
        });
        assert!(losses.values.iter().all(|&loss| loss < 2e-5));
    }
}

#[test]
fn planes_follow_their_formula() {
    for (mut rng, name) in (0..36).map(Rng::with_seed).zip(ACTIVATIONS.into_iter().cycle()) {
        let resize = if rng.bool() { Resize::exact(&mut rng) } else { Resize::rounded(&mut rng) };
        let expected = resize.reference(|value| activate(name, value));
        assert_outputs(PLANES, &with_activation(resize.case(false), name), &[expected], 1e-5);
    }
}

#[test]
fn a_mask_compares_the_activated_values() {
    for mut rng in (0..24).map(Rng::with_seed) {
        let (resize, is_inclusive) = (Resize::exact(&mut rng), rng.bool());
        let (name, least) = [("none", 1.0), ("sigmoid", 0.5)][rng.usize(..2)];
        let passes = |value: f64| value > least || (is_inclusive && value == least);
        let expected = resize.reference(|value| u8::from(passes(activate(name, value))).into());
        let case = resize.case(false).float("threshold", least as f32).int("inclusive", is_inclusive.into());
        assert_outputs(MASK, &with_activation(case, name), &[expected], 0.0);
    }
}

#[test]
fn wild_values_stay_among_their_neighbours() {
    for mut rng in (0..12).map(Rng::with_seed) {
        let mut resize = Resize::exact(&mut rng);
        make_wild(&mut resize.input, &mut rng);
        // Large values that cancel would hide the small ones beside them.
        resize.input.values_mut::<f32>().iter_mut().for_each(|value| *value = value.abs());
        assert_outputs(PLANES, &resize.case(false), &[resize.reference(|value| value)], 1e-6);
    }
}

fn blank(shape: [usize; 4], to: [usize; 2]) -> Resize {
    let input = HostTensor::new(&shape, &vec![0f32; shape.iter().product()]);
    Resize { input, mode: "half_pixel", to, has_scales: false }
}

#[test]
fn empty_maps_give_empty_outputs() {
    for resize in [blank([0, 3, 4, 4], [8, 8]), blank([1, 3, 4, 4], [8, 0]), blank([1, 3, 0, 4], [0, 8])] {
        assert_outputs(ARG_MAX, &resize.case(true), &[resize.per_pixel(|_, _| 0.0)], 0.0);
        assert_outputs(PLANES, &resize.case(false), &[resize.reference(|value| value)], 0.0);
    }
    let no_instances = blank([1, 0, 4, 4], [8, 8]);
    let expected = [no_instances.reference(|value| value)];
    assert_outputs(MASK, &no_instances.case(false).float("threshold", 0.0), &expected, 0.0);
    assert_refused(ARG_MAX, &no_instances.case(false), &["no channel"]);
}

#[test]
fn bad_sizes_are_refused() {
    assert_refused(PLANES, &blank([1, 3, 0, 4], [8, 8]).case(false), &["empty map"]);
    assert_refused(PLANES, &blank([1, 3, 4, 4], [8000, 8000]).case(false), &["over the limit"]);
    assert_refused(ARG_MAX, &blank([1, 9000, 1, 1], [1000, 1000]).case(false), &["over the limit"]);
    let mut case = Resize { mode: NEAREST, ..blank([1, 3, 4, 4], [8, 8]) }.case(false);
    case.inputs[1] = Some(HostTensor::new(&[4], &[1i64, 6, 8, 8]));
    assert_refused(ARG_MAX, &case, &["keeps the images and the channels"]);
}
