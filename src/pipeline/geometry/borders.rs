//! Suzuki and Abe's border following.

use super::Pixel;
use crate::Result;
use crate::memory::host;
use crate::pipeline::picture::Size;

/// Anticlockwise from the right, with y downwards.
const DIRECTIONS: [Pixel; 8] = [[1, 0], [1, -1], [0, -1], [-1, -1], [-1, 0], [-1, 1], [0, 1], [1, 1]];
const RIGHT: usize = 0;
const LEFT: usize = 4;

const CLEAR: u8 = 0;
const SET: u8 = 1;
const TRACED: u8 = 2;
/// Traced, on a border that passes the clear pixel to its right.
const CLOSED: u8 = 3;

/// The corners of the 8-connected borders of the `values` that are set, holes too, in the order in which rows
/// meet them.
pub fn borders<T: Copy>(
    values: &[T],
    [width, height]: Size,
    is_set: impl Fn(T) -> bool,
) -> Result<Vec<Vec<Pixel>>> {
    // A clear frame saves every test for an edge.
    let stride = width + 2;
    let mut grid = Grid { cells: host::zeros(stride * (height + 2))?, stride };
    for (row, values) in grid.cells.chunks_exact_mut(stride).skip(1).zip(values.chunks_exact(width.max(1))) {
        row[1..].iter_mut().zip(values).for_each(|(cell, &value)| *cell = u8::from(is_set(value)));
    }
    let (mut found, mut at) = (Vec::new(), stride);
    while let Some(run) = grid.run_length(at) {
        at += run;
        match (grid.cells[at - 1], grid.cells[at]) {
            (CLEAR, SET) => found.push(grid.trace(at, LEFT)),
            (SET | TRACED, CLEAR) => found.push(grid.trace(at - 1, RIGHT)),
            _ => {}
        }
    }
    Ok(found)
}

struct Grid {
    cells: Vec<u8>,
    stride: usize,
}

impl Grid {
    /// How far it is to the next cell that differs from this one.
    fn run_length(&self, at: usize) -> Option<usize> {
        let (rest, own) = (&self.cells[at..], self.cells[at]);
        let skipped = 16 * rest.as_chunks::<16>().0.iter().take_while(|&&cells| cells == [own; 16]).count();
        Some(skipped + rest[skipped..].iter().position(|&cell| cell != own)?)
    }

    fn neighbour(&self, at: usize, direction: usize) -> usize {
        let [x, y] = DIRECTIONS[direction % 8];
        at.wrapping_add_signed(x as isize + y as isize * self.stride as isize)
    }

    fn pixel(&self, at: usize) -> Pixel {
        [(at % self.stride) as i32 - 1, (at / self.stride) as i32 - 1]
    }

    /// `outside` is the direction of a clear neighbour of `start`.
    fn trace(&mut self, start: usize, outside: usize) -> Vec<Pixel> {
        let mut clockwise = (1..8).map(|turn| (outside + 8 - turn) % 8);
        let Some(mut back) =
            clockwise.find(|&direction| self.cells[self.neighbour(start, direction)] != CLEAR)
        else {
            self.cells[start] = CLOSED;
            return vec![self.pixel(start)];
        };
        let (last, mut at, mut corners) = (self.neighbour(start, back), start, Vec::new());
        loop {
            let is_set = |&direction: &usize| self.cells[self.neighbour(at, direction)] != CLEAR;
            let turned = (back + 1..back + 8).find(is_set).unwrap_or(back + 8);
            if turned > 8 {
                self.cells[at] = CLOSED;
            } else if self.cells[at] == SET {
                self.cells[at] = TRACED;
            }
            if turned != back + 4 {
                corners.push(self.pixel(at));
            }
            let next = self.neighbour(at, turned);
            if next == start && at == last {
                return corners;
            }
            (at, back) = (next, (turned + 4) % 8);
        }
    }
}
