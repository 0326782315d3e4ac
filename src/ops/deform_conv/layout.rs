//! The two orders in which a deformable convolution's tensors may lie.

use crate::Result;
use crate::cpu::Cpu;
use crate::cpu::floats::Floats;
use crate::cpu::transpose::transpose_each;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Layout {
    /// ONNX's.
    Planes,
    ChannelsLast,
}

impl Layout {
    /// A shape in this order, from one in ONNX's.
    pub fn stored<T>(self, [images, channels, height, width]: [T; 4]) -> [T; 4] {
        if self == Self::Planes {
            [images, channels, height, width]
        } else {
            [images, height, width, channels]
        }
    }

    /// A shape in ONNX's order, from one in this.
    pub fn logical<T>(self, [first, second, third, last]: [T; 4]) -> [T; 4] {
        if self == Self::Planes { [first, second, third, last] } else { [first, last, second, third] }
    }

    /// The values of a tensor of this stored shape, transposed if need be.
    pub fn with_channels_last<'a>(
        self,
        cpu: &Cpu<'a>,
        values: Floats<'a>,
        shape: [usize; 4],
    ) -> Result<Floats<'a>> {
        let (Self::Planes, [_, channels, height, width]) = (self, shape) else { return Ok(values) };
        let mut pixels = cpu.scratch(&shape)?;
        transpose_each(cpu, &values, [channels, height * width], &mut pixels)?;
        Ok(Floats::Widened(pixels))
    }

    /// Has `fill` give images of this many pixels and channels with the channels last, and stores them in
    /// this order.
    pub fn fill(
        self,
        cpu: &Cpu,
        output: &mut [f32],
        matrix: [usize; 2],
        fill: impl FnOnce(&mut [f32]) -> Result<()>,
    ) -> Result<()> {
        if self == Self::ChannelsLast {
            return fill(output);
        }
        let mut pixels = cpu.scratch(&[output.len()])?;
        fill(&mut pixels)?;
        transpose_each(cpu, &pixels, matrix, output)
    }
}
