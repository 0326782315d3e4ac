//! The allocator that CPU sessions share, which refuses what the process has no room for.

use std::cell::Cell;
use std::ffi::c_void;
use std::ptr::{self, NonNull};
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicUsize};

use ort::{AsPointer, sys};
use parking_lot::Mutex;

use super::Runtime;
use super::api::{Owned, call, get};
use super::arena::Arena;
use crate::error::guard;
use crate::memory::host::{self, Mebibytes};
use crate::workarounds::ort::{ThrowingAllocator, messages};
use crate::{Error, Result};

/// What ORT's kernels expect.
const ALIGNMENT: usize = 64;
/// The C heap keeps such blocks for each thread, where the arena would take a lock that all models share.
const LARGEST_ON_HEAP: usize = 1 << 10;

thread_local! {
    static IS_LOADING: Cell<bool> = const { Cell::new(false) };
}

/// ORT sees the first field as an `OrtAllocator`, and hands its address to each callback.
#[repr(C)]
pub struct Budget {
    table: ThrowingAllocator,
    memory: Owned<sys::OrtMemoryInfo>,
    arena: Arena,
    limit: usize,
    used: AtomicUsize,
    /// Whether the arena was drawn on since [`Budget::trim_if_quiet`] last looked.
    was_busy: AtomicBool,
}

/// Counts against the limit until it is dropped.
pub(super) struct Charge {
    used: &'static AtomicUsize,
    bytes: usize,
}

impl Drop for Charge {
    fn drop(&mut self) {
        self.used.fetch_sub(self.bytes, Relaxed);
    }
}

/// Lies just before each block.
#[derive(Clone, Copy)]
struct Header {
    start: NonNull<u8>,
    /// With the header and the alignment.
    size: usize,
    is_on_heap: bool,
}

