//! The layers of a network on tensors whose channels come last, which is how both our CPU kernels and a GPU's
//! tensor cores read them. Only our own rewriting writes these nodes.

mod combine;
mod conv;
pub(super) mod convolution;
mod edges;
mod finish;
mod join;
mod linear;
mod pool;
mod resize;
mod separable;
mod shuffle;

pub(super) use combine::{Combination, Operand};
pub use join::MOST_PARTS;
pub use separable::EARLIER;

use super::standalone::Case;
use super::{Attributes, Declaration, Dim, Op, Port, Shapes};
use crate::cpu::Cpu;
use crate::cpu::rows::RowsMut;
use crate::cuda::{Floats, Grid, View, twin};
use crate::tensor::HostTensor;
use crate::{Result, ensure};

pub const OPS: &[Declaration] = &[
    conv::CONV,
    combine::COMBINE,
    combine::PAD,
    combine::SPREAD,
    edges::MOVE,
    join::JOIN,
    linear::LINEAR,
    pool::POOL,
    pool::MEAN,
    resize::RESIZE,
    resize::RESIZED_SUM,
    separable::SEPARABLE,
    shuffle::SHUFFLE,
];

const INPUT: usize = 0;
const ONE_INPUT: &[Port] = &[Port::main("input")];

const fn declare(
    name: &'static str,
    inputs: &'static [Port],
    build: fn(&Attributes) -> Result<Box<dyn Op>>,
    example: fn(&mut fastrand::Rng) -> Case,
) -> Declaration {
    Declaration { cuda_example: Some(example), ..declare_for_cpu(name, inputs, build) }
}

const fn declare_for_cpu(
    name: &'static str,
    inputs: &'static [Port],
    build: fn(&Attributes) -> Result<Box<dyn Op>>,
) -> Declaration {
    const OUTPUTS: &[Port] = &[Port::main("output")];
    Declaration { inputs, outputs: OUTPUTS, ..Declaration::private(name, build) }
}

fn with_maps(case: Case, shapes: &[&[usize]], rng: &mut fastrand::Rng) -> Case {
    shapes.iter().fold(case, |case, shape| case.input(HostTensor::random(shape, -1.0..1.0, rng)))
}

fn dims_of(inputs: &Shapes, input: usize) -> [Dim; 4] {
    [0, 1, 2, 3].map(|axis| inputs.dim(input, axis))
}

/// A list of `N` sizes, which are all `least` by default.
fn sizes<const N: usize>(attributes: &Attributes, name: &str, least: usize) -> Result<[usize; N]> {
    let sizes = attributes.sizes(name, least)?.unwrap_or(vec![least; N]);
    ensure!(sizes.len() == N, "attribute '{name}' must hold {N} values");
    Ok(std::array::from_fn(|index| sizes[index]))
}

/// Has `write` fill each line of an output of this shape, in parallel. It is given the line's image and row,
/// and scratch memory of the length asked for.
fn for_each_line(
    cpu: &Cpu,
    (output, [_, height, width, channels]): (&mut [f32], [usize; 4]),
    scratch_len: usize,
    write: impl Fn([usize; 2], &mut [f32], &mut [f32]) + Sync,
) -> Result<()> {
    RowsMut::dense(output, width * channels).for_each_band(cpu, 1, |lines, mut band| {
        let mut scratch = cpu.scratch(&[scratch_len])?;
        for (index, line) in lines.enumerate() {
            write([line / height, line % height], band.row(index), &mut scratch);
        }
        Ok(())
    })
}

fn strides([_, height, width, channels]: [usize; 4]) -> [usize; 4] {
    [height * width * channels, width * channels, channels, 1]
}

fn offset(place: [usize; 4], strides: [usize; 4]) -> usize {
    place.iter().zip(strides).map(|(index, stride)| index * stride).sum()
}

/// The values that a thread moves at once, where the channels allow it.
fn vector_len(values: Floats) -> usize {
    16 / values.element_size()
}

/// Whether each pixel of such a map starts a vector.
fn is_wide(values: Floats, channels: usize) -> bool {
    channels.is_multiple_of(vector_len(values)) && values.address().addr().is_multiple_of(16)
}

twin! {
    "channels_last.cu": Output;
    #[derive(Clone, Copy)]
    struct Output {
        values: Floats,
        shape: [i32; 4],
        is_wide: bool,
    }
}

impl Output {
    /// `reads_wide` says that the inputs can be read a vector at a time.
    fn new(values: Floats, shape: [usize; 4], reads_wide: bool) -> Self {
        Self {
            values,
            shape: shape.map(|size| size as i32),
            is_wide: reads_wide && is_wide(values, shape[3]),
        }
    }

    fn grid(&self) -> Grid {
        let len: usize = self.shape.iter().map(|&size| size as usize).product();
        Grid::over(if self.is_wide { len / vector_len(self.values) } else { len })
    }
}
