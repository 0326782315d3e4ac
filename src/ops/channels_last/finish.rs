//! What follows a layer's sums: its bias, a residual that may broadcast, and an activation.

use super::combine::{broadcast_dims, broadcast_shape};
use super::{Combination, Operand};
use crate::cpu::Cpu;
use crate::cpu::epilogue::{Activation, Epilogue};
use crate::cpu::rows::RowsMut;
use crate::ops::slices::rows_of;
use crate::ops::window::activation;
use crate::ops::{Attributes, Call, Dim, Shapes};
use crate::{Result, bail, ensure};

pub const BIAS: usize = 2;

pub struct Finish {
    pub activation: Activation,
    /// The number of the input.
    pub residual: usize,
    /// Its first channel, where it is a slice of a wider tensor.
    start: Option<usize>,
    adds_last: bool,
    /// Whether the residual stands for maps that a Concat joined to the input, and so may not broadcast.
    joins: bool,
}

/// With axes of 1 in front, if it has no more than four.
fn with_four_axes<T: Copy>(shape: &[T], one: T) -> Option<[T; 4]> {
    let mut padded = [one; 4];
    padded[4usize.checked_sub(shape.len())?..].copy_from_slice(shape);
    Some(padded)
}

impl Finish {
    pub fn parse(attributes: &Attributes, residual: usize) -> Result<Self> {
        let start = attributes.ints("residual_start")?.map(|_| attributes.size("residual_start", 0, None));
        Ok(Self {
            activation: activation(attributes)?,
            residual,
            start: start.transpose()?,
            adds_last: attributes.flag("adds_last", false)?,
            joins: attributes.flag("joins", false)?,
        })
    }

    pub fn output_dims(&self, inputs: &Shapes, sums: Vec<Dim>) -> Option<Vec<Dim>> {
        if inputs.0.len() <= self.residual {
            return Some(sums);
        }
        let unknown = vec![Dim::Unknown; sums.len()];
        let residual = inputs.of(self.residual).unwrap_or(&unknown);
        let [Some(own), Some(mut other)] = [&sums, residual].map(|dims| with_four_axes(dims, Dim::Fixed(1)))
        else {
            return Some(sums);
        };
        if self.start.is_some() {
            other[3] = own[3];
        }
        Some(broadcast_dims(own, other)[4 - sums.len().max(residual.len())..].into())
    }

    /// Has `layer` write sums of this shape, with an epilogue, and makes the call's output of them.
    pub fn run<'a>(
        &self,
        call: &Call<'a, Cpu<'a>>,
        shape: &[usize],
        layer: impl Fn(Epilogue, &mut RowsMut) -> Result<()>,
    ) -> Result<()> {
        let (cpu, bias) = (&call.device, call.floats(BIAS)?);
        let channels = shape[shape.len() - 1];
        ensure!(bias.len() == channels, "{} does not fit {channels} output channels", call.describe(BIAS));
        let Self { activation, adds_last, .. } = *self;
        let epilogue = Epilogue { bias: Some(&bias), residual: None, adds_last, activation };
        let write = |epilogue: Epilogue, output: &mut [f32]| match output {
            [] => Ok(()),
            _ => layer(epilogue, &mut RowsMut::dense(output, channels)),
        };
        let Some(stored) = call.optional(self.residual).map(|residual| residual.shape()) else {
            return call.fill_floats(0, None, |output| write(epilogue, output));
        };
        let (values, mut read) = (call.floats(self.residual)?, stored.to_vec());
        let start = self.start.unwrap_or(0);
        if self.start.is_some() {
            let Some(last) = read.last_mut().filter(|last| start + channels <= **last) else {
                bail!("{} has no channels {:?}", call.describe(self.residual), start..start + channels);
            };
            *last = channels;
        }
        if read == shape {
            let residual = Some(rows_of(&values, stored, start..start + channels));
            return call.fill_floats(0, None, |output| write(Epilogue { residual, ..epilogue }, output));
        }
        ensure!(!self.joins, "maps of {shape:?} and {read:?} differ in size, and cannot be joined");
        let [Some(own), Some(read), Some(stored)] =
            [shape, &read, stored].map(|shape| with_four_axes(shape, 1))
        else {
            bail!("{} must have the shape {shape:?}", call.describe(self.residual));
        };
        let whole = broadcast_shape(own, read)?;
        call.fill_floats(0, None, |output| {
            if output.is_empty() {
                return Ok(());
            }
            let [early, late] =
                if adds_last { [activation, Activation::NONE] } else { [Activation::NONE, activation] };
            let mut sums = cpu.scratch(shape)?;
            write(Epilogue { activation: early, ..epilogue }, &mut sums)?;
            let operands = vec![
                Operand::broadcast(&sums[..], own),
                Operand::broadcast(&values[start..], stored).within(read),
            ];
            Combination { shape: whole, operands, multiplies: false, activation: late }.compute(cpu, output)
        })
    }
}
