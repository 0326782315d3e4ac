//! Cuts a product's output into tasks: a band of rows by a range of columns.

use std::ops::Range;

use super::{Packing, Precision, TILE_ROWS};

/// The values that a band reads and writes for one block of depth should stay in the L2 cache.
const BAND_VALUES: usize = 48 << 10;
/// Each band streams all its weights, which fewer rows could not hide.
const BAND_ROWS: Range<usize> = 96..384;

/// What fetching its weights costs a task, as a number of rows to multiply them by.
const WEIGHT_COST: usize = 6;
/// What fetching a row costs, and quantising it, as numbers of columns to multiply it by.
const ROW_COST: usize = 4;
const QUANTIZING_COST: usize = 12;

/// The multiplications that take as long as waking a thread does.
const LEAST_SHARED: usize = 1 << 17;

#[derive(Clone, Copy)]
pub struct Work {
    pub rows: usize,
    pub columns: usize,
    pub depth: usize,
    /// Columns are cut only at multiples of this.
    pub unit: usize,
    pub most_rows: usize,
    /// What a task spends on each row, as a number of columns. Each cut of the columns repeats it.
    pub row_cost: usize,
    /// And what it spends on each column, as a number of rows.
    pub column_cost: usize,
}

impl Work {
    /// `fill_cost` is what making a row costs, as a number of columns.
    pub fn of(packing: &Packing, rows: usize, fill_cost: usize) -> Self {
        let row_values = packing.depth.min(packing.block_depth()) + packing.columns;
        let quantizing_cost = if packing.precision == Precision::Fast { QUANTIZING_COST } else { 0 };
        Self {
            rows,
            columns: packing.columns,
            depth: packing.depth,
            unit: packing.panel_width(),
            most_rows: (BAND_VALUES / row_values).clamp(BAND_ROWS.start, BAND_ROWS.end),
            row_cost: ROW_COST + fill_cost + quantizing_cost,
            column_cost: WEIGHT_COST,
        }
    }

    /// The same for each of the groups that make up this many columns. A group is cut only if it is alone.
    pub fn grouped(self, columns: usize) -> Self {
        if columns == self.columns { self } else { Self { columns, unit: self.columns, row_cost: 0, ..self } }
    }
}

pub struct Cuts {
    rows: usize,
    pub bands: usize,
    pub width: usize,
}

impl Cuts {
    /// Those that leave the busiest thread the least to do.
    pub fn new(work: Work, threads: usize) -> Self {
        let Work { rows, columns, depth, unit, most_rows, row_cost, column_cost } = work;
        let threads = threads.min(rows.saturating_mul(columns).saturating_mul(depth) / LEAST_SHARED).max(1);
        let choice = |cuts: usize| {
            let width = columns.div_ceil(cuts).max(1).next_multiple_of(unit);
            let cuts = columns.div_ceil(width).max(1);
            // As many more bands as give the last round of tasks work for every thread.
            let bands = (rows.div_ceil(most_rows) * cuts).next_multiple_of(threads) / cuts;
            Self { rows, bands: bands.min(rows.div_ceil(TILE_ROWS)), width }
        };
        let busiest_thread = |&Self { bands, width, .. }: &Self| {
            let rounds = (bands * columns.div_ceil(width)).div_ceil(threads);
            rounds * (rows.div_ceil(bands.max(1)) + column_cost) * (width.min(columns) + row_cost)
        };
        (1..=threads).map(choice).min_by_key(busiest_thread).unwrap_or_else(|| choice(1))
    }

    /// The row at which a band starts.
    pub fn bound(&self, band: usize) -> usize {
        let unit = if self.bands > 8 { TILE_ROWS } else { 1 };
        (band * self.rows.div_ceil(unit) / self.bands.max(1) * unit).min(self.rows)
    }
}
