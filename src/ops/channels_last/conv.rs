//! Convolution with bias, residual and activation. On a GPU, cuDNN does all of it in one launch where it can.

use super::combine::broadcast_shape;
use super::convolution::{Filter, Source};
use super::finish::{BIAS, Finish};
use super::join::Maps;
use super::{Combination, INPUT, MOST_PARTS, Operand, declare, dims_of, sizes, with_maps};
use crate::cpu::Cpu;
use crate::cpu::epilogue::Activation;
use crate::cpu::matmul::Precision;
use crate::cuda::{Convolution, ConvolutionTensors, Gpu};
use crate::ops::slices::Slices;
use crate::ops::standalone::Case;
use crate::ops::weight::{Weight, precision};
use crate::ops::window::{Axis, CpuOnly};
use crate::ops::{Attributes, Call, Constants, Declaration, Dim, Op, Port, Shapes};
use crate::tensor::HostTensor;
use crate::{Result, bail, ensure};

/// After the bias come the maps that `slices` names beyond the first, and then the residual.
const INPUTS: [Port; RESIDUAL + MOST_PARTS] = {
    let mut inputs = [Port::main("map or residual").optional(); _];
    (inputs[INPUT], inputs[WEIGHT], inputs[BIAS]) =
        (Port::main("input"), Port::main("weight"), Port::main("bias"));
    inputs
};

/// The weight's channels come last too. `pads` are ONNX's four, or two for both ends.
///
/// With `spread`, it is a transposed convolution whose kernel and strides are that block of pixels. Its
/// weight is then pointwise, with rows in the order of the block's lines, its columns and the channels.
pub const CONV: Declaration = declare("ChannelsLastConv", &INPUTS, Conv::build, |rng| {
    // cuDNN has other kernels for a bias alone.
    let is_bare = rng.get_seed() == 1;
    let case = with_maps(Case::default().ints("pads", &[1, 1]), &[&[2, 5, 7, 8]], rng);
    let case = with_maps(case.input(HostTensor::random(&[8, 3, 3, 8], -0.2..0.2, rng)), &[&[8]], rng);
    if is_bare { case } else { with_maps(case.float("low", 0.0), &[&[2, 5, 7, 8]], rng) }
});

const WEIGHT: usize = 1;
/// Where there is one map.
const RESIDUAL: usize = 3;
const RELU: Activation = Activation { low: 0.0, ..Activation::NONE };
const CPU_ONLY: &[&str] =
    &["activation", "adds_last", "joins", "precision", "residual_start", "slices", "spread", "weight_shape"];

struct Conv {
    settings: Settings,
    slices: Slices,
    weight: Weight,
    finish: Finish,
    cpu_only: CpuOnly,
}

#[derive(Clone, Copy)]
pub(super) struct Settings {
    axes: [Axis; 2],
    groups: usize,
    pub spread: [usize; 2],
    precision: Precision,
}

impl Settings {
    pub fn parse(attributes: &Attributes) -> Result<Self> {
        let pair = |name| sizes::<2>(attributes, name, 1);
        let (strides, dilations) = (pair("strides")?, pair("dilations")?);
        let pads = match attributes.sizes("pads", 0)?.as_deref() {
            Some(&[down, across]) => [down, across, down, across],
            _ => sizes::<4>(attributes, "pads", 0)?,
        };
        let axis =
            |i: usize| Axis { end_padding: pads[i + 2], ..Axis::even(strides[i], pads[i], dilations[i]) };
        let (groups, spread) = (attributes.size("group", 1, Some(1))?, pair("spread")?);
        Ok(Self { axes: [0, 1].map(axis), groups, spread, precision: precision(attributes)? })
    }

    pub fn filter(&self, weight: &[usize]) -> Result<Filter> {
        let Self { axes, groups, spread, precision } = *self;
        let &[outputs, height, width, inputs] = weight else { bail!("weight {weight:?} must have 4 axes") };
        ensure!(!weight.contains(&0) && outputs % groups == 0, "weight {weight:?} is not valid");
        let filter =
            Filter { groups, inputs, outputs: outputs / groups, kernel: [height, width], axes, precision };
        ensure!(
            spread == [1, 1]
                || groups == 1 && filter.is_pointwise() && outputs % (spread[0] * spread[1]) == 0,
            "weight {weight:?} cannot be spread over {spread:?} pixels"
        );
        Ok(filter)
    }

