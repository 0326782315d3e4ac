//! Depthwise convolution with a small square kernel, which slides along each line.
//!
//! A column of the input is loaded once, and added to each of the sums that it falls in. One cache line of channels
//! goes through all the lines before the next does, so its weights and the lines above stay in the L1 cache.

use std::ops::Range;

use fearless_simd::prelude::*;
use fearless_simd::{Level, dispatch, f32x16};

use super::{Filter, Layer};
use crate::Result;
use crate::cpu::Cpu;
use crate::cpu::epilogue::{Activation, Epilogue};
use crate::cpu::math::clamp;
use crate::cpu::matmul::Ahead;
use crate::cpu::rows::{Rows, RowsMut};
use crate::cpu::simd::{MAX_LANES, unrolled};

type Channels = [f32; MAX_LANES];

/// Of the input, and of the output.
type Upcoming = [Option<Ahead>; 2];

/// A map of so many is in the L2 cache.
const CACHED_VALUES: usize = 1 << 17;
const ZEROS: &Channels = &[0.0; _];

pub fn suits(&Filter { groups, inputs, kernel, axes: [_, across], .. }: &Filter) -> bool {
    let is_known = matches!((kernel, across.stride), ([3, 3] | [5, 5], 1 | 2) | ([7, 7], 1));
    is_known && across.dilation == 1 && inputs == 1 && groups >= MAX_LANES
}

pub fn convolve(cpu: &Cpu, layer: &Layer, input: Rows, output: &mut RowsMut) -> Result<()> {
    let ([height, width], stride) = (layer.size, layer.filter.axes[0].stride);
    // The processor cannot foresee our order, so each band fetches the next one's input and output.
    let [all_input, all_output] = [input, output.view()].map(|all| (all.shape()[0], Ahead::of(all)));
    let upcoming = |(pixels, all): (usize, Ahead), first: usize| {
        (pixels * input.shape()[1] > CACHED_VALUES && first < pixels)
            .then(|| all.shares(first..pixels, pixels))
    };
    output.for_each_band(cpu, width, |pixels, mut output| {
        let ([lines, columns], next) = (layer.source.size, pixels.end / width);
        let line = next / height * lines + next % height * stride + layer.filter.kernel[0] / 2;
        let ahead = [upcoming(all_input, line * columns), upcoming(all_output, pixels.end)];
        write_band(cpu.level, layer, (input, ahead), pixels, &mut output);
        Ok(())
    })
}

/// `output` has these `pixels`, which are whole lines.
fn write_band(
    level: Level,
    layer: &Layer,
    (input, ahead): (Rows, Upcoming),
    pixels: Range<usize>,
    output: &mut RowsMut,
) {
    let (width, channels) = (layer.size[1], output.shape()[1]);
    assert!(input.shape()[1] == channels && output.shape()[0] == pixels.len());
    let whole = layer.epilogue.part(pixels.clone(), 0..channels);
    // The kernel has no register for a residual, which few networks have here.
    let epilogue = if whole.residual.is_some() { Epilogue::NONE } else { whole };
    let band = Band { layer, input, lines: pixels.start / width..pixels.end / width, epilogue, ahead };
    dispatch!(level, simd => match (layer.filter.kernel[0], layer.filter.axes[1].stride) {
        (3, 1) => band.write::<_, 3, 1, 3>(simd, output),
        (3, _) => band.write::<_, 3, 2, 2>(simd, output),
        (5, 1) => band.write::<_, 5, 1, 5>(simd, output),
        (5, _) => band.write::<_, 5, 2, 3>(simd, output),
        _ => band.write::<_, 7, 1, 7>(simd, output),
    });
    if whole.residual.is_some() { whole.finish(level, output) } else { whole.finish_rest(level, output) }
}

struct Band<'a> {
    layer: &'a Layer<'a>,
    input: Rows<'a>,
    /// Counted through all the images.
    lines: Range<usize>,
    epilogue: Epilogue<'a>,
    ahead: Upcoming,
}

/// What one cache line of channels is multiplied by, starts from, and is clamped to.
struct Terms<S: Simd, const SIDE: usize> {
    weights: [[f32x16<S>; SIDE]; SIDE],
    bias: f32x16<S>,
    bounds: [f32; 2],
}

/// A pixel's channels, and how far the next pixel's are. In the padding that is 0.
type Cursor = (*const f32, usize);

