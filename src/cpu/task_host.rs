//! Lets one task call kernels of its own, many times over.

use std::ptr::NonNull;

use parking_lot::Mutex;

use super::{Cpu, Host};
use crate::Result;

struct Block {
    memory: NonNull<u8>,
    bytes: usize,
    is_lent: bool,
}

// SAFETY: a block is plain memory, which the host that gave it takes back from any thread.
unsafe impl Send for Block {}

/// It keeps what is freed, since the allocator that threads share would move between their caches at each call.
struct TaskHost<'a> {
    outer: &'a dyn Host,
    blocks: Mutex<Vec<Block>>,
}

// SAFETY: the loop visits each index once, and a block is lent to one user at a time.
unsafe impl Host for TaskHost<'_> {
    fn parallel_for(&self, count: usize, task: &(dyn Fn(usize) + Sync)) -> Result<()> {
        (0..count).for_each(task);
        Ok(())
    }

    fn allocate(&self, bytes: usize) -> Option<NonNull<u8>> {
        let mut blocks = self.blocks.lock();
        let fitting = blocks.iter_mut().filter(|block| !block.is_lent && block.bytes >= bytes);
        if let Some(block) = fitting.min_by_key(|block| block.bytes) {
            block.is_lent = true;
            return Some(block.memory);
        }
        Some(blocks.push_mut(Block { memory: self.outer.allocate(bytes)?, bytes, is_lent: true }).memory)
    }

    unsafe fn free(&self, memory: NonNull<u8>) {
        self.blocks.lock().iter_mut().for_each(|block| block.is_lent &= block.memory != memory);
    }
}

impl Drop for TaskHost<'_> {
    fn drop(&mut self) {
        // SAFETY: each came from the outer host, and nothing that borrowed this one is left.
        self.blocks.get_mut().iter().for_each(|block| unsafe { self.outer.free(block.memory) });
    }
}

impl Cpu<'_> {
    /// Gives `work` a processor that has only the calling thread.
    pub fn within_task<T>(&self, work: impl FnOnce(&Cpu) -> T) -> T {
        let host = TaskHost { outer: self.host, blocks: Mutex::default() };
        work(&Cpu { host: &host, level: self.level, threads: 1 })
    }
}
