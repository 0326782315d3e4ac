//! Where a RoI's samples lie on its feature map.

use super::{Form, RoiAlign};
use crate::cpu::taps::Window;

/// With more samples than this along a bin, those that miss the map are skipped.
pub const FEW_SAMPLES: f32 = 8.0;

/// A RoI in the pixels of its level. Pairs are (down, across), along the RoI's own axes.
///
/// The point (v, u) of the RoI is at `pivot + (v cos - u sin, v sin + u cos)` on the map.
#[derive(Clone, Copy, Debug)]
pub struct Region {
    pub pivot: [f32; 2],
    pub cos: f32,
    pub sin: f32,
    pub start: [f32; 2],
    pub size: [f32; 2],
    /// Samples along each side of a bin. As floats, because a huge RoI has more than an integer holds.
    pub samples: [f32; 2],
}

impl RoiAlign {
    /// Here and below, `roi` comes without its image index.
    fn sides(&self, roi: &[f32]) -> [f32; 2] {
        if self.turn.is_some() { [roi[3], roi[2]] } else { [roi[3] - roi[1], roi[2] - roi[0]] }
    }

    pub(super) fn level(&self, roi: &[f32]) -> usize {
        let Form::Pyramid { finest_scale } = self.form else { return 0 };
        let [height, width] = self.sides(roi);
        (((height * width).sqrt() / finest_scale + 1e-6).log2() as usize).min(self.scales.len() - 1)
    }

    pub(super) fn region(&self, roi: &[f32], level: usize) -> Region {
        let (scale, shift) = (self.scales[level], if self.aligned { 0.5 } else { 0.0 });
        let place = |coordinate: f32| coordinate * scale - shift;
        let widen = |side: f32| if self.widens() { side.max(1.0) } else { side };
        let sides = self.sides(roi).map(|side| side * self.growth);
        let (pivot, (sin, cos), start, size) = if let Some(turn) = self.turn {
            let size = sides.map(|side| widen(side * scale));
            ([place(roi[1]), place(roi[0])], (roi[4] * turn).sin_cos(), size.map(|side| -side / 2.0), size)
        } else {
            let ends = [0, 1].map(|axis| {
                let (low, high) = (roi[1 - axis], roi[3 - axis]);
                let (centre, half) = ((low + high) / 2.0, sides[axis] / 2.0);
                if self.growth == 1.0 { [low, high] } else { [centre - half, centre + half] }.map(place)
            });
            ([0.0; 2], (0.0, 1.0), ends.map(|[low, _]| low), ends.map(|[low, high]| widen(high - low)))
        };
        let samples = [0, 1].map(|axis| match self.sampling_ratio {
            0 => (size[axis] / self.bins[axis] as f32).ceil().max(self.least_samples()),
            ratio => ratio as f32,
        });
        Region { pivot, cos, sin, start, size, samples }
    }
}

impl Region {
    /// The part of `plane` that the samples can read, if no bin moves by more than `movement` of the size.
    pub fn window(&self, plane: [usize; 2], movement: f32) -> Window {
        let [v, u] = [0, 1].map(|axis| self.start[axis] + self.size[axis] / 2.0);
        let centre = [v * self.cos - u * self.sin, v * self.sin + u * self.cos];
        let reach = self.turned_box(self.size.map(|side| side.abs() * (0.5 + movement)));
        let [rows, columns] = [0, 1].map(|axis| {
            let middle = self.pivot[axis] + centre[axis];
            // A pixel for the neighbour, and the rest for rounding.
            let reach = reach[axis] + 1.5 + (middle.abs() + reach[axis]) * 1e-5;
            let end = if (middle + reach).is_nan() { plane[axis] } else { (middle + reach) as usize };
            let start = ((middle - reach + 1.0) as usize).min(plane[axis].saturating_sub(1));
            // A sample just before the map is moved onto it, and then has a neighbour too.
            [start, end.saturating_add(1).max(start + 2).min(plane[axis])]
        });
        Window { start: [rows[0], columns[0]], end: [rows[1], columns[1]] }
    }

    /// Whether so few of a bin's samples can meet `plane` that their average is lost in f32's rounding.
    pub fn averages_to_zero_on(&self, [height, width]: [usize; 2]) -> bool {
        /// f32 has 24 bits, and at most 16 samples count for a pixel, even on the smallest plane.
        const SAMPLES_PER_PIXEL: f32 = (1 << 28) as f32;
        self.samples[0] * self.samples[1] > SAMPLES_PER_PIXEL * (height * width) as f32
    }

    /// For each of the RoI's axes, the stretch in which a sample can meet `plane`.
    pub fn shadow(&self, plane: [usize; 2]) -> [[f32; 2]; 2] {
        let [y, x] = [0, 1].map(|axis| (plane[axis] as f32 - 1.0) / 2.0 - self.pivot[axis]);
        let centre = [y * self.cos + x * self.sin, x * self.cos - y * self.sin];
        let reach = self.shadow_reach(plane);
        [0, 1].map(|axis| [centre[axis] - reach[axis], centre[axis] + reach[axis]])
    }

    /// How many of a bin's samples the shadow can hold, with a margin. If they are not few, they are nearly
    /// a pixel apart.
    pub fn most_steps(&self, plane: [usize; 2]) -> [f32; 2] {
        self.shadow_reach(plane).map(|reach| (reach.max(0.0) * (2.0 + 2.0 / FEW_SAMPLES)).ceil() + 4.0)
    }

    fn shadow_reach(&self, plane: [usize; 2]) -> [f32; 2] {
        self.turned_box(plane.map(|side| (side as f32 + 1.0) / 2.0))
    }

    /// The sides of the upright box around a turned one.
    fn turned_box(&self, [height, width]: [f32; 2]) -> [f32; 2] {
        let (cos, sin) = (self.cos.abs(), self.sin.abs());
        [height * cos + width * sin, height * sin + width * cos]
    }
}
