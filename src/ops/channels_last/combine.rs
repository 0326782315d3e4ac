//! Element-wise work in one launch: up to three operands, each read through strides of its own, and an activation.

use super::{
    INPUT, ONE_INPUT, Output, declare, dims_of, fill, is_wide, offset, strides, vector_len, with_maps,
};
use crate::cpu::Cpu;
use crate::cpu::epilogue::Activation;
use crate::cuda::{Floats, Gpu, twin};
use crate::ops::standalone::Case;
use crate::ops::window::activation;
use crate::ops::{Call, Declaration, Dim, Op, Port, Shapes};
use crate::{Result, ensure};

/// `activation(first + second + third)`, or `first * second + third` inside, with broadcasting. Any layout will do.
pub const COMBINE: Declaration = declare(
    "CombineMaps",
    &[Port::main("first"), Port::main("second"), Port::main("third").optional()],
    |attributes| {
        let (multiplies, activation) = (attributes.flag("multiplies", false)?, activation(attributes)?);
        Ok(Box::new(Combine::Arithmetic { multiplies, activation }))
    },
    |rng| {
        let case = Case::default().int("multiplies", 1).float("slope", 0.1);
        with_maps(case, &[&[2, 3, 5, 8], &[2, 3, 5, 1], &[1, 1, 1, 8]], rng)
    },
);

/// Puts a picture's few channels last, and adds channels of zeros until tensor cores can read them.
pub const PAD: Declaration = declare(
    "PadChannelsLast",
    ONE_INPUT,
    |attributes| {
        let channels = attributes.size("channels", 1, None)?;
        Ok(Box::new(Combine::Pad { channels, padded: attributes.size("padded", channels, None)? }))
    },
    |rng| with_maps(Case::default().int("channels", 3).int("padded", 8), &[&[2, 3, 5, 7]], rng),
);

/// Makes the four quarters of each pixel's channels a square of four pixels.
pub const SPREAD: Declaration = declare(
    "ChannelsLastSpread",
    ONE_INPUT,
    |_| Ok(Box::new(Combine::Spread)),
    |rng| with_maps(Case::default(), &[&[2, 3, 5, 16]], rng),
);

/// How one tensor is read for each place of the output.
#[derive(Clone, Copy)]
pub struct Operand<Values> {
    values: Values,
    strides: [usize; 4],
    /// Later ones read as 0.
    channels: usize,
}

impl<Values> Operand<Values> {
    pub fn broadcast(values: Values, shape: [usize; 4]) -> Self {
        let dense = strides(shape);
        let strides = [0, 1, 2, 3].map(|axis| if shape[axis] == 1 { 0 } else { dense[axis] });
        Self { values, strides, channels: i32::MAX as usize }
    }
}

pub struct Combination<Values> {
    pub shape: [usize; 4],
    pub operands: Vec<Operand<Values>>,
    /// The first two.
    pub multiplies: bool,
    pub activation: Activation,
}

twin! {
    "channels_last.cu": Operand;
    #[derive(Default)]
    struct DeviceOperand {
        values: Floats,
        strides: [i32; 4],
        channels: i32,
        is_wide: bool,
    }
}

twin! {
    "channels_last.cu": Combine;
    struct Parameters {
        output: Output,
        operands: [DeviceOperand; 3],
        slope: f32,
        low: f32,
        high: f32,
        multiplies: bool,
    }
}

impl Combination<Floats> {
    /// # Safety
    /// The operands and the output hold what their strides and the shape reach.
    /// An operand may be the output itself, if it has that shape.
    pub unsafe fn queue(&self, gpu: &Gpu, output: Floats) -> Result<()> {
        let operand = |&Operand { values, strides, channels }: &Operand<Floats>| {
            let is_aligned = strides[..3].iter().all(|stride| stride.is_multiple_of(vector_len(output)));
            let is_wide = is_aligned && strides[3] == 1 && channels >= self.shape[3] && is_wide(values, 0);
            DeviceOperand {
                values,
                strides: strides.map(|stride| stride as i32),
                channels: channels as i32,
                is_wide,
            }
        };
        let Activation { slope, low, high } = self.activation;
        let parameters = Parameters {
            output: Output::new(output, self.shape, true),
            operands: [0, 1, 2].map(|index| self.operands.get(index).map(operand).unwrap_or_default()),
            slope,
            low,
            high,
            multiplies: self.multiplies,
        };
        // SAFETY: as the caller promises.
        unsafe { gpu.launch("channels_last_combine", parameters.output.grid(), &parameters) }
    }
}

