//! Cuts a convolution's output into tasks: a few tiles of pixels by a range of channels.

use std::ops::Range;

use super::gemm::{Row, TILE};

/// Tasks for each thread, so that the last to finish leaves the others idle only briefly.
const TASKS_PER_THREAD: usize = 8;

/// The rows that a task keeps take a third of a 1 MiB L2 cache at most. Its tiles share the weights there.
const KEPT_BYTES: usize = 320 << 10;
const MOST_TILES: usize = 16;

/// What a kernel's tasks are like.
pub struct Work {
    /// Channels are cut only at multiples of this.
    pub unit: usize,
    /// What filling a tile's panel costs, as a number of output channels. Each cut of the channels repeats it.
    pub fill_cost: usize,
    /// The rows that a task keeps for each of its tiles.
    pub rows_per_tile: usize,
}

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
    pub fn new([images, channels, pixels]: [usize; 3], work: Work, threads: usize) -> Self {
        let tiles = (images * pixels.div_ceil(TILE)).max(1);
        let choices = (1..=threads).map(|cuts| channels.div_ceil(cuts).next_multiple_of(work.unit));
        // The time that the busiest thread takes.
        let time =
            |&each: &usize| (tiles * channels.div_ceil(each)).div_ceil(threads) * (each + work.fill_cost);
        let task_channels = choices.min_by_key(time).unwrap_or(channels);
        let shared = if threads == 1 { tiles } else { tiles / (TASKS_PER_THREAD * threads) };
        let task_tiles =
            (KEPT_BYTES / size_of::<Row>() / work.rows_per_tile).min(shared).clamp(1, MOST_TILES);
        Self { images, pixels, channels, task_pixels: task_tiles * TILE, task_channels }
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
