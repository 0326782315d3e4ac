//! Deformable convolution on the CPU, with no column buffer.
//!
//! A task owns a tile of output pixels. For each block of input channels it samples every tap into a panel
//! that stays in the L1 cache, and multiplies that by the block's share of the weights.

use std::ops::Range;

use fearless_simd::dispatch;
use fearless_simd::prelude::*;

use super::{Filter, Geometry};
use crate::Result;
use crate::cpu::bilinear::{Points, fill_panel};
use crate::cpu::gemm::{self, BAND, Row, TILE};
use crate::cpu::planes::{self, Block, Frame};
use crate::cpu::simd::{lanes, load, load_partial};
use crate::cpu::{Cpu, SharedSlice};

/// Input channels that are sampled together: a vector's worth at most, all in one deform group.
struct ChannelBlock {
    channels: Range<usize>,
    deform_group: usize,
    /// One for each convolution group that has channels here.
    shares: Vec<Share>,
}

/// The weights that one convolution group applies to one block.
struct Share {
    panel_rows: Range<usize>,
    output_channels: Range<usize>,
    start: usize,
}

/// The weight, in the order that a task reads it.
pub struct PackedWeight {
    filter: Filter,
    blocks: Vec<ChannelBlock>,
    values: Vec<f32>,
}

impl PackedWeight {
    pub fn new(cpu: &Cpu, filter: Filter, weight: &[f32]) -> Result<Self> {
        let taps = filter.taps();
        let (inputs, outputs) = (filter.channels / filter.groups, filter.output_channels / filter.groups);
        let (lanes, deform_channels) = (lanes(cpu.level), filter.channels / filter.deform_groups);
        let mut values = Vec::with_capacity(weight.len());
        let mut blocks = Vec::new();
        for deform_group in 0..filter.deform_groups {
            let end = (deform_group + 1) * deform_channels;
            for first in (end - deform_channels..end).step_by(lanes) {
                let channels = first..end.min(first + lanes);
                let mut shares = Vec::new();
                for group in first / inputs..channels.end.div_ceil(inputs) {
                    let own = overlap(&channels, &(group * inputs..(group + 1) * inputs));
                    let (start, depth) = (values.len(), own.len() * taps);
                    values.resize(start + outputs * depth, 0.0);
                    gemm::pack(&mut values[start..], depth, |row| {
                        &weight[((group * outputs + row) * inputs + own.start % inputs) * taps..][..depth]
                    });
                    shares.push(Share {
                        panel_rows: (own.start - first) * taps..(own.end - first) * taps,
                        output_channels: group * outputs..(group + 1) * outputs,
                        start,
                    });
                }
                blocks.push(ChannelBlock { channels, deform_group, shares });
            }
        }
        Ok(Self { filter, blocks, values })
    }
}

fn overlap(a: &Range<usize>, b: &Range<usize>) -> Range<usize> {
    a.start.max(b.start)..a.end.min(b.end)
}

pub struct Operands<'a> {
    pub input: &'a [f32],
    pub offset: &'a [f32],
    pub mask: Option<&'a [f32]>,
    pub weight: &'a PackedWeight,
    pub bias: Option<&'a [f32]>,
}

/// One task's part of the output.
struct Tile {
    image: usize,
    pixels: Range<usize>,
    output_channels: Range<usize>,
}

pub fn convolve(cpu: &Cpu, geometry: &Geometry, operands: &Operands, output: &mut [f32]) -> Result<()> {
    assert_eq!(operands.weight.filter, geometry.filter);
    let Filter { channels, output_channels, .. } = geometry.filter;
    let frame = Frame::new(geometry.input[0], geometry.input[1])?;
    let mut blocks = cpu.scratch(&[geometry.images * channels * frame.positions() + Block::SLACK])?;
    interleave_input(cpu, geometry, operands, frame, &mut blocks)?;

    let pixels = geometry.output[0] * geometry.output[1];
    let tiles = pixels.div_ceil(TILE);
    let task_channels = channels_per_task(&geometry.filter, geometry.images * tiles, cpu.threads);
    let cuts = output_channels.div_ceil(task_channels);
    let output = SharedSlice::new(output);
    cpu.for_each(geometry.images * tiles * cuts, |task| {
        let (pixel, channel) = (task / cuts % tiles * TILE, task % cuts * task_channels);
        let tile = Tile {
            image: task / cuts / tiles,
            pixels: pixel..pixels.min(pixel + TILE),
            output_channels: channel..output_channels.min(channel + task_channels),
        };
        let mut sums = cpu.scratch::<Row>(&[tile.output_channels.len()])?;
        let image = &blocks[tile.image * channels * frame.positions()..];
        convolve_tile(cpu, geometry, operands, frame, image, &tile, &mut sums)?;
        for (channel, sums) in tile.output_channels.zip(sums.iter()) {
            let start = (tile.image * output_channels + channel) * pixels + pixel;
            // SAFETY: no other task has this image, channel and tile.
            unsafe { output.part(start..start + tile.pixels.len()) }
                .copy_from_slice(&sums[..tile.pixels.len()]);
        }
        Ok(())
    })
}

