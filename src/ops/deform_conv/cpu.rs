//! Deformable convolution on the CPU: a matrix product whose rows are sampled as it needs them.

use std::hint::{assert_unchecked, select_unpredictable};
use std::ops::Range;

use bytemuck::Zeroable;
use fearless_simd::prelude::*;
use fearless_simd::{dispatch, f32x4, f32x8};

use super::{Filter, Geometry, Layout};
use crate::Result;
use crate::cpu::Cpu;
use crate::cpu::epilogue::Epilogue;
use crate::cpu::floats::Floats;
use crate::cpu::math::sigmoid;
use crate::cpu::matmul::{Ahead, Fill, Left, Packed, Precision, for_each_part};
use crate::cpu::rows::{Rows, RowsMut};
use crate::cpu::simd::{MAX_LANES, load, load_partial};
use crate::cpu::taps::{AxisTap, Tap, load_pairs, write_corners};
use crate::ops::channels_last::convolution::{self, Source};
use crate::ops::weight::Pack;
use crate::ops::window::Axis;

/// What sampling costs, as a number of output channels to multiply by. Measured.
const SAMPLING_COST: usize = 16;

/// The lines past a pixel's own that a 3x3 kernel reaches with a large offset.
const LEADING_LINES: usize = 6;

/// A grouped layer takes its pixels as lines of this many, with about so many samples for each thread.
const LINE: usize = 42;
const THREAD_SAMPLES: usize = 1 << 16;

pub struct Packer {
    pub filter: Filter,
    pub layout: Layout,
    pub precision: Precision,
}

impl Packer {
    /// The plain convolution that takes samples to outputs, where a pixel's samples lie side by side.
    pub fn plain(&self) -> convolution::Filter {
        let (Filter { channels, output_channels, groups, .. }, taps) = (self.filter, self.filter.taps());
        convolution::Filter {
            groups,
            inputs: channels / groups,
            outputs: output_channels / groups,
            kernel: [1, taps],
            axes: [Axis::even(1, 0, 1), Axis::even(taps, 0, 1)],
            precision: self.precision,
        }
    }
}

impl Pack for Packer {
    fn packed_len(&self, cpu: &Cpu) -> usize {
        self.plain().packed_len(cpu)
    }

    fn pack(&self, cpu: &Cpu, weight: &[f32], packed: &mut [f32]) -> Result<()> {
        let Filter { channels, output_channels, kernel: [height, width], groups, .. } = self.filter;
        let shape = self.layout.stored([output_channels, channels / groups, height, width]);
        self.plain().pack(cpu, &self.layout.with_channels_last(cpu, Floats::Borrowed(weight), shape)?, packed)
    }
}

/// The maps have a row for each pixel. A point is one tap of one deform group.
pub struct Operands<'a> {
    pub input: Rows<'a>,
    /// A pair for each point.
    pub offset: Rows<'a>,
    pub mask: Option<Rows<'a>>,
    /// Whether the mask is yet to go through a sigmoid.
    pub has_logits: bool,
    pub plain: convolution::Filter,
    pub weight: &'a [f32],
    pub epilogue: Epilogue<'a>,
}

/// The four corners of one point.
#[derive(Clone, Copy, bytemuck::Pod, Zeroable)]
#[repr(C)]
struct Sample {
    /// Counted through the batch. One that is off the map is negative.
    pixels: [i32; 4],
    weights: [f32; 4],
}

pub fn convolve(cpu: &Cpu, geometry: &Geometry, operands: &Operands, output: &mut [f32]) -> Result<()> {
    let (filter, [down, across]) = (geometry.filter, geometry.axes);
    let points = filter.deform_groups * filter.taps();
    // Where each point lies in its window, as a line of rows and one of columns.
    let mut places = cpu.scratch(&[2, points + MAX_LANES])?;
    for (index, place) in places.iter_mut().enumerate() {
        let tap = index % (points + MAX_LANES) % filter.taps();
        let is_row = index < points + MAX_LANES;
        *place = if is_row {
            tap / filter.kernel[1] * down.dilation
        } else {
            tap % filter.kernel[1] * across.dilation
        } as f32;
    }
    let mut zeros = cpu.scratch(&[filter.channels])?;
    zeros.fill(0.0);
    let layer = Layer { cpu, geometry, operands, places: &places, zeros: &zeros };
    let output = &mut RowsMut::dense(output, filter.output_channels);
    if filter.groups == 1 { layer.multiply(output) } else { layer.convolve_groups(output) }
}

struct Layer<'a> {
    cpu: &'a Cpu<'a>,
    geometry: &'a Geometry,
    operands: &'a Operands<'a>,
    places: &'a [f32],
    zeros: &'a [f32],
}

