//! From an instance's mask of probabilities to run lengths at the picture's size.

use fearless_simd::{Level, dispatch};

use super::{Output, Source, View};
use crate::Result;
use crate::pipeline::RunLengths;
use crate::pipeline::picture::Size;
use crate::pipeline::run_lengths::Encoder;
use crate::settings::Settings;

pub struct Masks {
    threshold: f32,
    /// Whether a mask covers its box, and not the whole input.
    covers_box: bool,
}

/// Where a picture's pixels lie along one axis of a map that is sampled bilinearly.
pub struct Axis {
    /// The first pixel that has a tap.
    start: usize,
    /// For each pixel, the sample before it, and the weight of the next. They never go back.
    pub taps: Vec<(usize, f32)>,
}

impl Axis {
    /// Beyond its ends, a map of `len` samples repeats them.
    pub fn new(pixels: std::ops::Range<usize>, len: usize, position: impl Fn(f64) -> f64) -> Self {
        let tap = |pixel| {
            let position = position(pixel as f64).max(0.0).min((len - 1) as f64);
            (position as usize, position.fract() as f32)
        };
        Self { start: pixels.start, taps: pixels.map(tap).collect() }
    }
}

impl Masks {
    pub fn read(Source { params, export, .. }: Source, settings: &mut Settings) -> Result<Self> {
        let is_pasted = export.0["post_processing"]["export_postprocess_mask"] == true;
        let covers_box = !params.0["rcnn"].is_null() && !is_pasted;
        Ok(Self { threshold: params.or_set(settings, "mask_thr_binary", 0.5)?, covers_box })
    }

    /// `extent` is the box's, along x and along y.
    pub fn paste(&self, mask: &Output, extent: [[f32; 2]; 2], view: &View) -> Result<RunLengths> {
        let [height, width] = mask.full_sizes("[boxes, height, width]")?;
        let (values, size) = (mask.floats()?, [width, height]);
        if !self.covers_box {
            let axes = [0, 1].map(|axis| {
                let (scale, offset) = (view.plan.mapping.scale[axis], view.plan.mapping.offset[axis]);
                let step = size[axis] as f64 / (view.plan.size()[axis] as f64 / scale).ceil();
                Axis::new(0..view.picture[axis], size[axis], |pixel| {
                    (pixel + offset / scale + 0.5) * step - 0.5
                })
            });
            return Ok(self.encode(&values, width, &axes, view.picture));
        }
        // It fades to 0 beyond the box.
        let mut framed = vec![0.0; (width + 2) * (height + 2)];
        for (row, own) in framed.chunks_exact_mut(width + 2).skip(1).zip(values.chunks_exact(width)) {
            row[1..=width].copy_from_slice(own);
        }
        let axes = [0, 1].map(|axis| {
            let [start, end] = extent[axis].map(f64::from);
            let [first, last] =
                [start.floor() - 1.0, end.ceil() + 1.0].map(|at| (at as usize).min(view.picture[axis]));
            let step = size[axis] as f64 / (end - start).max(1e-9);
            Axis::new(first..last, size[axis] + 2, |pixel| (pixel + 0.5 - start) * step + 0.5)
        });
        Ok(self.encode(&framed, width + 2, &axes, view.picture))
    }

    /// Pixels between two samples on one side of the threshold are on that side too, so few are interpolated.
    fn encode(&self, values: &[f32], width: usize, [across, down]: &[Axis; 2], picture: Size) -> RunLengths {
        let mut encoder = Encoder::new(picture, [across.start, down.start], across.taps.len());
        let first_pixel: Vec<_> =
            (0..=width).map(|at| across.taps.partition_point(|tap| tap.0 < at)).collect();
        let (mut line, mut passes, mut row) =
            (vec![0.0; width], vec![false; width], vec![false; across.taps.len()]);
        let level = Level::new();
        for &(y, weight) in &down.taps {
            let rows = [y, y + usize::from(weight > 0.0)].map(|y| &values[y * width..][..width]);
            dispatch!(level, _ => blend(rows, weight, self.threshold, &mut line, &mut passes));
            let mut start = 0;
            while start < width {
                let last = start + run_length(&passes[start..]) - 1;
                row[first_pixel[start]..first_pixel[last]].fill(passes[start]);
                let (before, after) = (line[last], line[(last + 1).min(width - 1)]);
                let between = first_pixel[last]..first_pixel[last + 1];
                for (pixel, (_, weight)) in row[between.clone()].iter_mut().zip(&across.taps[between]) {
                    *pixel = before + (after - before) * weight >= self.threshold;
                }
                start = last + 1;
            }
            encoder.push(&row);
        }
        encoder.finish()
    }
}

#[inline(always)]
fn blend([upper, lower]: [&[f32]; 2], weight: f32, threshold: f32, line: &mut [f32], passes: &mut [bool]) {
    for (((value, passes), upper), lower) in line.iter_mut().zip(passes).zip(upper).zip(lower) {
        *value = upper + (lower - upper) * weight;
        *passes = *value >= threshold;
    }
}

fn run_length(flags: &[bool]) -> usize {
    let own = flags[0];
    let skipped = 16 * flags.as_chunks::<16>().0.iter().take_while(|&&chunk| chunk == [own; 16]).count();
    skipped + flags[skipped..].iter().take_while(|&&flag| flag == own).count()
}
