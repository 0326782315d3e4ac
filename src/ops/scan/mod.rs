//! Running extremes along an axis, and CornerNet's pooling, which is one.

mod cpu;

use super::{Attributes, Call, Declaration, Dim, Op, Port, Shapes};
use crate::cpu::Cpu;
use crate::tensor::DType;
use crate::{Result, bail, ensure};

const CUMMAX: Declaration = Declaration {
    any_domain: false,
    inputs: &[Port::main("input")],
    outputs: &[Port::main("values"), Port::fixed("indices", DType::I64).optional()],
    ..Declaration::new("cummax", |attributes| Scan::cumulative(attributes, false))
};

pub const OPS: &[Declaration] = &[
    CUMMAX,
    Declaration { name: "cummin", build: |attributes| Scan::cumulative(attributes, true), ..CUMMAX },
    Declaration {
        inputs: &[Port::main("input")],
        outputs: &[Port::main("output")],
        ..Declaration::new("MMCVCornerPool", Scan::corner_pool)
    },
];

#[derive(Clone, Copy, Debug)]
struct Scan {
    axis: i64,
    is_minimum: bool,
    is_backward: bool,
    is_corner_pool: bool,
}

impl Scan {
    fn cumulative(attributes: &Attributes, is_minimum: bool) -> Result<Box<dyn Op>> {
        let axis = attributes.int("dim", None)?;
        Ok(Box::new(Self { axis, is_minimum, is_backward: false, is_corner_pool: false }))
    }

    fn corner_pool(attributes: &Attributes) -> Result<Box<dyn Op>> {
        let (axis, is_backward) = match attributes.int("mode", None)? {
            0 => (2, true),
            1 => (2, false),
            2 => (3, true),
            3 => (3, false),
            other => {
                bail!("attribute 'mode' must be 0 (top), 1 (bottom), 2 (left) or 3 (right), not {other}")
            }
        };
        Ok(Box::new(Self { axis, is_minimum: false, is_backward, is_corner_pool: true }))
    }
}

impl Op for Scan {
    fn output_shapes(&self, inputs: &Shapes) -> Vec<Option<Vec<Dim>>> {
        vec![inputs.of(0).map(<[Dim]>::to_vec); if self.is_corner_pool { 1 } else { 2 }]
    }

    fn batched_inputs(&self, inputs: &Shapes) -> &'static [usize] {
        let rank = inputs.of(0).map_or(0, <[Dim]>::len) as i64;
        if self.axis == 0 || self.axis == -rank { &[] } else { &[0] }
    }

    fn run_cpu(&self, call: &Call<Cpu>) -> Result<()> {
        if self.is_corner_pool {
            call.dims::<4>(0)?;
        }
        let (shape, input) = (call.input(0)?.shape(), call.floats(0)?);
        let rank = shape.len() as i64;
        ensure!((-rank..rank).contains(&self.axis), "{} has no axis {}", call.describe(0), self.axis);
        let axis = self.axis.rem_euclid(rank) as usize;
        let slab = [shape[axis], shape[axis + 1..].iter().product()];
        let indices =
            (!self.is_corner_pool && call.wants_output(1)).then(|| call.output(1, None)).transpose()?;
        call.fill_floats(0, None, |values| cpu::scan(&call.device, *self, slab, &input, values, indices))
    }
}