impl Layer<'_> {
    fn with_samples(&self, pixels: Range<usize>, then: impl FnOnce(Fill) -> Result<()>) -> Result<()> {
        let Self { cpu, geometry, operands, places, zeros } = *self;
        let (filter, rows) = (geometry.filter, pixels.len());
        let mut samples = cpu.scratch::<Sample>(&[filter.deform_groups, filter.taps(), rows])?;
        dispatch!(cpu.level, simd => locate(simd, geometry, operands, places, pixels, &mut samples));
        let sampler = Sampler { filter, input: operands.input, zeros, samples: &samples, rows };
        then(&|rows, depth, block| dispatch!(cpu.level, simd => sampler.fill(simd, rows, depth, block)))
    }

    fn multiply(&self, output: &mut RowsMut) -> Result<()> {
        let Operands { input, plain, weight, epilogue, .. } = *self.operands;
        let weight = Packed { packing: plain.packing(self.cpu.level), words: weight };
        for_each_part(self.cpu, (weight, SAMPLING_COST), epilogue, output, |mut part| {
            part.fetch_from(Ahead::of(input), LEADING_LINES * self.geometry.output[1]);
            self.with_samples(part.rows.clone(), |fill| part.multiply(0, Left::Filled(fill)))
        })
    }

    /// Groups are too narrow to sample one by one, so all are sampled for as many pixels as the caches hold.
    fn convolve_groups(&self, output: &mut RowsMut) -> Result<()> {
        let (cpu, [pixels, outputs], filter) = (self.cpu, output.shape(), self.geometry.filter);
        let depth = filter.taps() * filter.channels;
        let most_lines = cpu.threads * THREAD_SAMPLES.div_ceil(LINE * depth);
        let mut columns = cpu.scratch(&[pixels.min(most_lines * LINE), depth])?;
        let mut first = 0;
        while first < pixels {
            let lines = ((pixels - first) / LINE).min(most_lines);
            let size = if lines == 0 { [1, pixels - first] } else { [lines, LINE] };
            let own = first..first + size[0] * size[1];
            let columns = &mut columns[..own.len() * depth];
            RowsMut::dense(columns, depth).for_each_band(cpu, 1, |rows, mut band| {
                self.with_samples(first + rows.start..first + rows.end, |fill| {
                    fill(0..rows.len(), 0..depth, &mut band);
                    Ok(())
                })
            })?;
            let parts = [Rows::dense(columns, filter.channels)];
            let source = Source { parts: &parts, images: 1, size: [size[0], size[1] * filter.taps()] };
            let Operands { plain, weight, epilogue, .. } = *self.operands;
            first = own.end;
            let epilogue = epilogue.part(own.clone(), 0..outputs);
            plain.convolve(cpu, (source, weight), size, epilogue, &mut output.part(own, 0..outputs))?;
        }
        Ok(())
    }
}

/// Writes each point's samples for some output pixels.
#[inline(always)]
fn locate<S: Simd>(
    simd: S,
    geometry: &Geometry,
    operands: &Operands,
    places: &[f32],
    pixels: Range<usize>,
    samples: &mut [Sample],
) {
    let Geometry { input: [height, width], output: [rows, columns], axes: [down, across], .. } = *geometry;
    let (points, (below, beside)) = (samples.len() / pixels.len(), places.split_at(places.len() / 2));
    let mut corners = [Tap::zeroed(); 4];
    for (index, pixel) in pixels.clone().enumerate() {
        let (image, row, column) = (pixel / (rows * columns), pixel / columns % rows, pixel % columns);
        let top = (row * down.stride) as f32 - down.padding as f32;
        let left = (column * across.stride) as f32 - across.padding as f32;
        let (stride, origin) =
            (S::i32s::splat(simd, width as i32), S::i32s::splat(simd, (image * height * width) as i32));
        for first in (0..points).step_by(S::f32s::LEN) {
            let [y, x] = load_pairs(simd, &operands.offset.row(pixel)[2 * first..]);
            let scale = match operands.mask {
                Some(mask) if operands.has_logits => {
                    sigmoid(simd, load_partial(simd, &mask.row(pixel)[first..]))
                }
                Some(mask) => load_partial(simd, &mask.row(pixel)[first..]),
                None => S::f32s::splat(simd, 1.0),
            };
            let (y, x) = (load(simd, &below[first..]) + top + y, load(simd, &beside[first..]) + left + x);
            let [upper, lower] = AxisTap::<S>::linear(y, S::f32s::splat(simd, height as f32));
            let lines =
                [upper.spaced(stride, origin).scaled(scale), lower.spaced(stride, origin).scaled(scale)];
            write_corners(lines, AxisTap::linear(x, S::f32s::splat(simd, width as f32)), &mut corners);
            for lane in 0..S::f32s::LEN.min(points - first) {
                let sample = &mut samples[(first + lane) * pixels.len() + index];
                for (corner, tap) in corners.iter().enumerate() {
                    (sample.pixels[corner], sample.weights[corner]) = (tap.pixels[lane], tap.weights[lane]);
                }
            }
        }
    }
}

