//! Reads a case back, so that a reference needs nothing but the case.
#![allow(dead_code, reason = "each test program uses its own part")]

use rustops::ops::Attribute;
use rustops::ops::standalone::Case;
use rustops::tensor::HostTensor;

use crate::common::{Expected, assert_outputs, run_everywhere};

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

/// Asserts that each image, run alone, gives exactly its part of the batch's outputs.
/// The first `batched` inputs have an image axis.
#[track_caller]
pub fn assert_images_are_independent(op: &str, case: &Case, batched: usize) {
    let images = input(case, 0).shape[0];
    let part = |tensor: &HostTensor, image: usize| {
        let (shape, len) = ([&[1], &tensor.shape()[1..]].concat(), tensor.bytes().len() / images);
        HostTensor::from_bytes(tensor.dtype(), &shape, &tensor.bytes()[image * len..][..len])
    };
    let together = run_everywhere(op, case);
    for image in 0..images {
        let mut single = case.clone();
        single.inputs[..batched].iter_mut().flatten().for_each(|tensor| *tensor = part(tensor, image));
        for ((target, alone), (_, batch)) in run_everywhere(op, &single).into_iter().zip(&together) {
            let is_same = |(alone, batch): (&HostTensor, _)| alone.bytes() == part(batch, image).bytes();
            assert!(
                alone.unwrap().iter().zip(batch.as_ref().unwrap()).all(is_same),
                "{target}: image {image} differs when run alone"
            );
        }
    }
}
