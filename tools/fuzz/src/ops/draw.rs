//! Choices read from bytes, one byte each, so that a small change to the bytes is a small change to the case.

use std::ops::RangeInclusive;

use fastrand::Rng;
use rustops::tensor::HostTensor;

pub struct Draw<'a> {
    /// Once they run out, every choice is the first.
    bytes: std::slice::Iter<'a, u8>,
    /// For the values of tensors, which are too many to take a byte each.
    pub rng: Rng,
}

impl<'a> Draw<'a> {
    pub fn new(bytes: &'a [u8]) -> Self {
        let mut draw = Self { bytes: bytes.iter(), rng: Rng::with_seed(0) };
        draw.rng = Rng::with_seed(draw.size(0..=255) as u64);
        draw
    }

    pub fn size(&mut self, range: RangeInclusive<usize>) -> usize {
        let byte = self.bytes.next().map_or(0, |&byte| usize::from(byte));
        range.start() + byte % (range.end() - range.start() + 1)
    }

    pub fn pick<T: Clone>(&mut self, choices: &[T]) -> T {
        choices[self.size(0..=choices.len() - 1)].clone()
    }

    pub fn one_in(&mut self, count: usize) -> bool {
        self.size(1..=count) == count
    }

    pub fn flag(&mut self) -> i64 {
        self.one_in(2).into()
    }

    /// Mostly small, and now and then up to `most`, to cross the bounds of vectors and tiles.
    pub fn side(&mut self, most: usize) -> usize {
        let most = if self.one_in(3) { most } else { most.min(6) };
        self.size(1..=most)
    }

    pub fn floats(&mut self, shape: &[usize], reach: f32) -> HostTensor {
        HostTensor::random(shape, -reach..reach, &mut self.rng)
    }

    /// As int64 or int32.
    pub fn ints(&mut self, shape: &[usize], values: &[usize]) -> HostTensor {
        match self.one_in(2) {
            true => HostTensor::new(shape, &values.iter().map(|&value| value as i32).collect::<Vec<_>>()),
            false => HostTensor::new(shape, &values.iter().map(|&value| value as i64).collect::<Vec<_>>()),
        }
    }
}
