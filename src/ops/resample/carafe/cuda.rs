//! Launches the CARAFE kernel of kernels/resample.cu.

use super::{Carafe, Geometry, INPUT, MASKS};
use crate::Result;
use crate::cuda::{Floats, Gpu, Grid, twin};
use crate::ops::Call;
use crate::ops::standalone::Case;
use crate::tensor::HostTensor;

twin! {
    "resample.cu": Carafe;
    struct Parameters {
        input: Floats,
        masks: Floats,
        output: Floats,
        groups: i32,
        channels: i32,
        height: i32,
        width: i32,
        kernel: i32,
        scale: i32,
    }
}

pub fn example(rng: &mut fastrand::Rng) -> Case {
    Case::default()
        .int("kernel_size", 3)
        .int("group_size", 2)
        .int("scale_factor", 2)
        .input(HostTensor::random(&[2, 22, 3, 5], -1.0..1.0, rng))
        .input(HostTensor::random(&[2, 18, 6, 10], 0.0..0.5, rng))
}

pub fn reassemble(op: &Carafe, call: &Call<Gpu>) -> Result<()> {
    let Geometry { op: Carafe { kernel, groups, scale }, images, channels, height, width } =
        op.geometry(call)?;
    let (groups, channels) = (images * groups, channels / groups);
    let parameters = Parameters {
        input: call.floats(INPUT)?,
        masks: call.floats(MASKS)?,
        output: call.output_floats(0, None)?,
        groups: groups as i32,
        channels: channels as i32,
        height: height as i32,
        width: width as i32,
        kernel: kernel as i32,
        scale: scale as i32,
    };
    let grid = Grid::channel_runs([groups, channels, height * scale * width * scale]);
    // SAFETY: `geometry` checked the shapes, and no index depends on the data.
    unsafe { call.device.launch("resample_carafe", grid, &parameters) }
}
