//! Pictures of 8-bit pixels, and the edits that pre-processing makes, with OpenCV's and Pillow's arithmetic.

mod bilinear;
mod decode;
mod gamma;
mod resample;
mod warp;

use fearless_simd::{Level, dispatch};

pub use decode::Decoding;
pub use resample::Filter;

use crate::Result;
use crate::memory::host;

/// A width and a height.
pub type Size = [usize; 2];

/// Red, green and blue. A grey picture takes the first.
pub type Color = [u8; 3];

/// Rows of pixels, each grey or RGB. It is never empty.
#[derive(Clone)]
pub struct Picture {
    size: Size,
    channels: usize,
    pixels: Vec<u8>,
}

impl Picture {
    fn black(size: Size, channels: usize) -> Result<Self> {
        Ok(Self { size, channels, pixels: host::zeros(size[0] * size[1] * channels)? })
    }

    pub fn size(&self) -> Size {
        self.size
    }

    pub fn channels(&self) -> usize {
        self.channels
    }

    pub fn pixels(&self) -> &[u8] {
        &self.pixels
    }

    pub fn row(&self, y: usize) -> &[u8] {
        &self.pixels[y * self.row_len()..][..self.row_len()]
    }

    fn row_len(&self) -> usize {
        self.size[0] * self.channels
    }

    fn rows_mut(&mut self) -> impl Iterator<Item = &mut [u8]> {
        let len = self.row_len();
        self.pixels.chunks_exact_mut(len)
    }

    /// Of an RGB picture.
    pub fn to_grey(&self) -> Result<Self> {
        self.to_grey_by(|pixel| luma(pixel.map(u32::from), [9798, 19235, 3735]) as u8)
    }

    fn to_grey_by(&self, grey_of: impl Fn(Color) -> u8) -> Result<Self> {
        let mut grey = Self::black(self.size, 1)?;
        let pairs = grey.pixels.iter_mut().zip(self.pixels.as_chunks().0);
        dispatch!(Level::new(), _ => for (level, &pixel) in pairs {
            *level = grey_of(pixel);
        });
        Ok(grey)
    }

    /// A part of the picture. What lies outside it gets `fill`, so this both crops and pads.
    pub fn window(&self, corner: [isize; 2], size: Size, fill: Color) -> Result<Self> {
        let mut window = Self::black(size, self.channels)?;
        let blank = fill[..self.channels].repeat(size[0]);
        let [start, end] = [0, self.size[0]].map(|x| (x as isize - corner[0]).clamp(0, size[0] as isize));
        let (first, len) = ((start + corner[0]) as usize, (end - start) as usize * self.channels);
        for (y, row) in (corner[1]..).zip(window.rows_mut()) {
            row.copy_from_slice(&blank);
            if len > 0 && (0..self.size[1] as isize).contains(&y) {
                let source = &self.row(y as usize)[first * self.channels..][..len];
                row[start as usize * self.channels..][..len].copy_from_slice(source);
            }
        }
        Ok(window)
    }
}

/// The `weights` are in 32,768ths.
#[inline(always)]
fn luma([red, green, blue]: [u32; 3], weights: [u32; 3]) -> u32 {
    (weights[0] * red + weights[1] * green + weights[2] * blue + (1 << 14)) >> 15
}
