//! Formulas in f64 for what a network's layers share.

use rustops::ops::Attribute;
use rustops::ops::standalone::Case;

use crate::common::Expected;

pub const ACTIVATIONS: [&str; 9] =
    ["none", "clip", "leaky", "sigmoid", "silu", "gelu", "gelu_tanh", "hard_sigmoid", "hard_swish"];

pub fn text(text: &str) -> Attribute {
    Attribute::Text(text.into())
}

pub fn with_sizes(case: Case, name: &'static str, sizes: &[usize]) -> Case {
    case.ints(name, &sizes.iter().map(|&size| size as i64).collect::<Vec<_>>())
}

/// It always sets the attribute `activation`, which makes the case one for the CPU only.
pub fn with_activation(case: Case, name: &str) -> Case {
    match name {
        "clip" => with_activation(case.float("low", 0.0).float("high", 0.75), "none"),
        "leaky" => with_activation(case.float("slope", 0.125), "none"),
        _ => case.attribute("activation", text(name)).float("alpha", 0.25),
    }
}

pub fn activate(name: &str, x: f64) -> f64 {
    let tanh_argument = (2.0 / std::f64::consts::PI).sqrt() * (x + 0.044715 * x.powi(3));
    match name {
        "clip" => x.clamp(0.0, 0.75),
        "leaky" if x < 0.0 => x / 8.0,
        "sigmoid" => 1.0 / (1.0 + (-x).exp()),
        "silu" => x / (1.0 + (-x).exp()),
        "gelu" => x * normal_share_below(x),
        "gelu_tanh" => x * (1.0 + tanh_argument.tanh()) / 2.0,
        "hard_sigmoid" => (x / 4.0 + 0.5).clamp(0.0, 1.0),
        "hard_swish" => x * (x + 3.0).clamp(0.0, 6.0) / 6.0,
        _ => x,
    }
}

/// By the series 1/2 + density(x) * (x + x^3/3 + x^5/(3*5) + ...).
fn normal_share_below(x: f64) -> f64 {
    if x.abs() > 8.0 {
        return f64::from(x > 0.0);
    }
    let terms = (1..).scan(x, |term, n| Some(std::mem::replace(term, *term * x * x / f64::from(2 * n + 1))));
    let series: f64 = terms.take_while(|term| term.abs() > 1e-17).sum();
    0.5 + series * (-x * x / 2.0).exp() / std::f64::consts::TAU.sqrt()
}

/// A tensor with a value for each place.
pub fn tabulate<const RANK: usize>(shape: [usize; RANK], value: impl Fn([usize; RANK]) -> f64) -> Expected {
    let place = |index: usize| {
        std::array::from_fn(|axis| index / shape[axis + 1..].iter().product::<usize>() % shape[axis])
    };
    Expected { shape: shape.into(), values: (0..shape.iter().product()).map(place).map(value).collect() }
}

/// The value at a place, where shorter and missing axes repeat.
pub fn at(tensor: &Expected, place: &[usize]) -> f64 {
    let axes = tensor.shape.iter().zip(&place[place.len() - tensor.shape.len()..]);
    tensor.values[axes.fold(0, |offset, (size, index)| offset * size + index % size)]
}
