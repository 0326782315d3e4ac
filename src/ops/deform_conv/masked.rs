//! mmcv's masked convolution: a plain one where a mask is positive, and 0 elsewhere.
//!
//! The CPU multiplies only the chosen pixels, if they are few. A GPU would have to wait to learn their number, so
//! it runs the deformable kernel with no offsets, and then clears the rest.

use super::cuda::{self, Field, OrderedWeight};
use super::layout::Layout;
use super::{Filter, Geometry, OPS};
use crate::cpu::Cpu;
use crate::cpu::epilogue::{Activation, Epilogue};
use crate::cpu::floats::Floats as HostFloats;
use crate::cpu::lists::ScratchList;
use crate::cpu::matmul::Precision;
use crate::cpu::rows::{Rows, RowsMut};
use crate::cpu::transpose::transpose_each;
use crate::cuda::{Floats, Gpu, Grid, twin};
use crate::ops::channels_last::convolution::{self, Source};
use crate::ops::limits::SAMPLES;
use crate::ops::standalone::Case;
use crate::ops::weight::{Pack, Weight};
use crate::ops::window::Axis;
use crate::ops::{Attributes, Call, Constants, Declaration, Device, Dim, Op, Port, Shapes};
use crate::tensor::HostTensor;
use crate::{Result, bail, ensure};

pub const MASKED_CONV: Declaration = Declaration {
    inputs: &[Port::main("input"), Port::any("mask"), Port::any("weight"), Port::any("bias").optional()],
    outputs: OPS[0].outputs,
    cuda_example: Some(|rng| {
        let shapes: [&[usize]; 4] = [&[2, 8, 5, 7], &[2, 5, 7], &[6, 8, 3, 3], &[6]];
        let case = Case::default().int("padding", 1);
        shapes.iter().fold(case, |case, shape| case.input(HostTensor::random(shape, -1.0..1.0, rng)))
    }),
    ..Declaration::new("MMCVMaskedConv2d", |attributes| {
        let MaskedConvParameters { padding } = MaskedConvParameters::parse(attributes)?;
        Ok(Box::new(MaskedConv { padding, weight: Weight::plain(WEIGHT), ordered: None }))
    })
};

const INPUT: usize = 0;
const MASK: usize = 1;
const WEIGHT: usize = 2;
const BIAS: usize = 3;

#[derive(Clone, Copy, Debug)]
pub struct MaskedConvParameters {
    /// (height, width), at both ends.
    pub padding: [usize; 2],
}

impl MaskedConvParameters {
    pub fn parse(attributes: &Attributes) -> Result<Self> {
        let stride = attributes.pair("stride", 1, Some([1; 2]))?;
        ensure!(stride == [1; 2], "attribute 'stride' must be 1, not {stride:?}");
        Ok(Self { padding: attributes.pair("padding", 0, Some([0; 2]))? })
    }
}

struct MaskedConv {
    padding: [usize; 2],
    weight: Weight,
    /// Present on a GPU, when the weight is a constant.
    ordered: Option<OrderedWeight>,
}

twin! {
    "deform_conv.cu": Masking;
    struct Masking {
        mask: Floats,
        output: Floats,
        count: i32,
        channels: i32,
        pixels: i32,
    }
}

impl MaskedConv {
    fn filter(&self, weight: &[usize]) -> Result<Filter> {
        let &[output_channels @ (1..), channels @ (1..), height, width] = weight else {
            bail!("weight {weight:?} must have 4 axes, none of them empty");
        };
        let kernel = [height, width];
        ensure!(
            kernel == self.padding.map(|padding| 2 * padding + 1),
            "weight {weight:?} and a padding of {:?} would give an output of another size than the mask",
            self.padding
        );
        Ok(Filter { channels, output_channels, kernel, groups: 1, deform_groups: 1 })
    }

    fn geometry<Device>(&self, call: &Call<Device>) -> Result<Geometry> {
        let filter = self.filter(call.input(WEIGHT)?.shape())?;
        let [images, _, height, width] = call.dims(INPUT)?;
        call.expect_shape(INPUT, &[images, filter.channels, height, width], WEIGHT)?;
        call.expect_shape(MASK, &[images, height, width], INPUT)?;
        if call.optional(BIAS).is_some() {
            call.expect_shape(BIAS, &[filter.output_channels], WEIGHT)?;
        }
        call.limit(SAMPLES).check(&[images, filter.channels, filter.taps(), height, width])?;
        let axes = self.padding.map(|padding| Axis::even(1, padding, 1));
        Ok(Geometry { images, input: [height, width], output: [height, width], axes, filter })
    }
}

/// The convolution of every pixel, for a weight in ONNX's order.
struct Plain(convolution::Filter);

impl Plain {
    fn of(Filter { channels: inputs, output_channels: outputs, kernel, .. }: Filter) -> Self {
        let axes = kernel.map(|side| Axis::even(1, side / 2, 1));
        Self(convolution::Filter { groups: 1, inputs, outputs, kernel, axes, precision: Precision::Exact })
    }

