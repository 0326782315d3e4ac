//! Deformable convolution on the CPU, with no column buffer.
//!
//! A task owns a few tiles of output pixels. For each block of input channels and each tile, it samples
//! every tap into a panel that stays in the L1 cache, and multiplies that by the block's weights.

use std::ops::Range;

use fearless_simd::dispatch;
use fearless_simd::prelude::*;

use super::{Filter, Geometry};
use crate::Result;
use crate::cpu::bilinear::{Points, fill_panel};
use crate::cpu::epilogue::Activation;
use crate::cpu::gemm::{self, BAND, Row, TILE};
use crate::cpu::lists::ScratchList;
use crate::cpu::math::sigmoid;
use crate::cpu::planes::{self, Block, Frame};
use crate::cpu::simd::{lanes, load, load_partial, prefetch};
use crate::cpu::tiling::{Task, Tiling, Work};
use crate::cpu::{Cpu, SharedSlice};
use crate::memory::host;

/// What sampling costs, as a number of output channels to multiply by. Measured.
const SAMPLING_COST: usize = 24;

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
    /// Whether it is the first to reach its output channels.
    is_first: bool,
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
        let mut values = host::with_capacity(weight.len())?;
        let mut blocks = host::with_capacity(filter.deform_groups * deform_channels.div_ceil(lanes))?;
        for deform_group in 0..filter.deform_groups {
            let end = (deform_group + 1) * deform_channels;
            for first in (end - deform_channels..end).step_by(lanes) {
                let channels = first..end.min(first + lanes);
                let groups = first / inputs..channels.end.div_ceil(inputs);
                let mut shares = host::with_capacity(groups.len())?;
                for group in groups {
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
                        is_first: own.start == group * inputs,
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
    /// Whether each image's offsets are followed by planes whose sigmoid is the mask.
    pub has_logits: bool,
    pub activation: Activation,
}

pub fn convolve(cpu: &Cpu, geometry: &Geometry, operands: &Operands, output: &mut [f32]) -> Result<()> {
    assert_eq!(operands.weight.filter, geometry.filter);
    let Filter { channels, output_channels, groups, .. } = geometry.filter;
    let frame = Frame::new(geometry.input[0], geometry.input[1])?;
    let mut blocks = cpu.scratch(&[geometry.images * channels * frame.positions() + Block::SLACK])?;
    interleave_input(cpu, geometry, operands, frame, &mut blocks)?;

    let pixels = geometry.output[0] * geometry.output[1];
    let unit = if groups == 1 { BAND } else { output_channels / groups };
    let work =
        Work { unit, fill_cost: if groups == 1 { SAMPLING_COST } else { 0 }, rows_per_tile: output_channels };
    let tiling = Tiling::new([geometry.images, output_channels, pixels], work, cpu.threads);
    let output = SharedSlice::new(output);
    cpu.for_each(tiling.count(), |index| {
        let task = tiling.task(index);
        let mut sums = cpu.scratch::<Row>(&[task.tiles().len(), task.channels.len()])?;
        let image = &blocks[task.image * channels * frame.positions()..];
        accumulate(cpu, geometry, operands, frame, image, &task, &mut sums)?;
        dispatch!(cpu.level, simd => for (row, channel) in task.channels.clone().enumerate() {
            let plane = (task.image * output_channels + channel) * pixels;
            let bias = operands.bias.map_or(0.0, |bias| bias[channel]);
            // SAFETY: no other task has these pixels of this plane.
            let part = unsafe { output.part(plane + task.pixels.start..plane + task.pixels.end) };
            for (part, sums) in part.chunks_mut(TILE).zip(sums[row..].iter().step_by(task.channels.len())) {
                operands.activation.finish(simd, sums, bias, None, part);
            }
        });
        Ok(())
    })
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

/// Computes the task's `sums`: for each of its tiles, a row for each of its channels.
fn accumulate(
    cpu: &Cpu,
    geometry: &Geometry,
    operands: &Operands,
    frame: Frame,
    image: &[f32],
    task: &Task,
    sums: &mut [Row],
) -> Result<()> {
    let (filter, weight) = (geometry.filter, operands.weight);
    let taps = filter.taps();
    let mut panel = cpu.scratch::<Row>(&[weight.blocks[0].channels.len(), taps])?;
    let mut points = ScratchList::new(cpu, &[task.tiles().len(), taps])?;
    points.extend(std::iter::repeat_n(Points::new(frame), task.tiles().len() * taps));
    let mut located_group = None;
    for ChannelBlock { channels, deform_group, shares } in &weight.blocks {
        let shares = shares.iter().map(|share| (share, overlap(&share.output_channels, &task.channels)));
        let shares = shares.filter(|(_, rows)| !rows.is_empty());
        if shares.clone().next().is_none() {
            continue;
        }
        let is_new_group = located_group.replace(deform_group) != Some(deform_group);
        let block = Block::new(&image[channels.start * frame.positions()..], frame, channels.len());
        let tiles = task.tiles().zip(points.chunks_mut(taps)).zip(sums.chunks_mut(task.channels.len()));
        for ((pixels, points), sums) in tiles {
            if is_new_group {
                let group = task.image * filter.deform_groups + deform_group;
                dispatch!(cpu.level, simd => locate(simd, geometry, operands, group, &pixels, points));
            }
            fill_panel(cpu.level, block, points, pixels.len(), &mut panel[..channels.len() * taps]);
            // Scattered reads from main memory are slow, so the next block's new rows are fetched in order.
            for position in leading_edge(geometry, frame, &pixels) {
                prefetch(image, channels.end * frame.positions() + position * channels.len());
            }
            for (share, rows) in shares.clone() {
                let depth = share.panel_rows.len();
                let start = share.start + (rows.start - share.output_channels.start) * depth;
                let multiply = if share.is_first { gemm::product } else { gemm::multiply };
                multiply(
                    cpu.level,
                    &weight.values[start..][..rows.len() * depth],
                    &panel[share.panel_rows.clone()],
                    &mut sums[rows.start - task.channels.start..][..rows.len()],
                    pixels.len(),
                );
            }
        }
    }
    Ok(())
}

/// The input positions that a tile is likely to be the first to read, if tiles are taken in order.
fn leading_edge(geometry: &Geometry, frame: Frame, pixels: &Range<usize>) -> Range<usize> {
    /// Rows past a pixel's own that a 3x3 kernel reaches with a large offset.
    const LEAD: usize = 8;
    let per_row = geometry.axes[0].stride.min(2) * frame.stride();
    let position = |pixel: usize| LEAD * frame.stride() + pixel * per_row / geometry.output[1];
    position(pixels.start)..position(pixels.end).min(frame.positions())
}

/// Works out where each tap of one deform group samples, for a tile. `group` counts through the batch.
#[inline(always)]
fn locate<S: Simd>(
    simd: S,
    geometry: &Geometry,
    operands: &Operands,
    group: usize,
    pixels: &Range<usize>,
    taps: &mut [Points],
) {
    let Geometry { output: [rows, columns], axes: [down, across], filter, .. } = *geometry;
    let (mut tops, mut lefts) = ([0.0; TILE], [0.0; TILE]);
    let (mut row, mut column) = (pixels.start / columns, pixels.start % columns);
    for (top, left) in tops.iter_mut().zip(&mut lefts) {
        *top = (row * down.stride) as f32 - down.padding as f32;
        *left = (column * across.stride) as f32 - across.padding as f32;
        (row, column) = if column + 1 == columns { (row + 1, 0) } else { (row, column + 1) };
    }
    // With logits, each image has half as many planes again.
    let per_image = filter.deform_groups * taps.len();
    let logit_planes = if operands.has_logits { group / filter.deform_groups * per_image } else { 0 };
    let first_logit = 2 * (group / filter.deform_groups + 1) * per_image;
    let first_tap = group * taps.len();
    let plane = |index: usize| index * rows * columns + pixels.start;
    for (tap, points) in taps.iter_mut().enumerate() {
        let below = (tap / filter.kernel[1] * down.dilation) as f32;
        let beside = (tap % filter.kernel[1] * across.dilation) as f32;
        let tap = first_tap + tap;
        // Lanes past the last pixel read the next plane. Their results are never stored.
        for start in (0..pixels.len()).step_by(S::f32s::LEN) {
            let y_offset = load_partial(simd, &operands.offset[plane(logit_planes + 2 * tap) + start..]);
            let x_offset = load_partial(simd, &operands.offset[plane(logit_planes + 2 * tap + 1) + start..]);
            let scale = match operands.mask {
                Some(mask) => load_partial(simd, &mask[plane(tap) + start..]),
                None if operands.has_logits => {
                    sigmoid(simd, load_partial(simd, &operands.offset[plane(first_logit + tap) + start..]))
                }
                None => S::f32s::splat(simd, 1.0),
            };
            let y = load(simd, &tops[start..]) + below + y_offset;
            let x = load(simd, &lefts[start..]) + beside + x_offset;
            points.set(simd, start, y, x, scale);
        }
    }
}
