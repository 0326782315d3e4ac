//! Samples a channels-last copy of the input into columns, a chunk at a time, and has cuBLAS multiply each
//! chunk by the weight while it is still in L2. kernels/deform_conv.cu has the columns' layout.

use std::ops::Range;

use super::{Filter, Geometry};
use crate::cuda::{BLOCK, Floats, Gemm, Gpu, Grid, Matrix, Transpose, View};
use crate::ops::MAX_ELEMENTS;
use crate::{Result, ensure};

/// Tensor cores want rows that start on 16 bytes, which is this many halves.
const ALIGNMENT: usize = 8;
/// A product with fewer columns leaves most of a GPU idle, which costs more than missing the cache.
const LEAST_CHUNK_PIXELS: usize = 512;
/// Unless a single pixel needs more.
const MOST_CHUNK_BYTES: usize = 64 << 20;
/// Enough to spread the cost of locating a block's points, and few enough to leave many blocks.
const LOADS_PER_THREAD: usize = 4;

/// An absent mask or bias is null.
pub struct Operands {
    pub input: Floats,
    pub offset: Floats,
    pub mask: Floats,
    pub weight: Floats,
    pub bias: Floats,
    pub output: Floats,
}

#[repr(C)]
struct Axis {
    input: i32,
    output: i32,
    kernel: i32,
    stride: i32,
    padding: i32,
    dilation: i32,
}

#[repr(C)]
struct Sample {
    input: Floats,
    offset: Floats,
    mask: Floats,
    columns: Floats,
    axes: [Axis; 2],
    channels: i32,
    groups: i32,
    deform_groups: i32,
    slice_channels: i32,
    depth: i32,
    images: i32,
    first_pixel: i32,
    pixels: i32,
    points_per_block: i32,
}

#[repr(C)]
struct Tails {
    matrix: Floats,
    leading: Floats,
    constant: f32,
    rows: i32,
    start: i32,
    depth: i32,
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
    weight: Floats,
    channels_last: Floats,
    columns: Floats,
}

/// # Safety
/// The operands have the shapes that `geometry` gives them.
pub unsafe fn convolve(gpu: &Gpu, geometry: &Geometry, operands: &Operands) -> Result<()> {
    let Geometry { images, filter, .. } = *geometry;
    if images == 0 {
        return Ok(());
    }
    let (dtype, element_size) = (operands.input.dtype(), operands.input.element_size());
    let (input_pixels, pixels) = (area(geometry.input), area(geometry.output));
    let samples = filter.channels / filter.groups * filter.taps();
    let depth = (samples + usize::from(!operands.bias.address().is_null())).next_multiple_of(ALIGNMENT);
    ensure!(
        filter.groups * depth <= MAX_ELEMENTS,
        "each output pixel takes more than the limit of {MAX_ELEMENTS} samples"
    );

    let pixel_bytes = filter.groups * depth * element_size;
    // The other half of the cache is for the input and the weight.
    let cached = gpu.cache_bytes() / 2 / pixel_bytes;
    let room = cached.max(LEAST_CHUNK_PIXELS).min(MOST_CHUNK_BYTES / pixel_bytes).max(1);
    let chunk_images = (room / pixels).clamp(1, images);
    let chunk_pixels =
        pixels.div_ceil(pixels.div_ceil(room)).next_multiple_of(ALIGNMENT).min(room).min(pixels);

    let convolution = Convolution {
        gpu,
        geometry,
        operands,
        depth,
        weight: gpu.float_workspace(dtype, &[filter.output_channels, depth])?,
        channels_last: gpu.float_workspace(dtype, &[chunk_images, input_pixels, filter.channels])?,
        columns: gpu.float_workspace(dtype, &[chunk_images, chunk_pixels, filter.groups, depth])?,
    };
    // SAFETY: every chunk lies inside the operands, and fits the workspace.
    unsafe {
        convolution.prepare(samples, chunk_images * chunk_pixels * filter.groups)?;
        for images in cut(images, chunk_images) {
            convolution.put_channels_last(&images)?;
            for pixels in cut(pixels, chunk_pixels) {
                let chunk = Chunk { images: images.clone(), pixels };
                convolution.sample(&chunk)?;
                convolution.multiply(&chunk)?;
            }
        }
    }
    Ok(())
}