/// All output channels, unless there are too few tiles to keep the threads busy. A cut repeats the sampling.
fn channels_per_task(filter: &Filter, tiles: usize, threads: usize) -> usize {
    /// Below this many channels a task would spend over a third of its time sampling.
    const FEWEST: usize = 48;
    let cuts = if threads == 1 { 1 } else { (4 * threads).div_ceil(tiles.max(1)) };
    let unit = if filter.groups == 1 { BAND } else { filter.output_channels / filter.groups };
    filter.output_channels.div_ceil(cuts).max(FEWEST).next_multiple_of(unit)
}

fn interleave_input(
    cpu: &Cpu,
    geometry: &Geometry,
    operands: &Operands,
    frame: Frame,
    interleaved: &mut [f32],
) -> Result<()> {
    let blocks = &operands.weight.blocks;
    let (area, positions) = (frame.height() * frame.width(), frame.positions());
    let interleaved = SharedSlice::new(interleaved);
    cpu.for_each(geometry.images * blocks.len(), |task| {
        let channels = &blocks[task % blocks.len()].channels;
        let first = task / blocks.len() * geometry.filter.channels + channels.start;
        let end = first + channels.len();
        // SAFETY: no other task has these channels of this image.
        let block = unsafe { interleaved.part(first * positions..end * positions) };
        planes::interleave(
            cpu.level,
            frame,
            channels.len(),
            &operands.input[first * area..end * area],
            block,
        );
        Ok(())
    })
}

fn convolve_tile(
    cpu: &Cpu,
    geometry: &Geometry,
    operands: &Operands,
    frame: Frame,
    image: &[f32],
    tile: &Tile,
    sums: &mut [Row],
) -> Result<()> {
    let (taps, weight) = (geometry.filter.taps(), operands.weight);
    for (channel, sums) in tile.output_channels.clone().zip(sums.iter_mut()) {
        *sums = [operands.bias.map_or(0.0, |bias| bias[channel]); TILE];
    }
    let mut panel = cpu.scratch::<Row>(&[weight.blocks[0].channels.len(), taps])?;
    let mut points = vec![Points::new(frame); taps];
    let mut located_group = None;
    for ChannelBlock { channels, deform_group, shares } in &weight.blocks {
        let rows_of = |share: &Share| overlap(&share.output_channels, &tile.output_channels);
        if shares.iter().all(|share| rows_of(share).is_empty()) {
            continue;
        }
        if located_group.replace(deform_group) != Some(deform_group) {
            dispatch!(cpu.level, simd => locate(simd, geometry, operands, tile, *deform_group, &mut points));
        }
        let block = Block::new(&image[channels.start * frame.positions()..], frame, channels.len());
        fill_panel(cpu.level, block, &points, tile.pixels.len(), &mut panel[..channels.len() * taps]);
        for (share, rows) in shares.iter().map(|share| (share, rows_of(share))) {
            if !rows.is_empty() {
                let depth = share.panel_rows.len();
                let start = share.start + (rows.start - share.output_channels.start) * depth;
                gemm::multiply(
                    cpu.level,
                    &weight.values[start..][..rows.len() * depth],
                    &panel[share.panel_rows.clone()],
                    &mut sums[rows.start - tile.output_channels.start..][..rows.len()],
                    tile.pixels.len(),
                );
            }
        }
    }
    Ok(())
}

/// Works out where each tap of one deform group samples, for the tile's pixels.
#[inline(always)]
fn locate<S: Simd>(
    simd: S,
    geometry: &Geometry,
    operands: &Operands,
    tile: &Tile,
    deform_group: usize,
    taps: &mut [Points],
) {
    let Geometry { output: [rows, columns], axes: [down, across], filter, .. } = *geometry;
    let (mut tops, mut lefts) = ([0.0; TILE], [0.0; TILE]);
    let (mut row, mut column) = (tile.pixels.start / columns, tile.pixels.start % columns);
    for (top, left) in tops.iter_mut().zip(&mut lefts) {
        *top = (row * down.stride) as f32 - down.padding as f32;
        *left = (column * across.stride) as f32 - across.padding as f32;
        (row, column) = if column + 1 == columns { (row + 1, 0) } else { (row, column + 1) };
    }
    let first_tap = (tile.image * filter.deform_groups + deform_group) * taps.len();
    let plane = |index: usize| index * rows * columns + tile.pixels.start;
    for (tap, points) in taps.iter_mut().enumerate() {
        let below = (tap / filter.kernel[1] * down.dilation) as f32;
        let beside = (tap % filter.kernel[1] * across.dilation) as f32;
        let tap = first_tap + tap;
        // Lanes past the last pixel read the next plane. Their results are never stored.
        for start in (0..tile.pixels.len()).step_by(S::f32s::LEN) {
            let y_offset = load_partial(simd, &operands.offset[plane(2 * tap) + start..]);
            let x_offset = load_partial(simd, &operands.offset[plane(2 * tap + 1) + start..]);
            let scale = match operands.mask {
                Some(mask) => load_partial(simd, &mask[plane(tap) + start..]),
                None => S::f32s::splat(simd, 1.0),
            };
            let y = load(simd, &tops[start..]) + below + y_offset;
            let x = load(simd, &lefts[start..]) + beside + x_offset;
            points.set(simd, start, y, x, scale);
        }
    }
}
