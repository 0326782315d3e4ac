//! Any convolution as a matrix product, whose rows are the pixels' windows.

use std::ops::Range;

use fearless_simd::dispatch;

use super::windows::Windows;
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
        let windows = (!is_pointwise).then(|| Windows::of(cpu, layer, pixels.clone(), chosen)).transpose()?;
        part.groups().try_for_each(|group| {
            let channels = group * inputs..(group + 1) * inputs;
            let Some(windows) = &windows else {
                return with_pixels(cpu, layer, pixels.clone(), channels, |left| part.multiply(group, left));
            };
            let fill = |rows, depth, block: &mut RowsMut| {
                windows.copy_to(cpu.level, channels.clone(), [rows, depth], block);
            };
            part.multiply(group, Left::Filled(&fill))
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

pub fn shifted(range: Range<usize>, by: usize) -> Range<usize> {
    range.start + by..range.end + by
}
