//! Reads a case back, so that a reference needs nothing but the case.

use rustops::ops::Attribute;
use rustops::ops::standalone::Case;
use rustops::tensor::HostTensor;

use crate::common::{Expected, assert_outputs};

pub fn input(case: &Case, index: usize) -> Expected {
    case.inputs[index].as_ref().unwrap().into()
}

pub fn attribute(case: &Case, name: &str) -> f64 {
    match &case.attributes.iter().find(|(own, _)| *own == name).unwrap().1 {
        Attribute::Ints(values) => values[0] as f64,
        Attribute::Floats(values) => values[0].into(),
        Attribute::Text(text) => panic!("{name} is the text {text}"),
    }
}

pub fn with_input(mut case: Case, index: usize, tensor: HostTensor) -> Case {
    case.inputs[index] = Some(tensor);
    case
}

pub fn expected(shape: &[usize], values: impl IntoIterator<Item = f64>) -> Expected {
    let values: Vec<_> = values.into_iter().collect();
    assert_eq!(values.len(), shape.iter().product::<usize>());
    Expected { shape: shape.to_vec(), values }
}

/// Holds the op to `reference` in f32, and again with the inputs rounded to f16.
#[track_caller]
pub fn assert_follows(op: &str, case: &Case, reference: impl Fn(&Case) -> Vec<Expected>, tolerance: f64) {
    for case in [case, &case.to_half()] {
        assert_outputs(op, case, &reference(case), tolerance);
    }
}
