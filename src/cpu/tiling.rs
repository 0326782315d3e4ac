//! Cuts a convolution's output into tasks: a few tiles of pixels by a range of channels.

use std::ops::Range;

use super::gemm::{Row, TILE};

/// Tasks for each thread, so that the last to finish leaves the others idle only briefly.
const TASKS_PER_THREAD: usize = 8;

/// A task's sums take a quarter of a 1 MiB L2 cache at most. Its tiles share weights and input rows there.
const SUMS_BYTES: usize = 256 << 10;
const MOST_TILES: usize = 8;

/// Cutting channels repeats the work of filling a panel, which below this many would be over a third.
const FEWEST_CHANNELS: usize = 48;

pub struct Tiling {
    images: usize,
    pixels: usize,
    channels: usize,
    task_pixels: usize,
    task_channels: usize,
}

pub struct Task {
    pub image: usize,
    pub pixels: Range<usize>,
    pub channels: Range<usize>,
}

impl Tiling {
    /// Channels are cut only at multiples of `unit`, and only when tiles are too few for the threads.
    pub fn new([images, channels, pixels]: [usize; 3], unit: usize, threads: usize) -> Self {
        let tiles = (images * pixels.div_ceil(TILE)).max(1);
        let wanted = if threads == 1 { 1 } else { TASKS_PER_THREAD * threads };
        let task_channels = channels.div_ceil((wanted / 2).div_ceil(tiles).max(1));
        let task_channels = task_channels.max(FEWEST_CHANNELS).next_multiple_of(unit);
        let task_tiles = (SUMS_BYTES / (task_channels * size_of::<Row>())).min(tiles / wanted);
        Self { images, pixels, channels, task_pixels: task_tiles.clamp(1, MOST_TILES) * TILE, task_channels }
    }

    pub fn count(&self) -> usize {
        self.images * self.pixels.div_ceil(self.task_pixels) * self.channels.div_ceil(self.task_channels)
    }

    /// No two tasks share an element.
    pub fn task(&self, index: usize) -> Task {
        let (spans, cuts) =
            (self.pixels.div_ceil(self.task_pixels), self.channels.div_ceil(self.task_channels));
        let (pixel, channel) = (index / cuts % spans * self.task_pixels, index % cuts * self.task_channels);
        Task {
            image: index / cuts / spans,
            pixels: pixel..self.pixels.min(pixel + self.task_pixels),
            channels: channel..self.channels.min(channel + self.task_channels),
        }
    }
}

impl Task {
    /// The pixels of each tile.
    pub fn tiles(&self) -> impl ExactSizeIterator<Item = Range<usize>> {
        self.pixels.clone().step_by(TILE).map(|start| start..self.pixels.end.min(start + TILE))
    }
}
