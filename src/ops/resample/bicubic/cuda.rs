//! Launches the bicubic kernel of kernels/resample.cu.

use super::Bicubic;
use crate::Result;
use crate::cuda::{Floats, Gpu, Grid, twin};
use crate::ops::standalone::Case;
use crate::ops::{Attribute, Call};
use crate::tensor::HostTensor;

twin! {
    "resample.cu": Axis;
    struct Axis {
        input: i32,
        output: i32,
        step: f32,
        centre: f32,
    }
}

twin! {
    "resample.cu": Bicubic;
    struct Parameters {
        input: Floats,
        output: Floats,
        y: Axis,
        x: Axis,
        planes: i32,
    }
}

pub fn example(rng: &mut fastrand::Rng) -> Case {
    let case = Case::default().attribute("scale_factor", Attribute::Floats(vec![1.5, 2.0]));
    case.input(HostTensor::random(&[2, 5, 6, 7], -1.0..1.0, rng))
}

pub fn resize(op: &Bicubic, call: &Call<Gpu>) -> Result<()> {
    let (axes, [images, channels, ..]) = (op.axes(call)?, call.dims::<4>(0)?);
    let [y, x] = axes.map(|super::Axis { input, output, step, centre }| Axis {
        input: input as i32,
        output: output as i32,
        step,
        centre,
    });
    let parameters = Parameters {
        input: call.floats(0)?,
        output: call.output_floats(0, None)?,
        y,
        x,
        planes: (images * channels) as i32,
    };
    let grid = Grid::channel_runs([1, images * channels, axes[0].output * axes[1].output]);
    // SAFETY: the output has these sizes, and the kernel clamps each tap to the input.
    unsafe { call.device.launch("resample_bicubic", grid, &parameters) }
}
