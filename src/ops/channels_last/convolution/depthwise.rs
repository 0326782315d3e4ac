//! Convolutions whose groups each lie within a vector: narrow ones such as ResNeXt's, and the depthwise ones that
//! [`sliding`] does not take.
//!
//! A strip of pixels keeps its sums in registers, so that each input is loaded once for a line of the kernel.

use std::ops::Range;

use fearless_simd::prelude::*;
use fearless_simd::{Level, dispatch};

use super::{Filter, Layer, sliding};
use crate::Result;
use crate::cpu::Cpu;
use crate::cpu::epilogue::Epilogue;
use crate::cpu::lists::ScratchList;
use crate::cpu::matmul::Ahead;
use crate::cpu::rows::{Rows, RowsMut};
use crate::cpu::simd::{covering, lanes, read, unrolled};
use crate::cpu::transpose::transpose_block;

/// It divides the sides of ImageNet's maps.
const STRIP: usize = 7;

const CACHED_VALUES: usize = 3 << 19;

/// A group is one channel alone, a part of a vector, or a whole one.
const ALONE: u8 = 0;
const PART: u8 = 1;
const WHOLE: u8 = 2;

/// A row of all the channels for each tap, and for each of a group's inputs.
pub fn pack(level: Level, weight: Rows, packed: &mut [f32]) {
    transpose_block(level, weight, &mut RowsMut::dense(packed, weight.shape()[0]));
}

pub fn convolve(cpu: &Cpu, layer: &Layer, output: &mut RowsMut) -> Result<()> {
    let (source, channels) = (&layer.source, output.shape()[1]);
    let mut joined;
    let input = match source.whole(0..channels) {
        Some(whole) => whole,
        None => {
            joined = cpu.scratch(&[source.images, source.size[0], source.size[1], channels])?;
            source.join(cpu, &mut joined)?;
            Rows::dense(&joined, channels)
        }
    };
    if sliding::suits(&layer.filter) {
        return sliding::convolve(cpu, layer, input, output);
    }
    let mut zeros = cpu.scratch(&[channels])?;
    zeros.fill(0.0);
    let Filter { inputs, kernel, axes: [_, across], .. } = layer.filter;
    let fills_vector = inputs == lanes(cpu.level);
    let all_pixels = output.shape()[0];
    let is_large = input.shape()[0] * channels > CACHED_VALUES;
    let whole = is_large.then(|| [input, output.view()].map(Ahead::of));
    output.for_each_band(cpu, layer.size[1], |pixels, mut output| {
        let band = Band { cpu, layer, input, zeros: &zeros, pixels, all_pixels, whole };
        dispatch!(cpu.level, simd => match (inputs, kernel[1], across.stride, across.dilation) {
            (1, ..) => band.write::<_, 1, ALONE>(simd, &mut output),
            (_, 3, 1, 1) if fills_vector => band.write::<_, 3, WHOLE>(simd, &mut output),
            (_, 3, 1, 1) => band.write::<_, 3, PART>(simd, &mut output),
            _ if fills_vector => band.write::<_, 1, WHOLE>(simd, &mut output),
            _ => band.write::<_, 1, PART>(simd, &mut output),
        })
    })
}

/// Whole lines of the output.
struct Band<'a> {
    cpu: &'a Cpu<'a>,
    layer: &'a Layer<'a>,
    input: Rows<'a>,
    zeros: &'a [f32],
    pixels: Range<usize>,
    all_pixels: usize,
    /// The input and the output, unless they are small enough to be in the cache.
    whole: Option<[Ahead; 2]>,
}

/// The input pixels that a strip reads for a run of `TAPS` neighbouring taps. With one tap, there is one for
/// each pixel of the strip, whatever the stride.
struct Run {
    weights: *const f32,
    pixels: [*const f32; STRIP + 2],
}

