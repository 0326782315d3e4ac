//! The matrix product behind convolutions, linear layers and attention: rows of pixels or tokens, times
//! packed weights, with an epilogue. Vectors run along the weights' columns, so results have their channels
//! last.

mod ahead;
mod kernel;
mod packed;
mod quantize;
mod tasks;

use std::ops::Range;

pub use ahead::Ahead;
pub use kernel::{Product, TILE_ROWS};
use packed::Block;
pub use packed::{Packed, Packing};
use quantize::{Side, quantize};
pub use tasks::{Cuts, Work};

use super::epilogue::Epilogue;
use super::rows::{Rows, RowsMut};
use super::simd::MAX_LANES;
use super::{Cpu, Scratch};
use crate::Result;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Precision {
    /// f32.
    #[default]
    Exact,
    /// Block-scaled int16.
    Fast,
}

impl Precision {
    pub const CHOICES: &str = "exact or fast";

    pub fn name(self) -> &'static str {
        if self == Self::Fast { "fast" } else { "exact" }
    }
}

impl std::str::FromStr for Precision {
    type Err = crate::Error;

    fn from_str(text: &str) -> Result<Self> {
        let found = [Self::Exact, Self::Fast].into_iter().find(|own| own.name().eq_ignore_ascii_case(text));
        found.ok_or_else(|| {
            crate::Error::invalid(format!("precision must be {}, not '{text}'", Self::CHOICES))
        })
    }
}

/// Writes the given rows of a matrix, over the given range of its depth.
pub type Fill<'a> = &'a dyn Fn(Range<usize>, Range<usize>, &mut RowsMut);

#[derive(Clone, Copy)]
pub enum Left<'a> {
    Stored(Rows<'a>),
    /// Made a block at a time, which never leaves the cache.
    Filled(Fill<'a>),
}

/// Rows that are filled together before they are quantised, while they are in the L1 cache.
const STAGED_ROWS: usize = 16;

/// So many weights are still in the L2 cache when the next band needs them.
const CACHED_WEIGHTS: usize = 1 << 16;

/// Cuts a product into parts, and runs `task` on them in parallel. `fill_cost` is as in [`Work::of`].
pub fn for_each_part(
    cpu: &Cpu,
    (right, fill_cost): (Packed, usize),
    epilogue: Epilogue,
    output: &mut RowsMut,
    task: impl Fn(Part) -> Result<()> + Sync,
) -> Result<()> {
    let [all_rows, columns] = output.shape();
    let work = Work::of(&right.packing, all_rows, fill_cost).grouped(columns);
    let cuts = Cuts::new(work, cpu.threads);
    let whole = [Ahead::of(output.view()), epilogue.residual.map_or(Ahead::NOTHING, Ahead::of)];
    output.for_each_block(cpu, (cuts.bands, |band| cuts.bound(band)), cuts.width, |rows, columns, output| {
        // A thread mostly takes the bands in order.
        let [next_output, next_residual] =
            whole.map(|whole| whole.shares(rows.end..rows.end + rows.len(), all_rows));
        let upcoming = [Ahead::NOTHING, next_output, next_residual];
        task(Part { cpu, right, epilogue, rows, all_rows, columns, output, upcoming })
    })
}

pub struct Part<'a> {
    cpu: &'a Cpu<'a>,
    right: Packed<'a>,
    epilogue: Epilogue<'a>,
    pub rows: Range<usize>,
    columns: Range<usize>,
    all_rows: usize,
    output: RowsMut<'a>,
    upcoming: [Ahead; 3],
}

impl Part<'_> {
    /// Has the next band's share of `input` fetched, which the rows go through in order, reading `lead` rows
    /// ahead.
    pub fn fetch_from(&mut self, input: Ahead, lead: usize) {
        let next = self.rows.end + lead;
        self.upcoming[0] = input.shares(next..next + self.rows.len(), self.all_rows);
    }

    /// Those that have columns here.
    pub fn groups(&self) -> Range<usize> {
        let width = self.right.packing.columns;
        self.columns.start / width..self.columns.end.div_ceil(width)
    }

    /// `left` has the part's rows only.
    pub fn multiply(&mut self, group: usize, left: Left) -> Result<()> {
        let (width, Range { start, end }) = (self.right.packing.columns, self.columns.clone());
        let own = start.max(group * width)..end.min((group + 1) * width);
        let epilogue = self.epilogue.part(self.rows.clone(), own.clone());
        let share = own.start - start..own.end - start;
        let mut output = self.output.columns(share.clone());
        let upcoming = self.upcoming.map(|upcoming| upcoming.shares(share.clone(), end - start));
        multiply_from(
            self.cpu,
            left,
            (self.right.group(group), own.start - group * width),
            upcoming,
            epilogue,
            &mut output,
        )
    }
}

