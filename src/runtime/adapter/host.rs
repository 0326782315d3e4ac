//! Lends a CPU kernel the session's thread pool and memory arena.

use std::ffi::c_void;
use std::ptr::NonNull;
use std::sync::OnceLock;

use ort::sys;

use crate::Result;
use crate::cpu::{Host, nearby};
use crate::runtime::api::{Owned, call, get, host_memory};

pub struct SessionHost {
    context: *const sys::OrtKernelContext,
    /// Fetched on first use, which small ops never reach.
    arena: OnceLock<Option<Owned<sys::OrtAllocator>>>,
}

// SAFETY: the context is only read, and ORT's pool and arenas are made for concurrent use.
unsafe impl Sync for SessionHost {}

impl SessionHost {
    /// # Safety
    /// `context` outlives the result.
    pub unsafe fn new(context: *const sys::OrtKernelContext) -> Self {
        Self { context, arena: OnceLock::new() }
    }

    fn arena(&self) -> Option<*mut sys::OrtAllocator> {
        // SAFETY: the context is live, and the wrapper that ORT returns is ours.
        let fetch = || unsafe {
            let memory = host_memory()?;
            Owned::new(
                get!(KernelContext_GetAllocator(self.context, memory.get()))?,
                ort::api().ReleaseAllocator,
            )
        };
        self.arena.get_or_init(|| fetch().ok()).as_ref().map(Owned::get)
    }
}

// SAFETY: ORT's parallel loop and allocator give these guarantees.
unsafe impl Host for SessionHost {
    fn parallel_for(&self, count: usize, task: &(dyn Fn(usize) + Sync)) -> Result<()> {
        unsafe extern "C" fn run(task: *mut c_void, index: usize) {
            // SAFETY: this is the pointer passed below, and the loop ends before its target does.
            unsafe { (*task.cast::<&(dyn Fn(usize) + Sync)>())(index) }
        }
        // With no batch count, idle threads take one index at a time.
        // SAFETY: the context is live.
        unsafe {
            call!(KernelContext_ParallelFor(self.context, run, count, 0, (&raw const task).cast_mut().cast()))
        }
    }

    fn allocate(&self, bytes: usize) -> Option<NonNull<u8>> {
        nearby::allocate(bytes).or_else(|| {
            // SAFETY: the arena is live. This call turns the exception of a failed allocation into a status.
            NonNull::new(unsafe { get!(AllocatorAlloc(self.arena()?, bytes)) }.ok()?.cast())
        })
    }

    unsafe fn free(&self, memory: NonNull<u8>) {
        if !nearby::free(memory)
            && let Some(arena) = self.arena()
        {
            // SAFETY: the memory came from this arena.
            let _ = unsafe { call!(AllocatorFree(arena, memory.as_ptr().cast())) };
        }
    }
}
