//! Samples the input, with its channels last, into columns, a chunk at a time, and has cuBLAS multiply each chunk
//! by the weight. kernels/deform_conv.cu has the columns' layout.

use std::ops::Range;

use super::layout::Layout;
use super::{Filter, Geometry};
use crate::cpu::epilogue::Activation;
use crate::cuda::{BLOCK, Buffer, Floats, Gemm, Gpu, Grid, Matrix, Transpose, View, twin};
use crate::ops::MAX_ELEMENTS;
use crate::ops::channels_last::{Combination, Operand};
use crate::tensor::DType;
use crate::{Result, ensure};

/// Tensor cores want rows that start on 16 bytes, which is this many halves.
const ALIGNMENT: usize = 8;
/// A chunk's size in L2 caches, which grow with the GPU. Filling the GPU matters more than staying in its cache.
const CHUNK_CACHES: usize = 16;
/// Unless a single pixel needs more.
const MOST_CHUNK_BYTES: usize = 128 << 20;
/// Enough to spread the cost of locating a block's points, and few enough to leave many blocks.
const LOADS_PER_THREAD: usize = 4;

/// An absent mask or bias is null.
pub struct Operands {
    pub input: Floats,
    pub offset: Field,
    pub mask: Field,
    pub has_logits: bool,
    pub weight: Floats,
    pub weight_layout: Layout,
    pub bias: Floats,
    pub activation: Activation,
    pub output: Floats,
    /// Of the input and the output.
    pub layout: Layout,
}

twin! {
    "deform_conv.cu": Field;
    /// A map of offsets or of masks, and its strides.
    #[derive(Clone, Copy, Default)]
    pub struct Field {
        values: Floats,
        image: i32,
        channel: i32,
        pixel: i32,
    }
}

impl Field {
    pub fn new(values: Floats, stored: [usize; 4], layout: Layout) -> Self {
        let [_, channels, height, width] = layout.logical(stored).map(|size| size as i32);
        let (channel, pixel) = if layout == Layout::Planes { (height * width, 1) } else { (1, channels) };
        Self { values, image: channels * height * width, channel, pixel }
    }

    /// The first of `values`, everywhere.
    pub fn uniform(values: Floats) -> Self {
        Self { values, ..Self::default() }
    }

    pub fn skip(self, images: usize, channels: usize) -> Self {
        Self {
            values: self.values.skip(images * self.image as usize + channels * self.channel as usize),
            ..self
        }
    }
}

twin! {
    "deform_conv.cu": Axis;
    struct Axis {
        input: i32,
        output: i32,
        kernel: i32,
        stride: i32,
        padding: i32,
        dilation: i32,
    }
}

twin! {
    "deform_conv.cu": Sample;
    struct Sample {
        input: Floats,
        columns: Floats,
        offset: Field,
        mask: Field,
        y: Axis,
        x: Axis,
        channels: i32,
        groups: i32,
        deform_groups: i32,
        slice_channels: i32,
        images: i32,
        first_pixel: i32,
        pixels: i32,
        points_per_block: i32,
        has_logits: bool,
    }
}

/// Whole images, or a part of one.
struct Chunk {
    images: Range<usize>,
    pixels: Range<usize>,
}

struct Convolution<'a> {
    gpu: &'a Gpu<'a>,
    geometry: &'a Geometry,
    operands: &'a Operands,
    /// The length of a column, and of a row of the weight.
    depth: usize,
    /// With its channels last.
    weight: Floats,
    columns: Floats,
    /// The output, unless it is f16 and would be rounded again after the bias.
    sums: Floats,
}

/// A constant weight with its channels last, in the type that the node computes in.
pub struct OrderedWeight {
    filter: Filter,
    dtype: DType,
    buffer: Buffer,
}

impl OrderedWeight {
    /// # Safety
    /// `weight` has the filter's sizes.
    pub unsafe fn new(gpu: &Gpu, filter: Filter, weight: Floats, dtype: DType) -> Result<Self> {
        let shape = filter.weight_shape();
        let buffer = gpu.buffer(shape.iter().product::<usize>() * dtype.size())?;
        // SAFETY: both have that shape.
        unsafe { put_channels_last(gpu, weight, Floats::new(dtype, buffer.address())?, shape) }?;
        gpu.wait().map(|()| Self { filter, dtype, buffer })
    }

