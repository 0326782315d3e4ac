//! The last step: from 8-bit pixels to planes of floats.

use fearless_simd::{Level, dispatch};

use super::Plan;
use crate::pipeline::picture::Picture;

/// `mean` and `std` are in the order of the planes.
#[derive(Clone, Copy)]
pub struct Normalization {
    pub channels: usize,
    /// Whether the first plane is blue.
    pub is_bgr: bool,
    pub mean: [f32; 3],
    pub std: [f32; 3],
}

impl Normalization {
    pub(super) const NONE: Self = Self { channels: 3, is_bgr: true, mean: [0.0; 3], std: [1.0; 3] };

    /// Fills all of `planes`, which have the plan's size, from the plan's `pixels`.
    pub fn write(&self, pixels: &Picture, plan: &Plan, planes: &mut [f32]) {
        let (level, margin, [width, height]) = (Level::new(), plan.margin(), plan.size());
        let ([left, top], [own_width, own_height]) = (margin.corner, pixels.size());
        for (index, plane) in planes.chunks_exact_mut(width * height).enumerate() {
            let (fill, scaling) = (margin.fill[index], [self.mean[index], self.std[index]]);
            plane[..top * width].fill(fill);
            plane[(top + own_height) * width..].fill(fill);
            for (y, row) in plane[top * width..].chunks_exact_mut(width).take(own_height).enumerate() {
                row[..left].fill(fill);
                row[left + own_width..].fill(fill);
                let (source, row) = (pixels.row(y), &mut row[left..]);
                dispatch!(level, _ => match (self.channels, if self.is_bgr { 2 - index } else { index }) {
                    (1, _) => scale::<1, 0>(source, scaling, row),
                    (_, 0) => scale::<3, 0>(source, scaling, row),
                    (_, 1) => scale::<3, 1>(source, scaling, row),
                    _ => scale::<3, 2>(source, scaling, row),
                });
            }
        }
    }
}

/// With its stride and start as constants, the loop becomes vector code.
#[inline(always)]
fn scale<const CHANNELS: usize, const CHANNEL: usize>(pixels: &[u8], [mean, std]: [f32; 2], row: &mut [f32]) {
    for (value, pixel) in row.iter_mut().zip(pixels.as_chunks::<CHANNELS>().0) {
        *value = (f32::from(pixel[CHANNEL]) - mean) / std;
    }
}