/// Multiplies on the calling thread.
pub fn multiply(cpu: &Cpu, left: Left, right: Packed, output: &mut RowsMut) -> Result<()> {
    multiply_from(cpu, left, (right, 0), [Ahead::NOTHING; 3], Epilogue::NONE, output)
}

/// By the columns from `first` on, where a panel must start. `upcoming` is an input, an output and a
/// residual.
fn multiply_from(
    cpu: &Cpu,
    left: Left,
    (right, first): (Packed, usize),
    upcoming: [Ahead; 3],
    epilogue: Epilogue,
    output: &mut RowsMut,
) -> Result<()> {
    let (packing, [rows, width]) = (right.packing, output.shape());
    assert!(packing.depth > 0);
    let mut staging = LeftBlock::new(cpu, &packing, left, rows)?;
    let turns = packing.depth.div_ceil(packing.block_depth()) * width.div_ceil(packing.panel_width());
    let (mut turn, streams_weights) = (0, right.words.len() > CACHED_WEIGHTS || upcoming[2].bytes == 0);
    for block in packing.blocks() {
        let (is_first, is_last) = (block.depth.start == 0, block.depth.end == packing.depth);
        let prepared = staging.prepare(cpu, left, &block);
        for columns in packing.panels(first..first + width) {
            let words_at = |column, word: usize| {
                let (place, width) = packing.panel(column);
                (place.start + word * width, width)
            };
            let (start, panel_width) = words_at(columns.start, block.words.start);
            let (next, next_width) = match columns.end < first + width {
                true => words_at(columns.end, block.words.start),
                false => words_at(first, if is_last { 0 } else { block.words.end }),
            };
            let own = columns.start - first..columns.end - first;
            let (epilogue, mut output) = (epilogue.part(0..rows, own.clone()), output.columns(own));
            let (addends, bounds) = if is_last { epilogue.linear_part(rows) } else { ([None; 2], None) };
            let next = Ahead::new(right.words.as_ptr().wrapping_add(next), block.words.len() * next_width);
            let share = |index: usize| upcoming[index].shares(turn..turn + 1, turns);
            let ahead = [share(0), share(1), if streams_weights { next } else { share(2) }];
            turn += 1;
            let product = Product {
                precision: packing.precision,
                left: prepared,
                panel: &right.words[start..][..block.words.len() * panel_width],
                accumulates: !is_first,
                addends,
                bounds,
                ahead,
            };
            product.write(cpu.level, &mut output);
        }
    }
    epilogue.finish_rest(cpu.level, output);
    Ok(())
}

/// Holds a block of the left factor, unless the kernel can read that where it lies.
struct LeftBlock<'a> {
    values: Option<Scratch<'a, f32>>,
    packing: Packing,
    rows: usize,
    /// Of the block's rows, and of the staged ones after them. The extra line spreads rows over the cache's
    /// sets.
    strides: [usize; 2],
}

impl<'a> LeftBlock<'a> {
    fn new(cpu: &Cpu<'a>, packing: &Packing, left: Left, rows: usize) -> Result<Self> {
        let depth = packing.block_depth();
        let strides = match packing.precision {
            Precision::Exact => [depth + MAX_LANES, 0],
            Precision::Fast => [depth / 2 + MAX_LANES, depth],
        };
        let is_needed = packing.precision == Precision::Fast || matches!(left, Left::Filled(_));
        let values = is_needed.then(|| cpu.scratch(&[rows * strides[0] + STAGED_ROWS * strides[1]]));
        Ok(Self { values: values.transpose()?, packing: *packing, rows, strides })
    }

    fn prepare<'r>(&'r mut self, cpu: &Cpu, left: Left<'r>, Block { depth, words }: &Block) -> Rows<'r> {
        let (rows, [stride, staged_stride]) = (self.rows, self.strides);
        let values = self.values.as_deref_mut().unwrap_or_default();
        let (values, staged) = values.split_at_mut(values.len().min(rows * stride));
        match (self.packing.precision, left) {
            (Precision::Exact, Left::Stored(left)) => return left.columns(depth.clone()),
            (Precision::Exact, Left::Filled(fill)) => {
                fill(0..rows, depth.clone(), &mut RowsMut::new(values, [rows, depth.len()], stride));
            }
            (Precision::Fast, Left::Stored(left)) => quantize(
                cpu.level,
                Side::Left,
                left.columns(depth.clone()),
                &mut RowsMut::dense(values, stride),
            ),
            (Precision::Fast, Left::Filled(fill)) => {
                for first in (0..rows).step_by(STAGED_ROWS) {
                    let own = first..rows.min(first + STAGED_ROWS);
                    let mut staged = RowsMut::new(staged, [own.len(), depth.len()], staged_stride);
                    fill(own, depth.clone(), &mut staged);
                    quantize(
                        cpu.level,
                        Side::Left,
                        staged.view(),
                        &mut RowsMut::dense(&mut values[first * stride..], stride),
                    );
                }
            }
        }
        Rows::new(values, [rows, words.len()], stride)
    }
}