    fn values(&self, filter: Filter, dtype: DType) -> Result<Floats> {
        ensure!(self.filter == filter && self.dtype == dtype, "the weight must be a constant");
        Floats::new(dtype, self.buffer.address())
    }
}

impl Filter {
    fn weight_shape(&self) -> [usize; 3] {
        [self.output_channels, self.channels / self.groups, self.taps()]
    }
}

/// `kept` is for a weight that is a constant.
///
/// # Safety
/// The operands have the shapes that `geometry` gives them.
pub unsafe fn convolve(
    gpu: &Gpu,
    geometry: &Geometry,
    operands: &Operands,
    kept: Option<&OrderedWeight>,
) -> Result<()> {
    let Geometry { images, filter, .. } = *geometry;
    if images == 0 {
        return Ok(());
    }
    let (dtype, element_size) = (operands.input.dtype(), operands.input.element_size());
    let (input_pixels, pixels) = (area(geometry.input), area(geometry.output));
    let depth = filter.channels / filter.groups * filter.taps();
    ensure!(
        filter.groups * depth <= MAX_ELEMENTS,
        "each output pixel takes more than the limit of {MAX_ELEMENTS} samples"
    );

    let chunk_bytes = (CHUNK_CACHES * gpu.cache_bytes()).min(MOST_CHUNK_BYTES);
    let most_pixels = (chunk_bytes / (filter.groups * depth * element_size)).max(1);
    let chunk_images = images.div_ceil(images.div_ceil((most_pixels / pixels).max(1)));
    let chunk_pixels = pixels
        .div_ceil(pixels.div_ceil(most_pixels))
        .next_multiple_of(ALIGNMENT)
        .min(most_pixels)
        .min(pixels);
    let columns = gpu.float_workspace(dtype, &[chunk_images, chunk_pixels, filter.groups, depth])?;
    let image_len = input_pixels * filter.channels;
    let copy =
        (operands.layout == Layout::Planes).then(|| gpu.float_workspace(dtype, &[chunk_images, image_len]));
    let copy = copy.transpose()?;

    // SAFETY: every chunk lies inside the operands, and fits the workspace.
    unsafe {
        let shape = filter.weight_shape();
        let order = |to| put_channels_last(gpu, operands.weight, to, shape);
        let weight = match kept {
            _ if operands.weight_layout == Layout::ChannelsLast => operands.weight,
            Some(kept) => kept.values(filter, dtype)?,
            None => gpu.float_workspace(dtype, &shape).and_then(|to| order(to).map(|()| to))?,
        };
        let sums = match dtype == DType::F16 && !operands.bias.address().is_null() {
            true => gpu.float_workspace(DType::F32, &[images, filter.output_channels, pixels])?,
            false => operands.output,
        };
        let convolution = Convolution { gpu, geometry, operands, depth, weight, columns, sums };
        for images in cut(images, chunk_images) {
            let given = operands.input.skip(images.start * image_len);
            if let Some(copy) = copy {
                put_channels_last(gpu, given, copy, [images.len(), filter.channels, input_pixels])?;
            }
            for pixels in cut(pixels, chunk_pixels) {
                let chunk = Chunk { images: images.clone(), pixels };
                convolution.sample(copy.unwrap_or(given), &chunk)?;
                convolution.multiply(&chunk)?;
            }
        }
        convolution.finish()
    }
}

unsafe fn put_channels_last(
    gpu: &Gpu,
    from: Floats,
    to: Floats,
    [count, channels, pixels]: [usize; 3],
) -> Result<()> {
    let (rows, columns) = (channels as i32, pixels as i32);
    // SAFETY: the caller's tensors have that shape.
    unsafe { gpu.transpose(count, &Transpose { from, to, rows, columns }) }
}

