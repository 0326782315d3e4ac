//! Copies pixels' windows into the rows of a matrix.

use std::ops::Range;

use fearless_simd::prelude::*;
use fearless_simd::{Level, dispatch};

use super::direct::shifted;
use super::{Filter, Layer};
use crate::Result;
use crate::cpu::rows::{Rows, RowsMut};
use crate::cpu::simd::copy;
use crate::cpu::{Cpu, Scratch};

#[derive(Clone, Copy, bytemuck::Pod, bytemuck::Zeroable)]
#[repr(C)]
struct Window {
    /// The first line of its image.
    image: usize,
    /// These wrap below 0 in the padding.
    top: usize,
    left: usize,
    /// How many windows from this one on lie side by side, and clear of the padding at the sides.
    strip: usize,
}

pub struct Windows<'a> {
    layer: &'a Layer<'a>,
    all: Scratch<'a, Window>,
}

impl<'a> Windows<'a> {
    /// Of a range of the output's pixels, or of those `chosen`.
    pub fn of(
        cpu: &Cpu<'a>,
        layer: &'a Layer,
        range: Range<usize>,
        chosen: Option<&[usize]>,
    ) -> Result<Self> {
        let mut all = cpu.scratch(&[range.len()])?;
        match chosen {
            None => locate(layer, range.start, &mut all),
            Some(chosen) => {
                all.chunks_mut(1).zip(&chosen[range]).for_each(|(own, &pixel)| locate(layer, pixel, own));
            }
        }
        Ok(Self { layer, all })
    }

    /// Some windows of one group's `channels`, over a range of the depth.
    pub fn copy_to(
        &self,
        level: Level,
        channels: Range<usize>,
        [rows, depth]: [Range<usize>; 2],
        to: &mut RowsMut,
    ) {
        dispatch!(level, simd => copy_windows(simd, self.layer, channels, &self.all[rows], depth, to));
    }
}

fn locate(layer: &Layer, first: usize, windows: &mut [Window]) {
    let ([height, width], [down, across]) = (layer.size, layer.filter.axes);
    let (mut image, mut line, mut column) = (first / (height * width), first / width % height, first % width);
    let room =
        (across.padding + layer.source.size[1] + 1).saturating_sub(across.reach(layer.filter.kernel[1]));
    let clear = across.padding.div_ceil(across.stride)..room.div_ceil(across.stride).min(width);
    for (later, window) in (1..=windows.len()).rev().zip(windows) {
        *window = Window {
            image: image * layer.source.size[0],
            top: (line * down.stride).wrapping_sub(down.padding),
            left: (column * across.stride).wrapping_sub(across.padding),
            strip: if clear.contains(&column) { later.min(clear.end - column) } else { 0 },
        };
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
    windows: &[Window],
    depth: Range<usize>,
    block: &mut RowsMut,
) {
    let Filter { inputs, kernel, axes: [down, across], .. } = layer.filter;
    // Where a window's lines are unbroken in the input, each is one copy. That matters with few channels.
    let unbroken = layer.source.whole(channels.clone()).filter(|map| map.is_dense() && across.dilation == 1);
    let run_taps = if unbroken.is_some() { kernel[1] } else { 1 };
    let run_len = run_taps * inputs;
    for run in depth.start / run_len..depth.end.div_ceil(run_len) {
        let (tap, first) = (run * run_taps, run * run_len);
        let own = depth.start.max(first) - first..depth.end.min(first + run_len) - first;
        let mut block = block.columns(first + own.start - depth.start..first + own.end - depth.start);
        let offset = [tap / kernel[1] * down.dilation, tap % kernel[1] * across.dilation];
        if let Some(map) = unbroken {
            copy_runs(simd, layer, (map, Some(own.start)), windows, offset, &mut block);
            continue;
        }
        for (piece, place) in layer.source.pieces(shifted(own, channels.start)) {
            copy_runs(simd, layer, (piece, None), windows, offset, &mut block.columns(place));
        }
    }
}

/// Copies from each window the pixel of `map` at an offset, or else values from `start` on in its unbroken line.
#[inline(always)]
fn copy_runs<S: Simd>(
    simd: S,
    layer: &Layer,
    (map, start): (Rows, Option<usize>),
    windows: &[Window],
    [below, beside]: [usize; 2],
    block: &mut RowsMut,
) {
    let ([height, width], stride) = (layer.source.size, layer.filter.axes[1].stride);
    let (len, channels, mut row) = (block.shape()[1], map.shape()[1], 0);
    while let Some(&Window { image, top, left, strip }) = windows.get(row) {
        let (y, x) = (top.wrapping_add(below), left.wrapping_add(beside));
        let rows = row..windows.len().min(row + strip.max(1));
        row = rows.end;
        let (count, mut to) = (rows.len(), block.part(rows, 0..len));
        if y >= height || width == 0 || (start.is_none() && x >= width) {
            (0..count).for_each(|row| to.row(row).fill(0.0));
            continue;
        }
        let first = (image + y) * width;
        let from = match start
            .map(|start| (map.joined(first, width), x.wrapping_mul(channels).wrapping_add(start)))
        {
            None => map.stepped(first + x, count, stride),
            Some((line, start)) if strip > 0 => Rows::new(&line[start..], [count, len], stride * channels),
            Some((line, start)) => {
                copy_clipped(simd, line, start, to.row(0));
                continue;
            }
        };
        to.copy_from(simd, from);
    }
}

/// Copies from `start` on, which may have wrapped below 0, with zeros for what is outside the line.
#[inline(always)]
fn copy_clipped<S: Simd>(simd: S, line: &[f32], start: usize, to: &mut [f32]) {
    to.fill(0.0);
    let skipped = (start as isize).min(0).unsigned_abs();
    if let (Some(from), Some(to)) = (line.get(start.wrapping_add(skipped)..), to.get_mut(skipped..)) {
        let len = from.len().min(to.len());
        copy(simd, &from[..len], &mut to[..len]);
    }
}
