//! CARAFE on the CPU.
//!
//! A task owns a few channels of a band of rows. It stretches its input rows to the output's width,
//! inside a border of zeros, so that every tap is one load along the row.

use std::ops::Range;

use fearless_simd::dispatch;
use fearless_simd::prelude::*;

use super::{Carafe, Geometry};
use crate::Result;
use crate::cpu::simd::{MAX_LANES, load_partial, store_partial};
use crate::cpu::{Cpu, SharedSlice};

/// Channels that share each load of a mask. Their sums leave registers to spare on every processor.
const CHANNELS: usize = 8;

/// Input rows in a band: several times the kernel's, which neighbouring bands stretch too.
const ROWS: usize = 32;

struct Band {
    /// Counted across all images, like `planes`.
    group: usize,
    planes: Range<usize>,
    rows: Range<usize>,
}

pub fn reassemble(
    cpu: &Cpu,
    geometry: Geometry,
    input: &[f32],
    masks: &[f32],
    output: &mut [f32],
) -> Result<()> {
    if output.is_empty() {
        return Ok(());
    }
    let Geometry { op: Carafe { kernel, groups, .. }, images, channels, height, .. } = geometry;
    let channels = channels / groups;
    let (blocks, bands) = (channels.div_ceil(CHANNELS), height.div_ceil(ROWS));
    let output = SharedSlice::new(output);
    cpu.for_each(images * groups * bands * blocks, |task| {
        let (group, row, channel) =
            (task / blocks / bands, task / blocks % bands * ROWS, task % blocks * CHANNELS);
        let band = Band {
            group,
            planes: group * channels + channel..group * channels + channels.min(channel + CHANNELS),
            rows: row..height.min(row + ROWS),
        };
        let mut stretched = cpu.scratch(&[band.rows.len() + kernel - 1, CHANNELS, pitch(geometry)])?;
        stretch(geometry, &band, input, &mut stretched);
        dispatch!(cpu.level, simd => blend(simd, geometry, &band, &stretched, masks, &output));
        Ok(())
    })
}

/// The length of a stretched row, with room for a whole vector at its end.
fn pitch(geometry: Geometry) -> usize {
    (geometry.width + geometry.op.kernel - 1) * geometry.op.scale + MAX_LANES
}

fn stretch(geometry: Geometry, band: &Band, input: &[f32], stretched: &mut [f32]) {
    let Geometry { op: Carafe { kernel, scale, .. }, height, width, .. } = geometry;
    stretched.fill(0.0);
    for (index, stretched) in stretched.chunks_exact_mut(pitch(geometry)).enumerate() {
        let (plane, y) = (
            band.planes.start + index % CHANNELS,
            (band.rows.start + index / CHANNELS).wrapping_sub(kernel / 2),
        );
        if plane < band.planes.end && y < height {
            let (row, stretched) =
                (&input[(plane * height + y) * width..][..width], &mut stretched[kernel / 2 * scale..]);
            // Models double the size, and a constant lets the compiler vectorise that.
            if scale == 2 { repeat_each(row, 2, stretched) } else { repeat_each(row, scale, stretched) }
        }
    }
}

#[inline(always)]
fn repeat_each(row: &[f32], times: usize, stretched: &mut [f32]) {
    for (copies, &value) in stretched.chunks_exact_mut(times).zip(row) {
        copies.fill(value);
    }
}

#[inline(always)]
fn blend<S: Simd>(
    simd: S,
    geometry: Geometry,
    band: &Band,
    stretched: &[f32],
    masks: &[f32],
    output: &SharedSlice<f32>,
) {
    let (Carafe { kernel, scale, .. }, lanes) = (geometry.op, S::f32s::LEN);
    let (width, pitch) = (geometry.width * scale, pitch(geometry));
    let area = geometry.height * scale * width;
    let masks = &masks[band.group * kernel * kernel * area..];
    for y in band.rows.start * scale..band.rows.end * scale {
        let top = y / scale - band.rows.start;
        for x in (0..width).step_by(lanes) {
            let mut sums = [S::f32s::splat(simd, 0.0); CHANNELS];
            for i in 0..kernel {
                for j in 0..kernel {
                    let mask = load_partial(simd, &masks[(i * kernel + j) * area + y * width + x..]);
                    let tap = &stretched[(top + i) * CHANNELS * pitch + j * scale + x..]
                        [..(CHANNELS - 1) * pitch + lanes];
                    for (channel, sum) in sums.iter_mut().enumerate() {
                        // SAFETY: `tap` ends with the last channel's vector.
                        let values = unsafe { tap.get_unchecked(channel * pitch..channel * pitch + lanes) };
                        *sum = S::f32s::from_slice(simd, values).mul_add(mask, *sum);
                    }
                }
            }
            for (plane, sum) in band.planes.clone().zip(sums) {
                let end = plane * area + band.rows.end * scale * width;
                // SAFETY: no other task has these rows of this plane. The next row overwrites any spill.
                store_partial::<S>(sum, unsafe { output.part(plane * area + y * width + x..end) });
            }
        }
    }
}
