//! Any convolution as a matrix product, whose rows are the pixels' windows.

use std::ops::Range;

use fearless_simd::dispatch;
use fearless_simd::prelude::*;

use super::{Filter, Layer};
use crate::Result;
use crate::cpu::Cpu;
use crate::cpu::matmul::{Ahead, Left, Work, for_each_part, multiply};
use crate::cpu::rows::RowsMut;
use crate::cpu::simd::copy;

/// What copying a window costs, as a number of channels to multiply it by.
const COPY_COST: usize = 6;

/// `output` has a row for each pixel, or for each of those `chosen`.
pub fn convolve(cpu: &Cpu, layer: &Layer, chosen: Option<&[usize]>, output: &mut RowsMut) -> Result<()> {
    let Filter { inputs, kernel, .. } = layer.filter;
    let is_pointwise = chosen.is_none() && layer.filter.is_pointwise();
    for_each_part(cpu, (layer.packed(cpu.level), COPY_COST), layer.epilogue, output, |mut part| {
        let pixels = part.rows.clone();
        part.fetch_from(Ahead::of(layer.source.parts[0]), kernel[0] / 2 * layer.size[1]);
        let mut corners = (!is_pointwise).then(|| cpu.scratch::<Corner>(&[pixels.len()])).transpose()?;
        match (&mut corners, chosen) {
            (None, _) => {}
            (Some(corners), None) => locate(layer, pixels.start, corners),
            (Some(corners), Some(chosen)) => corners
                .chunks_mut(1)
                .zip(&chosen[pixels.clone()])
                .for_each(|(corner, &pixel)| locate(layer, pixel, corner)),
        }
        part.groups().try_for_each(|group| {
            let channels = group * inputs..(group + 1) * inputs;
            let Some(corners) = &corners else {
                return with_pixels(cpu, layer, pixels.clone(), channels, |left| part.multiply(group, left));
            };
            part.multiply(
                group,
                Left::Filled(&|rows, depth, block| {
                    let (channels, corners) = (channels.clone(), &corners[rows]);
                    dispatch!(cpu.level, simd => copy_windows(simd, layer, channels, corners, depth, block));
                }),
            )
        })
    })
}

pub fn spread(cpu: &Cpu, layer: &Layer, [down, across]: [usize; 2], output: &mut RowsMut) -> Result<()> {
    let ([pixels, channels], width) = (output.shape(), layer.size[1]);
    let (area, all_channels) = (down * across, layer.filter.outputs);
    // A band is whole lines of the input, which make whole lines of the output.
    let work = Work::of(&layer.filter.packing(cpu.level), pixels / area, 0);
    let lines = work.rows / width;
    let bands = work.rows.div_ceil(work.most_rows).next_multiple_of(cpu.threads).min(lines);
    let bound = |band: usize| band * lines / bands * width * area;
    output.for_each_block(cpu, (bands, bound), channels, |pixels, _, mut output| {
        let sources = pixels.start / area..pixels.end / area;
        let mut sums = cpu.scratch(&[sources.len(), all_channels])?;
        with_pixels(cpu, layer, sources, 0..layer.filter.inputs, |left| {
            multiply(cpu, left, layer.packed(cpu.level), &mut RowsMut::dense(&mut sums, all_channels))
        })?;
        dispatch!(cpu.level, simd => for (line, sums) in sums.chunks(width * all_channels).enumerate() {
            for (column, sums) in sums.chunks(all_channels).enumerate() {
                for (row, sums) in sums.chunks(across * channels).enumerate() {
                    let first = ((line * down + row) * width + column) * across;
                    for (pixel, sums) in (first..).zip(sums.chunks(channels)) {
                        copy(simd, sums, output.row(pixel));
                    }
                }
            }
        });
        layer.epilogue.part(pixels, 0..channels).finish(cpu.level, &mut output);
        Ok(())
    })
}