impl Budget {
    /// An environment shares one allocator, so the first call sets the limit for good.
    pub fn of(runtime: &Runtime, limit: usize) -> Result<&'static Self> {
        static BUDGET: Mutex<Option<&'static Budget>> = Mutex::new(None);
        let mut slot = BUDGET.lock();
        if let Some(budget) = *slot {
            return Ok(budget);
        }
        let (kind, memory) = (sys::OrtAllocatorType::OrtDeviceAllocator, sys::OrtMemType::OrtMemTypeDefault);
        let budget: &'static Self = Box::leak(Box::new(Self {
            table: ThrowingAllocator::new(&runtime.library, try_allocate, free, info)?,
            // SAFETY: the new object is ours.
            memory: unsafe {
                Owned::new(get!(CreateCpuMemoryInfo(kind, memory))?, ort::api().ReleaseMemoryInfo)?
            },
            arena: Arena::new(limit)?,
            limit,
            used: AtomicUsize::new(0),
            was_busy: AtomicBool::new(false),
        }));
        host::when_short(|| _ = budget.shrink());
        let (environment, table) = (runtime.environment.ptr().cast_mut(), ptr::from_ref(budget).cast_mut());
        // SAFETY: both live for ever, and ORT only reads the table.
        match unsafe { call!(RegisterAllocator(environment, table.cast())) } {
            // If another copy of rustops has the same ORT, its budget serves both.
            Err(error) if !messages::has_allocator(&error.message) => Err(error),
            _ => Ok(slot.insert(budget)),
        }
    }

    /// Whether a run has left the process so little memory that the arena should not keep what it took.
    pub(super) fn is_tight(&self) -> bool {
        host::ran_short()
    }

    /// Gives the memory that no tensor is using back to the system.
    pub fn shrink(&self) -> Result<()> {
        self.arena.shrink()
    }

    /// Shrinks if nothing has run since the last call, and the arena keeps over half as much as is free.
    pub fn trim_if_quiet(&self) -> Result<()> {
        if self.was_busy.swap(false, Relaxed) {
            return Ok(());
        }
        let idle = self.arena.idle_bytes();
        if idle > 0 && idle > host::free()? / 2 {
            self.shrink()?;
            host::release_freed_memory();
        }
        Ok(())
    }

    /// Names the limit in an error that a lack of memory caused.
    pub(super) fn explain(&self, error: Error) -> Error {
        let message = messages::name_bad_alloc(&error.message);
        if !message.contains("out of memory") {
            return error;
        }
        let limit = Mebibytes(self.limit);
        Error::unavailable(format!(
            "{message}. CPU models share a limit of {limit} (memory-limit-mib), or what is free if that is less"
        ))
    }

    /// Does `build`, whose allocations are a session's weights.
    pub(super) fn load<T>(&self, build: impl FnOnce() -> Result<T>) -> Result<T> {
        IS_LOADING.set(true);
        let result = guard(build);
        IS_LOADING.set(false);
        result.map_err(|error| self.explain(error))
    }

    /// For weights that lie elsewhere.
    pub(super) fn charge(&'static self, bytes: usize) -> Result<Charge> {
        let refusal = || Error::unavailable(format!("out of memory for {} of weights", Mebibytes(bytes)));
        self.count(bytes).ok_or_else(refusal)?;
        Ok(Charge { used: &self.used, bytes })
    }

    fn count(&self, bytes: usize) -> Option<usize> {
        let add = |used: usize| used.checked_add(bytes).filter(|&used| used <= self.limit);
        self.used.fetch_update(Relaxed, Relaxed, add).ok()
    }

    fn take(&self, bytes: usize) -> Option<NonNull<u8>> {
        let size = bytes.checked_add(size_of::<Header>() + ALIGNMENT)?;
        // In the arena, weights would stand between the gaps that runs need.
        let is_on_heap = size <= LARGEST_ON_HEAP || IS_LOADING.get();
        self.count(size)?;
        let Some(start) = guard(|| self.find(size, is_on_heap)).ok().flatten() else {
            self.used.fetch_sub(size, Relaxed);
            return None;
        };
        // SAFETY: `size` leaves room for the header and for the alignment.
        unsafe {
            let block = start.add(size_of::<Header>());
            let block = block.add(block.align_offset(ALIGNMENT));
            block.cast::<Header>().sub(1).write(Header { start, size, is_on_heap });
            Some(block)
        }
    }

    fn find(&self, size: usize, is_on_heap: bool) -> Result<Option<NonNull<u8>>> {
        if is_on_heap {
            host::ensure_free_to_run(size)?;
            // SAFETY: any size may be asked for.
            return Ok(NonNull::new(unsafe { libc::malloc(size) }.cast()));
        }
        self.was_busy.store(true, Relaxed);
        Ok(self.arena.allocate(size))
    }
}

unsafe extern "C" fn try_allocate(budget: *const ThrowingAllocator, bytes: usize) -> *mut c_void {
    // SAFETY: ORT passes the budget that it was given.
    unsafe { &*budget.cast::<Budget>() }.take(bytes).map_or(ptr::null_mut(), |block| block.as_ptr().cast())
}

unsafe extern "C" fn free(budget: *const ThrowingAllocator, block: *mut c_void) {
    let budget = budget.cast::<Budget>();
    let Some(block) = NonNull::new(block) else { return };
    // SAFETY: the block came from `try_allocate`, on this budget.
    unsafe {
        let Header { start, size, is_on_heap } = block.cast::<Header>().sub(1).read();
        match is_on_heap {
            true => libc::free(start.as_ptr().cast()),
            false => (*budget).arena.free(start, size),
        }
        (*budget).used.fetch_sub(size, Relaxed);
    }
}

unsafe extern "C" fn info(budget: *const ThrowingAllocator) -> *const sys::OrtMemoryInfo {
    // SAFETY: as in `try_allocate`.
    unsafe { &*budget.cast::<Budget>() }.memory.get()
}
