//! The two orders in which a deformable convolution's tensors may lie.

use crate::Result;
use crate::cpu::{Cpu, Scratch};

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

    /// A copy in ONNX's order, without the last `spare` channels, if the tensor of this stored shape is not in it.
    pub fn to_planes<'a>(
        self,
        cpu: &Cpu<'a>,
        values: &[f32],
        shape: &[usize],
        spare: usize,
    ) -> Result<Option<Scratch<'a, f32>>> {
        let (Self::ChannelsLast, &[images, height, width, channels]) = (self, shape) else { return Ok(None) };
        let mut planes = cpu.scratch(&[images, channels - spare, height, width])?;
        transpose(values, [height * width, channels], channels - spare, &mut planes);
        Ok(Some(planes))
    }

    /// Has `fill` give the output in ONNX's order, and stores it in this one.
    pub fn fill_from_planes(
        self,
        cpu: &Cpu,
        output: &mut [f32],
        [channels, pixels]: [usize; 2],
        fill: impl FnOnce(&mut [f32]) -> Result<()>,
    ) -> Result<()> {
        if self == Self::Planes {
            return fill(output);
        }
        let mut planes = cpu.scratch(&[output.len()])?;
        fill(&mut planes).map(|()| transpose(&planes, [channels, pixels], pixels, output))
    }
}

/// Of the first `kept` columns of each matrix in a batch.
fn transpose(from: &[f32], [rows, columns]: [usize; 2], kept: usize, to: &mut [f32]) {
    for (index, value) in to.iter_mut().enumerate() {
        let (matrix, column, row) = (index / (rows * kept), index / rows % kept, index % rows);
        *value = from[(matrix * rows + row) * columns + column];
    }
}