impl Convolution<'_> {
    /// Orders the weight like the columns, and fills what follows the samples in both.
    unsafe fn prepare(&self, samples: usize, columns: usize) -> Result<()> {
        let (filter, depth) = (self.geometry.filter, self.depth as i32);
        let reorder = Transpose {
            from: self.operands.weight,
            to: self.weight,
            rows: (filter.channels / filter.groups) as i32,
            columns: filter.taps() as i32,
            to_stride: depth,
        };
        // SAFETY: the workspace has `depth` values for each output channel, and for each column.
        unsafe {
            self.gpu.transpose(filter.output_channels, &reorder)?;
            if samples == self.depth {
                return Ok(());
            }
            for (matrix, rows, leading, constant) in [
                (self.weight, filter.output_channels, self.operands.bias, 0.0),
                (self.columns, columns, Floats::default(), 1.0),
            ] {
                let tails =
                    Tails { matrix, leading, constant, rows: rows as i32, start: samples as i32, depth };
                self.gpu.launch("deform_conv_tails", Grid::over(rows), &tails)?;
            }
        }
        Ok(())
    }

    unsafe fn put_channels_last(&self, images: &Range<usize>) -> Result<()> {
        let (channels, pixels) = (self.geometry.filter.channels, area(self.geometry.input));
        let transpose = Transpose {
            from: self.operands.input.skip(images.start * channels * pixels),
            to: self.channels_last,
            rows: channels as i32,
            columns: pixels as i32,
            to_stride: (channels * pixels) as i32,
        };
        // SAFETY: the caller's images fit the workspace.
        unsafe { self.gpu.transpose(images.len(), &transpose) }
    }

    unsafe fn sample(&self, chunk: &Chunk) -> Result<()> {
        let Geometry { input, output, axes, filter, .. } = *self.geometry;
        let Filter { channels, groups, deform_groups, .. } = filter;
        let slice_channels = gcd(channels / groups, channels / deform_groups);
        let wide = 16 / self.columns.element_size();
        let (kernel, loads) = match slice_channels % wide {
            0 => ("deform_conv_sample_wide", slice_channels / wide),
            _ => ("deform_conv_sample", slice_channels),
        };
        let points = chunk.images.len() * chunk.pixels.len() * filter.taps() * (channels / slice_channels);
        let points_per_block = (BLOCK * LOADS_PER_THREAD / loads).clamp(1, BLOCK);
        let skipped = chunk.images.start * deform_groups * filter.taps() * area(output);
        let Operands { offset, mask, .. } = *self.operands;
        let sample = Sample {
            input: self.channels_last,
            offset: offset.skip(2 * skipped),
            mask: if mask.address().is_null() { mask } else { mask.skip(skipped) },
            columns: self.columns,
            axes: [0, 1].map(|i| Axis {
                input: input[i] as i32,
                output: output[i] as i32,
                kernel: filter.kernel[i] as i32,
                stride: axes[i].stride as i32,
                padding: axes[i].padding as i32,
                dilation: axes[i].dilation as i32,
            }),
            channels: channels as i32,
            groups: groups as i32,
            deform_groups: deform_groups as i32,
            slice_channels: slice_channels as i32,
            depth: self.depth as i32,
            images: chunk.images.len() as i32,
            first_pixel: chunk.pixels.start as i32,
            pixels: chunk.pixels.len() as i32,
            points_per_block: points_per_block as i32,
        };
        // SAFETY: the caller's chunk fits, and the sampler stays inside the image whatever the offsets are.
        unsafe { self.gpu.launch(kernel, Grid::blocks(points.div_ceil(points_per_block)), &sample) }
    }

    unsafe fn multiply(&self, chunk: &Chunk) -> Result<()> {
        let (Filter { groups, output_channels, .. }, depth) = (self.geometry.filter, self.depth);
        let (rows, plane) = (output_channels / groups, area(self.geometry.output));
        let output =
            self.operands.output.skip(chunk.images.start * output_channels * plane + chunk.pixels.start);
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
                product: Matrix::new(output.skip(call * steps[2]), plane, strides[2]),
            };
            // SAFETY: the caller's chunk lies inside the output.
            unsafe { self.gpu.gemm(&gemm) }
        })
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