impl Band<'_> {
    #[inline(never)]
    fn write<S: Simd, const TAPS: usize, const GROUP: u8>(
        &self,
        simd: S,
        output: &mut RowsMut,
    ) -> Result<()> {
        let (Layer { filter, size: [height, width], epilogue, .. }, channels) =
            (*self.layer, self.zeros.len());
        assert_eq!(self.layer.weight.len(), filter.taps() * filter.inputs * channels);
        let mut runs = ScratchList::new(self.cpu, &[filter.taps() / TAPS])?;
        for first in (0..self.pixels.len()).step_by(width) {
            let line = (self.pixels.start + first) / width;
            let place = [line / height, line % height];
            // The last strip overlaps the one before it, where the line is long enough.
            for left in (0..width).step_by(STRIP).map(|left| left.min(width.saturating_sub(STRIP))) {
                self.locate::<TAPS>(place, left, &mut runs);
                let ahead = self.upcoming(self.pixels.start + first + left);
                let strip = first + left..first + width.min(left + STRIP);
                let epilogue = epilogue
                    .part(self.pixels.start + strip.start..self.pixels.start + strip.end, 0..channels);
                let mut output = output.part(strip, 0..channels);
                simd.vectorize(
                    #[inline(always)]
                    // SAFETY: each run points to whole pixels, and to its taps' rows of the weight.
                    || unsafe {
                        write_strip::<S, TAPS, GROUP>(
                            simd,
                            &runs,
                            filter.inputs,
                            ahead,
                            &epilogue,
                            &mut output,
                        )
                    },
                );
                epilogue.finish_rest(self.cpu.level, &mut output);
            }
        }
        Ok(())
    }

    /// What a strip at this pixel fetches for the next line: as many input pixels as it moves over, and its
    /// outputs.
    #[inline(always)]
    fn upcoming(&self, pixel: usize) -> Option<[Ahead; 2]> {
        let [input, output] = self.whole?;
        let (reach, width) = (self.layer.filter.kernel[0] / 2, self.layer.size[1]);
        let shares = |whole: Ahead, lines: usize| {
            whole.shares(pixel + lines * width..pixel + lines * width + STRIP, self.all_pixels)
        };
        Some([shares(input, reach + 1), shares(output, 1)])
    }

    #[inline(always)]
    fn locate<const TAPS: usize>(&self, [image, line]: [usize; 2], left: usize, runs: &mut ScratchList<Run>) {
        let Layer { filter: Filter { inputs, kernel, axes: [down, across], .. }, .. } = *self.layer;
        let (top, step) = (line * down.stride, if TAPS == 1 { across.stride } else { 1 });
        runs.clear();
        for row in 0..kernel[0] {
            let y = (top + row * down.dilation).wrapping_sub(down.padding);
            for column in (0..kernel[1]).step_by(TAPS) {
                let start = (left * across.stride + column * across.dilation).wrapping_sub(across.padding);
                let weights =
                    self.layer.weight[(row * kernel[1] + column) * inputs * self.zeros.len()..].as_ptr();
                runs.push(Run { weights, pixels: [self.zeros.as_ptr(); _] });
                let last = runs.len() - 1;
                let pixels = &mut runs[last].pixels[..STRIP - 1 + TAPS];
                self.layer.source.point_along(self.input, [image, y, start], step, pixels);
            }
        }
    }
}

/// `members` is the width of a group.
#[inline(always)]
unsafe fn write_strip<S: Simd, const TAPS: usize, const GROUP: u8>(
    simd: S,
    runs: &[Run],
    members: usize,
    ahead: Option<[Ahead; 2]>,
    epilogue: &Epilogue,
    output: &mut RowsMut,
) {
    let (channels, members) = (output.shape()[1], if GROUP == ALONE { 1 } else { members });
    let zero = S::f32s::splat(simd, 0.0);
    // The bytes of the first member of each lane's group.
    let leaders = S::u32s::from_fn(simd, |lane| (lane & !(members - 1)) as u32 * 0x0404_0404 + 0x0302_0100);
    let mut ahead = ahead.map(|both| both.map(|own| (own, own.pace(channels / S::f32s::LEN))));
    for channel in covering::<S>(channels) {
        if let Some([(input, input_pace), (output, output_pace)]) = &mut ahead {
            input.fetch(*input_pace);
            output.fetch(*output_pace);
        }
        let mut sums = [zero; STRIP];
        for run in runs {
            for member in 0..members {
                let mut weights = [zero; TAPS];
                for (tap, weight) in weights.iter_mut().enumerate() {
                    // SAFETY: the weight has that row, as the caller promises.
                    *weight =
                        unsafe { read(simd, run.weights.add((tap * members + member) * channels + channel)) };
                }
                unrolled!(
                    STRIP - 1 + TAPS,
                    #[inline(always)]
                    |index| {
                        let pixel = run.pixels[index].wrapping_add(channel);
                        // SAFETY: the pixel has all the channels, as the caller promises.
                        let values = unsafe {
                            match GROUP {
                                ALONE => read(simd, pixel),
                                PART => pick::<S>(read(simd, pixel), leaders + member as u32 * 0x0404_0404),
                                _ => S::f32s::splat(simd, *pixel.add(member)),
                            }
                        };
                        for (pixel, sum) in sums.iter_mut().enumerate() {
                            if let Some(&weight) = weights.get(index.wrapping_sub(pixel)) {
                                *sum = values.mul_add(weight, *sum);
                            }
                        }
                    },
                );
            }
        }
        epilogue.store(simd, sums, channel, output);
    }
}

/// Picks bytes from within each lane's group, which is under a vector wide.
#[inline(always)]
fn pick<S: Simd>(values: S::f32s, bytes: S::u32s) -> S::f32s {
    let values: S::u8s = values.bitcast();
    // Only AVX-512 has such a group that is wider than a block, and only it moves bytes between blocks
    // quickly.
    if S::f32s::LEN > 8 {
        values.swizzle_dyn(bytes.bitcast::<S::u8s>()).bitcast()
    } else {
        values.swizzle_dyn_within_blocks((bytes & 0x0f0f_0f0f).bitcast::<S::u8s>()).bitcast()
    }
}
