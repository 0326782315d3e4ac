//! Memory that is needed next. A product fetches it, evenly, while the arithmetic keeps the core busy.

use std::ops::Range;

use crate::cpu::rows::Rows;
use crate::cpu::simd::prefetch_address;

const LINE: usize = 64;

/// Any range is harmless.
#[derive(Clone, Copy)]
pub struct Ahead {
    pub(super) address: usize,
    pub(super) bytes: usize,
}

impl Ahead {
    pub const NOTHING: Self = Self { address: 0, bytes: 0 };

    #[inline]
    pub fn new(start: *const f32, len: usize) -> Self {
        Self { address: start.addr(), bytes: len * size_of::<f32>() }
    }

    /// A whole matrix, unless most of that would be the gaps between its rows.
    pub fn of(matrix: Rows) -> Self {
        let ([rows, width], stride) = (matrix.shape(), matrix.stride());
        if 2 * width < stride { Self::NOTHING } else { Self::new(matrix.start(), rows * stride) }
    }

    /// The cache lines to [`fetch`](Self::fetch) in each of so many turns.
    #[inline(always)]
    pub fn pace(self, turns: usize) -> usize {
        self.bytes.div_ceil(LINE * turns)
    }

    #[inline(always)]
    pub fn fetch(&mut self, lines: usize) {
        for _ in 0..lines {
            prefetch_address(std::ptr::without_provenance(self.address));
            self.address = self.address.wrapping_add(LINE);
        }
    }

    /// Some of `count` equal shares, as far as there are any.
    #[inline]
    pub fn shares(self, shares: Range<usize>, count: usize) -> Self {
        let (share, start) = (self.bytes / count, shares.start.min(count));
        Self {
            address: self.address.wrapping_add(start * share),
            bytes: (shares.end.min(count) - start) * share,
        }
    }
}
