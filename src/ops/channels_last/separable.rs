//! A depthwise convolution, with a pointwise one before it, after it or both, as in MobileNet's blocks.

use super::conv::Settings;
use super::convolution::{Block, Stage};
use super::finish::Finish;
use super::{INPUT, declare_for_cpu, dims_of};
use crate::cpu::Cpu;
use crate::cpu::epilogue::{Activation, Epilogue};
use crate::ops::slices::rows_of;
use crate::ops::weight::Weight;
use crate::ops::window::activation;
use crate::ops::{Attributes, Call, Constants, Declaration, Dim, Op, Port, Shapes};
use crate::{Result, bail, ensure};

/// It is its last layer's ChannelsLastConv. The earlier layers' weights and biases come before the residual, from
/// the nearest back, and their attributes have [`EARLIER`] in front, once for each step back.
pub const SEPARABLE: Declaration = declare_for_cpu(
    "SeparableConv",
    &[
        Port::main("input"),
        Port::main("weight"),
        Port::main("bias"),
        Port::main("earlier weight"),
        Port::main("earlier bias"),
        Port::main("earliest weight, or residual").optional(),
        Port::main("earliest bias").optional(),
        Port::main("residual").optional(),
    ],
    Separable::build,
);

pub const EARLIER: &str = "earlier_";

struct Layer {
    settings: Settings,
    /// The bias is the input after it.
    weight: Weight,
    activation: Activation,
}

struct Separable {
    /// In the order in which they run.
    layers: Vec<Layer>,
    finish: Finish,
}

impl Separable {
    fn build(attributes: &Attributes) -> Result<Box<dyn Op>> {
        let count = attributes.size("layers", 2, None)?;
        ensure!(count <= 3, "attribute 'layers' must be 2 or 3");
        let layer = |back: usize| {
            let own = &Attributes(&|name| attributes.0(&(EARLIER.repeat(back) + name)));
            let weight = Weight::parse(own, 1 + 2 * back)?;
            Ok(Layer { settings: Settings::parse(own)?, weight, activation: activation(own)? })
        };
        let layers = (0..count).rev().map(layer).collect::<Result<_>>()?;
        Ok(Box::new(Self { layers, finish: Finish::parse(attributes, 1 + 2 * count)? }))
    }
}

impl Op for Separable {
    fn output_shapes(&self, inputs: &Shapes) -> Vec<Option<Vec<Dim>>> {
        let through = |dims, layer: &Layer| layer.settings.dims(dims, |axis| layer.weight.dim(inputs, axis));
        vec![self.finish.output_dims(inputs, self.layers.iter().fold(dims_of(inputs, INPUT), through).into())]
    }

    fn prepare(&mut self, constants: &mut Constants) -> Result<()> {
        for Layer { settings, weight, .. } in &mut self.layers {
            *weight = weight.prepared(constants, |shape| settings.filter(shape))?;
        }
        Ok(())
    }

    fn run_cpu(&self, call: &Call<Cpu>) -> Result<()> {
        let (values, input @ [images, height, width, channels]) = (call.floats(INPUT)?, call.dims(INPUT)?);
        let (mut shape, mut operands) = (input, Vec::new());
        for Layer { settings, weight, activation } in &self.layers {
            let filter = settings.filter(weight.shape(call)?)?;
            ensure!(settings.spread == [1, 1], "no layer may be spread");
            shape = settings.sums(&filter, shape)?;
            call.expect_shape(weight.input + 1, &shape[3..], weight.input)?;
            operands.push((
                filter,
                weight.packed(call, &filter)?,
                call.floats(weight.input + 1)?,
                *activation,
            ));
        }
        let is_plain = |stage: &Stage| stage.filter.is_pointwise();
        self.finish.run(call, &shape, |last, output| {
            let mut stages = Vec::new();
            for &(filter, ref weight, ref bias, activation) in &operands {
                let own = Epilogue { bias: Some(bias), activation, ..Epilogue::NONE };
                stages.push(Stage {
                    filter,
                    weight,
                    epilogue: if stages.len() + 1 < operands.len() { own } else { last },
                });
            }
            let (expansion, depthwise, projection) = match stages[..] {
                [first, second, third] if is_plain(&first) && is_plain(&third) => {
                    (Some(first), second, Some(third))
                }
                [first, second] if is_plain(&first) => (Some(first), second, None),
                [first, second] if is_plain(&second) => (None, first, Some(second)),
                _ => bail!("all layers but one must be pointwise"),
            };
            let (input, sizes) =
                (rows_of(&values, &input, 0..channels), [[height, width], [shape[1], shape[2]]]);
            Block { expansion, depthwise, projection, input, images, sizes }.convolve(&call.device, output)
        })
    }
}
