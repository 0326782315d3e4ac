//! An output that parallel tasks write in interleaved parts.

use std::marker::PhantomData;
use std::ops::Range;

/// For contiguous parts, [`Cpu::for_each_chunk`](super::Cpu::for_each_chunk) needs no `unsafe`.
pub struct SharedSlice<'a, T> {
    start: *mut T,
    len: usize,
    borrow: PhantomData<&'a mut [T]>,
}

// SAFETY: threads reach the elements only through `part`, whose callers keep their ranges apart.
unsafe impl<T: Send> Sync for SharedSlice<'_, T> {}

impl<'a, T> SharedSlice<'a, T> {
    pub fn new(values: &'a mut [T]) -> Self {
        Self { start: values.as_mut_ptr(), len: values.len(), borrow: PhantomData }
    }

    /// Asks for an element's cache line to be brought near. Any index is harmless.
    #[inline(always)]
    pub fn prefetch(&self, index: usize) {
        super::simd::prefetch_address(self.start.wrapping_add(index).cast());
    }

    /// # Safety
    /// No other part that overlaps `range` may be in use while this one is.
    #[inline(always)]
    #[expect(clippy::mut_from_ref, reason = "the caller vouches for exclusive use")]
    pub unsafe fn part(&self, range: Range<usize>) -> &mut [T] {
        assert!(range.start <= range.end && range.end <= self.len);
        // SAFETY: the range is in bounds, and the caller has it alone.
        unsafe { std::slice::from_raw_parts_mut(self.start.add(range.start), range.len()) }
    }
}
