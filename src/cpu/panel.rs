//! Fills a panel's rows from runs of a plane, with zeros where a run has no data.
//!
//! Which lanes read where is worked out once for a tile, and then serves every channel.

use std::ops::Range;

use fearless_simd::prelude::*;

use super::Cpu;
use super::gemm::{Row, TILE};
use super::lists::ScratchList;
use super::simd::{MAX_LANES, lanes, load, store};
use crate::Result;

/// The lanes of one vector that read from one run.
#[derive(Clone, Copy)]
struct Piece {
    /// Where the vector's first lane would read. It may lie before the plane.
    origin: isize,
    first_lane: u16,
    mask: u16,
}

/// A list of plans, each for one row.
pub struct RowPlans<'a> {
    lanes: usize,
    /// Elements from one lane's source to the next's.
    step: usize,
    pieces: ScratchList<'a, Piece>,
    /// Each plan's pieces, and whether they are one unbroken run.
    plans: ScratchList<'a, (Range<usize>, bool)>,
    /// Where the unfinished plan's pieces begin.
    open: usize,
}

impl<'a> RowPlans<'a> {
    /// With room for this many plans, each of up to this many runs.
    pub fn new(cpu: &Cpu<'a>, step: usize, [plans, runs]: [usize; 2]) -> Result<Self> {
        let lanes = lanes(cpu.level);
        let pieces = ScratchList::new(cpu, &[plans, TILE.min(TILE / lanes + runs)])?;
        Ok(Self { lanes, step, pieces, plans: ScratchList::new(cpu, &[plans])?, open: 0 })
    }

    /// Has the unfinished plan fill `columns` from `source` on.
    #[inline]
    pub fn push(&mut self, columns: Range<usize>, source: usize) {
        let mut column = columns.start;
        while column < columns.end {
            let first_lane = column & !(self.lanes - 1);
            let end = columns.end.min(first_lane + self.lanes);
            let mask = (((1u32 << (end - column)) - 1) << (column - first_lane)) as u16;
            let origin =
                source as isize + (first_lane as isize - columns.start as isize) * self.step as isize;
            match self.pieces[self.open..].last_mut() {
                Some(last) if (last.origin, last.first_lane) == (origin, first_lane as u16) => {
                    last.mask |= mask
                }
                _ => self.pieces.push(Piece { origin, first_lane: first_lane as u16, mask }),
            }
            column = end;
        }
    }

    pub fn finish_plan(&mut self) {
        let pieces = &self.pieces[self.open..];
        let continues = |piece: &Piece| {
            let origin = pieces[0].origin + (piece.first_lane as usize * self.step) as isize;
            piece.mask.count_ones() as usize == self.lanes && piece.origin == origin
        };
        let is_unbroken = pieces.len() * self.lanes == TILE && pieces.iter().all(continues);
        self.plans.push((self.open..self.pieces.len(), is_unbroken));
        self.open = self.pieces.len();
    }

    /// Where a plan first reads, for prefetching.
    #[inline(always)]
    pub fn origin(&self, plan: usize) -> usize {
        self.pieces.get(self.plans[plan].0.start).map_or(0, |piece| piece.origin as usize)
    }

    /// Follows a plan over the plane that begins at `values[start]`.
    #[inline(always)]
    pub fn read<S: Simd>(&self, simd: S, plan: usize, values: &[f32], start: usize, row: &mut Row) {
        let (pieces, is_unbroken) = &self.plans[plan];
        let pieces = &self.pieces[pieces.clone()];
        if *is_unbroken {
            let origin = start.wrapping_add_signed(pieces[0].origin);
            match (self.step, values.get(origin..origin + self.step * TILE)) {
                (1, Some(run)) => return row.copy_from_slice(&run[..TILE]),
                (2, Some(run)) => {
                    let lanes = S::f32s::LEN;
                    for (pair, columns) in
                        run[..2 * TILE].chunks_exact(2 * lanes).zip(row.chunks_exact_mut(lanes))
                    {
                        store::<S>(load(simd, pair).unzip_low(load(simd, &pair[lanes..])), columns);
                    }
                    return;
                }
                _ => {}
            }
        }
        *row = [0.0; TILE];
        for piece in pieces {
            let vector = load_stepped(simd, values, start.wrapping_add_signed(piece.origin), self.step);
            let columns = &mut row[piece.first_lane as usize..];
            store::<S>(
                S::mask32s::from_bitmask(simd, piece.mask.into()).select(vector, load(simd, columns)),
                columns,
            );
        }
    }
}

/// Lanes whose index is outside `values` are 0. `origin` may have wrapped below 0.
#[inline(always)]
fn load_stepped<S: Simd>(simd: S, values: &[f32], origin: usize, step: usize) -> S::f32s {
    let lanes = S::f32s::LEN;
    match values.get(origin..) {
        Some(rest) if step == 1 && rest.len() >= lanes => load(simd, rest),
        Some(rest) if step == 2 && rest.len() >= 2 * lanes => {
            load(simd, rest).unzip_low(load(simd, &rest[lanes..]))
        }
        _ => load(simd, &read_singly(values, origin, step)),
    }
}

#[inline(never)]
fn read_singly(values: &[f32], origin: usize, step: usize) -> [f32; MAX_LANES] {
    std::array::from_fn(|lane| values.get(origin.wrapping_add(lane * step)).copied().unwrap_or(0.0))
}
