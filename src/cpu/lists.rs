//! A list whose length a request or a model decides, so that a lack of memory must be an error.

use std::ops::{Deref, DerefMut};

use super::{Cpu, Scratch};
use crate::Result;

/// A list in scratch memory, whose capacity is fixed.
pub struct ScratchList<'a, T> {
    storage: Scratch<'a, T>,
    len: usize,
}

impl<'a, T> ScratchList<'a, T> {
    /// The capacity is the product of `shape`.
    pub fn new(cpu: &Cpu<'a>, shape: &[usize]) -> Result<Self> {
        const { assert!(!std::mem::needs_drop::<T>()) };
        Ok(Self { storage: cpu.reserve(shape)?, len: 0 })
    }

    pub fn clear(&mut self) {
        self.len = 0;
    }

    /// # Panics
    /// If the list is full.
    #[inline]
    pub fn push(&mut self, item: T) {
        assert!(self.len < self.storage.capacity());
        // SAFETY: that place is inside the allocation.
        unsafe { self.storage.start().add(self.len).write(item) };
        self.len += 1;
    }
}

impl<T> Extend<T> for ScratchList<'_, T> {
    fn extend<I: IntoIterator<Item = T>>(&mut self, items: I) {
        items.into_iter().for_each(|item| self.push(item));
    }
}

impl<T> Deref for ScratchList<'_, T> {
    type Target = [T];

    fn deref(&self) -> &[T] {
        // SAFETY: `push` wrote each of these.
        unsafe { std::slice::from_raw_parts(self.storage.start(), self.len) }
    }
}

impl<T> DerefMut for ScratchList<'_, T> {
    fn deref_mut(&mut self) -> &mut [T] {
        // SAFETY: as in `deref`, and the borrow is exclusive.
        unsafe { std::slice::from_raw_parts_mut(self.storage.start(), self.len) }
    }
}
