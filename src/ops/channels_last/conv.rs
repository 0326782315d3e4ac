//! Convolution with bias, residual and activation. cuDNN does all of it in one launch where it can.

use super::combine::{broadcast_dims, broadcast_shape};
use super::{Combination, INPUT, Operand, declare, dims_of, fill, offset, sizes, strides, with_maps};
use crate::cpu::Cpu;
use crate::cpu::epilogue::Activation;
use crate::cuda::{Convolution, ConvolutionTensors, Gpu};
use crate::ops::standalone::Case;
use crate::ops::window::{Axis, activation};
use crate::ops::{Attributes, Call, Declaration, Dim, Op, Port, Shapes};
use crate::tensor::HostTensor;
use crate::{Result, bail, ensure};

/// The weight's channels come last too, and `pads` are those at both ends.
pub const CONV: Declaration = declare(
    "ChannelsLastConv",
    &[Port::main("input"), Port::main("weight"), Port::main("bias"), Port::main("residual").optional()],
    Conv::build,
    |rng| {
        // cuDNN has other kernels for a bias alone.
        let is_bare = rng.get_seed() == 1;
        let case = with_maps(Case::default().ints("pads", &[1, 1]), &[&[2, 5, 7, 8]], rng);
        let case = with_maps(case.input(HostTensor::random(&[8, 3, 3, 8], -0.2..0.2, rng)), &[&[8]], rng);
        if is_bare { case } else { with_maps(case.float("low", 0.0), &[&[2, 5, 7, 8]], rng) }
    },
);

const WEIGHT: usize = 1;
const BIAS: usize = 2;
const RESIDUAL: usize = 3;
const RELU: Activation = Activation { low: 0.0, ..Activation::NONE };

struct Conv {
    axes: [Axis; 2],
    groups: usize,
    activation: Activation,
}

/// A call's shapes, checked against each other.
struct Geometry {
    input: [usize; 4],
    weight: [usize; 4],
    sums: [usize; 4],
    residual: Option<[usize; 4]>,
    /// Larger than the sums only if the residual broadcasts them.
    output: [usize; 4],
}

impl Conv {
    fn build(attributes: &Attributes) -> Result<Box<dyn Op>> {
        let [strides, pads, dilations] = [("strides", 1), ("pads", 0), ("dilations", 1)]
            .map(|(name, least)| sizes::<2>(attributes, name, least));
        let (strides, pads, dilations) = (strides?, pads?, dilations?);
        Ok(Box::new(Self {
            axes: [0, 1].map(|axis| Axis::even(strides[axis], pads[axis], dilations[axis])),
            groups: attributes.size("group", 1, Some(1))?,
            activation: activation(attributes)?,
        }))
    }

    fn geometry<Device>(&self, call: &Call<Device>) -> Result<Geometry> {
        let (input, weight): ([usize; 4], [usize; 4]) = (call.dims(INPUT)?, call.dims(WEIGHT)?);
        ensure!(
            !weight.contains(&0) && weight[0] % self.groups == 0,
            "{} is not valid",
            call.describe(WEIGHT)
        );
        let channels = weight[3] * self.groups;
        ensure!(input[3] == channels, "the input has {} channels, but the weight takes {channels}", input[3]);
        call.expect_shape(BIAS, &[weight[0]], WEIGHT)?;
        let [Some(height), Some(width)] =
            [1, 2].map(|at| self.axes[at - 1].output_size(input[at], weight[at]))
        else {
            bail!(
                "the input's {:?} pixels are fewer than the kernel's {:?} reach",
                &input[1..3],
                &weight[1..3]
            );
        };
        let sums = [input[0], height, width, weight[0]];
        let residual = call.optional(RESIDUAL).map(|_| call.dims(RESIDUAL)).transpose()?;
        Ok(Geometry {
            input,
            weight,
            sums,
            residual,
            output: broadcast_shape(sums, residual.unwrap_or(sums))?,
        })
    }

    /// What is left to do after the sums. `terms` are the inputs that are yet to be added.
    fn finish<Values>(
        &self,
        geometry: &Geometry,
        sums: Option<Values>,
        terms: &[usize],
        read: impl Fn(usize) -> Result<Values>,
    ) -> Result<Combination<Values>> {
        let mut operands = Vec::from_iter(sums.map(|sums| Operand::broadcast(sums, geometry.sums)));
        for (input, shape) in [(BIAS, Some([1, 1, 1, geometry.sums[3]])), (RESIDUAL, geometry.residual)] {
            if let Some(shape) = shape.filter(|_| terms.contains(&input)) {
                operands.push(Operand::broadcast(read(input)?, shape));
            }
        }
        Ok(Combination { shape: geometry.output, operands, multiplies: false, activation: self.activation })
    }

