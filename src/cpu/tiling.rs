//! Cuts a convolution's output into tasks: a few tiles of pixels by a range of channels.

use std::ops::Range;

use super::gemm::{Row, TILE};

/// Pixels are cut at multiples of the widest vector.
const STEP: usize = super::simd::MAX_LANES;

const MANY_TILES: usize = 32;

/// What reading its weights costs a task, as a number of steps to multiply them by.
const WEIGHT_COST: usize = 2;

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
    /// The parts that an image's pixels are cut into, all within one step of the same length.
    spans: usize,
    task_channels: usize,
}

pub struct Task {
    pub image: usize,
    pub pixels: Range<usize>,
    pub channels: Range<usize>,
}

impl Tiling {
    pub fn new([images, channels, pixels]: [usize; 3], work: Work, threads: usize) -> Self {
        let steps = pixels.div_ceil(STEP);
        let most_steps =
            (KEPT_BYTES / size_of::<Row>() / work.rows_per_tile).clamp(1, MOST_TILES) * TILE / STEP;
        let fewest_spans = steps.div_ceil(most_steps);
        let choice = |cuts: usize| {
            let task_channels = channels.div_ceil(cuts).next_multiple_of(work.unit);
            let tasks_per_span = (images * channels.div_ceil(task_channels)).max(1);
            // As many more spans as give the last round of tasks work for every thread.
            let spans =
                ((fewest_spans * tasks_per_span).next_multiple_of(threads) / tasks_per_span).min(steps);
            Self { images, pixels, channels, spans, task_channels }
        };
        let busiest_thread = |tiling: &Self| {
            let task = steps.div_ceil(tiling.spans.max(1)) * (tiling.task_channels + work.fill_cost);
            tiling.count().div_ceil(threads) * (task + WEIGHT_COST * tiling.task_channels)
        };
        (1..=threads).map(choice).min_by_key(busiest_thread).unwrap_or_else(|| choice(1))
    }

    pub fn count(&self) -> usize {
        self.images * self.spans * self.channels.div_ceil(self.task_channels)
    }

    /// No two tasks share an element.
    pub fn task(&self, index: usize) -> Task {
        let spans = self.images * self.spans;
        let (span, channel) = (index % self.spans, index / spans * self.task_channels);
        // Whole tiles multiply fastest, so they are kept where a spare one is a small part of the work.
        let tiles = self.pixels.div_ceil(TILE);
        let step = if tiles >= MANY_TILES.max(self.spans) { TILE } else { STEP };
        let bound = |span: usize| (span * self.pixels.div_ceil(step) / self.spans * step).min(self.pixels);
        Task {
            image: index % spans / self.spans,
            pixels: bound(span)..bound(span + 1),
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
