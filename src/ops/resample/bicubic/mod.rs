//! PyTorch's bicubic `interpolate`.

mod cpu;
mod cuda;

use crate::cpu::Cpu;
use crate::cpu::planes::MAX_SIDE;
use crate::cuda::Gpu;
use crate::ops::{Attributes, Call, Dim, Op, Shapes};
use crate::{Result, bail, ensure};
pub use cuda::example;

/// Pairs are (height, width).
#[derive(Clone, Copy, Debug)]
pub struct Bicubic {
    pub scale: [f32; 2],
    pub align_corners: bool,
}

/// Output pixel `p` reads the input at `(p + centre) * step - centre`.
#[derive(Clone, Copy, Debug)]
struct Axis {
    input: usize,
    output: usize,
    step: f32,
    centre: f32,
}

impl Bicubic {
    pub fn parse(attributes: &Attributes) -> Result<Self> {
        let scales = attributes.floats("scale_factor")?.unwrap_or_default();
        let scale = match *scales {
            [height, width] if scales.iter().all(|scale| scale.is_finite() && *scale > 0.0) => {
                [height, width]
            }
            _ => bail!("attribute 'scale_factor' must be a positive (height, width), not {scales:?}"),
        };
        Ok(Self { scale, align_corners: attributes.flag("align_corners", false)? })
    }

    fn output_size(&self, axis: usize, input: usize) -> usize {
        /// Makes up for the rounding of a scale that the exporter derived from a target size.
        const NUDGE: f64 = 1.0 + 1e-6;
        (input as f64 * f64::from(self.scale[axis]) * NUDGE).min(i64::MAX as f64 / 2.0) as usize
    }

    fn axes<Device>(&self, call: &Call<Device>) -> Result<[Axis; 2]> {
        let dims = call.dims::<4>(0)?;
        let sides @ [height, width] = [0, 1].map(|axis| self.output_size(axis, dims[axis + 2]));
        ensure!(
            height.max(width) <= MAX_SIDE,
            "a {height} x {width} output is over the limit of 2^23 pixels a side"
        );
        Ok([0, 1].map(|axis| {
            let (input, output) = (dims[axis + 2], sides[axis]);
            let (step, centre) = match (self.align_corners, output) {
                (false, _) => (self.scale[axis].recip(), 0.5),
                (true, 0 | 1) => (0.0, 0.0),
                (true, _) => ((input - 1) as f32 / (output - 1) as f32, 0.0),
            };
            Axis { input, output, step, centre }
        }))
    }
}

impl Op for Bicubic {
    fn output_shapes(&self, inputs: &Shapes) -> Vec<Option<Vec<Dim>>> {
        let side = |axis: usize| inputs.dim(0, axis + 2).map(|size| Some(self.output_size(axis, size)));
        vec![Some(vec![inputs.dim(0, 0), inputs.dim(0, 1), side(0), side(1)])]
    }

    fn batched_inputs(&self, _: &Shapes) -> &'static [usize] {
        &[0]
    }

    fn run_cpu(&self, call: &Call<Cpu>) -> Result<()> {
        let (axes, input) = (self.axes(call)?, call.floats(0)?);
        call.fill_floats(0, None, |output| cpu::resize(&call.device, axes, &input, output))
    }

    fn run_cuda(&self, call: &Call<Gpu>) -> Result<()> {
        cuda::resize(self, call)
    }
}
