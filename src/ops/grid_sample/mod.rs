//! PyTorch's `grid_sample`, for images and volumes.

mod aten;
mod cpu;
mod cuda;
mod rotate;

use super::{Attributes, Call, Declaration, Dim, Op, Port, Shapes};
use crate::cpu::Cpu;
use crate::cpu::warp::Sizes;
use crate::cuda::Gpu;
use crate::{Result, bail, ensure};

const GRID_SAMPLER: Declaration = Declaration {
    inputs: &[Port::main("input"), Port::any("grid")],
    outputs: &[Port::main("output")],
    cuda_example: Some(|rng| cuda::example(rng, [2, 6, 9, 2], 1.3)),
    ..Declaration::new("grid_sampler", |attributes| Ok(Box::new(GridSample::parse(attributes)?)))
};

pub const OPS: &[Declaration] = &[
    GRID_SAMPLER,
    Declaration {
        name: "GridSampler2DTRT",
        build: |attributes| {
            Ok(Box::new(GridSample { has_planar_grid: true, ..GridSample::parse(attributes)? }))
        },
        cuda_example: Some(|rng| cuda::example(rng, [2, 2, 6, 9], 13.0)),
        ..GRID_SAMPLER
    },
    aten::ATEN,
    rotate::ROTATE,
];

/// The value of a planar grid that means 1, the input's far edge. `PLANAR_UNIT` in kernels/grid_sample.cu.
pub const PLANAR_UNIT: f32 = 10.0;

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
    /// BEVFormer's form: each coordinate has a plane of its own, and is [`PLANAR_UNIT`] times as large.
    pub has_planar_grid: bool,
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
        Ok(Self {
            interpolation,
            padding,
            align_corners: attributes.flag("align_corners", false)?,
            has_planar_grid: false,
        })
    }

    /// Checks a grid of `RANK` axes, and counts the points of each image.
    fn points<const RANK: usize, Device>(&self, call: &Call<Device>, images: usize) -> Result<usize> {
        let (mut expected, axes) = (call.dims::<RANK>(GRID)?, RANK - 2);
        (expected[0], expected[if self.has_planar_grid { 1 } else { RANK - 1 }]) = (images, axes);
        call.expect_shape(GRID, &expected, INPUT)?;
        Ok(expected[1..].iter().product::<usize>() / axes)
    }

    fn geometry<Device>(&self, call: &Call<Device>) -> Result<Geometry> {
        let (images, channels, extent, points, is_volume) = match *call.input(INPUT)?.shape() {
            [images, channels, height, width] => {
                (images, channels, [width, height, 1], self.points::<4, _>(call, images)?, false)
            }
            [images, channels, depth, height, width] => {
                ensure!(
                    self.interpolation != Interpolation::Cubic,
                    "{} must have 4 axes for bicubic sampling",
                    call.describe(INPUT)
                );
                (images, channels, [width, height, depth], self.points::<5, _>(call, images)?, true)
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
        let dim = |axis| {
            if axis < 2 {
                inputs.dim(INPUT, axis)
            } else {
                inputs.dim(GRID, axis - usize::from(!self.has_planar_grid))
            }
        };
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
        let (geometry, grid) = (self.geometry(call)?, call.floats(GRID)?);
        // SAFETY: `geometry` checked the shapes.
        unsafe { cuda::sample(self, call, geometry, grid) }
    }
}
