//! Convolution on the CPU: how a weight is packed, and which kernel runs.

mod block;
mod depthwise;
mod direct;
mod sliding;
mod source;
mod windows;
mod winograd;

pub use block::{Block, Stage};
use fearless_simd::Level;
pub use source::Source;

use crate::Result;
use crate::cpu::Cpu;
use crate::cpu::epilogue::Epilogue;
use crate::cpu::matmul::{Packed, Packing, Precision};
use crate::cpu::rows::{Rows, RowsMut};
use crate::cpu::simd::lanes;
use crate::ops::weight::Pack;
use crate::ops::window::Axis;

/// Below these depths with these outputs, scaling to int16 and back costs more than it saves. Measured.
const LEAST_FAST_SHAPES: [[usize; 2]; 2] = [[48, 24], [32, 64]];
/// So few channels are a picture's. Its windows are nearly flat, and filters keep only the little that
/// varies, which rounding would swamp.
const MOST_PICTURE_CHANNELS: usize = 4;

/// What is known of a convolution before its input is. Pairs are (height, width).
#[derive(Clone, Copy, Debug)]
pub struct Filter {
    pub groups: usize,
    /// The channels that one group reads, and those that it writes.
    pub inputs: usize,
    pub outputs: usize,
    pub kernel: [usize; 2],
    pub axes: [Axis; 2],
    pub precision: Precision,
}

/// One call's work.
#[derive(Clone, Copy)]
struct Layer<'a> {
    filter: Filter,
    source: Source<'a>,
    /// The output's height and width.
    size: [usize; 2],
    weight: &'a [f32],
    epilogue: Epilogue<'a>,
}

impl Layer<'_> {
    fn packed(&self, level: Level) -> Packed<'_> {
        Packed { packing: self.filter.packing(level), words: self.weight }
    }
}

impl Filter {
    fn taps(&self) -> usize {
        self.kernel[0] * self.kernel[1]
    }

    /// Whether each output pixel is made from the input's at its own place.
    pub fn is_pointwise(&self) -> bool {
        self.kernel == [1, 1]
            && self.axes.iter().all(|axis| (axis.stride, axis.padding, axis.end_padding) == (1, 0, 0))
    }

    /// Whether each group lies within one vector, and is as wide in the output.
    fn is_depthwise(&self, level: Level) -> bool {
        let lanes = lanes(level);
        let fits = self.inputs == self.outputs && lanes.is_multiple_of(self.inputs);
        fits && self.groups > 1 && self.groups * self.inputs >= lanes
    }

    fn suits_winograd(&self, level: Level) -> bool {
        self.kernel == [3, 3] && self.axes.iter().all(|axis| axis.stride == 1) && self.inputs >= lanes(level)
    }

    /// Of one group. Winograd's f32 is faster than a direct product in int16, and so is a small product's.
    pub fn packing(&self, level: Level) -> Packing {
        let depth = self.taps() * self.inputs;
        let is_large = LEAST_FAST_SHAPES.iter().any(|least| depth >= least[0] && self.outputs >= least[1]);
        let may_round = is_large && !self.suits_winograd(level) && self.inputs > MOST_PICTURE_CHANNELS;
        Packing::new(level, if may_round { self.precision } else { Precision::Exact }, [depth, self.outputs])
    }

    /// `output` has a row for each pixel of maps of this `size`, and is not empty.
    pub fn convolve(
        self,
        cpu: &Cpu,
        (source, weight): (Source, &[f32]),
        size: [usize; 2],
        epilogue: Epilogue,
        output: &mut RowsMut,
    ) -> Result<()> {
        let layer = Layer { filter: self, source, size, weight, epilogue };
        if self.is_depthwise(cpu.level) {
            depthwise::convolve(cpu, &layer, output)
        } else if let Some(grid) = winograd::plan(cpu.level, &self, &source, size, output.shape()[0]) {
            winograd::convolve(cpu, &layer, grid, output)
        } else {
            direct::convolve(cpu, &layer, None, output)
        }
    }

    /// The same for some pixels of the output, which has a row for each. There is one group.
    pub fn convolve_some(
        self,
        cpu: &Cpu,
        (source, weight): (Source, &[f32]),
        (size, pixels): ([usize; 2], &[usize]),
        epilogue: Epilogue,
        output: &mut RowsMut,
    ) -> Result<()> {
        direct::convolve(cpu, &Layer { filter: self, source, size, weight, epilogue }, Some(pixels), output)
    }

    /// Whether an output of the source's size costs less whole than this many of its pixels do.
    pub fn is_quicker_whole(&self, level: Level, source: Source, pixels: usize) -> bool {
        winograd::plan(level, self, &source, source.size, pixels).is_some()
    }

    /// A pointwise convolution whose channels are those of a block of pixels, as in a transposed one.
    pub fn spread(
        self,
        cpu: &Cpu,
        (source, weight): (Source, &[f32]),
        block: [usize; 2],
        epilogue: Epilogue,
        output: &mut RowsMut,
    ) -> Result<()> {
        direct::spread(
            cpu,
            &Layer { filter: self, source, size: source.size, weight, epilogue },
            block,
            output,
        )
    }
}

/// The weight is `[groups * outputs, height, width, inputs]`.
impl Pack for Filter {
    fn packed_len(&self, cpu: &Cpu) -> usize {
        let plain = self.outputs * self.taps() * self.inputs;
        self.groups * if self.is_depthwise(cpu.level) { plain } else { self.packing(cpu.level).words() }
    }

    fn pack(&self, cpu: &Cpu, weight: &[f32], packed: &mut [f32]) -> Result<()> {
        let weight = Rows::dense(weight, self.taps() * self.inputs);
        if self.is_depthwise(cpu.level) {
            depthwise::pack(cpu.level, weight, packed);
            return Ok(());
        }
        self.packing(cpu.level).pack_transposed(cpu, weight, packed)
    }
}
