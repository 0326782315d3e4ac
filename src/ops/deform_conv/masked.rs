//! mmcv's masked convolution: a plain one where a mask is positive, and 0 elsewhere.
//!
//! The CPU multiplies only the chosen pixels. A GPU would have to wait to learn their number, so it runs the
//! deformable kernel with no offsets, and then clears the rest.

use super::cuda::{self, Field, OrderedWeight};
use super::layout::Layout;
use super::{Filter, Geometry, OPS};
use crate::cpu::epilogue::Activation;
use crate::cpu::lists::ScratchList;
use crate::cpu::matmul::{Left, Packed, Packing, Precision, multiply};
use crate::cpu::rows::{Rows, RowsMut};
use crate::cpu::{Cpu, Scratch, SharedSlice};
use crate::cuda::{Floats, Gpu, Grid, twin};
use crate::ops::limits::SAMPLES;
use crate::ops::standalone::Case;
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
        Ok(Box::new(MaskedConv { padding, ordered: None }))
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

/// The chosen pixels that are multiplied at once.
const TILE: usize = 64;
type Row = [f32; TILE];

/// One image's tensors.
struct Image<'a> {
    geometry: &'a Geometry,
    input: &'a [f32],
    weight: &'a [f32],
    bias: Option<&'a [f32]>,
}

impl Image<'_> {
    fn convolve(&self, cpu: &Cpu, mask: &[f32], output: &mut [f32]) -> Result<()> {
        let (area, mut chosen) = (mask.len(), ScratchList::new(cpu, &[mask.len()])?);
        chosen.extend((0..area).filter(|&pixel| mask[pixel] > 0.0));
        if chosen.is_empty() {
            output.fill(0.0);
        }
        let (chosen, output) = (&*chosen, SharedSlice::new(output));
        cpu.for_each(chosen.len().div_ceil(TILE), |tile| {
            let pixels = &chosen[tile * TILE..chosen.len().min((tile + 1) * TILE)];
            let (filter, panel) = (self.geometry.filter, self.panel(cpu, pixels)?);
            let packing = Packing::new(cpu.level, Precision::Exact, [panel.len(), pixels.len()]);
            let mut words = cpu.scratch(&[packing.words()])?;
            packing.pack(
                cpu.level,
                Rows::dense(panel.as_flattened(), TILE).columns(0..pixels.len()),
                &mut words,
            );
            // With the weight on the left, the sums come out a channel at a time.
            let mut sums = cpu.scratch::<Row>(&[filter.output_channels])?;
            let (weight, mut product) =
                (Rows::dense(self.weight, panel.len()), RowsMut::dense(sums.as_flattened_mut(), TILE));
            multiply(
                cpu,
                Left::Stored(weight),
                Packed { packing, words: &words },
                &mut product.columns(0..pixels.len()),
            )?;
            // A tile also clears what lies between it and the next.
            let start = if tile == 0 { 0 } else { pixels[0] };
            let end = chosen.get((tile + 1) * TILE).copied().unwrap_or(area);
            for (channel, sums) in sums.iter().enumerate() {
                // SAFETY: the tiles' stretches do not overlap.
                let stretch = unsafe { output.part(channel * area + start..channel * area + end) };
                let bias = self.bias.map_or(0.0, |bias| bias[channel]);
                stretch.fill(0.0);
                pixels.iter().zip(sums).for_each(|(pixel, sum)| stretch[pixel - start] = sum + bias);
            }
            Ok(())
        })
    }

    /// What each tap of each channel reads, for up to a tile of pixels.
    fn panel<'c>(&self, cpu: &Cpu<'c>, pixels: &[usize]) -> Result<Scratch<'c, Row>> {
        let Geometry { input: [height, width], axes: [down, across], filter, .. } = *self.geometry;
        let mut sources = cpu.scratch::<[u32; TILE]>(&[filter.taps()])?;
        for (tap, sources) in sources.iter_mut().enumerate() {
            sources.fill(u32::MAX);
            for (source, pixel) in sources.iter_mut().zip(pixels) {
                let y = (pixel / width + tap / filter.kernel[1]).wrapping_sub(down.padding);
                let x = (pixel % width + tap % filter.kernel[1]).wrapping_sub(across.padding);
                if y < height && x < width {
                    *source = (y * width + x) as u32;
                }
            }
        }
        let mut panel = cpu.scratch::<Row>(&[filter.channels, filter.taps()])?;
        for (rows, plane) in panel.chunks_mut(filter.taps()).zip(self.input.chunks(height * width)) {
            for (row, sources) in rows.iter_mut().zip(&*sources) {
                for (value, &source) in row.iter_mut().zip(sources) {
                    *value = plane.get(source as usize).copied().unwrap_or(0.0);
                }
            }
        }
        Ok(panel)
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
        if let Device::Cuda { gpu, main } = constants.device {
            // SAFETY: the filter has the weight's sizes.
            self.ordered = Some(unsafe { OrderedWeight::new(gpu, filter, weight.gpu_floats()?, main) }?);
        }
        Ok(())
    }

    fn run_cpu(&self, call: &Call<Cpu>) -> Result<()> {
        let (cpu, geometry @ Geometry { filter, .. }) = (&call.device, self.geometry(call)?);
        let (input, mask, weight) = (call.floats(INPUT)?, call.floats(MASK)?, call.floats(WEIGHT)?);
        let bias = call.optional(BIAS).map(|_| call.floats(BIAS)).transpose()?;
        let area = (geometry.input[0] * geometry.input[1]).max(1);
        call.fill_floats(0, None, |output| {
            let images = input.chunks(filter.channels * area).zip(mask.chunks(area));
            images.zip(output.chunks_mut(filter.output_channels * area)).try_for_each(
                |((input, mask), output)| {
                    Image { geometry: &geometry, input, weight: &weight, bias: bias.as_deref() }
                        .convolve(cpu, mask, output)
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
