//! Bytes that someone else owns, on the host or on a GPU.

pub mod free_ranges;
pub mod host;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Place {
    /// Pageable or pinned.
    Host,
    Gpu(usize),
}

/// Only an address: whoever reads or writes through it vouches that the memory is still there.
#[derive(Clone, Copy, Debug)]
pub struct Region {
    pub address: *mut u8,
    pub len: usize,
    pub place: Place,
}

impl Region {
    /// For reading only.
    pub fn of(bytes: &[u8]) -> Self {
        Self { address: bytes.as_ptr().cast_mut(), len: bytes.len(), place: Place::Host }
    }

    /// # Panics
    /// If the part does not lie inside.
    pub fn part(self, start: usize, len: usize) -> Self {
        assert!(start <= self.len && len <= self.len - start);
        Self { address: self.address.wrapping_add(start), len, ..self }
    }

    pub fn overlaps(self, other: Self) -> bool {
        let (start, other_start) = (self.address.addr(), other.address.addr());
        start < other_start + other.len && other_start < start + self.len
    }
}
