//! The free stretches of a range of addresses.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;

/// No two of them touch.
#[derive(Default)]
pub struct FreeRanges {
    end_by_start: BTreeMap<usize, usize>,
    /// Each one's length and start.
    by_len: BTreeSet<(usize, usize)>,
}

impl FreeRanges {
    /// From the start of the smallest gap that fits.
    pub fn take(&mut self, len: usize) -> Option<Range<usize>> {
        let &(_, start) = self.by_len.range((len, 0)..).next()?;
        let end = self.remove(start)?;
        self.insert(start + len..end);
        Some(start..start + len)
    }

    pub fn give(&mut self, Range { mut start, end }: Range<usize>) {
        if let Some((&before, _)) = self.end_by_start.range(..start).next_back().filter(|gap| *gap.1 == start)
        {
            self.remove(before);
            start = before;
        }
        let end = self.remove(end).unwrap_or(end);
        self.insert(start..end);
    }

    pub fn all(&self) -> impl Iterator<Item = Range<usize>> {
        self.end_by_start.iter().map(|(&start, &end)| start..end)
    }

    fn insert(&mut self, gap: Range<usize>) {
        if !gap.is_empty() {
            self.end_by_start.insert(gap.start, gap.end);
            self.by_len.insert((gap.len(), gap.start));
        }
    }

    /// Returns its end.
    fn remove(&mut self, start: usize) -> Option<usize> {
        self.end_by_start.remove(&start).inspect(|end| _ = self.by_len.remove(&(end - start, start)))
    }
}
