//! Detectors. Their graphs have done NMS, and pad what is left with scores of 0.

use super::masks::Masks;
use super::{Output, Source, Task, View};
use crate::Result;
use crate::pipeline::geometry::{Rectangle, clockwise};
use crate::pipeline::params::setting;
use crate::pipeline::{Field, Findings};
use crate::runtime::parallel;
use crate::settings::Settings;

/// What comes with each box.
pub enum Extra {
    None,
    Masks(Masks),
    /// In place of a label.
    Keypoints,
}

pub struct Detector {
    threshold: f32,
    /// What both of a box's sides must pass.
    least_side: Option<f32>,
    extra: Extra,
}

/// A row of `dets` that has passed the threshold.
struct Detection<const N: usize> {
    index: usize,
    /// They end with the score.
    values: [f32; N],
    label: i32,
}

fn detections<const N: usize>(
    dets: &Output,
    labels: Option<&Output>,
    view: &View,
) -> Result<Vec<Detection<N>>> {
    let layout = format!("[boxes, {N}]");
    let [count, width] = dets.sizes(&layout)?;
    if width != N {
        return Err(dets.unfit(&layout));
    }
    let labels = match labels {
        Some(labels) if labels.shape != [count] => return Err(labels.unfit(&format!("[{count}]"))),
        Some(labels) => labels.floats()?,
        None => vec![0.0; count].into(),
    };
    let dets = dets.floats()?;
    let all = dets.as_chunks::<N>().0.iter().zip(labels.iter()).enumerate();
    let all = all.map(|(index, (&values, &label))| Detection { index, values, label: label as i32 });
    let is_kept = |Detection { values, label, .. }: &Detection<N>| {
        values[N - 1] > view.threshold.max(0.0)
            && values.iter().all(|value| value.is_finite())
            && view.kept_label.is_none_or(|kept| kept == *label)
    };
    Ok(all.filter(is_kept).collect())
}

impl Detector {
    pub fn read(source: Source, extra: Extra, settings: &mut Settings) -> Result<Self> {
        let threshold = source.threshold(settings, "score_thr", 0.0)?;
        // An R-CNN's is that of its proposals.
        let own = source.params.get("min_bbox_size")?.filter(|_| source.params.0["rcnn"].is_null());
        Ok(Self { threshold, least_side: setting(settings, "min_bbox_size")?.or(own), extra })
    }

    /// With their corners in the picture's coordinates, though maybe outside it.
    fn kept(&self, outputs: &[Output], view: &View) -> Result<Vec<Detection<5>>> {
        let labels = (!matches!(self.extra, Extra::Keypoints)).then(|| &outputs[1]);
        let mut kept = detections::<5>(&outputs[0], labels, view)?;
        for corner in kept.iter_mut().flat_map(|own| own.values.as_chunks_mut::<2>().0) {
            *corner = view.plan.mapping.to_picture(*corner);
        }
        kept.retain(|Detection { values: [left, top, right, bottom, _], .. }| {
            let side = (right - left).min(bottom - top);
            side >= 0.0 && self.least_side.is_none_or(|least| side > least)
        });
        Ok(kept)
    }
}

fn clamped(detection: &Detection<5>, view: &View) -> [f32; 4] {
    std::array::from_fn(|index| detection.values[index].clamp(0.0, view.picture[index % 2] as f32))
}

impl Task for Detector {
    fn outputs(&self) -> &'static [&'static str] {
        match self.extra {
            Extra::None => &["dets", "labels"],
            Extra::Masks(_) => &["dets", "labels", "masks"],
            Extra::Keypoints => &["dets", "keypoints"],
        }
    }

    fn fields(&self) -> Vec<Field> {
        let own: &[_] = match self.extra {
            Extra::None => &[Field::Labels],
            Extra::Masks(_) => &[Field::Labels, Field::Masks],
            Extra::Keypoints => &[Field::Keypoints],
        };
        [&[Field::Count, Field::Boxes, Field::Scores], own].concat()
    }

    fn threshold(&self) -> Option<f32> {
        Some(self.threshold)
    }

    fn needed_masks(&self, others: &[Output], view: &View) -> Result<usize> {
        Ok(self.kept(others, view)?.last().map_or(0, |last| last.index + 1))
    }

    fn decode(&self, outputs: &[Output], view: &View, found: &mut Findings) -> Result<()> {
        let kept = self.kept(outputs, view)?;
        (found.boxes, found.scores) = kept.iter().map(|own| (clamped(own, view), own.values[4])).unzip();
        match &self.extra {
            Extra::Keypoints => {
                for own in &kept {
                    let points = outputs[1].entry(own.index)?;
                    let Ok([_, 3]) = points.sizes("") else {
                        return Err(outputs[1].unfit("[boxes, keypoints, 3]"));
                    };
                    let place = |&[x, y, score]: &[f32; 3]| view.keypoint([x, y], score);
                    found.keypoints.push(points.floats()?.as_chunks().0.iter().map(place).collect());
                }
                return Ok(());
            }
            Extra::Masks(masks) => {
                let paste = |own: &Detection<5>| {
                    let [left, top, right, bottom, _] = own.values;
                    masks.paste(&outputs[2].entry(own.index)?, [[left, right], [top, bottom]], view)
                };
                found.masks = parallel::map(&kept, paste).into_iter().collect::<Result<_>>()?;
            }
            Extra::None => {}
        }
        found.labels = kept.iter().map(|own| own.label).collect();
        Ok(())
    }
}

pub struct RotatedDetector {
    threshold: f32,
}

impl RotatedDetector {
    pub fn read(source: Source, settings: &mut Settings) -> Result<Self> {
        Ok(Self { threshold: source.threshold(settings, "score_thr", 0.05)? })
    }
}

impl Task for RotatedDetector {
    fn outputs(&self) -> &'static [&'static str] {
        &["dets", "labels"]
    }

    fn fields(&self) -> Vec<Field> {
        vec![Field::Count, Field::RotatedBoxes, Field::Quads, Field::Scores, Field::Labels]
    }

    fn threshold(&self) -> Option<f32> {
        Some(self.threshold)
    }

    fn decode(&self, outputs: &[Output], view: &View, found: &mut Findings) -> Result<()> {
        let [a, b] = view.plan.mapping.scale.map(f64::recip);
        for Detection { values, label, .. } in detections::<6>(&outputs[0], Some(&outputs[1]), view)? {
            let [x, y] = view.plan.mapping.to_picture([values[0], values[1]]);
            let [_, _, width, height, angle, _] = values.map(f64::from);
            // A stretch makes a parallelogram of the box. This keeps its sides' lengths, and the first's
            // direction.
            let (sin, cos) = angle.sin_cos();
            let sides = [width * (a * cos).hypot(b * sin), height * (a * sin).hypot(b * cos)];
            let angle = if a == b { angle } else { (b * sin).atan2(a * cos) };
            let rectangle =
                Rectangle { center: [x.into(), y.into()], sides, direction: [angle.cos(), angle.sin()] };
            found.rotated_boxes.push([x, y, sides[0] as f32, sides[1] as f32, angle as f32]);
            found.quads.push(clockwise(rectangle.corners()));
            found.scores.push(values[5]);
            found.labels.push(label);
        }
        Ok(())
    }
}
