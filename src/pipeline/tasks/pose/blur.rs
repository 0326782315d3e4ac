//! OpenCV's Gaussian blur, whose spread follows from its size.

use crate::pipeline::tasks::peak;
use crate::{Result, ensure};

/// OpenCV has tables for these sizes.
const SMALL: [&[f32]; 5] = [
    &[1.0],
    &[1.0, 2.0, 1.0],
    &[1.0, 4.0, 6.0, 4.0, 1.0],
    &[2.0, 7.0, 14.0, 18.0, 14.0, 7.0, 2.0],
    &[4.0, 13.0, 30.0, 51.0, 60.0, 51.0, 30.0, 13.0, 4.0],
];

pub struct Blur(Vec<f32>);

impl Blur {
    pub fn new(size: usize) -> Result<Self> {
        ensure!(size % 2 == 1 && size < 1000, "a blur's size must be odd and under 1000, not {size}");
        let (reach, sigma) = ((size / 2) as f32, 0.15 * size as f32 + 0.35);
        let bell = || (0..size).map(|at| (-0.5 * ((at as f32 - reach) / sigma).powi(2)).exp()).collect();
        let weights: Vec<_> = SMALL.get(size / 2).map_or_else(bell, |table| table.to_vec());
        let total: f32 = weights.iter().sum();
        Ok(Self(weights.iter().map(|weight| weight / total).collect()))
    }

    /// With zeros round the map, and scaled so that the greatest value stays what it was.
    pub fn keeping_peak(&self, map: &[f32], width: usize) -> Vec<f32> {
        let mut blurred = self.apply(map, width, |at, len| usize::try_from(at).ok().filter(|&at| at < len));
        let factor = peak(map).1 / peak(&blurred).1;
        blurred.iter_mut().filter(|_| factor.is_finite()).for_each(|value| *value *= factor);
        blurred
    }

    /// With the map mirrored about its outer pixels.
    pub fn mirroring(&self, map: &[f32], width: usize) -> Vec<f32> {
        self.apply(map, width, |at, len| {
            let period = (2 * len - 2).max(1);
            let at = at.unsigned_abs() % period;
            Some(at.min(period - at))
        })
    }

    /// `source` says which of a line's `len` values stands at a position, which may be outside it.
    fn apply(&self, map: &[f32], width: usize, source: impl Fn(isize, usize) -> Option<usize>) -> Vec<f32> {
        let (reach, height) = (self.0.len() as isize / 2, map.len() / width);
        let add = |sums: &mut [f32], values: &[f32], weight: f32| {
            sums.iter_mut().zip(values).for_each(|(sum, value)| *sum += value * weight)
        };
        let (mut blurred, mut line, mut padded) = (vec![0.0; map.len()], vec![0.0; width], Vec::new());
        for (y, row) in (0..).zip(blurred.chunks_exact_mut(width)) {
            line.fill(0.0);
            for (y, &weight) in (y - reach..).zip(&self.0) {
                source(y, height).inspect(|y| add(&mut line, &map[y * width..], weight));
            }
            padded.clear();
            padded
                .extend((-reach..width as isize + reach).map(|x| source(x, width).map_or(0.0, |x| line[x])));
            self.0.iter().enumerate().for_each(|(x, &weight)| add(row, &padded[x..], weight));
        }
        blurred
    }
}
