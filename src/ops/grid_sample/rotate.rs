//! BEVFormer's rotation of a map: torchvision's `rotate`, as a grid for the sampler.

use super::{Geometry, GridSample, INPUT, Interpolation, Padding, cpu, cuda};
use crate::cpu::Cpu;
use crate::cpu::warp::Sizes;
use crate::cuda::{Floats, Gpu, Grid, Pointer, twin};
use crate::ops::standalone::Case;
use crate::ops::{Attributes, Call, Declaration, Dim, MAX_ELEMENTS, Op, Port, Shapes};
use crate::tensor::HostTensor;
use crate::{Result, ensure};

const ANGLE: usize = 1;
const CENTER: usize = 2;

pub const ROTATE: Declaration = Declaration {
    inputs: &[Port::main("input"), Port::any("angle"), Port::any("center")],
    outputs: &[Port::main("output")],
    cuda_example: Some(|rng| {
        Case::default()
            .int("interpolation", 0)
            .input(HostTensor::random(&[11, 5, 7], -1.0..1.0, rng))
            .input(HostTensor::new(&[], &[25f32]))
            .input(HostTensor::new(&[2], &[3f32, 2.0]))
    }),
    ..Declaration::new("RotateTRT", |attributes| Ok(Box::new(Rotate::parse(attributes)?)))
};

twin! {
    "grid_sample.cu": Rotation;
    struct Rotation {
        angle: Floats,
        center: Floats,
        grid: Pointer<f32>,
        height: i32,
        width: i32,
    }
}

struct Rotate(GridSample);

impl Rotate {
    fn parse(attributes: &Attributes) -> Result<Self> {
        let choice = attributes.choice("interpolation", &["bilinear", "nearest"], None)?;
        let interpolation = [Interpolation::Linear, Interpolation::Nearest][choice];
        Ok(Self(GridSample {
            interpolation,
            padding: Padding::Zeros,
            align_corners: false,
            has_planar_grid: false,
        }))
    }
}

fn geometry<Device>(call: &Call<Device>) -> Result<Geometry> {
    let [channels, height, width] = call.dims(INPUT)?;
    ensure!(call.input(ANGLE)?.len() == 1, "{} must hold one value", call.describe(ANGLE));
    ensure!(call.input(CENTER)?.len() == 2, "{} must hold two values", call.describe(CENTER));
    // With nothing to sample, no grid is made.
    let [height, width] = if call.input(INPUT)?.is_empty() { [0; 2] } else { [height, width] };
    let area = height * width;
    ensure!(2 * area <= MAX_ELEMENTS, "{} is over the limit of 2^30 pixels", call.describe(INPUT));
    let sizes = Sizes { images: 1, channels, area, points: area };
    Ok(Geometry { sizes, extent: [width, height, 1], is_volume: false })
}

impl Op for Rotate {
    fn output_shapes(&self, inputs: &Shapes) -> Vec<Option<Vec<Dim>>> {
        vec![Some((0..3).map(|axis| inputs.dim(INPUT, axis)).collect())]
    }

    fn run_cpu(&self, call: &Call<Cpu>) -> Result<()> {
        let geometry @ Geometry { extent: [width, height, _], .. } = geometry(call)?;
        let ((sin, cos), center) = (call.floats(ANGLE)?[0].to_radians().sin_cos(), call.floats(CENTER)?);
        let [center_x, center_y] = [center[0], center[1]];
        let mut points = call.device.scratch::<[f32; 2]>(&[height, width])?;
        for (row, points) in points.chunks_mut(width.max(1)).enumerate() {
            for (column, point) in (0i32..).zip(points) {
                let (x, y) = (column as f32 + 0.5 - center_x, row as f32 + 0.5 - center_y);
                *point = [
                    (x * cos - y * sin + center_x) * 2.0 / width as f32 - 1.0,
                    (x * sin + y * cos + center_y) * 2.0 / height as f32 - 1.0,
                ];
            }
        }
        let (grid, input) = (cpu::Grid::new(self.0, geometry, points.as_flattened()), call.floats(INPUT)?);
        call.fill_floats(0, None, |output| grid.sample(&call.device, &input, output))
    }

    fn run_cuda(&self, call: &Call<Gpu>) -> Result<()> {
        let geometry @ Geometry { extent: [width, height, _], .. } = geometry(call)?;
        let rotation = Rotation {
            angle: call.floats(ANGLE)?,
            center: call.floats(CENTER)?,
            grid: call.device.workspace(&[height, width, 2])?,
            height: height as i32,
            width: width as i32,
        };
        // SAFETY: `geometry` checked the shapes, and the grid has a point for each pixel.
        unsafe {
            call.device.launch("grid_sample_rotation", Grid::over(height * width), &rotation)?;
            cuda::sample(&self.0, call, geometry, rotation.grid.into())
        }
    }
}
