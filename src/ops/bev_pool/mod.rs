//! BEVDet's pooling of camera features into a bird's-eye view.

mod cpu;
mod cuda;

use super::limits::SAMPLES;
use super::{Attributes, Call, Declaration, Dim, Op, Port, Shapes};
use crate::cpu::Cpu;
use crate::cuda::Gpu;
use crate::{Result, bail};

pub const OPS: &[Declaration] = &[Declaration {
    inputs: &[
        Port::any("depth"),
        Port::main("feat"),
        Port::any("ranks_depth"),
        Port::any("ranks_feat"),
        Port::any("ranks_bev"),
        Port::any("interval_starts"),
        Port::any("interval_lengths"),
    ],
    outputs: &[Port::main("output")],
    cuda_example: Some(cuda::example),
    ..Declaration::new("bev_pool_v2", BevPool::build)
}];

const DEPTH: usize = 0;
const FEAT: usize = 1;
const RANKS_DEPTH: usize = 2;
const RANKS_FEAT: usize = 3;
const RANKS_BEV: usize = 4;
const STARTS: usize = 5;
const LENGTHS: usize = 6;

struct BevPool {
    /// With more than one, the output's channels come first.
    layers: usize,
    height: usize,
    width: usize,
}

/// A call's sizes, checked against each other.
#[derive(Clone, Copy, Debug)]
struct Sizes {
    depths: usize,
    /// Of the features.
    pixels: usize,
    channels: usize,
    points: usize,
    /// Of the output.
    cells: usize,
    has_channels_first: bool,
}

impl BevPool {
    fn build(attributes: &Attributes) -> Result<Box<dyn Op>> {
        let side = |name| attributes.size(attributes.spelling_of(OPS[0].name, name), 1, Some(128));
        let layers = attributes.size("output_z", 1, Some(1))?;
        Ok(Box::new(Self { layers, height: side("output_height")?, width: side("output_width")? }))
    }

    fn sizes<Device>(&self, call: &Call<Device>) -> Result<Sizes> {
        let Some((&channels, pixels)) = call.input(FEAT)?.shape().split_last() else {
            bail!("{} must have an axis of channels", call.describe(FEAT));
        };
        let ([points], [intervals]) = (call.dims(RANKS_DEPTH)?, call.dims(STARTS)?);
        call.expect_shape(RANKS_FEAT, &[points], RANKS_DEPTH)?;
        call.expect_shape(RANKS_BEV, &[points], RANKS_DEPTH)?;
        call.expect_shape(LENGTHS, &[intervals], STARTS)?;
        call.limit(SAMPLES).check(&[points, channels])?;
        let (depths, pixels) = (call.input(DEPTH)?.len(), pixels.iter().product());
        let cells = self.layers * self.height * self.width;
        Ok(Sizes { depths, pixels, channels, points, cells, has_channels_first: self.layers > 1 })
    }
}

fn bad_rank(name: &str, point: usize, limit: usize) -> String {
    format!("{name}[{point}] must be at least 0 and below {limit}")
}

fn bad_interval(interval: usize, points: usize) -> String {
    format!("by its start and length, interval {interval} does not lie in the {points} ranks")
}

/// Intervals that overlap could each sum all the points.
fn overlapping(points: usize) -> String {
    format!(
        "the intervals overlap: their lengths add up to more than the limit of {points}, one for each rank"
    )
}

fn shared_cell(cell: usize) -> String {
    format!("two intervals name cell {cell} of the output")
}

impl Op for BevPool {
    fn output_shapes(&self, inputs: &Shapes) -> Vec<Option<Vec<Dim>>> {
        let channels = inputs.of(FEAT).and_then(<[Dim]>::last).copied().unwrap_or(Dim::Unknown);
        let [one, layers, height, width] = [1, self.layers, self.height, self.width].map(Dim::Fixed);
        vec![Some(match self.layers {
            1 => vec![one, height, width, channels],
            _ => vec![one, channels, layers, height, width],
        })]
    }

    fn run_cpu(&self, call: &Call<Cpu>) -> Result<()> {
        let sizes = self.sizes(call)?;
        call.fill_floats(0, None, |output| cpu::pool(call, sizes, output))
    }

    fn run_cuda(&self, call: &Call<Gpu>) -> Result<()> {
        cuda::pool(call, self.sizes(call)?)
    }
}
