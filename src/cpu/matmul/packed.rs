//! The right factor of a product, in the order that the kernel reads it.

use std::ops::Range;

use fearless_simd::{Level, dispatch};

use super::Precision;
use super::kernel::panel_width;
use super::quantize::{Side, quantize};
use crate::Result;
use crate::cpu::Cpu;
use crate::cpu::rows::{Rows, RowsMut};
use crate::cpu::simd::{MAX_LANES, copy, lanes};
use crate::cpu::transpose::transpose_block;

/// The most words of depth that are multiplied at once. On AVX2 their panel takes half of the L1 cache.
pub(super) const BLOCK_WORDS: usize = 256;

/// Panels of a few vectors of columns lie one after another, each padded with zeros to whole vectors. A panel
/// has a row for each word of depth. The depth is cut into blocks, and in int16 a row of scales follows each.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Packing {
    pub precision: Precision,
    pub depth: usize,
    pub columns: usize,
    lanes: usize,
    panel_width: usize,
    block_depth: usize,
    panel_rows: usize,
}

/// A range of the depth, and the rows that it has in each panel.
pub(super) struct Block {
    pub depth: Range<usize>,
    pub words: Range<usize>,
}

impl Packing {
    pub fn new(level: Level, precision: Precision, [depth, columns]: [usize; 2]) -> Self {
        let most = if precision == Precision::Fast { 2 * BLOCK_WORDS } else { BLOCK_WORDS };
        let block_depth = depth.div_ceil(depth.div_ceil(most).max(1)).max(1).next_multiple_of(2 * MAX_LANES);
        let panel_rows = match precision {
            Precision::Exact => depth,
            Precision::Fast => depth.div_ceil(2) + depth.div_ceil(block_depth),
        };
        let (lanes, panel_width) = (lanes(level), panel_width(level));
        Self { precision, depth, columns, lanes, panel_width, block_depth, panel_rows }
    }

    pub fn words(&self) -> usize {
        self.panel_rows * self.columns.next_multiple_of(self.lanes)
    }

    pub fn panel_width(&self) -> usize {
        self.panel_width
    }

    pub(super) fn block_depth(&self) -> usize {
        self.block_depth
    }

    pub(super) fn words_of(&self, depth: usize) -> usize {
        if self.precision == Precision::Fast { depth.div_ceil(2) + 1 } else { depth }
    }

    pub(super) fn blocks(&self) -> impl Iterator<Item = Block> {
        (0..self.depth).step_by(self.block_depth).enumerate().map(|(index, start)| {
            let (depth, first) =
                (start..self.depth.min(start + self.block_depth), index * self.words_of(self.block_depth));
            Block { words: first..first + self.words_of(depth.len()), depth }
        })
    }

    /// The columns of each panel in a range that starts with one.
    pub fn panels(&self, columns: Range<usize>) -> impl Iterator<Item = Range<usize>> + use<> {
        let (width, end) = (self.panel_width, columns.end);
        columns.step_by(width).map(move |start| start..end.min(start + width))
    }

    /// Where the panel that starts at `column` lies, and the length of its rows.
    pub fn panel(&self, column: usize) -> (Range<usize>, usize) {
        let width = ((self.columns - column + self.lanes - 1) & !(self.lanes - 1)).min(self.panel_width);
        (column * self.panel_rows..(column + width) * self.panel_rows, width)
    }

    /// Packs a matrix that has a row for each column, as weights do. It may hold several groups, one after
    /// another.
    pub fn pack_transposed(&self, cpu: &Cpu, matrix: Rows, packed: &mut [f32]) -> Result<()> {
        assert!(matrix.shape() == [packed.len() / self.words() * self.columns, self.depth]);
        for (group, packed) in packed.chunks_exact_mut(self.words()).enumerate() {
            let matrix = matrix.rows(group * self.columns..(group + 1) * self.columns);
            for columns in self.panels(0..self.columns) {
                let panel = &mut packed[self.panel(columns.start).0];
                self.pack_panel(cpu, matrix.rows(columns), panel)?;
            }
        }
        Ok(())
    }

    fn pack_panel(&self, cpu: &Cpu, columns: Rows, panel: &mut [f32]) -> Result<()> {
        let (count, width) = (columns.shape()[0], panel.len() / self.panel_rows);
        if count < width {
            panel.fill(0.0);
        }
        let mut panel = RowsMut::dense(panel, width);
        if self.precision == Precision::Exact {
            transpose_block(cpu.level, columns, &mut panel.columns(0..count));
            return Ok(());
        }
        let stride = BLOCK_WORDS + MAX_LANES;
        let mut integers = cpu.scratch(&[count, stride])?;
        for Block { depth, words } in self.blocks() {
            quantize(
                cpu.level,
                Side::Right,
                columns.columns(depth),
                &mut RowsMut::dense(&mut integers, stride),
            );
            let integers = Rows::new(&integers, [count, words.len()], stride);
            transpose_block(cpu.level, integers, &mut panel.part(words, 0..count));
        }
        Ok(())
    }

    /// Packs a matrix that has a row for each step of depth, in f32.
    pub fn pack(&self, level: Level, matrix: Rows, packed: &mut [f32]) {
        assert!(matrix.shape() == [self.depth, self.columns] && self.precision == Precision::Exact);
        dispatch!(level, simd => for columns in self.panels(0..self.columns) {
            let (place, width) = self.panel(columns.start);
            if columns.len() < width {
                packed[place.clone()].fill(0.0);
            }
            for (step, row) in packed[place].chunks_exact_mut(width).enumerate() {
                copy(simd, &matrix.row(step)[columns.clone()], &mut row[..columns.len()]);
            }
        });
    }
}

/// One matrix, or one for each group of a convolution.
#[derive(Clone, Copy)]
pub struct Packed<'a> {
    pub packing: Packing,
    pub words: &'a [f32],
}

impl Packed<'_> {
    pub fn group(self, group: usize) -> Self {
        Self { words: &self.words[group * self.packing.words()..][..self.packing.words()], ..self }
    }
}
