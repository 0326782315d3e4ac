//! Element-wise work in one launch: up to three operands, each read through strides of its own, and an
//! activation.

use fearless_simd::dispatch;

use super::{
    INPUT, ONE_INPUT, Output, declare, dims_of, for_each_line, is_wide, offset, strides, vector_len,
    with_maps,
};
use crate::cpu::Cpu;
use crate::cpu::epilogue::Activation;
use crate::cpu::rows::{Rows, RowsMut};
use crate::cpu::transpose::transpose_block;
use crate::cuda::{Floats, Gpu, twin};
use crate::ops::standalone::Case;
use crate::ops::window::activation;
use crate::ops::{Call, Declaration, Dim, Op, Port, Shapes};
use crate::{Result, ensure};

/// `activation(first + second + third)`, or `first * second + third` inside, with broadcasting. Any layout
/// will do.
pub const COMBINE: Declaration = declare(
    "CombineMaps",
    &[Port::main("first"), Port::main("second").optional(), Port::main("third").optional()],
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

    /// The same, where only a part of this shape is read.
    pub fn within(self, shape: [usize; 4]) -> Self {
        Self {
            strides: [0, 1, 2, 3].map(|axis| if shape[axis] == 1 { 0 } else { self.strides[axis] }),
            ..self
        }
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
        let Activation { curve, slope, low, high } = self.activation;
        ensure!(curve.is_none(), "attribute 'activation' is only for the CPU");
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

impl<Values: std::ops::Deref<Target = [f32]> + Sync> Combination<Values> {
    pub(super) fn compute(&self, cpu: &Cpu, output: &mut [f32]) -> Result<()> {
        let [_, _, width, channels] = self.shape;
        for_each_line(cpu, (output, self.shape), 0, |[image, row], line, _| {
            for (index, operand) in self.operands.iter().enumerate() {
                let values = &operand.values[offset([image, row, 0, 0], operand.strides)..];
                let [_, _, step, channel_step] = operand.strides;
                if channel_step > 1 || operand.channels < channels {
                    // A picture's planes, which are the only operand.
                    line.fill(0.0);
                    let planes = Rows::new(values, [operand.channels, width], channel_step);
                    transpose_block(
                        cpu.level,
                        planes,
                        &mut RowsMut::new(line, [width, operand.channels], channels),
                    );
                    continue;
                }
                // Pixels that follow each other in the operand too are one run.
                let len = if step == channel_step * channels { line.len() } else { channels };
                let runs = Runs { values, step, len, repeats: channel_step == 0 };
                dispatch!(cpu.level, _ => match index {
                    0 => runs.merge(line, |_, value| value),
                    1 if self.multiplies => runs.merge(line, |first, second| first * second),
                    _ => runs.merge(line, |sum, term| sum + term),
                });
            }
            self.activation.apply_to(cpu.level, &mut RowsMut::dense(line, width * channels));
        })
    }
}

/// An operand's part of one line of the output.
struct Runs<'a> {
    values: &'a [f32],
    step: usize,
    len: usize,
    /// Whether each run is one value.
    repeats: bool,
}

impl Runs<'_> {
    #[inline(always)]
    fn merge(&self, line: &mut [f32], merge: impl Fn(f32, f32) -> f32) {
        for (index, run) in line.chunks_exact_mut(self.len).enumerate() {
            let values = &self.values[index * self.step..];
            if self.repeats {
                let value = values[0];
                run.iter_mut().for_each(|own| *own = merge(*own, value));
            } else {
                run.iter_mut().zip(&values[..self.len]).for_each(|(own, &value)| *own = merge(*own, value));
            }
        }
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
                let last = (0..3).rfind(|&input| call.optional(input).is_some()).unwrap_or(0);
                for input in 0..=last.max(multiplies.into()) {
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
        call.fill_floats(0, None, |output| combination.compute(&call.device, output))
    }

    fn run_cuda(&self, call: &Call<Gpu>) -> Result<()> {
        let combination = self.plan(call, |input| call.floats(input))?;
        // SAFETY: `plan` took the strides from the inputs' shapes.
        unsafe { combination.queue(&call.device, call.output_floats(0, None)?) }
    }
}