    /// One image, whose tensors are planes of this `size`.
    fn convolve(
        &self,
        cpu: &Cpu,
        size: [usize; 2],
        [input, mask, weight]: [&[f32]; 3],
        epilogue: Epilogue,
        output: &mut [f32],
    ) -> Result<()> {
        let (filter @ convolution::Filter { inputs, outputs, .. }, area) = (self.0, mask.len());
        let mut chosen = ScratchList::new(cpu, &[area])?;
        chosen.extend((0..area).filter(|&pixel| mask[pixel] > 0.0));
        if chosen.is_empty() {
            output.fill(0.0);
            return Ok(());
        }
        let pixels =
            Layout::Planes.with_channels_last(cpu, HostFloats::Borrowed(input), [1, inputs, 1, area])?;
        let layer = (Source { parts: &[Rows::dense(&pixels, inputs)], images: 1, size }, weight);
        // Winograd's way would spread a NaN to pixels that do not read it.
        let is_finite = || input.iter().fold(true, |all, value| all & value.is_finite());
        let takes_all = filter.is_quicker_whole(cpu.level, layer.0, chosen.len()) && is_finite();
        let mut sums = cpu.scratch(&[if takes_all { area } else { chosen.len() }, outputs])?;
        let rows = &mut RowsMut::dense(&mut sums, outputs);
        if takes_all {
            filter.convolve(cpu, layer, size, epilogue, rows)?;
            (0..area)
                .filter(|&pixel| mask[pixel] <= 0.0 || mask[pixel].is_nan())
                .for_each(|pixel| rows.row(pixel).fill(0.0));
            return transpose_each(cpu, &sums, [area, outputs], output);
        }
        filter.convolve_some(cpu, layer, (size, &chosen), epilogue, rows)?;
        let (mut planes, chosen) = (cpu.scratch(&[outputs, chosen.len()])?, &*chosen);
        transpose_each(cpu, &sums, [chosen.len(), outputs], &mut planes)?;
        RowsMut::dense(output, area).for_each_band(cpu, 1, |channels, mut band| {
            for (index, channel) in channels.enumerate() {
                let plane = band.row(index);
                plane.fill(0.0);
                chosen
                    .iter()
                    .zip(&planes[channel * chosen.len()..])
                    .for_each(|(&pixel, &sum)| plane[pixel] = sum);
            }
            Ok(())
        })
    }
}

impl Pack for Plain {
    fn packed_len(&self, cpu: &Cpu) -> usize {
        self.0.packed_len(cpu)
    }

    fn pack(&self, cpu: &Cpu, weight: &[f32], packed: &mut [f32]) -> Result<()> {
        let convolution::Filter { inputs, outputs, kernel: [height, width], .. } = self.0;
        let (weight, shape) = (HostFloats::Borrowed(weight), [outputs, inputs, height, width]);
        self.0.pack(cpu, &Layout::Planes.with_channels_last(cpu, weight, shape)?, packed)
    }
}

impl Op for MaskedConv {
    fn output_shapes(&self, inputs: &Shapes) -> Vec<Option<Vec<Dim>>> {
        vec![Some(vec![
            inputs.dim(INPUT, 0),
            inputs.dim(WEIGHT, 0),
            inputs.dim(INPUT, 2),
            inputs.dim(INPUT, 3),
        ])]
    }

    fn batched_inputs(&self, _: &Shapes) -> &'static [usize] {
        &[INPUT, MASK]
    }

    fn prepare(&mut self, constants: &mut Constants) -> Result<()> {
        let Some(weight) = constants.get(WEIGHT) else { return Ok(()) };
        let filter = self.filter(weight.shape())?;
        self.weight = self.weight.prepared(constants, |_| Ok(Plain::of(filter)))?;
        if let Device::Cuda { gpu, main } = constants.device {
            // SAFETY: the filter has the weight's sizes.
            self.ordered = Some(unsafe { OrderedWeight::new(gpu, filter, weight.gpu_floats()?, main) }?);
        }
        Ok(())
    }

    fn run_cpu(&self, call: &Call<Cpu>) -> Result<()> {
        let (cpu, geometry @ Geometry { filter, .. }) = (&call.device, self.geometry(call)?);
        let (plain, input, mask) = (Plain::of(filter), call.floats(INPUT)?, call.floats(MASK)?);
        let weight = self.weight.packed(call, &plain)?;
        let bias = call.optional(BIAS).map(|_| call.floats(BIAS)).transpose()?;
        let epilogue = Epilogue { bias: bias.as_deref(), ..Epilogue::NONE };
        let area = (geometry.input[0] * geometry.input[1]).max(1);
        call.fill_floats(0, None, |output| {
            let images = input.chunks(filter.channels * area).zip(mask.chunks(area));
            images.zip(output.chunks_mut(filter.output_channels * area)).try_for_each(
                |((input, mask), output)| {
                    plain.convolve(cpu, geometry.input, [input, mask, &weight], epilogue, output)
                },
            )
        })
    }

    fn run_cuda(&self, call: &Call<Gpu>) -> Result<()> {
        let (gpu, geometry) = (&call.device, self.geometry(call)?);
        let (channels, pixels) = (geometry.filter.output_channels, geometry.input[0] * geometry.input[1]);
        let count = geometry.images * channels * pixels;
        let (mask, output) = (call.floats(MASK)?, call.output_floats(0, None)?);
        let zero = gpu.workspace::<f32>(&[1])?;
        let operands = cuda::Operands {
            input: call.floats(INPUT)?,
            offset: Field::uniform(zero.into()),
            mask: Field::default(),
            has_logits: false,
            weight: call.floats(WEIGHT)?,
            weight_layout: Layout::Planes,
            bias: call.optional(BIAS).map_or(Ok(Floats::default()), |_| call.floats(BIAS))?,
            activation: Activation::NONE,
            output,
            layout: Layout::Planes,
        };
        if count == 0 {
            return Ok(());
        }
        let masking =
            Masking { mask, output, count: count as i32, channels: channels as i32, pixels: pixels as i32 };
        // SAFETY: `geometry` checked every shape.
        unsafe {
            gpu.fill(zero, 1, 0)?;
            cuda::convolve(gpu, &geometry, &operands, self.ordered.as_ref())?;
            gpu.launch("deform_conv_clear_masked", Grid::over(count), &masking)
        }
    }
}