impl Convolution<'_> {
    /// `input` starts at the chunk's first image, and has its channels last.
    unsafe fn sample(&self, input: Floats, chunk: &Chunk) -> Result<()> {
        let Geometry { output, axes, filter, .. } = *self.geometry;
        let Filter { channels, groups, deform_groups, .. } = filter;
        let slice_channels = gcd(channels / groups, channels / deform_groups);
        let wide = 16 / self.columns.element_size();
        let (kernel, loads) = match slice_channels % wide {
            0 => ("deform_conv_sample_wide", slice_channels / wide),
            _ => ("deform_conv_sample", slice_channels),
        };
        let points = chunk.images.len() * chunk.pixels.len() * filter.taps() * (channels / slice_channels);
        let points_per_block = (BLOCK * LOADS_PER_THREAD / loads).clamp(1, BLOCK);
        let Operands { offset, mask, has_logits, .. } = *self.operands;
        let axis = |i: usize| Axis {
            input: self.geometry.input[i] as i32,
            output: output[i] as i32,
            kernel: filter.kernel[i] as i32,
            stride: axes[i].stride as i32,
            padding: axes[i].padding as i32,
            dilation: axes[i].dilation as i32,
        };
        let sample = Sample {
            input,
            columns: self.columns,
            offset: offset.skip(chunk.images.start, 0),
            mask: mask.skip(chunk.images.start, 0),
            y: axis(0),
            x: axis(1),
            channels: channels as i32,
            groups: groups as i32,
            deform_groups: deform_groups as i32,
            slice_channels: slice_channels as i32,
            images: chunk.images.len() as i32,
            first_pixel: chunk.pixels.start as i32,
            pixels: chunk.pixels.len() as i32,
            points_per_block: points_per_block as i32,
            has_logits,
        };
        // SAFETY: the caller's chunk fits, and the sampler stays inside the image whatever the offsets are.
        unsafe { self.gpu.launch(kernel, Grid::blocks(points.div_ceil(points_per_block)), &sample) }
    }

    unsafe fn multiply(&self, chunk: &Chunk) -> Result<()> {
        let (Filter { groups, output_channels, .. }, depth) = (self.geometry.filter, self.depth);
        let (rows, plane) = (output_channels / groups, area(self.geometry.output));
        let output = self.sums.skip(chunk.images.start * output_channels * plane);
        if self.operands.layout == Layout::ChannelsLast {
            let gemm = Gemm {
                batch: groups,
                rows: chunk.images.len() * chunk.pixels.len(),
                columns: rows,
                depth,
                scale: 1.0,
                left: Matrix::new(self.columns, groups * depth, depth),
                right: Matrix::new(self.weight, depth, rows * depth).transposed(),
                product: Matrix::new(
                    output.skip(chunk.pixels.start * output_channels),
                    output_channels,
                    rows,
                ),
            };
            // SAFETY: the caller's chunk lies inside the output.
            return unsafe { self.gpu.gemm(&gemm) };
        }
        // Each has a count, and its strides in the weight, the columns and the output.
        let by_group = (groups, [rows * depth, depth, rows * plane]);
        let by_image =
            (chunk.images.len(), [0, chunk.pixels.len() * groups * depth, output_channels * plane]);
        // cuBLAS batches over one of the two, and the shorter is a loop.
        let [(calls, steps), (batch, strides)] =
            if by_group.0 < by_image.0 { [by_group, by_image] } else { [by_image, by_group] };
        (0..calls).try_for_each(|call| {
            let gemm = Gemm {
                batch,
                rows,
                columns: chunk.pixels.len(),
                depth,
                scale: 1.0,
                left: Matrix::new(self.weight.skip(call * steps[0]), depth, strides[0]),
                right: Matrix::new(self.columns.skip(call * steps[1]), groups * depth, strides[1])
                    .transposed(),
                product: Matrix::new(output.skip(chunk.pixels.start + call * steps[2]), plane, strides[2]),
            };
            // SAFETY: the caller's chunk lies inside the output.
            unsafe { self.gpu.gemm(&gemm) }
        })
    }

    /// Adds the bias and applies the activation.
    unsafe fn finish(&self) -> Result<()> {
        let Operands { output, bias, activation, layout, .. } = *self.operands;
        let (Geometry { images, filter, .. }, pixels) = (*self.geometry, area(self.geometry.output));
        let shape = layout.stored([images, filter.output_channels, 1, pixels]);
        let mut operands = vec![Operand::broadcast(self.sums, shape)];
        if !bias.address().is_null() {
            operands.push(Operand::broadcast(bias, layout.stored([1, filter.output_channels, 1, 1])));
        } else if activation == Activation::NONE {
            return Ok(());
        }
        // SAFETY: the caller's output and bias have those shapes.
        unsafe { Combination { shape, operands, multiplies: false, activation }.queue(self.gpu, output) }
    }
}

fn area([height, width]: [usize; 2]) -> usize {
    height * width
}

fn cut(total: usize, size: usize) -> impl Iterator<Item = Range<usize>> {
    (0..total).step_by(size).map(move |start| start..total.min(start + size))
}

fn gcd(a: usize, b: usize) -> usize {
    if b == 0 { a } else { gcd(b, a % b) }
}
