//! A layer's input, which may be several maps that are read as their concatenation.

use std::ops::Range;

use fearless_simd::{Level, dispatch};

use crate::Result;
use crate::cpu::Cpu;
use crate::cpu::rows::{Rows, RowsMut};

#[derive(Clone, Copy)]
pub struct Source<'a> {
    /// Each has a row for each pixel.
    pub parts: &'a [Rows<'a>],
    pub images: usize,
    pub size: [usize; 2],
}

impl<'a> Source<'a> {
    /// The parts of a range of channels, each with its place in that range.
    #[inline(always)]
    pub fn pieces(&self, channels: Range<usize>) -> impl Iterator<Item = (Rows<'a>, Range<usize>)> + use<'a> {
        let mut next = 0;
        self.parts.iter().filter_map(move |part| {
            let first = next;
            next += part.shape()[1];
            let (start, end) = (channels.start.max(first), channels.end.min(next));
            (start < end).then(|| {
                (part.columns(start - first..end - first), start - channels.start..end - channels.start)
            })
        })
    }

    /// A range of channels, if it lies in one part.
    pub fn whole(&self, channels: Range<usize>) -> Option<Rows<'a>> {
        let (rows, place) = self.pieces(channels.clone()).next()?;
        (place.len() == channels.len()).then_some(rows)
    }

    /// Points to pixels of one line of a `piece`, `step` apart. It skips those outside the map, whose line or
    /// column may have wrapped below 0.
    #[inline(always)]
    pub fn point_along(
        &self,
        piece: Rows,
        [image, y, left]: [usize; 3],
        step: usize,
        pixels: &mut [*const f32],
    ) {
        let [height, width] = self.size;
        if y >= height {
            return;
        }
        let line = piece.rows((image * height + y) * width..(image * height + y + 1) * width);
        let is_inside = left < width && (pixels.len() - 1) * step < width - left;
        let point = |x: usize| line.start().wrapping_add(x * line.stride());
        if is_inside {
            return pixels
                .iter_mut()
                .enumerate()
                .for_each(|(index, pixel)| *pixel = point(left + index * step));
        }
        for (index, pixel) in pixels.iter_mut().enumerate() {
            let x = left.wrapping_add(index * step);
            if x < width {
                *pixel = point(x);
            }
        }
    }

    pub fn copy_to(&self, level: Level, pixels: Range<usize>, channels: Range<usize>, to: &mut RowsMut) {
        dispatch!(level, simd => for (piece, place) in self.pieces(channels) {
            to.part(0..pixels.len(), place).copy_from(simd, piece.rows(pixels.clone()));
        });
    }

    /// The same maps as one, in parallel.
    pub fn join(&self, cpu: &Cpu, joined: &mut [f32]) -> Result<()> {
        let channels = self.parts.iter().map(|part| part.shape()[1]).sum();
        RowsMut::dense(joined, channels).for_each_band(cpu, 1, |pixels, mut band| {
            self.copy_to(cpu.level, pixels, 0..channels, &mut band);
            Ok(())
        })
    }
}
