//! Where the pixels of a resized map lie in its input.

use super::{Attributes, Dim};
use crate::cuda::twin;
use crate::{Result, bail, ensure};

#[derive(Clone, Copy, PartialEq, Eq)]
enum Coordinates {
    Asymmetric,
    HalfPixel,
    /// The same, but an output of one pixel takes the first.
    TorchHalfPixel,
    AlignCorners,
}

/// ONNX's attributes, in the modes that PyTorch's `interpolate` exports.
pub struct Resizing {
    pub is_linear: bool,
    coordinates: Coordinates,
    scales: Option<[f32; 2]>,
}

twin! {
    "channels_last.cu": Mapping;
    /// Where an output's index lies in the input.
    #[derive(Clone, Copy)]
    pub struct Mapping {
        pub input: i32,
        shift: f32,
        factor: f32,
        divisor: f32,
    }
}

impl Mapping {
    fn position(self, index: usize) -> f32 {
        ((index as f32 + self.shift) * self.factor / self.divisor - self.shift).max(0.0)
    }

    /// The two places between which an index lies, and how far it is past the first.
    pub fn neighbours(self, index: usize) -> ([usize; 2], f32) {
        let position = self.position(index);
        ([0, 1].map(|step| (position as usize + step).min(self.input as usize - 1)), position.fract())
    }

    pub fn nearest(self, index: usize) -> usize {
        self.neighbours(index).0[0]
    }
}

impl Resizing {
    pub fn parse(attributes: &Attributes) -> Result<Self> {
        let coordinates =
            match attributes.text("coordinate_transformation_mode", Some("half_pixel"))?.as_str() {
                "asymmetric" => Coordinates::Asymmetric,
                "half_pixel" => Coordinates::HalfPixel,
                "pytorch_half_pixel" => Coordinates::TorchHalfPixel,
                "align_corners" => Coordinates::AlignCorners,
                other => bail!("coordinates cannot be '{other}'"),
            };
        let mode = attributes.text("mode", Some("nearest"))?;
        let floors = attributes.text("nearest_mode", Some("round_prefer_floor"))? == "floor";
        let is_nearest = mode == "nearest" && floors && coordinates == Coordinates::Asymmetric;
        ensure!(is_nearest || mode == "linear", "this mode '{mode}' is not supported");
        let scales = match attributes.floats("scales")?.as_deref() {
            None => None,
            Some(&[height, width]) if height > 0.0 && width > 0.0 => Some([height, width]),
            Some(other) => bail!("attribute 'scales' cannot be {other:?}"),
        };
        Ok(Self { is_linear: !is_nearest, coordinates, scales })
    }

    /// The output's shape, and each axis's mapping. Shapes have their channels last, and `sizes` has them second.
    pub fn geometry(&self, input: [usize; 4], sizes: Option<&[i64]>) -> Result<([usize; 4], [Mapping; 4])> {
        let shape = match (self.scales, sizes) {
            (Some([y, x]), None) => [input[0], scaled(input[1], y), scaled(input[2], x), input[3]],
            (
                None,
                Some(
                    &[
                        images @ 0..=i64::MAX,
                        channels @ 0..=i64::MAX,
                        height @ 0..=i64::MAX,
                        width @ 0..=i64::MAX,
                    ],
                ),
            ) => [images, height, width, channels].map(|size| size as usize),
            _ => bail!("the sizes {:?} must be four, and not negative", sizes.unwrap_or_default()),
        };
        let keeps_planes = shape[0] == input[0] && shape[3] == input[3];
        ensure!(keeps_planes || !self.is_linear, "a linear resize keeps the images and the channels");
        ensure!(shape.contains(&0) || !input.contains(&0), "an empty map cannot be enlarged");
        let mapping = |axis: usize| {
            let (from, to) = (input[axis] as f32, shape[axis] as f32);
            let given = self.scales.and_then(|scales| scales.get(axis.checked_sub(1)?).copied());
            let scale = given.unwrap_or(to / from);
            let (shift, factor, divisor) = match self.coordinates {
                _ if scale == 1.0 => (0.0, 1.0, 1.0),
                Coordinates::TorchHalfPixel | Coordinates::AlignCorners if shape[axis] == 1 => {
                    (0.0, 0.0, 1.0)
                }
                Coordinates::Asymmetric => (0.0, 1.0, scale),
                Coordinates::HalfPixel | Coordinates::TorchHalfPixel => (0.5, 1.0, scale),
                Coordinates::AlignCorners => (0.0, from - 1.0, to - 1.0),
            };
            Mapping { input: input[axis] as i32, shift, factor, divisor }
        };
        Ok((shape, [0, 1, 2, 3].map(mapping)))
    }

    /// The output's height and width, as far as the input's tell them.
    pub fn sides(&self, sides: [Dim; 2]) -> Option<[Dim; 2]> {
        let scales = self.scales?;
        Some([0, 1].map(|axis| sides[axis].map(|size| Some(scaled(size, scales[axis])))))
    }
}

fn scaled(size: usize, scale: f32) -> usize {
    (size as f32 * scale) as usize
}
