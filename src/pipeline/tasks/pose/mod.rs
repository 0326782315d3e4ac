//! Top-down pose: the keypoints in one box.

mod blur;
mod heatmaps;

pub use heatmaps::Heatmaps;

use self::blur::Blur;
use super::{Output, Source, Task, View, peak, sigmoid};
use crate::pipeline::geometry::Point;
use crate::pipeline::{Argument, Field, Findings};
use crate::{Result, ensure};

/// A decoder of one pose.
pub trait Keypoints: Send + Sync {
    const OUTPUTS: &[&str] = &["output"];

    /// Each in the input's pixels, with its score. `input` is the input's size.
    fn keypoints(&self, outputs: &[Output], input: Point) -> Result<Vec<(Point, f32)>>;
}

impl<T: Keypoints> Task for T {
    fn outputs(&self) -> &'static [&'static str] {
        T::OUTPUTS
    }

    fn fields(&self) -> Vec<Field> {
        vec![Field::Count, Field::Keypoints]
    }

    fn crops(&self) -> Option<Argument> {
        Some(Argument::Boxes)
    }

    fn decode(&self, outputs: &[Output], view: &View, found: &mut Findings) -> Result<()> {
        let points = self.keypoints(outputs, view.plan.size().map(|side| side as f32))?;
        found.keypoints.push(points.into_iter().map(|(point, score)| view.keypoint(point, score)).collect());
        Ok(())
    }
}

impl View<'_> {
    pub(super) fn keypoint(&self, point: Point, score: f32) -> [f32; 3] {
        let [x, y] = self.plan.mapping.to_picture(point);
        [x, y, score]
    }
}

/// Coordinates as classes, along each axis.
pub struct SimCc {
    split_ratio: f32,
    /// Whether the graph has found the peaks.
    is_decoded: bool,
    /// For DARK's refinement along x and along y.
    blurs: Option<[Blur; 2]>,
}

impl SimCc {
    pub fn read(Source { params, .. }: Source) -> Result<Self> {
        let mut blurs = None;
        if params.or("use_dark", false)? {
            let sigma = params.or("sigma", crate::pipeline::params::Repeated([6.0f64; 2]))?.0;
            let [x, y] =
                sigma.map(|sigma| Blur::new((((sigma * 20.0 - 7.0) / 3.0) as usize).saturating_sub(1) | 1));
            blurs = Some([x?, y?]);
        }
        let split_ratio = params.or("simcc_split_ratio", 2.0)?;
        ensure!(split_ratio > 0.0, "'simcc_split_ratio' must be positive");
        Ok(Self { split_ratio, is_decoded: params.or("export_postprocess", false)?, blurs })
    }
}

impl Keypoints for SimCc {
    const OUTPUTS: &[&str] = &["simcc_x", "simcc_y"];

    fn keypoints(&self, outputs: &[Output], _: Point) -> Result<Vec<(Point, f32)>> {
        let ([count, width], xs, ys) =
            (outputs[0].full_sizes("[keypoints, bins]")?, outputs[0].floats()?, outputs[1].floats()?);
        if self.is_decoded {
            ensure!(
                width == 2 && ys.len() == count,
                "with export_postprocess, the network must give points and scores"
            );
            return Ok(xs.as_chunks().0.iter().copied().zip(ys.iter().copied()).collect());
        }
        let layout = format!("[{count}, bins]");
        let [own_count, height] = outputs[1].full_sizes(&layout)?;
        if own_count != count {
            return Err(outputs[1].unfit(&layout));
        }
        let keypoint = |bins: (&[f32], &[f32])| {
            let bins = <[_; 2]>::from(bins);
            let peaks = bins.map(peak);
            let score = peaks[0].1.min(peaks[1].1);
            let position = |axis: usize| {
                let at = if score > 0.0 { peaks[axis].0 as isize } else { -1 };
                let step = self.blurs.as_ref().map_or(0.0, |blurs| newton_step(bins[axis], at, &blurs[axis]));
                (at as f32 - step) / self.split_ratio
            };
            ([0, 1].map(position), score)
        };
        Ok(xs.chunks_exact(width).zip(ys.chunks_exact(height)).map(keypoint).collect())
    }
}

/// How far `at` lies past the top of the parabola that fits the blurred bins' logarithms.
fn newton_step(bins: &[f32], at: isize, blur: &Blur) -> f32 {
    let blurred = blur.keeping_peak(bins, bins.len());
    let log =
        |step: isize| blurred[(at + step).clamp(0, bins.len() as isize - 1) as usize].clamp(0.001, 50.0).ln();
    0.5 * (log(1) - log(-1)) / (1e-9 + 0.25 * (log(2) - 2.0 * log(0) + log(-2)))
}

/// Coordinates as shares of the input. RLE adds two of uncertainty.
pub struct Regression;

impl Keypoints for Regression {
    fn keypoints(&self, outputs: &[Output], input: Point) -> Result<Vec<(Point, f32)>> {
        const LAYOUT: &str = "[keypoints, 2 or 4]";
        let [_, width @ (2 | 4)] = outputs[0].sizes(LAYOUT)? else { return Err(outputs[0].unfit(LAYOUT)) };
        let keypoint = |values: &[f32]| {
            let doubt: f32 = values[2..].iter().map(|&logit| sigmoid(logit) / 2.0).sum();
            ([values[0] * input[0], values[1] * input[1]], 1.0 - doubt)
        };
        Ok(outputs[0].floats()?.chunks_exact(width).map(keypoint).collect())
    }
}
