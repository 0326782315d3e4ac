//! Text detection by differentiable binarisation (DBNet), and what all text detectors share.

use serde::Deserialize;

use super::{Output, Source, Task, View};
use crate::Result;
use crate::pipeline::geometry::{self, Pixel, Point, Rectangle};
use crate::pipeline::{Field, Findings};
use crate::settings::Settings;

/// How a region of text is given.
#[derive(Clone, Copy, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Form {
    Quad,
    /// With its outline too.
    Poly,
}

impl Form {
    pub fn read(source: Source, settings: &mut Settings) -> Result<Self> {
        source.params.or_set(settings, "text_repr_type", Self::Quad)
    }

    pub fn fields(self) -> Vec<Field> {
        let polygons = (self == Self::Poly).then_some(Field::Polygons);
        [Field::Count, Field::Quads, Field::Scores].into_iter().chain(polygons).collect()
    }

    /// Adds a region, unless it is too slight. `place` takes a point of the network's map to the picture.
    pub fn add(
        self,
        outline: &[Pixel],
        score: f32,
        least_width: f64,
        place: impl Fn(Point) -> Point,
        found: &mut Findings,
    ) {
        let rectangle = Rectangle::around(outline);
        match self {
            Self::Quad if rectangle.sides.iter().any(|&side| side < least_width) => return,
            Self::Poly if outline.len() < 4 => return,
            Self::Quad => {}
            Self::Poly => {
                found.polygons.push(outline.iter().map(|pixel| place(pixel.map(|at| at as f32))).collect())
            }
        }
        found.quads.push(geometry::clockwise(rectangle.corners().map(place)));
        found.scores.push(score);
    }
}

pub struct Binarized {
    form: Form,
    threshold: f32,
    mask_threshold: f32,
    unclip_ratio: f64,
    least_width: f64,
    epsilon_ratio: f64,
    most_candidates: usize,
}

impl Binarized {
    pub fn read(source @ Source { params, .. }: Source, settings: &mut Settings) -> Result<Self> {
        let own = Self {
            form: Form::read(source, settings)?,
            threshold: source.threshold(settings, "min_text_score", 0.3)?,
            mask_threshold: params.or_set(settings, "mask_thr", 0.3)?,
            unclip_ratio: params.or_set(settings, "unclip_ratio", 1.5)?,
            least_width: params.or_set(settings, "min_text_width", 5.0)?,
            epsilon_ratio: params.or_set(settings, "epsilon_ratio", 0.01)?,
            most_candidates: params.or_set(settings, "max_candidates", 3000)?,
        };
        crate::ensure!((0.0..=100.0).contains(&own.unclip_ratio), "'unclip_ratio' must be from 0 to 100");
        Ok(own)
    }
}

impl Task for Binarized {
    fn fields(&self) -> Vec<Field> {
        self.form.fields()
    }

    fn threshold(&self) -> Option<f32> {
        Some(self.threshold)
    }

    fn decode(&self, outputs: &[Output], view: &View, found: &mut Findings) -> Result<()> {
        let output = if let [1, _, _] = outputs[0].shape { outputs[0].entry(0)? } else { outputs[0] };
        let ([height, width], map) = (output.full_sizes("[height, width]")?, output.floats()?);
        let borders =
            geometry::borders(&map, [width, height], |probability| probability > self.mask_threshold)?;
        // MMOCR takes them in OpenCV's order, and one more than it says.
        for border in borders.iter().rev().take(self.most_candidates.saturating_add(1)) {
            let polygon = geometry::simplify(&border, self.epsilon_ratio * geometry::perimeter(&border));
            if polygon.len() < 4 {
                continue;
            }
            let score = geometry::mean_inside(&map, width, &polygon);
            let distance =
                geometry::signed_area(&polygon).abs() * self.unclip_ratio / geometry::perimeter(&polygon);
            if score >= view.threshold
                && let Some(outline) = geometry::grow(&polygon, distance)
            {
                self.form.add(
                    &outline,
                    score,
                    self.least_width,
                    |point| view.plan.mapping.to_picture(point),
                    found,
                );
            }
        }
        Ok(())
    }
}
