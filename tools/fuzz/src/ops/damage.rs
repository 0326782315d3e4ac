//! Changes a case in the ways that a request or a model can. ONNX Runtime checks only the main type.

use half::f16;
use rustops::ops::standalone::Case;
use rustops::ops::{Attribute, Declaration, PortType};
use rustops::tensor::{DType, HostTensor, element_count};

use super::draw::Draw;

/// No tensor grows past this, so that each run is quick.
const MOST_ELEMENTS: usize = 1 << 15;
const LARGEST: i64 = i32::MAX as i64;
const INTS: [i64; 16] =
    [0, 1, 2, 3, 5, 9, 65, -1, -2, 70_000, 1 << 24, LARGEST, LARGEST + 1, 1 << 32, i64::MAX, i64::MIN];
const FLOATS: [f32; 18] = {
    const INFINITY: f32 = f32::INFINITY;
    [
        0.0,
        -0.0,
        1.0,
        -1.0,
        0.5,
        2.0,
        1e-40,
        1e-8,
        300.0,
        7e4,
        2e7,
        3e9,
        -3e9,
        1e30,
        f32::MIN,
        INFINITY,
        -INFINITY,
        f32::NAN,
    ]
};
pub const SIZES: [usize; 14] =
    [0, 0, 1, 2, 3, 16, 17, 64, 300, 70_000, 1 << 23, 1 << 27, i32::MAX as usize, 1 << 62];

pub fn damage(declaration: &Declaration, case: &mut Case, draw: &mut Draw) {
    let port = draw.size(0..=case.inputs.len() - 1);
    match draw.size(0..=9) {
        0..=3 => case.inputs[port].iter_mut().for_each(|tensor| damage_values(tensor, draw)),
        4 | 5 => damage_attribute(case, draw),
        6 => resize_axis(case, port, draw.pick(&SIZES), draw),
        7 => {
            // An empty tensor costs a request nothing, whatever its other sizes are.
            resize_axis(case, port, 0, draw);
            resize_axis(case, port, draw.pick(&SIZES), draw);
        }
        8 => retype(declaration, case, port, draw),
        _ => reshape(&mut case.inputs[port], draw),
    }
}

fn damage_values(tensor: &mut HostTensor, draw: &mut Draw) {
    let (dtype, float, int) = (tensor.dtype(), draw.pick(&FLOATS), draw.pick(&INTS));
    // A step of a box's length reaches one field of every box.
    let (first, step) = (draw.size(0..=7), draw.pick(&[usize::MAX, 1, 2, 4, 5, 6, 7, 31]));
    let scales = draw.one_in(2);
    let change = |value: f32| if scales { value * float } else { float };
    for index in (first..tensor.bytes().len() / dtype.size()).step_by(step) {
        match dtype {
            DType::F32 => tensor.values_mut()[index] = change(tensor.values()[index]),
            DType::F16 => {
                tensor.values_mut()[index] = f16::from_f32(change(tensor.values::<f16>()[index].into()))
            }
            DType::I32 => tensor.values_mut()[index] = int as i32,
            DType::I64 => tensor.values_mut()[index] = int,
            _ => {}
        }
    }
}

fn damage_attribute(case: &mut Case, draw: &mut Draw) {
    let Some(last) = case.attributes.len().checked_sub(1) else { return };
    let (index, place) = (draw.size(0..=last), draw.size(0..=3));
    match (draw.size(0..=9), &mut case.attributes[index].1) {
        (0..=6, Attribute::Ints(values)) => {
            values.iter_mut().rev().take(place + 1).for_each(|value| *value = draw.pick(&INTS))
        }
        (0..=6, Attribute::Floats(values)) => {
            values.iter_mut().rev().take(place + 1).for_each(|value| *value = draw.pick(&FLOATS))
        }
        (7, attribute) => *attribute = Attribute::Floats(vec![draw.pick(&FLOATS); place]),
        (8, attribute) => *attribute = Attribute::Text("max".into()),
        _ => drop(case.attributes.remove(index)),
    }
}

/// Gives `size` to one axis, and to those of the other inputs that are as long, so that they may still fit.
fn resize_axis(case: &mut Case, port: usize, size: usize, draw: &mut Draw) {
    let Some(shape @ [_, ..]) = case.inputs[port].as_ref().map(HostTensor::shape) else { return };
    let axis = draw.size(0..=shape.len() - 1);
    let old = shape[axis];
    for (index, tensor) in case.inputs.iter_mut().enumerate() {
        let Some(tensor) = tensor else { continue };
        let mut shape = tensor.shape().to_vec();
        let elsewhere = shape.iter().position(|&own| own == old);
        if let Some(axis) = if shape.get(axis) == Some(&old) { Some(axis) } else { elsewhere }
            && (index == port || !draw.one_in(8))
        {
            shape[axis] = size;
            refill(tensor, tensor.dtype(), &shape);
        }
    }
}

fn reshape(input: &mut Option<HostTensor>, draw: &mut Draw) {
    let Some(tensor) = input else { return };
    let mut shape = tensor.shape().to_vec();
    match draw.size(0..=4) {
        0 => shape.reverse(),
        1 => shape.insert(0, 1),
        2 => drop(shape.pop()),
        3 => shape.clear(),
        _ => return *input = None,
    }
    refill(tensor, tensor.dtype(), &shape);
}

fn retype(declaration: &Declaration, case: &mut Case, port: usize, draw: &mut Draw) {
    let is_main = |port: usize| declaration.inputs[port].dtype == PortType::Main;
    let dtype = draw.pick(if is_main(port) { declaration.types } else { &DType::ALL });
    for (index, tensor) in case.inputs.iter_mut().enumerate() {
        if let Some(tensor) = tensor.as_mut().filter(|_| index == port || is_main(index) && is_main(port)) {
            let shape = tensor.shape().to_vec();
            match (tensor.dtype(), dtype) {
                (DType::F32, DType::F16) => *tensor = tensor.to_half(),
                _ => refill(tensor, dtype, &shape),
            }
        }
    }
}

/// Repeats or cuts the tensor's bytes to fit.
fn refill(tensor: &mut HostTensor, dtype: DType, shape: &[usize]) {
    if element_count(shape).is_ok_and(|count| count <= MOST_ELEMENTS) {
        let mut refilled = HostTensor::filled(dtype, shape, 0);
        for chunk in refilled.bytes_mut().chunks_mut(tensor.bytes().len().max(1)) {
            let len = chunk.len().min(tensor.bytes().len());
            chunk[..len].copy_from_slice(&tensor.bytes()[..len]);
        }
        *tensor = refilled;
    }
}
