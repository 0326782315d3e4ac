//! The tensors of a pipeline's requests and answers.

use super::Crop;
use super::geometry::Quad;
use crate::tensor::DType;
use crate::{Result, ensure};

const MOST_CROPS: usize = 4096;

/// One picture's part of a tensor. A size of -1 varies.
pub struct Port {
    pub name: &'static str,
    pub dtype: DType,
    pub dims: &'static [i64],
}

/// What a request brings for each picture.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Argument {
    Image,
    ScoreThreshold,
    Boxes,
    Quads,
}

impl Argument {
    pub fn port(self) -> Port {
        let (name, dtype, dims): (_, _, &[i64]) = match self {
            Self::Image => ("image", DType::String, &[1]),
            Self::ScoreThreshold => ("score_threshold", DType::F32, &[1]),
            Self::Boxes => ("input_boxes", DType::F32, &[-1, 4]),
            Self::Quads => ("input_quads", DType::F32, &[-1, 4, 2]),
        };
        Port { name, dtype, dims }
    }

    /// The boxes or quads in `values`. Those of only zeros are padding.
    pub fn crops(self, values: &[f32]) -> Result<Vec<Crop>> {
        let name = self.port().name;
        ensure!(values.iter().all(|value| value.is_finite()), "{name} holds a number that is not finite");
        let rows = values.chunks_exact(if self == Self::Boxes { 4 } else { 8 });
        let rows = rows.filter(|row| row.iter().any(|&value| value != 0.0));
        ensure!(rows.clone().count() <= MOST_CROPS, "{name} is over the limit of {MOST_CROPS} for a picture");
        let crop = |row: &[f32]| {
            let &[left, top, right, bottom] = row else {
                return Ok(Crop::Quad(bytemuck::cast_slice::<_, Quad>(row)[0]));
            };
            ensure!(
                left <= right && top <= bottom,
                "{name} holds {row:?}, which is not left, top, right, bottom"
            );
            Ok(Crop::Box([left, top, right, bottom]))
        };
        rows.map(crop).collect()
    }
}

/// What an answer holds for each picture.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Field {
    ImageSize,
    Count,
    Boxes,
    RotatedBoxes,
    Quads,
    Polygons,
    Scores,
    Labels,
    Masks,
    LabelMap(DType),
    Texts,
    TextScores,
    Keypoints,
}

impl Field {
    pub fn port(self) -> Port {
        use DType::{F32, I32};
        let (name, dtype, dims): (_, _, &[i64]) = match self {
            Self::ImageSize => ("image_size", I32, &[2]),
            Self::Count => ("count", I32, &[1]),
            Self::Boxes => ("boxes", F32, &[-1, 4]),
            Self::RotatedBoxes => ("boxes", F32, &[-1, 5]),
            Self::Quads => ("quads", F32, &[-1, 4, 2]),
            Self::Polygons => ("polygons", F32, &[-1, -1, 2]),
            Self::Scores => ("scores", F32, &[-1]),
            Self::Labels => ("labels", I32, &[-1]),
            Self::Masks => ("masks", DType::String, &[-1]),
            Self::LabelMap(dtype) => ("mask", dtype, &[-1, -1]),
            Self::Texts => ("texts", DType::String, &[-1]),
            Self::TextScores => ("text_scores", F32, &[-1]),
            Self::Keypoints => ("keypoints", F32, &[-1, -1, 3]),
        };
        Port { name, dtype, dims }
    }
}