impl<Values: std::ops::Deref<Target = [f32]>> Combination<Values> {
    pub(super) fn compute(&self, output: &mut [f32]) -> Result<()> {
        fill(output, self.shape, |place| {
            let [first, second, third] = [0, 1, 2].map(|index| match self.operands.get(index) {
                Some(operand) if place[3] < operand.channels => {
                    operand.values[offset(place, operand.strides)]
                }
                _ => 0.0,
            });
            self.activation.apply(if self.multiplies { first * second } else { first + second } + third)
        })
    }
}

/// The shape that broadcasting gives, as far as it is known. It checks nothing.
pub fn broadcast_dims(first: [Dim; 4], second: [Dim; 4]) -> [Dim; 4] {
    [0, 1, 2, 3].map(|axis| first[axis].broadcast(second[axis]))
}

pub fn broadcast_shape(first: [usize; 4], second: [usize; 4]) -> Result<[usize; 4]> {
    let fits = first.iter().zip(second).all(|(&own, other)| own == other || own == 1 || other == 1);
    ensure!(fits, "maps of the shapes {first:?} and {second:?} cannot be broadcast together");
    Ok([0, 1, 2, 3].map(|axis| if first[axis] == 1 { second[axis] } else { first[axis] }))
}

enum Combine {
    Arithmetic { multiplies: bool, activation: Activation },
    Pad { channels: usize, padded: usize },
    Spread,
}

impl Combine {
    fn plan<Device, Values>(
        &self,
        call: &Call<Device>,
        read: impl Fn(usize) -> Result<Values>,
    ) -> Result<Combination<Values>> {
        let mut shape = call.dims(INPUT)?;
        let copy = |shape, strides, channels| {
            let operands = vec![Operand { values: read(INPUT)?, strides, channels }];
            Ok(Combination { shape, operands, multiplies: false, activation: Activation::NONE })
        };
        match *self {
            Self::Arithmetic { multiplies, activation } => {
                let mut operands = Vec::new();
                for input in 0..if call.optional(2).is_some() { 3 } else { 2 } {
                    shape = broadcast_shape(shape, call.dims(input)?)?;
                    operands.push(Operand::broadcast(read(input)?, call.dims(input)?));
                }
                Ok(Combination { shape, operands, multiplies, activation })
            }
            Self::Pad { channels, padded } => {
                let ([images, own, height, width], [image, plane, row, _]) = (shape, strides(shape));
                ensure!(own == channels, "{} must have {channels} channels", call.describe(INPUT));
                copy([images, height, width, padded], [image, row, 1, plane], channels)
            }
            Self::Spread => {
                let [images, height, width, channels] = shape;
                ensure!(channels % 4 == 0, "the channels of {} must divide by 4", call.describe(INPUT));
                // Two neighbours in a row of the output lie together in the input too.
                let pair = channels / 2;
                copy([images * height, 2, width, pair], [width * channels, pair, channels, 1], pair)
            }
        }
    }
}

impl Op for Combine {
    fn output_shapes(&self, inputs: &Shapes) -> Vec<Option<Vec<Dim>>> {
        let dims = dims_of(inputs, INPUT);
        let doubled = |dim: Dim| dim.times(Dim::Fixed(2));
        vec![Some(Vec::from(match *self {
            Self::Arithmetic { .. } => {
                (1..inputs.0.len()).map(|at| dims_of(inputs, at)).fold(dims, broadcast_dims)
            }
            Self::Pad { padded, .. } => [dims[0], dims[2], dims[3], Dim::Fixed(padded)],
            Self::Spread => [dims[0], doubled(dims[1]), doubled(dims[2]), dims[3].map(|size| Some(size / 4))],
        }))]
    }

    fn run_cpu(&self, call: &Call<Cpu>) -> Result<()> {
        let combination = self.plan(call, |input| call.floats(input))?;
        call.fill_floats(0, None, |output| combination.compute(output))
    }

    fn run_cuda(&self, call: &Call<Gpu>) -> Result<()> {
        let combination = self.plan(call, |input| call.floats(input))?;
        // SAFETY: `plan` took the strides from the inputs' shapes.
        unsafe { combination.queue(&call.device, call.output_floats(0, None)?) }
    }
}
