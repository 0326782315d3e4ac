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

/// A noisy map has tens of thousands, of which few are wanted. So they share one list of cells.
pub struct Borders {
    corners: Vec<usize>,
    /// Where each one starts, and then the end.
    bounds: Vec<usize>,
    stride: usize,
}

impl Borders {
    /// Each one's corners, in the order in which rows meet them.
    pub fn iter(&self) -> impl DoubleEndedIterator<Item = Vec<Pixel>> {
        let pixel = |&at: &usize| [(at % self.stride) as i32 - 1, (at / self.stride) as i32 - 1];
        self.bounds
            .array_windows()
            .map(move |&[start, end]| self.corners[start..end].iter().map(pixel).collect())
    }
}

/// The 8-connected borders of the `values` that are set, holes too.
pub fn borders<T: Copy>(values: &[T], [width, height]: Size, is_set: impl Fn(T) -> bool) -> Result<Borders> {
    // A clear frame saves every test for an edge.
    let stride = width + 2;
    let steps = DIRECTIONS.map(|[x, y]| x as isize + y as isize * stride as isize);
    let mut grid = Grid { cells: host::zeros(stride * (height + 2))?, steps };
    for (row, values) in grid.cells.chunks_exact_mut(stride).skip(1).zip(values.chunks_exact(width.max(1))) {
        row[1..].iter_mut().zip(values).for_each(|(cell, &value)| *cell = u8::from(is_set(value)));
    }
    let (mut found, mut at) = (Borders { corners: Vec::new(), bounds: vec![0], stride }, stride);
    while let Some(run) = grid.run_length(at) {
        at += run;
        match (grid.cells[at - 1], grid.cells[at]) {
            (CLEAR, SET) => grid.trace(at, LEFT, &mut found.corners),
            (SET | TRACED, CLEAR) => grid.trace(at - 1, RIGHT, &mut found.corners),
            _ => continue,
        }
        found.bounds.push(found.corners.len());
    }
    Ok(found)
}

struct Grid {
    cells: Vec<u8>,
    /// To the neighbour in each direction.
    steps: [isize; 8],
}

impl Grid {
    /// How far it is to the next cell that differs from this one.
    fn run_length(&self, at: usize) -> Option<usize> {
        let ((words, rest), own) = (self.cells[at..].as_chunks::<8>(), self.cells[at]);
        let differences = words.iter().map(|&word| u64::from_le_bytes(word) ^ u64::from_le_bytes([own; 8]));
        match differences.enumerate().find(|&(_, difference)| difference != 0) {
            Some((index, difference)) => Some(8 * index + difference.trailing_zeros() as usize / 8),
            None => Some(8 * words.len() + rest.iter().position(|&cell| cell != own)?),
        }
    }

    fn neighbour(&self, at: usize, direction: usize) -> usize {
        at.wrapping_add_signed(self.steps[direction % 8])
    }

    /// The first neighbour after `back` that is set, found with no branch, since noise defeats their prediction.
    fn turn(&self, at: usize, back: usize) -> usize {
        let bit =
            |direction: usize| u32::from(self.cells[self.neighbour(at, direction)] != CLEAR) << direction;
        let set: u32 = (0..8).map(bit).sum();
        back + 1 + ((set * 0x101) >> (back + 1)).trailing_zeros() as usize
    }

    /// `outside` is the direction of a clear neighbour of `start`.
    fn trace(&mut self, start: usize, outside: usize, corners: &mut Vec<usize>) {
        let mut clockwise = (1..8).map(|turn| (outside + 8 - turn) % 8);
        let Some(mut back) =
            clockwise.find(|&direction| self.cells[self.neighbour(start, direction)] != CLEAR)
        else {
            self.cells[start] = CLOSED;
            return corners.push(start);
        };
        let (last, mut at) = (self.neighbour(start, back), start);
        loop {
            let turned = self.turn(at, back);
            self.cells[at] = self.cells[at].max(if turned > 8 { CLOSED } else { TRACED });
            if turned != back + 4 {
                corners.push(at);
            }
            let next = self.neighbour(at, turned);
            if next == start && at == last {
                return;
            }
            (at, back) = (next, (turned + 4) % 8);
        }
    }
}
