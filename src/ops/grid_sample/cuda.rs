//! Launches kernels/grid_sample.cu.

use super::{GRID, GridSample, INPUT, Interpolation};
use crate::Result;
use crate::cpu::warp::Sizes;
use crate::cuda::{Floats, Gpu, Grid, twin};
use crate::ops::Call;
use crate::ops::standalone::Case;
use crate::tensor::HostTensor;

twin! {
    "grid_sample.cu": GridSample;
    struct Parameters {
        input: Floats,
        grid: Floats,
        output: Floats,
        images: i32,
        channels: i32,
        points: i32,
        extent: [i32; 3],
        padding: i32,
        align_corners: bool,
    }
}

pub fn example(rng: &mut fastrand::Rng) -> Case {
    Case::default().input(HostTensor::random(&[2, 11, 5, 7], -1.0..1.0, rng)).input(HostTensor::random(
        &[2, 6, 9, 2],
        -1.3..1.3,
        rng,
    ))
}

pub fn sample(op: &GridSample, call: &Call<Gpu>) -> Result<()> {
    let geometry = op.geometry(call)?;
    let Sizes { images, channels, points, .. } = geometry.sizes;
    let parameters = Parameters {
        input: call.floats(INPUT)?,
        grid: call.floats(GRID)?,
        output: call.output_floats(0, None)?,
        images: images as i32,
        channels: channels as i32,
        points: points as i32,
        extent: geometry.extent.map(|size| size as i32),
        padding: op.padding as i32,
        align_corners: op.align_corners,
    };
    let kernel = match (op.interpolation, geometry.is_volume) {
        (Interpolation::Nearest, false) => "grid_sample_nearest",
        (Interpolation::Nearest, true) => "grid_sample_nearest_volume",
        (Interpolation::Linear, false) => "grid_sample_linear",
        (Interpolation::Linear, true) => "grid_sample_linear_volume",
        (Interpolation::Cubic, _) => "grid_sample_cubic",
    };
    // SAFETY: `geometry` checked the shapes, and the kernel checks each pixel that it reads.
    unsafe { call.device.launch(kernel, Grid::channel_runs([images, channels, points]), &parameters) }
}
