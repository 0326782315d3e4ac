//! MaxPool, AveragePool and GlobalAveragePool.

use std::ops::Range;

use super::{
    INPUT, ONE_INPUT, Output, declare, dims_of, fill, is_wide, offset, sizes, strides, vector_len, with_maps,
};
use crate::cpu::Cpu;
use crate::cuda::{Floats, Gpu, Grid, twin};
use crate::ops::standalone::Case;
use crate::ops::window::Axis;
use crate::ops::{Attributes, Call, Declaration, Dim, Op, Shapes};
use crate::tensor::DType;
use crate::{Result, bail, ensure};

/// It takes ONNX's attributes, and `averages`.
pub const POOL: Declaration = declare("ChannelsLastPool", ONE_INPUT, Pool::build, |rng| {
    let case = Case::default().ints("kernel_shape", &[3, 3]).ints("strides", &[2, 2]).ints("pads", &[1; 4]);
    with_maps(case, &[&[2, 5, 7, 8]], rng)
});

pub const MEAN: Declaration = declare(
    "ChannelsLastMean",
    ONE_INPUT,
    |_| Ok(Box::new(Mean)),
    |rng| with_maps(Case::default(), &[&[2, 23, 29, 8]], rng),
);

struct Pool {
    kernel: [usize; 2],
    axes: [Axis; 2],
    averages: bool,
    counts_padding: bool,
}

twin! {
    "channels_last.cu": Window;
    struct Window {
        input: i32,
        kernel: i32,
        stride: i32,
        padding: i32,
    }
}

twin! {
    "channels_last.cu": Pool;
    struct PoolParameters {
        output: Output,
        input: Floats,
        y: Window,
        x: Window,
        averages: bool,
        counts_padding: bool,
    }
}

impl Pool {
    fn build(attributes: &Attributes) -> Result<Box<dyn Op>> {
        let (kernel, strides) =
            (sizes::<2>(attributes, "kernel_shape", 1)?, sizes::<2>(attributes, "strides", 1)?);
        let pads = sizes::<4>(attributes, "pads", 0)?;
        ensure!(
            (0..4).all(|side| pads[side] < kernel[side % 2]),
            "the padding must be smaller than the kernel"
        );
        let axis =
            |i: usize| Axis { stride: strides[i], padding: pads[i], end_padding: pads[i + 2], dilation: 1 };
        Ok(Box::new(Self {
            kernel,
            axes: [0, 1].map(axis),
            averages: attributes.flag("averages", false)?,
            counts_padding: attributes.flag("count_include_pad", false)?,
        }))
    }

    /// The input's and the output's.
    fn shapes<Device>(&self, call: &Call<Device>) -> Result<[[usize; 4]; 2]> {
        let input: [usize; 4] = call.dims(INPUT)?;
        let side = |at: usize| {
            self.axes[at].output_size(input[at + 1], self.kernel[at]).filter(|_| input[at + 1] > 0)
        };
        let [Some(height), Some(width)] = [0, 1].map(side) else {
            bail!("the input's {:?} pixels are fewer than the window's {:?}", &input[1..3], self.kernel);
        };
        Ok([input, [input[0], height, width, input[3]]])
    }
}

/// One channel's values in a window of one image.
fn window<'a>(
    values: &'a [f32],
    shape: [usize; 4],
    [image, _, _, channel]: [usize; 4],
    [rows, columns]: [Range<usize>; 2],
) -> impl Iterator<Item = f32> + Clone + 'a {
    let of_row = move |row| columns.clone().map(move |column| [image, row, column, channel]);
    rows.flat_map(of_row).map(move |place| values[offset(place, strides(shape))])
}

impl Op for Pool {
    fn output_shapes(&self, inputs: &Shapes) -> Vec<Option<Vec<Dim>>> {
        let dims = dims_of(inputs, INPUT);
        let side = |at: usize| dims[at + 1].map(|size| self.axes[at].output_size(size, self.kernel[at]));
        vec![Some(vec![dims[0], side(0), side(1), dims[3]])]
    }

