//! What ends a segmentation network: a Resize to the picture's size, and the layer after it, in one pass over
//! the output. Only our own rewriting writes these nodes, and only for the CPU.

mod labels;
mod lines;
mod planes;

use super::resizing::Resizing;
use super::{Attributes, Call, Declaration, Dim, Op, OutputSizes, Port, Shapes};
use crate::cpu::Cpu;
use crate::tensor::DType;
use crate::{Result, ensure};
use lines::Geometry;

pub const OPS: &[Declaration] = &[labels::ARG_MAX, planes::RESIZE, planes::MASK];

const INPUT: usize = 0;
const SIZES: usize = 1;

/// Each takes the attributes and the inputs of `ChannelsLastResize`, and keeps the images and the channels.
const fn declare(
    name: &'static str,
    outputs: &'static [Port],
    build: fn(&Attributes) -> Result<Box<dyn Op>>,
) -> Declaration {
    const INPUTS: &[Port] = &[Port::main("input"), Port::fixed("sizes", DType::I64).optional()];
    Declaration {
        inputs: INPUTS,
        outputs,
        output_sizes: OutputSizes::FromInputs(&[SIZES]),
        ..Declaration::private(name, build)
    }
}

/// The Resize that an op begins with.
struct Resize {
    resizing: Resizing,
    is_channels_last: bool,
}

impl Resize {
    /// Where the input has its images, channels, rows and columns.
    fn axes(&self) -> [usize; 4] {
        if self.is_channels_last { [0, 3, 1, 2] } else { [0, 1, 2, 3] }
    }

    /// Those of the resized map, with its channels second.
    fn dims(&self, inputs: &Shapes) -> [Dim; 4] {
        let [images, channels, height, width] = self.axes().map(|axis| inputs.dim(INPUT, axis));
        let [height, width] = self.resizing.sides([height, width]).unwrap_or([Dim::Unknown; 2]);
        [images, channels, height, width]
    }

    fn geometry(&self, call: &Call<Cpu>) -> Result<Geometry> {
        let sizes = call.optional(SIZES).map(|_| call.ints(SIZES)).transpose()?;
        let dims: [usize; 4] = call.dims(INPUT)?;
        let [images, channels, height, width] = self.axes().map(|axis| dims[axis]);
        let (shape, [_, down, across, _]) =
            self.resizing.geometry([images, height, width, channels], sizes.as_deref())?;
        ensure!([shape[0], shape[3]] == [images, channels], "this resize keeps the images and the channels");
        let (from, to) = ([height, width], [shape[1], shape[2]]);
        Ok(Geometry {
            images,
            channels,
            is_channels_last: self.is_channels_last,
            from,
            to,
            // ONNX Runtime copies a map whose size stays, whatever the scales.
            mappings: (from != to).then_some([down, across]),
            is_linear: self.resizing.is_linear && from != to,
        })
    }
}