    /// As much of the sums' shape as the input's and the weight's tell.
    pub fn dims(&self, input: [Dim; 4], weight: impl Fn(usize) -> Dim) -> [Dim; 4] {
        let Self { axes, spread, .. } = *self;
        let side = |at: usize| {
            input[at + 1]
                .map(|size| axes[at].output_size(size, weight(at + 1).size()?)?.checked_mul(spread[at]))
        };
        [input[0], side(0), side(1), weight(0).map(|rows| Some(rows / (spread[0] * spread[1])))]
    }

    /// The shape of the sums for an input of this shape.
    pub fn sums(&self, filter: &Filter, input: [usize; 4]) -> Result<[usize; 4]> {
        let (channels, kernel, [down, across]) = (filter.inputs * filter.groups, filter.kernel, self.spread);
        ensure!(input[3] == channels, "the input has {} channels, but the weight takes {channels}", input[3]);
        let [Some(height), Some(width)] =
            [0, 1].map(|at| self.axes[at].output_size(input[at + 1], kernel[at]))
        else {
            bail!("the input's {:?} pixels are fewer than the kernel's {kernel:?} reach", &input[1..3]);
        };
        Ok([input[0], height * down, width * across, filter.outputs * filter.groups / (down * across)])
    }
}

/// The shapes of a call on a GPU, checked against each other.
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
        let slices = Slices::parse(attributes, MOST_PARTS)?;
        Ok(Box::new(Self {
            settings: Settings::parse(attributes)?,
            weight: Weight::parse(attributes, WEIGHT)?,
            finish: Finish::parse(attributes, RESIDUAL + slices.count().saturating_sub(1))?,
            slices,
            cpu_only: CpuOnly::among(attributes, CPU_ONLY),
        }))
    }

    fn geometry(&self, call: &Call<Gpu>) -> Result<Geometry> {
        self.cpu_only.refuse()?;
        let is_even = self.settings.axes.iter().all(|axis| axis.padding == axis.end_padding);
        ensure!(is_even, "attribute 'pads' may differ between the ends only for the CPU");
        let (input, weight): ([usize; 4], [usize; 4]) = (call.dims(INPUT)?, call.dims(WEIGHT)?);
        let sums = self.settings.sums(&self.settings.filter(&weight)?, input)?;
        call.expect_shape(BIAS, &[weight[0]], WEIGHT)?;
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
        Ok(Combination {
            shape: geometry.output,
            operands,
            multiplies: false,
            activation: self.finish.activation,
        })
    }
}

impl Op for Conv {
    fn output_shapes(&self, inputs: &Shapes) -> Vec<Option<Vec<Dim>>> {
        let sums = self.settings.dims(dims_of(inputs, INPUT), |axis| self.weight.dim(inputs, axis));
        vec![self.finish.output_dims(inputs, sums.into())]
    }

    fn prepare(&mut self, constants: &mut Constants) -> Result<()> {
        self.weight = self.weight.prepared(constants, |shape| self.settings.filter(shape))?;
        Ok(())
    }

    fn run_cpu(&self, call: &Call<Cpu>) -> Result<()> {
        let (cpu, filter) = (&call.device, self.settings.filter(self.weight.shape(call)?)?);
        let maps =
            Maps::new(call, std::iter::once(INPUT).chain(RESIDUAL..self.finish.residual), &self.slices)?;
        let sums = self.settings.sums(&filter, maps.shape)?;
        let weight = self.weight.packed(call, &filter)?;
        maps.read(call, |source: Source| {
            self.finish.run(call, &sums, |epilogue, output| match self.settings.spread {
                [1, 1] => filter.convolve(cpu, (source, &weight), [sums[1], sums[2]], epilogue, output),
                block => filter.spread(cpu, (source, &weight), block, epilogue, output),
            })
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
        let rectifies = !broadcasts && self.finish.activation == RELU;
        let convolution = Convolution {
            input: geometry.input,
            weight: geometry.weight,
            output: geometry.sums,
            stride: self.settings.axes.map(|axis| axis.stride),
            padding: self.settings.axes.map(|axis| axis.padding),
            dilation: self.settings.axes.map(|axis| axis.dilation),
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
            true if rectifies || self.finish.activation == Activation::NONE => Ok(()),
            true => finish(Some(sums), &[]),
        }
    }
}
