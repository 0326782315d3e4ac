//! MaxPool, AveragePool and GlobalAveragePool.

use std::ops::Range;

use fearless_simd::dispatch;
use fearless_simd::prelude::*;

use super::{
    INPUT, ONE_INPUT, Output, declare, dims_of, for_each_line, is_wide, sizes, vector_len, with_maps,
};
use crate::cpu::Cpu;
use crate::cpu::rows::Rows;
use crate::cpu::simd::{covering, load, store};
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
    rounds_up: bool,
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
            rounds_up: attributes.flag("ceil_mode", false)?,
        }))
    }

    fn output_size(&self, at: usize, input: usize) -> Option<usize> {
        let axis = self.axes[at];
        let end_padding = axis.end_padding + if self.rounds_up { axis.stride - 1 } else { 0 };
        let size = Axis { end_padding, ..axis }.output_size(input, self.kernel[at])?;
        // No window starts past the input's end.
        Some(size.min((input + axis.padding).div_ceil(axis.stride)))
    }

    /// The part of a window that lies in the input, and what it counts for in an average.
    fn window(&self, at: usize, index: usize, input: usize) -> (Range<usize>, usize) {
        let Axis { stride, padding, end_padding, .. } = self.axes[at];
        let (start, end) = (index * stride, index * stride + self.kernel[at]);
        let inside = start.saturating_sub(padding)..(end - padding).min(input);
        let count =
            if self.counts_padding { end.min(padding + input + end_padding) - start } else { inside.len() };
        (inside, count)
    }

    #[inline(always)]
    fn reduce<S: Simd>(&self, simd: S, rows: Rows, divisor: usize, output: &mut [f32]) {
        match self.averages {
            true => reduce::<S, true>(simd, rows, 1.0 / divisor as f32, output),
            false => reduce::<S, false>(simd, rows, 1.0, output),
        }
    }

    /// The input's and the output's.
    fn shapes<Device>(&self, call: &Call<Device>) -> Result<[[usize; 4]; 2]> {
        let input: [usize; 4] = call.dims(INPUT)?;
        let side = |at: usize| self.output_size(at, input[at + 1]).filter(|_| input[at + 1] > 0);
        let [Some(height), Some(width)] = [0, 1].map(side) else {
            bail!("the input's {:?} pixels are fewer than the window's {:?}", &input[1..3], self.kernel);
        };
        Ok([input, [input[0], height, width, input[3]]])
    }
}

/// Each column's sum times `scale`, or its highest value that is not NaN.
#[inline(always)]
fn reduce<S: Simd, const SUMS: bool>(simd: S, rows: Rows, scale: f32, output: &mut [f32]) {
    let (count, start) = (rows.shape()[0], if SUMS { 0.0 } else { f32::NEG_INFINITY });
    if output.len() < S::f32s::LEN {
        for (column, output) in output.iter_mut().enumerate() {
            let values = (0..count).map(|row| rows.row(row)[column]);
            *output =
                values.fold(start, |own, value| if SUMS { own + value } else { own.max(value) }) * scale;
        }
        return;
    }
    for column in covering::<S>(output.len()) {
        let (rows, mut own) = (rows.columns(column..column + S::f32s::LEN), S::f32s::splat(simd, start));
        for row in 0..count {
            let value = load(simd, rows.row(row));
            own = if SUMS { own + value } else { value.simd_gt(own).select(value, own) };
        }
        store::<S>(if SUMS { own * scale } else { own }, &mut output[column..]);
    }
}

impl Op for Pool {
    fn output_shapes(&self, inputs: &Shapes) -> Vec<Option<Vec<Dim>>> {
        let dims = dims_of(inputs, INPUT);
        let side = |at: usize| dims[at + 1].map(|size| self.output_size(at, size));
        vec![Some(vec![dims[0], side(0), side(1), dims[3]])]
    }

    fn run_cpu(&self, call: &Call<Cpu>) -> Result<()> {
        let ([input, shape], values) = (self.shapes(call)?, call.floats(INPUT)?);
        let (cpu, [_, height, width, channels]) = (&call.device, input);
        let lines = Rows::dense(&values, width * channels);
        // Down the columns first, and then along the line that gives.
        let pool = |[image, row]: [usize; 2], line: &mut [f32], halfway: &mut [f32]| {
            let (rows, count) = self.window(0, row, height);
            dispatch!(cpu.level, simd => {
                self.reduce(simd, lines.rows(image * height..(image + 1) * height).rows(rows), 1, halfway);
                for (column, pixel) in line.chunks_exact_mut(channels).enumerate() {
                    let (columns, across) = self.window(1, column, width);
                    let halfway = Rows::new(halfway, [width, channels], channels);
                    self.reduce(simd, halfway.rows(columns), count * across, pixel);
                }
            });
        };
        call.fill_floats(0, None, |output| for_each_line(cpu, (output, shape), width * channels, pool))
    }

    fn run_cuda(&self, call: &Call<Gpu>) -> Result<()> {
        ensure!(!self.rounds_up, "attribute 'ceil_mode' is only for the CPU");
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

/// The CPU reads this many pixels side by side, and gives a task this many values.
const CPU_RUN_PIXELS: usize = 16;
const CPU_TASK_VALUES: usize = 1 << 14;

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
        let (cpu, [images, height, width, channels]) = (&call.device, call.dims(INPUT)?);
        let (values, pixels) = (call.floats(INPUT)?, height * width);
        let runs = pixels.div_ceil(CPU_RUN_PIXELS);
        // Turns each run of an image's rows into one.
        let sum = |values: &[f32], [rows, run_rows, runs]: [usize; 3], scale: f32, sums: &mut [f32]| {
            let task_runs = CPU_TASK_VALUES.div_ceil((run_rows * channels).max(1));
            cpu.for_each_chunk(sums, task_runs * channels, |task, sums| {
                for (run, sums) in (task * task_runs..).zip(sums.chunks_mut(channels)) {
                    let image =
                        Rows::dense(&values[run / runs * rows * channels..][..rows * channels], channels);
                    let own = image.rows(run % runs * run_rows..rows.min((run % runs + 1) * run_rows));
                    dispatch!(cpu.level, simd => reduce::<_, true>(simd, own, scale, sums));
                }
                Ok(())
            })
        };
        let mut sums = cpu.scratch(&[images, runs, channels])?;
        sum(&values, [pixels, CPU_RUN_PIXELS, runs], 1.0, &mut sums)?;
        call.fill_floats(0, None, |output| sum(&sums, [runs, runs, 1], 1.0 / pixels as f32, output))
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
