//! Plain convolution with bias, residual and activation folded in. Only our own rewriting writes these nodes.

mod direct;
mod output;
mod winograd;

use std::sync::OnceLock;

use output::Output;

use super::window::{Axis, activation};
use super::{Attributes, Call, Constants, Declaration, Dim, Op, Port, Shapes};
use crate::cpu::epilogue::Activation;
use crate::cpu::{Cpu, SharedSlice};
use crate::tensor::{DType, HostTensor};
use crate::{Result, bail, ensure};

const fn declare(name: &'static str, build: fn(&Attributes) -> Result<Box<dyn Op>>) -> Declaration {
    const INPUTS: &[Port] =
        &[Port::main("input"), Port::main("weight"), Port::main("bias"), Port::main("residual").optional()];
    const OUTPUTS: &[Port] = &[Port::main("output")];
    Declaration {
        types: &[DType::F32],
        inputs: INPUTS,
        outputs: OUTPUTS,
        ..Declaration::private(name, build)
    }
}

/// Both take a constant weight of the shape that Conv gives it, whose values [`Op::prepare`] has packed.
pub const OPS: &[Declaration] = &[
    declare("PackedConv", |attributes| Conv::build(attributes, false)),
    // A ConvTranspose whose 2x2 kernel and stride make four pointwise convolutions.
    declare("PackedUpConv", |attributes| Conv::build(attributes, true)),
];

const INPUT: usize = 0;
const WEIGHT: usize = 1;
const BIAS: usize = 2;
const RESIDUAL: usize = 3;

/// A call's sizes, checked against each other. Pairs are (height, width).
#[derive(Clone, Copy, Debug)]
struct Geometry {
    images: usize,
    channels: usize,
    input: [usize; 2],
    kernel: [usize; 2],
    axes: [Axis; 2],
    /// The product's rows and the pixels of its columns. For an up-convolution, four rows make a channel.
    rows: usize,
    pixels: [usize; 2],
    doubles: bool,
}

struct Conv {
    axes: [Axis; 2],
    activation: Activation,
    doubles: bool,
    /// Four times the weight's size, so it is made only once an input is large enough to gain from it.
    /// Its rows and channels come first.
    winograd: OnceLock<([usize; 2], Vec<f32>)>,
}

impl Conv {
    fn build(attributes: &Attributes, doubles: bool) -> Result<Box<dyn Op>> {
        let list = |name, least, len| {
            let sizes = attributes.sizes(name, least)?.unwrap_or(vec![least; len]);
            ensure!(sizes.len() == len, "attribute '{name}' must hold {len} values");
            Ok(sizes)
        };
        let (strides, pads, dilations) =
            (list("strides", 1, 2)?, list("pads", 0, 4)?, list("dilations", 1, 2)?);
        let axis = |i: usize| Axis {
            stride: strides[i],
            padding: pads[i],
            end_padding: pads[i + 2],
            dilation: dilations[i],
        };
        let activation = activation(attributes)?;
        Ok(Box::new(Self { axes: [axis(0), axis(1)], activation, doubles, winograd: OnceLock::new() }))
    }

    fn geometry(&self, call: &Call<Cpu>) -> Result<Geometry> {
        let ([images, _, height, width], [outputs, channels, kh, kw]) =
            (call.dims(INPUT)?, call.dims(WEIGHT)?);
        ensure!(
            outputs * channels > 0 && (!self.doubles || [kh, kw] == [2, 2]),
            "{} is not valid",
            call.describe(WEIGHT)
        );
        call.expect_shape(INPUT, &[images, channels, height, width], WEIGHT)?;
        call.expect_shape(BIAS, &[outputs], WEIGHT)?;
        let (rows, kernel) = if self.doubles { (4 * outputs, [1, 1]) } else { (outputs, [kh, kw]) };
        let (Some(down), Some(across)) =
            (self.axes[0].output_size(height, kernel[0]), self.axes[1].output_size(width, kernel[1]))
        else {
            bail!("{} is smaller than the kernel of {}", call.describe(INPUT), call.describe(WEIGHT));
        };
        let (axes, doubles) = (self.axes, self.doubles);
        Ok(Geometry {
            images,
            channels,
            input: [height, width],
            kernel,
            axes,
            rows,
            pixels: [down, across],
            doubles,
        })
    }