    fn sum(
        &self,
        geometry: &Geometry,
        input: &[f32],
        weight: &[f32],
        [image, row, column, output]: [usize; 4],
    ) -> f32 {
        let [outputs, height, width, channels] = geometry.weight;
        let first_channel = output / (outputs / self.groups) * channels;
        let source = |axis: usize, place: usize, tap: usize| {
            let Axis { stride, padding, dilation, .. } = self.axes[axis];
            (place * stride + tap * dilation).checked_sub(padding).filter(|&at| at < geometry.input[axis + 1])
        };
        let of_tap = |tap: usize| {
            let place = [image, source(0, row, tap / width)?, source(1, column, tap % width)?, first_channel];
            let pixel = &input[offset(place, strides(geometry.input))..][..channels];
            let factors = &weight[(output * height * width + tap) * channels..];
            Some(pixel.iter().zip(factors).map(|(value, factor)| value * factor).sum::<f32>())
        };
        (0..height * width).filter_map(of_tap).sum()
    }
}

impl Op for Conv {
    fn output_shapes(&self, inputs: &Shapes) -> Vec<Option<Vec<Dim>>> {
        let (input, weight) = (dims_of(inputs, INPUT), dims_of(inputs, WEIGHT));
        let side = |at: usize| input[at].map(|size| self.axes[at - 1].output_size(size, weight[at].size()?));
        let sums = [input[0], side(1), side(2), weight[0]];
        let has_residual = inputs.0.len() > RESIDUAL;
        vec![Some(if has_residual { broadcast_dims(sums, dims_of(inputs, RESIDUAL)) } else { sums }.into())]
    }

    fn run_cpu(&self, call: &Call<Cpu>) -> Result<()> {
        let geometry = self.geometry(call)?;
        let [input, weight, bias] = [call.floats(INPUT)?, call.floats(WEIGHT)?, call.floats(BIAS)?];
        let residual = geometry.residual.map(|_| call.floats(RESIDUAL)).transpose()?;
        call.fill_floats(0, None, |output| {
            let mut sums = call.device.scratch(&if output.is_empty() { [0; 4] } else { geometry.sums })?;
            fill(&mut sums, geometry.sums, |place| self.sum(&geometry, &input, &weight, place))?;
            let read = |term| Ok(residual.as_deref().filter(|_| term == RESIDUAL).unwrap_or(&bias));
            self.finish(&geometry, Some(&sums[..]), &[BIAS, RESIDUAL], read)?.compute(output)
        })
    }

    fn run_cuda(&self, call: &Call<Gpu>) -> Result<()> {
        let (geometry, gpu) = (self.geometry(call)?, &call.device);
        let output = call.output_floats(0, None)?;
        if geometry.output.contains(&0) {
            return Ok(());
        }
        let finish = |sums, terms| {
            // SAFETY: `geometry` checked every shape.
            unsafe { self.finish(&geometry, sums, terms, |input| call.floats(input))?.queue(gpu, output) }
        };
        if geometry.input.contains(&0) {
            return finish(None, &[BIAS, RESIDUAL]);
        }
        let is_grown = geometry.output != geometry.sums;
        let sums = if is_grown { gpu.float_workspace(output.dtype(), &geometry.sums)? } else { output };
        let broadcasts = geometry.residual.is_some_and(|shape| shape != geometry.sums);
        let rectifies = !broadcasts && self.activation == RELU;
        let convolution = Convolution {
            input: geometry.input,
            weight: geometry.weight,
            output: geometry.sums,
            stride: self.axes.map(|axis| axis.stride),
            padding: self.axes.map(|axis| axis.padding),
            dilation: self.axes.map(|axis| axis.dilation),
            rectifies,
        };
        let tensors = ConvolutionTensors {
            input: call.floats(INPUT)?,
            weight: call.floats(WEIGHT)?,
            bias: call.floats(BIAS)?,
            residual: geometry.residual.filter(|_| !broadcasts).map(|_| call.floats(RESIDUAL)).transpose()?,
            output: sums,
        };
        // SAFETY: `geometry` checked every shape.
        match unsafe { gpu.convolve(&convolution, &tensors) }? {
            false => finish(Some(sums), &[BIAS, RESIDUAL]),
            true if broadcasts => finish(Some(sums), &[RESIDUAL]),
            true if rectifies || self.activation == Activation::NONE => Ok(()),
            true => finish(Some(sums), &[]),
        }
    }
}
