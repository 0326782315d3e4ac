//! Lets one task call kernels of its own.

use std::ptr::NonNull;

use super::{Cpu, Host};
use crate::Result;

struct TaskHost<'a>(&'a dyn Host);

// SAFETY: the loop visits each index once, and the memory is the outer host's.
unsafe impl Host for TaskHost<'_> {
    fn parallel_for(&self, count: usize, task: &(dyn Fn(usize) + Sync)) -> Result<()> {
        (0..count).for_each(task);
        Ok(())
    }

    fn allocate(&self, bytes: usize) -> Option<NonNull<u8>> {
        self.0.allocate(bytes)
    }

    unsafe fn free(&self, memory: NonNull<u8>) {
        // SAFETY: as the caller promises.
        unsafe { self.0.free(memory) }
    }
}

impl Cpu<'_> {
    /// Gives `work` a processor that has only the calling thread.
    pub fn within_task<T>(&self, work: impl FnOnce(&Cpu) -> T) -> T {
        work(&Cpu { host: &TaskHost(self.host), level: self.level, threads: 1 })
    }
}
