//! OpenCV has libpng turn a PNG file grey, which mixes in linear light if the file states its gamma.

use std::io::Cursor;

use png::{BitDepth, Decoder};

use super::{Picture, luma};
use crate::Result;

const SRGB: f64 = 0.45455;
/// Those of the sRGB profiles that libpng 1.6.43 knows.
const SRGB_PROFILE_LENGTHS: [usize; 6] = [3024, 3048, 3052, 3144, 60960, 60988];
/// Any that is nearer to 1 counts as 1.
const LEAST_DEPARTURE: f64 = 0.05;

/// A unit's difference from OpenCV's own would be several levels in the dark.
const LIBPNG: [u32; 3] = [9797, 19234, 3737];

pub struct Gamma {
    exponent: f64,
    /// The highest level of linear light.
    white: u16,
}

impl Gamma {
    pub fn of_png(file: &[u8]) -> Option<Self> {
        let reader = Decoder::new(Cursor::new(file)).read_info().ok()?;
        let info = reader.info();
        let is_srgb = info.icc_profile.as_deref().is_some_and(|profile| {
            SRGB_PROFILE_LENGTHS.contains(&profile.len()) && profile.array_windows().any(|own| own == b"sRGB")
        });
        let exponent = if is_srgb { SRGB } else { info.gamma()?.into_value().into() };
        let white = if info.bit_depth == BitDepth::Sixteen { u16::MAX } else { u8::MAX.into() };
        (exponent > 0.0 && (exponent - 1.0).abs() > LEAST_DEPARTURE).then_some(Self { exponent, white })
    }

    pub fn to_grey(&self, picture: &Picture) -> Result<Picture> {
        let table = |from: u16, to: u16, exponent: f64| -> Vec<u16> {
            let convert = |level| f64::from(to) * (f64::from(level) / f64::from(from)).powf(exponent);
            (0..=from).map(|level| convert(level).round() as u16).collect()
        };
        let (linear, stored) =
            (table(255, self.white, 1.0 / self.exponent), table(self.white, 255, self.exponent));
        picture.to_grey_by(|pixel| match pixel == [pixel[0]; 3] {
            true => pixel[0],
            false => {
                stored[luma(pixel.map(|level| linear[usize::from(level)].into()), LIBPNG) as usize] as u8
            }
        })
    }
}