struct Sampler<'a> {
    filter: Filter,
    input: Rows<'a>,
    zeros: &'a [f32],
    /// Each point has `rows` of them.
    samples: &'a [Sample],
    rows: usize,
}

impl Sampler<'_> {
    #[inline(always)]
    fn fill<S: Simd>(&self, simd: S, rows: Range<usize>, depth: Range<usize>, block: &mut RowsMut) {
        let (channels, deform_channels) =
            (self.filter.channels, self.filter.channels / self.filter.deform_groups);
        let mut step = depth.start;
        // A run is the channels of one tap that share their points.
        while step < depth.end {
            let (tap, first) = (step / channels, step % channels);
            let len = (depth.end - step).min(deform_channels - first % deform_channels);
            let point = first / deform_channels * self.filter.taps() + tap;
            let run = Run {
                input: self.input.columns(first..first + len),
                zeros: &self.zeros[..len],
                samples: &self.samples[point * self.rows..][rows.clone()],
            };
            let block = &mut block.columns(step - depth.start..step - depth.start + len);
            match len {
                _ if len >= S::f32s::LEN => run.sample::<S, S::f32s>(simd, block),
                8.. => run.sample::<S, f32x8<S>>(simd, block),
                4.. => run.sample::<S, f32x4<S>>(simd, block),
                _ => run.sample_singly(block),
            }
            step += len;
        }
    }
}

struct Run<'a> {
    input: Rows<'a>,
    zeros: &'a [f32],
    samples: &'a [Sample],
}

impl Run<'_> {
    /// Where a pixel's channels start. Any that is out of range reads zeros, so no offset can do harm.
    #[inline(always)]
    fn pixel(&self, pixel: i32) -> *const f32 {
        let pixel = pixel as u32 as usize;
        let own = self.input.start().wrapping_add(pixel * self.input.stride());
        select_unpredictable(pixel < self.input.shape()[0], own, self.zeros.as_ptr())
    }

    #[inline(always)]
    fn sample<S: Simd, V: SimdFloat<S, Element = f32>>(&self, simd: S, block: &mut RowsMut) {
        // One vector is common where there are many deform groups, and needs no loop.
        match self.zeros.len().strict_sub(V::LEN) {
            0 => self.sample_to::<S, V>(simd, 0, block),
            last => self.sample_to::<S, V>(simd, last, block),
        }
    }

    /// `last` is where the last vector starts, which may overlap the one before it.
    #[inline(always)]
    fn sample_to<S: Simd, V: SimdFloat<S, Element = f32>>(&self, simd: S, last: usize, block: &mut RowsMut) {
        for (row, &Sample { pixels: [a, b, c, d], weights }) in self.samples.iter().enumerate() {
            let corners = [self.pixel(a), self.pixel(b), self.pixel(c), self.pixel(d)];
            let output = &mut block.row(row)[..last + V::LEN];
            for start in (0..output.len().div_ceil(V::LEN)).map(|vector| (vector * V::LEN).min(last)) {
                let mut sum = V::splat(simd, 0.0);
                for (corner, &weight) in corners.iter().zip(&weights) {
                    // SAFETY: each pixel has as many channels as there are zeros.
                    let values = unsafe {
                        assert_unchecked(!corner.add(start).is_null());
                        std::slice::from_raw_parts(corner.add(start), V::LEN)
                    };
                    sum = V::from_slice(simd, values).mul_add(weight, sum);
                }
                // SAFETY: the start is at most `last`.
                sum.store_slice(unsafe { output.get_unchecked_mut(start..start + V::LEN) });
            }
        }
    }

    fn sample_singly(&self, block: &mut RowsMut) {
        for (row, Sample { pixels, weights }) in self.samples.iter().enumerate() {
            let corners =
                pixels.map(|pixel| usize::try_from(pixel).map_or(self.zeros, |pixel| self.input.row(pixel)));
            for (channel, output) in block.row(row).iter_mut().enumerate() {
                *output = corners.iter().zip(weights).map(|(corner, weight)| corner[channel] * weight).sum();
            }
        }
    }
}
