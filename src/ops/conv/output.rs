//! Where a convolution's sums go.

use std::ops::Range;

use fearless_simd::prelude::*;

use crate::Result;
use crate::cpu::epilogue::Activation;
use crate::cpu::simd::{MAX_LANES, prefetch};
use crate::cpu::{Cpu, SharedSlice};

pub struct Output<'a> {
    pub values: SharedSlice<'a, f32>,
    pub shape: [usize; 4],
    pub bias: &'a [f32],
    /// Of the same shape.
    pub residual: Option<&'a [f32]>,
    pub activation: Activation,
}

impl Output<'_> {
    #[inline(always)]
    pub fn plane_len(&self) -> usize {
        self.shape[2] * self.shape[3]
    }

    /// Where a pixel of an image's first channel lies.
    #[inline(always)]
    pub fn offset(&self, image: usize, pixel: usize) -> usize {
        image * self.shape[1] * self.plane_len() + pixel
    }

    /// Finishes a run of one channel, from an [`offset`](Self::offset) on.
    ///
    /// # Safety
    /// No other task writes these elements.
    #[inline(always)]
    pub unsafe fn write<S: Simd>(&self, simd: S, channel: usize, offset: usize, sums: &[f32]) {
        let start = channel * self.plane_len() + offset;
        let range = start..start + sums.len();
        let residual = self.residual.map(|residual| &residual[range.clone()]);
        // SAFETY: as the caller promises.
        self.activation.finish(simd, sums, self.bias[channel], residual, unsafe { self.values.part(range) });
    }

    /// Starts fetching what such a write will touch.
    #[inline(always)]
    pub fn prefetch(&self, channel: usize, offset: usize, len: usize) {
        let start = channel * self.plane_len() + offset;
        for line in 0..len.div_ceil(MAX_LANES) {
            let index = start + line * MAX_LANES;
            self.values.prefetch(index);
            if let Some(residual) = self.residual {
                prefetch(residual, index);
            }
        }
    }
}

/// A stretch of consecutive items that lies within one line of a grid.
#[derive(Clone, Copy)]
pub struct Run {
    pub line: usize,
    /// Of its first item, within the line.
    pub position: usize,
    /// Of its first item, within the range that was cut.
    pub column: usize,
    pub len: usize,
}

/// Cuts `items` at the ends of lines that are `line_len` long.
pub fn runs(items: Range<usize>, line_len: usize) -> impl Iterator<Item = Run> {
    (items.start / line_len..items.end.div_ceil(line_len)).map(move |line| {
        let (start, end) = (items.start.max(line * line_len), items.end.min((line + 1) * line_len));
        Run { line, position: start - line * line_len, column: start - items.start, len: end - start }
    })
}

/// `output = activation(a + b)`, where each size of one is the other's, or 1.
pub fn add_broadcast(
    cpu: &Cpu,
    terms: [(&[f32], [usize; 4]); 2],
    activation: Activation,
    output: &mut [f32],
) -> Result<()> {
    let [_, channels, height, width] = std::array::from_fn(|axis| terms[0].1[axis].max(terms[1].1[axis]));
    cpu.for_each_chunk(output, height * width, |plane, output| {
        for (y, output) in output.chunks_mut(width).enumerate() {
            let [a, b] = terms.map(|(values, [n, c, h, w])| {
                &values[((plane / channels % n * c + plane % c) * h + y % h) * w..][..w]
            });
            if a.len() == b.len() {
                output
                    .iter_mut()
                    .zip(a.iter().zip(b))
                    .for_each(|(sum, (a, b))| *sum = activation.apply(a + b));
            } else {
                let (row, single) = if b.len() == 1 { (a, b[0]) } else { (b, a[0]) };
                output.iter_mut().zip(row).for_each(|(sum, value)| *sum = activation.apply(value + single));
            }
        }
        Ok(())
    })
}
