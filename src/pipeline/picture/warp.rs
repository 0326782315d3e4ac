//! OpenCV's bilinear affine warp, to the bit. It finds positions in 1024ths of a pixel, and weights in 32nds.

use fearless_simd::prelude::*;
use fearless_simd::{Level, dispatch};

use super::bilinear::{PAIR_BYTES, weigh_pair};
use super::{Color, Picture, Size};
use crate::Result;

impl Picture {
    /// Pixel (x, y) of the result lies at `matrix` times (x, y, 1) in this picture, which `fill` surrounds.
    pub fn warp(&self, matrix: [[f64; 3]; 2], size: Size, fill: Color) -> Result<Self> {
        let mut target = Self::black(size, self.channels)?;
        dispatch!(Level::new(), simd => match self.channels {
            1 => self.warp_into(simd, &mut target, matrix, [fill[0]]),
            _ => self.warp_into(simd, &mut target, matrix, fill),
        });
        Ok(target)
    }

    #[inline(always)]
    fn warp_into<S: Simd, const C: usize>(
        &self,
        simd: S,
        target: &mut Self,
        matrix: [[f64; 3]; 2],
        fill: [u8; C],
    ) {
        let fixed = |position: f64| i64::from((1024.0 * position).round_ties_even() as i32);
        let steps: Vec<_> = (0..target.size[0]).map(|x| matrix.map(|row| fixed(row[0] * x as f64))).collect();
        let (pixels, [width, height]) = (self.pixels.as_chunks::<C>().0, self.size.map(|side| side as i64));
        // The channels lie 20 bits apart in one word, so that one multiplication weights them all.
        let spread =
            |pixel: [u8; C]| pixel.iter().rev().fold(0, |word, &level| word << 20 | u64::from(level));
        let read = |x: i64, y: i64| match (0..width).contains(&x) && (0..height).contains(&y) {
            true => spread(pixels[(y * width + x) as usize]),
            false => spread(fill),
        };
        for (y, row) in target.rows_mut().enumerate() {
            let start = matrix.map(|row| fixed(row[1] * y as f64 + row[2]) + 16);
            for (pixel, step) in row.as_chunks_mut::<C>().0.iter_mut().zip(&steps) {
                let (x, y) = ((start[0] + step[0]) >> 5, (start[1] + step[1]) >> 5);
                let (left, top, right_share, lower_share) =
                    (x >> 5, y >> 5, (x & 31) as u64, (y & 31) as u64);
                let at = 3 * (top * width + left);
                if C == 3
                    && (0..width - 1).contains(&left)
                    && top >= 0
                    && (at + 3 * width) as usize + PAIR_BYTES <= self.pixels.len()
                {
                    let weights =
                        |share: u64| [(32 - right_share) * share, right_share * share].map(|own| own as u16);
                    let upper = weigh_pair(simd, &self.pixels[at as usize..], weights(32 - lower_share));
                    let lower =
                        weigh_pair(simd, &self.pixels[(at + 3 * width) as usize..], weights(lower_share));
                    let levels = (upper + lower + 512) >> 10;
                    *pixel = std::array::from_fn(|channel| levels[channel] as u8);
                    continue;
                }
                if !(-1..width).contains(&left) || !(-1..height).contains(&top) {
                    *pixel = fill;
                    continue;
                }
                let line = |y| read(left, y) * (32 - right_share) + read(left + 1, y) * right_share;
                let sums =
                    line(top) * (32 - lower_share) + line(top + 1) * lower_share + 512 * spread([1; C]);
                *pixel = std::array::from_fn(|channel| (sums >> (20 * channel + 10)) as u8);
            }
        }
    }
}