    fn run_cpu(&self, call: &Call<Cpu>) -> Result<()> {
        let ([input, shape], values) = (self.shapes(call)?, call.floats(INPUT)?);
        let pooled = |place: [usize; 4]| {
            let ranges = [0, 1].map(|at| {
                let (start, padding) = (place[at + 1] * self.axes[at].stride, self.axes[at].padding);
                start.saturating_sub(padding)..(start + self.kernel[at] - padding).min(input[at + 1])
            });
            let values = window(&values, input, place, ranges);
            let count =
                if self.counts_padding { self.kernel[0] * self.kernel[1] } else { values.clone().count() };
            if self.averages {
                values.sum::<f32>() / count as f32
            } else {
                values.fold(f32::NEG_INFINITY, f32::max)
            }
        };
        call.fill_floats(0, None, |output| fill(output, shape, pooled))
    }

    fn run_cuda(&self, call: &Call<Gpu>) -> Result<()> {
        let ([sizes, shape], input) = (self.shapes(call)?, call.floats(INPUT)?);
        let output = Output::new(call.output_floats(0, None)?, shape, is_wide(input, shape[3]));
        let window = |at: usize| Window {
            input: sizes[at + 1] as i32,
            kernel: self.kernel[at] as i32,
            stride: self.axes[at].stride as i32,
            padding: self.axes[at].padding as i32,
        };
        let parameters = PoolParameters {
            output,
            input,
            y: window(0),
            x: window(1),
            averages: self.averages,
            counts_padding: self.counts_padding,
        };
        // SAFETY: the kernel cuts each window to the input.
        unsafe { call.device.launch("channels_last_pool", output.grid(), &parameters) }
    }
}

struct Mean;

twin! {
    "channels_last.cu": SumPixels;
    struct SumPixels {
        input: Floats,
        output: Floats,
        pixels: i32,
        channels: i32,
        runs: i32,
        run_pixels: i32,
        lanes: i32,
        scale: f32,
        is_wide: bool,
    }
}

/// A block sums this many pixels, unless that would leave more sums than the second step takes in one block.
const RUN_PIXELS: usize = 256;
const MOST_RUNS: usize = 256;
/// Of the vectors of channels that a block takes.
const MOST_LANES: usize = 16;

/// Turns `[images, pixels, channels]` into `[images, runs, channels]`, times `scale`.
unsafe fn sum_pixels(
    gpu: &Gpu,
    [input, output]: [Floats; 2],
    shape: [usize; 3],
    runs: usize,
    scale: f32,
) -> Result<()> {
    let [images, pixels, channels] = shape;
    let is_wide = is_wide(input, channels);
    let vectors = if is_wide { channels / vector_len(input) } else { channels };
    let lanes = vectors.next_power_of_two().min(MOST_LANES);
    let blocks = images * runs * vectors.div_ceil(lanes);
    let [pixels, channels, runs, run_pixels, lanes] =
        [pixels, channels, runs, pixels.div_ceil(runs), lanes].map(|size| size as i32);
    let parameters = SumPixels { input, output, pixels, channels, runs, run_pixels, lanes, scale, is_wide };
    // SAFETY: the caller's tensors have those shapes.
    unsafe { gpu.launch("channels_last_sum_pixels", Grid::blocks(blocks), &parameters) }
}

impl Op for Mean {
    fn output_shapes(&self, inputs: &Shapes) -> Vec<Option<Vec<Dim>>> {
        vec![Some(vec![inputs.dim(INPUT, 0), Dim::Fixed(1), Dim::Fixed(1), inputs.dim(INPUT, 3)])]
    }

    fn run_cpu(&self, call: &Call<Cpu>) -> Result<()> {
        let (input @ [images, height, width, channels], values) = (call.dims(INPUT)?, call.floats(INPUT)?);
        let mean = |place| {
            window(&values, input, place, [0..height, 0..width]).sum::<f32>() / (height * width) as f32
        };
        call.fill_floats(0, None, |output| fill(output, [images, 1, 1, channels], mean))
    }

    fn run_cuda(&self, call: &Call<Gpu>) -> Result<()> {
        let ([images, height, width, channels], gpu) = (call.dims(INPUT)?, &call.device);
        let (pixels, mut input, output) = (height * width, call.floats(INPUT)?, call.output_floats(0, None)?);
        let (mut shape, runs) = ([images, pixels, channels], pixels.div_ceil(RUN_PIXELS).min(MOST_RUNS));
        // SAFETY: each step's output has the shape that it writes.
        unsafe {
            if runs > 1 {
                let sums = gpu.float_workspace(DType::F32, &[images, runs, channels])?;
                sum_pixels(gpu, [input, sums], shape, runs, 1.0)?;
                (input, shape[1]) = (sums, runs);
            }
            sum_pixels(gpu, [input, output], shape, 1, 1.0 / pixels as f32)
        }
    }
}