    fn convolve(&self, call: &Call<Cpu>, geometry: &Geometry, output: &Output) -> Result<()> {
        let (cpu, input, weight) = (&call.device, call.floats(INPUT)?, call.floats(WEIGHT)?);
        if winograd::is_faster(cpu, geometry) {
            let sizes = [geometry.rows, geometry.channels];
            let (kept_sizes, weight) = match self.winograd.get() {
                Some(kept) => kept,
                None => {
                    let transformed = winograd::transform_weight(geometry, &weight)?;
                    self.winograd.get_or_init(|| (sizes, transformed))
                }
            };
            ensure!(*kept_sizes == sizes, "{} must be a constant", call.describe(WEIGHT));
            winograd::convolve(cpu, geometry, &input, weight, output)
        } else {
            direct::convolve(cpu, geometry, &input, &weight, output)
        }
    }
}

impl Op for Conv {
    fn output_shapes(&self, inputs: &Shapes) -> Vec<Option<Vec<Dim>>> {
        let side = |axis: usize| {
            inputs.dim(INPUT, axis).map(|size| match self.doubles {
                true => self.axes[axis - 2].output_size(size, 1)?.checked_mul(2),
                false => self.axes[axis - 2].output_size(size, inputs.dim(WEIGHT, axis).size()?),
            })
        };
        let mut dims = vec![inputs.dim(INPUT, 0), inputs.dim(WEIGHT, 0), side(2), side(3)];
        if inputs.0.len() > RESIDUAL {
            for (axis, dim) in dims.iter_mut().enumerate() {
                *dim = dim.broadcast(inputs.dim(RESIDUAL, axis));
            }
        }
        vec![Some(dims)]
    }

    fn prepare(&mut self, constants: &mut Constants) -> Result<()> {
        constants.replace(WEIGHT, |weight| {
            let (DType::F32, &[first @ (1..), second @ (1..), height @ (1..), width @ (1..)]) =
                (weight.dtype(), weight.shape())
            else {
                bail!("{} weight {:?} is not valid", weight.dtype(), weight.shape());
            };
            Ok(match self.doubles {
                false => HostTensor::new(weight.shape(), &direct::pack_weight(weight.values(), first)),
                true => HostTensor::new(
                    &[second, first, height, width],
                    &direct::pack_transposed_weight(weight.values(), first),
                ),
            })
        })
    }

    fn run_cpu(&self, call: &Call<Cpu>) -> Result<()> {
        let geometry = self.geometry(call)?;
        let (bias, scale) = (call.floats(BIAS)?, if self.doubles { 2 } else { 1 });
        let shape = [geometry.images, bias.len(), scale * geometry.pixels[0], scale * geometry.pixels[1]];
        let convolve = |values: &mut [f32], residual, activation| {
            self.convolve(
                call,
                &geometry,
                &Output { values: SharedSlice::new(values), shape, bias: &bias, residual, activation },
            )
        };
        if call.optional(RESIDUAL).is_none() {
            return convolve(call.output(0, None)?, None, self.activation);
        }
        let (residual, residual_shape) = (call.floats(RESIDUAL)?, call.dims(RESIDUAL)?);
        if residual_shape == shape {
            return convolve(call.output(0, None)?, Some(&residual), self.activation);
        }
        // The Add that was folded in broadcasts.
        let fits =
            shape.iter().zip(residual_shape).all(|(&own, other)| own == other || own == 1 || other == 1);
        ensure!(fits, "{} cannot be added to the convolution's {shape:?}", call.describe(RESIDUAL));
        let output = call.output(0, None)?;
        if output.is_empty() {
            return Ok(());
        }
        let mut plain = call.device.scratch(&shape)?;
        convolve(&mut plain, None, Activation::NONE)?;
        output::add_broadcast(
            &call.device,
            [(&plain, shape), (&residual, residual_shape)],
            self.activation,
            output,
        )
    }
}
