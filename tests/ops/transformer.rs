//! Holds a transformer's layers to their formulas in f64, and int16 to its promises.

use fastrand::Rng;
use rustops::ops::standalone::Case;
use rustops::tensor::HostTensor;

use crate::common::{Expected, assert_outputs, assert_refused, run_everywhere};
use crate::support::cases::input;
use crate::support::layers::{ACTIVATIONS, activate, at, tabulate, text, with_activation, with_sizes};

fn with_inputs(case: Case, shapes: &[&[usize]], rng: &mut Rng) -> Case {
    shapes.iter().fold(case, |case, shape| case.input(HostTensor::random(shape, -1.0..1.0, rng)))
}

fn dot(first: &[f64], second: &[f64]) -> f64 {
    first.iter().zip(second).map(|(a, b)| a * b).sum()
}

#[test]
fn linear_layers_follow_their_formula() {
    for (mut rng, activation) in (0..).map(Rng::with_seed).zip(ACTIVATIONS) {
        let [batch, tokens, depth, outputs] = [3, 30, 40, 80].map(|most| rng.usize(1..most));
        let residual: &[usize] = if rng.bool() { &[batch, tokens, outputs] } else { &[tokens, outputs] };
        let shapes: [&[usize]; 4] = [&[batch, tokens, depth], &[outputs, depth], &[outputs], residual];
        let case = with_inputs(with_activation(Case::default(), activation), &shapes, &mut rng);
        let [values, weight, bias, residual] = [0, 1, 2, 3].map(|index| input(&case, index));
        let expected = tabulate([batch, tokens, outputs], |place @ [entry, token, output]| {
            let sum = dot(
                &values.values[(entry * tokens + token) * depth..][..depth],
                &weight.values[output * depth..],
            );
            activate(activation, sum + bias.values[output] + at(&residual, &place))
        });
        assert_outputs("Linear", &case, &[expected], 1e-5);
    }
}

/// Each finite result must be within a small share of the product of its own row's and column's lengths.
#[test]
fn in_int16_no_row_overflows_or_disturbs_another() {
    const DEPTH: usize = 1000;
    let rng = &mut Rng::with_seed(0);
    let mut noise = |scale: f32| (0..DEPTH).map(|_| scale * (rng.f32() - 0.5)).collect::<Vec<_>>();
    let with = |mut row: Vec<f32>, value| {
        row[77] = value;
        row
    };
    // Equal vectors make the largest sum that their lengths allow.
    let columns =
        [noise(1.0), vec![1.0; DEPTH], vec![-1.0; DEPTH], with(vec![0.0; DEPTH], 3.0), vec![0.0; DEPTH]];
    let mut rows = columns.to_vec();
    // A narrow layer would stay in f32.
    let columns = [&columns[..]; 5].concat();
    rows.extend([1e-33, 1e-20, 1e20, 1e33].map(&mut noise));
    for value in [f32::NAN, f32::INFINITY, f32::NEG_INFINITY, 1e9] {
        rows.extend([with(noise(1.0), value), noise(1.0)]);
    }
    let case = Case::default()
        .attribute("precision", text("fast"))
        .input(HostTensor::new(&[rows.len(), DEPTH], &rows.concat()))
        .input(HostTensor::new(&[columns.len(), DEPTH], &columns.concat()))
        .input(HostTensor::new(&[columns.len()], &[0f32; 25]));
    let (rows, columns) = (input(&case, 0).values, input(&case, 1).values);
    for (target, outputs) in run_everywhere("Linear", &case) {
        let pairs = rows.chunks(DEPTH).flat_map(|row| columns.chunks(DEPTH).map(move |column| (row, column)));
        for (index, ((row, column), got)) in pairs.zip(outputs.unwrap()[0].to_f64()).enumerate() {
            let (want, reach) = (dot(row, column), (dot(row, row) * dot(column, column)).sqrt());
            let holds = if want.is_finite() { (got - want).abs() <= 5e-4 * reach } else { got.is_nan() };
            assert!(holds, "{target}: output {index} is {got}, not {want}");
        }
    }
}

#[test]
fn attention_reads_heads_where_they_lie() {
    for mut rng in (0..16).map(Rng::with_seed) {
        let [windows, heads, tokens, depth] = [3, 4, 70, 20].map(|most| rng.usize(1..most));
        let (batch, width, is_joint) = (2 * windows, heads * depth, rng.bool());
        let (keys, starts) =
            if is_joint { (tokens, [0, width, 2 * width]) } else { (rng.usize(1..300), [0; 3]) };
        let mut case = Case::default().int("heads", heads as i64);
        if is_joint {
            case =
                with_sizes(case.float("scale", 0.5), "slices", &starts.map(|start| [start, width]).concat());
            case.inputs = vec![Some(HostTensor::random(&[batch, tokens, 3 * width], -1.0..1.0, &mut rng)); 3];
        } else {
            case = with_inputs(
                case,
                &[&[batch, tokens, width], &[batch, keys, width], &[batch, keys, width]],
                &mut rng,
            );
        }
        let mask = [windows, 1, if rng.bool() { tokens } else { 1 }, keys];
        let case = with_inputs(case, &[&[heads, tokens, keys], &mask], &mut rng);
        let tensors: [Expected; 5] = std::array::from_fn(|index| input(&case, index));
        let scale = if is_joint { 0.5 } else { (depth as f64).sqrt().recip() };
        let head_of = |input: usize, [entry, head, token]: [usize; 3]| {
            let Expected { shape, values } = &tensors[input];
            &values[(entry * shape[1] + token) * shape[2] + starts[input] + head * depth..][..depth]
        };
        let powers = tabulate([batch, heads, tokens, keys], |place @ [entry, head, token, key]| {
            let score = dot(head_of(0, [entry, head, token]), head_of(1, [entry, head, key]));
            (score * scale + at(&tensors[3], &place) + at(&tensors[4], &place)).exp()
        });
        let expected = tabulate([batch, tokens, width], |[entry, token, channel]| {
            let own = &powers.values[((entry * heads + channel / depth) * tokens + token) * keys..][..keys];
            let value = |key| head_of(2, [entry, channel / depth, key])[channel % depth];
            (0..keys).map(|key| own[key] * value(key)).sum::<f64>() / own.iter().sum::<f64>()
        });
        assert_outputs("MultiHeadAttention", &case, &[expected], 1e-5);
    }
}

#[test]
fn shapes_that_do_not_fit_are_named() {
    let case =
        |shapes: &[&[usize]]| with_inputs(Case::default().int("heads", 4), shapes, &mut Rng::with_seed(0));
    assert_refused("Linear", &case(&[&[2, 5], &[3, 4], &[3]]), &["input [2, 5]", "4 channels"]);
    assert_refused("Linear", &case(&[&[2, 4], &[3, 4], &[2]]), &["bias [2]", "3 output channels"]);
    assert_refused("MultiHeadAttention", &case(&[&[1, 2, 6][..]; 3]), &["[6, 6, 6]", "4 heads"]);
    let tokens = &[3, 2, 8][..];
    assert_refused(
        "MultiHeadAttention",
        &case(&[tokens, tokens, tokens, &[2, 1, 2, 2]]),
        &["bias [2, 1, 2, 2]"],
    );
}
