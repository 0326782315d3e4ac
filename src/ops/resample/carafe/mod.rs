//! CARAFE: upsampling in which each output pixel has a kernel of its own.

mod cpu;
mod cuda;

use crate::cpu::Cpu;
use crate::cuda::Gpu;
use crate::ops::limits::SAMPLES;
use crate::ops::{Attributes, Call, Dim, Op, Shapes};
use crate::{Result, ensure};
pub use cuda::example;

const INPUT: usize = 0;
const MASKS: usize = 1;

#[derive(Clone, Copy, Debug)]
pub struct Carafe {
    kernel: usize,
    groups: usize,
    scale: usize,
}

/// A call's sizes, checked against each other.
#[derive(Clone, Copy, Debug)]
struct Geometry {
    op: Carafe,
    images: usize,
    channels: usize,
    height: usize,
    width: usize,
}

impl Carafe {
    pub fn build(attributes: &Attributes) -> Result<Box<dyn Op>> {
        let size = |name| attributes.size(name, 1, None);
        let kernel = size("kernel_size")?;
        ensure!(kernel % 2 == 1, "attribute 'kernel_size' must be odd, not {kernel}");
        Ok(Box::new(Self { kernel, groups: size("group_size")?, scale: size("scale_factor")? }))
    }

    fn geometry<Device>(&self, call: &Call<Device>) -> Result<Geometry> {
        let Self { kernel, groups, scale } = *self;
        let [images, channels, height, width] = call.dims(INPUT)?;
        ensure!(channels % groups == 0, "{} does not divide into {groups} groups", call.describe(INPUT));
        let taps = groups.saturating_mul(kernel * kernel);
        call.expect_shape(MASKS, &[images, taps, height * scale, width * scale], INPUT)?;
        call.limit(SAMPLES).check(&[call.input(MASKS)?.len(), channels / groups])?;
        Ok(Geometry { op: *self, images, channels, height, width })
    }
}

impl Op for Carafe {
    fn output_shapes(&self, inputs: &Shapes) -> Vec<Option<Vec<Dim>>> {
        let side = |axis| inputs.dim(INPUT, axis).times(Dim::Fixed(self.scale));
        vec![Some(vec![inputs.dim(INPUT, 0), inputs.dim(INPUT, 1), side(2), side(3)])]
    }

    fn batched_inputs(&self, _: &Shapes) -> &'static [usize] {
        &[INPUT, MASKS]
    }

    fn run_cpu(&self, call: &Call<Cpu>) -> Result<()> {
        let (geometry, input, masks) = (self.geometry(call)?, call.floats(INPUT)?, call.floats(MASKS)?);
        call.fill_floats(0, None, |output| cpu::reassemble(&call.device, geometry, &input, &masks, output))
    }

    fn run_cuda(&self, call: &Call<Gpu>) -> Result<()> {
        cuda::reassemble(self, call)
    }
}
