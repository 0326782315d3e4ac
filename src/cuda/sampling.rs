//! The host's side of kernels/sampling.cuh.

use super::Grid;

/// Channels for each thread.
const RUN: usize = 8;

impl Grid {
    /// A thread for each `ChannelRun` of an output of this shape.
    pub fn channel_runs([entries, channels, points]: [usize; 3]) -> Self {
        Self::over(entries * channels.div_ceil(RUN) * points)
    }
}
