//! Launches kernels/grid_sample.cu.

use super::{Geometry, GridSample, INPUT, Interpolation};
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
        has_planar_grid: bool,
    }
}

pub fn example(rng: &mut fastrand::Rng, grid: [usize; 4], reach: f32) -> Case {
    let input = HostTensor::random(&[2, 11, 5, 7], -1.0..1.0, rng);
    Case::default().input(input).input(HostTensor::random(&grid, -reach..reach, rng))
}

/// # Safety
/// The call's input and output, and `grid`, have the sizes that `geometry` gives them.
pub unsafe fn sample(op: &GridSample, call: &Call<Gpu>, geometry: Geometry, grid: Floats) -> Result<()> {
    let Sizes { images, channels, points, .. } = geometry.sizes;
    let parameters = Parameters {
        input: call.floats(INPUT)?,
        grid,
        output: call.output_floats(0, None)?,
        images: images as i32,
        channels: channels as i32,
        points: points as i32,
        extent: geometry.extent.map(|size| size as i32),
        padding: op.padding as i32,
        align_corners: op.align_corners,
        has_planar_grid: op.has_planar_grid,
    };
    let kernel = match (op.interpolation, geometry.is_volume) {
        (Interpolation::Nearest, false) => "grid_sample_nearest",
        (Interpolation::Nearest, true) => "grid_sample_nearest_volume",
        (Interpolation::Linear, false) => "grid_sample_linear",
        (Interpolation::Linear, true) => "grid_sample_linear_volume",
        (Interpolation::Cubic, _) => "grid_sample_cubic",
    };
    // SAFETY: the caller vouches for the sizes, and the kernel checks each pixel that it reads.
    unsafe { call.device.launch(kernel, Grid::channel_runs([images, channels, points]), &parameters) }
}
