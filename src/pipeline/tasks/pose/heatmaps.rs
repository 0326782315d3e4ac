//! Keypoints as the peaks of heatmaps, refined as each of MMPose's codecs does it.

use super::{Blur, Keypoints};
use crate::pipeline::geometry::Point;
use crate::pipeline::tasks::{Output, Source, peak};
use crate::{Result, bail, ensure};

pub enum Heatmaps {
    /// A quarter of a pixel toward the higher neighbour.
    Msra,
    /// DARK: a step of Newton's on the logarithm.
    Dark(Blur),
    Udp(Blur),
    /// Each heatmap is followed by maps of offsets along x and y.
    UdpCombined {
        blur: Blur,
        radius_factor: f32,
    },
    Megvii(Blur),
}

impl Heatmaps {
    pub fn read(Source { params, .. }: Source) -> Result<Self> {
        let size = params.length("blur_kernel_size")?.unwrap_or(11);
        Ok(match &*params.or("type", "MSRAHeatmap".to_owned())? {
            "MSRAHeatmap" if params.or("unbiased", false)? => Self::Dark(Blur::new(size)?),
            "MSRAHeatmap" => Self::Msra,
            "UDPHeatmap" if params.0["heatmap_type"] == "combined" => Self::UdpCombined {
                blur: Blur::new(2 * size + 1)?,
                radius_factor: params.or("radius_factor", 0.0546875)?,
            },
            "UDPHeatmap" => Self::Udp(Blur::new(size)?),
            "MegviiHeatmap" => Self::Megvii(Blur::new(params.needed_length("kernel_size")?)?),
            other => bail!("rustops has no codec '{other}'"),
        })
    }

    /// In the heatmap's pixels. `planes` are one keypoint's.
    fn locate(&self, planes: &[f32], width: usize, height: usize) -> (Point, f32) {
        let heat = &planes[..width * height];
        let blurred = match self {
            Self::Msra => Vec::new(),
            Self::Dark(blur) | Self::Udp(blur) | Self::Megvii(blur) => blur.keeping_peak(heat, width),
            Self::UdpCombined { blur, .. } => blur.mirroring(heat, width),
        };
        let searches_blurred = matches!(self, Self::Megvii(_) | Self::UdpCombined { .. });
        let (index, top) = peak(if searches_blurred { &blurred } else { heat });
        let score = if let Self::Megvii(_) = self { top / 255.0 + 0.5 } else { top };
        if top <= 0.0 {
            return ([-1.0; 2], score);
        }
        let (x, y) = (index % width, index / width);
        // Beyond an edge, its values repeat.
        let near = |map: &[f32], dx, dy| {
            map[y.saturating_add_signed(dy).min(height - 1) * width
                + x.saturating_add_signed(dx).min(width - 1)]
        };
        let is_inside = |margin| [1 < x && x + margin < width, 1 < y && y + margin < height];
        let quarter = |map: &[f32], dx: isize, dy: isize| match near(map, dx, dy) - near(map, -dx, -dy) {
            0.0 => 0.0,
            slope => 0.25f32.copysign(slope),
        };
        let step = match self {
            Self::Msra => {
                let [across, down] = is_inside(1);
                [(across && y > 0, 1, 0), (down && x > 0, 0, 1)]
                    .map(|(moves, dx, dy)| if moves { quarter(heat, dx, dy) } else { 0.0 })
            }
            Self::Megvii(_) if is_inside(1) == [true; 2] => {
                [quarter(&blurred, 1, 0) + 0.5, quarter(&blurred, 0, 1) + 0.5]
            }
            Self::Dark(_) if is_inside(2) == [true; 2] => {
                let f = |dx, dy| f64::from(near(&blurred, dx, dy).max(1e-10).ln());
                let bend = |dx: isize, dy: isize| 0.25 * (f(dx, dy) - 2.0 * f(0, 0) + f(-dx, -dy));
                newton_step(f, [bend(2, 0), bend(0, 2)], 0.25 * (f(1, 1) - f(1, -1) - f(-1, 1) + f(-1, -1)))
            }
            Self::Udp(_) => {
                let f = |dx, dy| f64::from(near(&blurred, dx, dy).clamp(0.001, 50.0).ln());
                let bend = |dx: isize, dy: isize| f(dx, dy) - 2.0 * f(0, 0) + f(-dx, -dy);
                let bends = [bend(1, 0), bend(0, 1)];
                newton_step(
                    f,
                    bends.map(|bend| bend + f64::from(f32::EPSILON)),
                    0.5 * (bend(1, 1) - bends[0] - bends[1]),
                )
            }
            Self::UdpCombined { radius_factor, .. } => [1, 2]
                .map(|plane| planes[plane * heat.len() + index] * radius_factor * width.max(height) as f32),
            Self::Megvii(_) | Self::Dark(_) => [0.0; 2],
        };
        ([x as f32 + step[0], y as f32 + step[1]], score)
    }
}

/// To the top of `f`, whose second derivatives are given.
fn newton_step(f: impl Fn(isize, isize) -> f64, [xx, yy]: [f64; 2], xy: f64) -> Point {
    let (x, y, determinant) = (0.5 * (f(1, 0) - f(-1, 0)), 0.5 * (f(0, 1) - f(0, -1)), xx * yy - xy * xy);
    [xy * y - yy * x, xy * x - xx * y]
        .map(|part| if determinant == 0.0 { 0.0 } else { (part / determinant) as f32 })
}

impl Keypoints for Heatmaps {
    fn keypoints(&self, outputs: &[Output], input: Point) -> Result<Vec<(Point, f32)>> {
        let [channels, height, width] = outputs[0].full_sizes("[keypoints, height, width]")?;
        let planes = if let Self::UdpCombined { .. } = self { 3 } else { 1 };
        ensure!(
            channels % planes == 0,
            "the network gives {channels} channels, but each keypoint needs {planes}"
        );
        // UDP measures between the outer pixels' centres.
        let is_udp = matches!(self, Self::Udp(_) | Self::UdpCombined { .. });
        let spans = [width, height].map(|side| (side - usize::from(is_udp)).max(1) as f32);
        let keypoint = |planes| {
            let (point, score) = self.locate(planes, width, height);
            ([0, 1].map(|axis| point[axis] / spans[axis] * input[axis]), score)
        };
        Ok(outputs[0].floats()?.chunks_exact(planes * width * height).map(keypoint).collect())
    }
}