/// Lends `multiply` some channels of some pixels, where they lie unless they span several maps.
fn with_pixels(
    cpu: &Cpu,
    Layer { source, .. }: &Layer,
    pixels: Range<usize>,
    channels: Range<usize>,
    multiply: impl FnOnce(Left) -> Result<()>,
) -> Result<()> {
    match source.whole(channels.clone()) {
        Some(whole) => multiply(Left::Stored(whole.rows(pixels))),
        None => multiply(Left::Filled(&|rows, depth, block| {
            source.copy_to(cpu.level, shifted(rows, pixels.start), shifted(depth, channels.start), block);
        })),
    }
}

fn shifted(range: Range<usize>, by: usize) -> Range<usize> {
    range.start + by..range.end + by
}

/// Where a window starts: its image's first line, and its line and column, which wrap below 0 in the padding.
type Corner = [usize; 3];

fn locate(layer: &Layer, first: usize, corners: &mut [Corner]) {
    let ([height, width], [down, across]) = (layer.size, layer.filter.axes);
    let (mut image, mut line, mut column) = (first / (height * width), first / width % height, first % width);
    for corner in corners {
        let top = (line * down.stride).wrapping_sub(down.padding);
        *corner = [image * layer.source.size[0], top, (column * across.stride).wrapping_sub(across.padding)];
        column += 1;
        if column == width {
            (image, line, column) = if line + 1 == height { (image + 1, 0, 0) } else { (image, line + 1, 0) };
        }
    }
}

#[inline(always)]
fn copy_windows<S: Simd>(
    simd: S,
    layer: &Layer,
    channels: Range<usize>,
    corners: &[Corner],
    depth: Range<usize>,
    block: &mut RowsMut,
) {
    let Filter { inputs, kernel, axes: [down, across], .. } = layer.filter;
    let [height, width] = layer.source.size;
    // Where a window's lines are unbroken in the input, each is one copy. That matters with few channels.
    let unbroken = layer.source.whole(channels.clone()).filter(|map| map.is_dense() && across.dilation == 1);
    let run_taps = if unbroken.is_some() { kernel[1] } else { 1 };
    let run_len = run_taps * inputs;
    for run in depth.start / run_len..depth.end.div_ceil(run_len) {
        let (tap, first) = (run * run_taps, run * run_len);
        let own = depth.start.max(first) - first..depth.end.min(first + run_len) - first;
        let mut block = block.columns(first + own.start - depth.start..first + own.end - depth.start);
        let (below, beside) = (tap / kernel[1] * down.dilation, tap % kernel[1] * across.dilation);
        if let Some(map) = unbroken {
            for (row, &[image, top, left]) in corners.iter().enumerate() {
                let y = top.wrapping_add(below);
                let line = if y < height && width > 0 { map.joined((image + y) * width, width) } else { &[] };
                copy_clipped(simd, line, left.wrapping_mul(inputs).wrapping_add(own.start), block.row(row));
            }
            continue;
        }
        for (piece, place) in layer.source.pieces(shifted(own, channels.start)) {
            let mut block = block.columns(place);
            for (row, &[image, top, left]) in corners.iter().enumerate() {
                match (top.wrapping_add(below), left.wrapping_add(beside)) {
                    (y, x) if y < height && x < width => {
                        copy(simd, piece.row((image + y) * width + x), block.row(row))
                    }
                    _ => block.row(row).fill(0.0),
                }
            }
        }
    }
}

/// Copies from `start` on, which may have wrapped below 0, with zeros for what is outside the line.
#[inline(always)]
fn copy_clipped<S: Simd>(simd: S, line: &[f32], start: usize, to: &mut [f32]) {
    if let Some(inside) = line.get(start..).and_then(|rest| rest.get(..to.len())) {
        return copy(simd, inside, to);
    }
    to.fill(0.0);
    let skipped = (start as isize).min(0).unsigned_abs();
    if let (Some(from), Some(to)) = (line.get(start.wrapping_add(skipped)..), to.get_mut(skipped..)) {
        let len = from.len().min(to.len());
        copy(simd, &from[..len], &mut to[..len]);
    }
}