impl Band<'_> {
    /// A column falls in `OPEN` windows at most.
    #[inline(never)]
    fn write<S: Simd, const SIDE: usize, const STRIDE: usize, const OPEN: usize>(
        &self,
        simd: S,
        output: &mut RowsMut,
    ) {
        const { assert!(OPEN == SIDE.div_ceil(STRIDE)) };
        let (Layer { filter, source, size: [height, width], .. }, channels) =
            (*self.layer, output.shape()[1]);
        let ([down, across], weight) = (filter.axes, Rows::dense(self.layer.weight, channels));
        let bounds = self.epilogue.linear_part(0).1.unwrap_or([Activation::NONE.low, Activation::NONE.high]);
        let start = [self.lines.start / height, self.lines.start % height];
        let mut ahead = self.ahead;
        // The last channels overlap those before them, rather than running past the end.
        for channel in (0..channels).step_by(MAX_LANES).map(|channel| channel.min(channels - MAX_LANES)) {
            let own = channel..channel + MAX_LANES;
            let (input, mut output) = (self.input.columns(own.clone()), output.columns(own.clone()));
            simd.vectorize(
                #[inline(always)]
                || {
                    let bias =
                        f32x16::from_slice(simd, self.epilogue.bias.map_or(ZEROS, |bias| &bias[own.clone()]));
                    let mut terms = Terms { weights: [[bias; SIDE]; SIDE], bias, bounds };
                    for (tap, own_weight) in terms.weights.as_flattened_mut().iter_mut().enumerate() {
                        *own_weight = f32x16::from_slice(simd, &weight.row(tap)[own.clone()]);
                    }
                    let ([mut image, mut line], [lines, columns]) = (start, source.size);
                    for done in 0..self.lines.len() {
                        let mut cursors = [(ZEROS.as_ptr(), 0); SIDE];
                        for (row, cursor) in cursors.iter_mut().enumerate() {
                            let y = (line * down.stride + row * down.dilation).wrapping_sub(down.padding);
                            if y < lines {
                                let first = (image * lines + y) * columns;
                                *cursor = (input.rows(first..first + columns).start(), input.stride());
                            }
                        }
                        let output = output.part(done * width..(done + 1) * width, 0..MAX_LANES);
                        // SAFETY: each cursor starts a line of that many columns.
                        unsafe {
                            terms.slide::<STRIDE, OPEN>(
                                simd,
                                cursors,
                                [across.padding, columns],
                                output,
                                &mut ahead,
                            )
                        };
                        (image, line) = if line + 1 == height { (image + 1, 0) } else { (image, line + 1) };
                    }
                },
            );
        }
    }
}

impl<S: Simd, const SIDE: usize> Terms<S, SIDE> {
    /// # Safety
    /// Each cursor has the channels of so many `columns`, which follow the `padding`.
    #[inline(always)]
    unsafe fn slide<const STRIDE: usize, const OPEN: usize>(
        &self,
        simd: S,
        mut cursors: [Cursor; SIDE],
        [padding, columns]: [usize; 2],
        output: RowsMut,
        ahead: &mut Upcoming,
    ) {
        let (view, mut x) = (output.view(), padding.wrapping_neg());
        // The newest window's sum comes first.
        let (mut sums, mut target) = ([self.bias; OPEN], view.start().cast_mut());
        for step in 0..view.shape()[0] + OPEN - 1 {
            unrolled!(
                STRIDE,
                #[inline(always)]
                |column| {
                    if x < columns {
                        ahead[0].iter_mut().for_each(|input| input.fetch(STRIDE));
                        // SAFETY: as the caller promises.
                        unsafe { self.add_column::<STRIDE, OPEN>(simd, &mut cursors, column, &mut sums) };
                    }
                    x = x.wrapping_add(1);
                },
            );
            if step >= OPEN - 1 {
                // SAFETY: this is the output's next row, and it is borrowed mutably.
                clamp(simd, sums[OPEN - 1], self.bounds).store_array(unsafe { &mut *target.cast() });
                target = target.wrapping_add(view.stride());
                ahead[1].iter_mut().for_each(|output| output.fetch(1));
            }
            for window in (1..OPEN).rev() {
                sums[window] = sums[window - 1];
            }
            sums[0] = self.bias;
        }
    }

    #[inline(always)]
    unsafe fn add_column<const STRIDE: usize, const OPEN: usize>(
        &self,
        simd: S,
        cursors: &mut [Cursor; SIDE],
        column: usize,
        sums: &mut [f32x16<S>; OPEN],
    ) {
        unrolled!(
            SIDE,
            #[inline(always)]
            |row| {
                let (pixel, stride) = &mut cursors[row];
                // SAFETY: the cursor has another column, as the caller promises.
                let values = f32x16::load_array_ref(simd, unsafe { &*pixel.cast::<Channels>() });
                *pixel = pixel.wrapping_add(*stride);
                for (window, sum) in sums.iter_mut().enumerate() {
                    if let Some(&weight) = self.weights[row].get(window * STRIDE + column) {
                        *sum = values.mul_add(weight, *sum);
                    }
                }
            },
        );
    }
}
