//! What pooling would cost. kernels/roi_align.cu counts in the same way.

use super::region::{FEW_SAMPLES, Region};
use super::{Geometry, RoiAlign};
use crate::ensure;

/// One GPU thread takes all the points of a bin.
pub const MAX_BIN_POINTS: usize = 1 << 24;

pub fn crowded_bin(roi: usize) -> String {
    format!("a bin of RoI {roi} is over the limit of {MAX_BIN_POINTS} sampling points")
}

impl Geometry {
    /// What one point counts as. Channels are sampled up to a whole vector at a time.
    pub(super) fn samples_per_point(&self) -> usize {
        self.channels.next_multiple_of(crate::cpu::simd::MAX_LANES)
    }
}

impl RoiAlign {
    /// About how many points RoI number `index` takes, if its size decides that.
    pub(super) fn adaptive_points(
        &self,
        geometry: &Geometry,
        index: usize,
        region: &Region,
        level: usize,
    ) -> crate::Result<f32> {
        let most = region.most_steps(geometry.levels[level]);
        let [down, across] = [0, 1].map(|axis| {
            let (samples, bins) = (region.samples[axis].max(1.0), self.bins[axis] as f32);
            let in_bin = if samples <= FEW_SAMPLES { samples } else { samples.min(most[axis]) };
            // Unless the bins move, they share the map between them, and each takes a few points beyond it.
            let shared = if geometry.has_offset { f32::INFINITY } else { most[axis] + FEW_SAMPLES * bins };
            (in_bin, shared.min(in_bin * bins))
        });
        ensure!(down.0 * across.0 <= MAX_BIN_POINTS as f32, "{}", crowded_bin(index));
        Ok(down.1 * across.1)
    }
}
