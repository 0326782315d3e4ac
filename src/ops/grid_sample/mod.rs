//! PyTorch's `grid_sample`, for images and volumes.

mod cpu;
mod cuda;

use super::{Attributes, Call, Declaration, Dim, Op, Port, Shapes};
use crate::cpu::Cpu;
use crate::cpu::warp::Sizes;
use crate::cuda::Gpu;
use crate::{Result, bail, ensure};

pub const OPS: &[Declaration] = &[Declaration {
    inputs: &[Port::main("input"), Port::any("grid")],
    outputs: &[Port::main("output")],
    cuda_example: Some(cuda::example),
    ..Declaration::new("grid_sampler", |attributes| Ok(Box::new(GridSample::parse(attributes)?)))
}];

const INPUT: usize = 0;
const GRID: usize = 1;

/// Numbered as in PyTorch, like [`Padding`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Interpolation {
    Linear,
    Nearest,
    Cubic,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Padding {
    Zeros,
    Border,
    Reflection,
}

#[derive(Clone, Copy, Debug)]
pub struct GridSample {
    pub interpolation: Interpolation,
    pub padding: Padding,
    pub align_corners: bool,
}

/// A call's sizes, checked against each other.
#[derive(Clone, Copy, Debug)]
struct Geometry {
    sizes: Sizes,
    /// Width, height and depth, which is the order of a grid's coordinates. An image is 1 deep.
    extent: [usize; 3],
    is_volume: bool,
}

impl GridSample {
    pub fn parse(attributes: &Attributes) -> Result<Self> {
        let interpolation = match attributes.int("interpolation_mode", Some(0))? {
            0 => Interpolation::Linear,
            1 => Interpolation::Nearest,
            2 => Interpolation::Cubic,
            other => bail!(
                "attribute 'interpolation_mode' must be 0 (bilinear), 1 (nearest) or 2 (bicubic), not {other}"
            ),
        };
        let padding = match attributes.int("padding_mode", Some(0))? {
            0 => Padding::Zeros,
            1 => Padding::Border,
            2 => Padding::Reflection,
            other => {
                bail!("attribute 'padding_mode' must be 0 (zeros), 1 (border) or 2 (reflection), not {other}")
            }
        };
        Ok(Self { interpolation, padding, align_corners: attributes.flag("align_corners", false)? })
    }

    fn geometry<Device>(&self, call: &Call<Device>) -> Result<Geometry> {
        let (images, channels, extent, points, is_volume) = match *call.input(INPUT)?.shape() {
            [images, channels, height, width] => {
                let [_, rows, columns, _] = call.dims(GRID)?;
                call.expect_shape(GRID, &[images, rows, columns, 2], INPUT)?;
                (images, channels, [width, height, 1], rows * columns, false)
            }
            [images, channels, depth, height, width] => {
                ensure!(
                    self.interpolation != Interpolation::Cubic,
                    "{} must have 4 axes for bicubic sampling",
                    call.describe(INPUT)
                );
                let [_, slices, rows, columns, _] = call.dims(GRID)?;
                call.expect_shape(GRID, &[images, slices, rows, columns, 3], INPUT)?;
                (images, channels, [width, height, depth], slices * rows * columns, true)
            }
            _ => bail!("{} must have 4 or 5 axes", call.describe(INPUT)),
        };
        let sizes = Sizes { images, channels, area: extent.iter().product(), points };
        Ok(Geometry { sizes, extent, is_volume })
    }
}

impl Op for GridSample {
    fn output_shapes(&self, inputs: &Shapes) -> Vec<Option<Vec<Dim>>> {
        let rank = inputs.of(INPUT).or(inputs.of(GRID)).map(<[Dim]>::len);
        let dim = |axis| if axis < 2 { inputs.dim(INPUT, axis) } else { inputs.dim(GRID, axis - 1) };
        vec![rank.map(|rank| (0..rank).map(dim).collect())]
    }

    fn batched_inputs(&self, _: &Shapes) -> &'static [usize] {
        &[INPUT, GRID]
    }

    fn run_cpu(&self, call: &Call<Cpu>) -> Result<()> {
        let geometry = self.geometry(call)?;
        let (input, grid) = (call.floats(INPUT)?, call.floats(GRID)?);
        let grid = cpu::Grid::new(*self, geometry, &grid);
        call.fill_floats(0, None, |output| grid.sample(&call.device, &input, output))
    }

    fn run_cuda(&self, call: &Call<Gpu>) -> Result<()> {
        cuda::sample(self, call)
    }
}
