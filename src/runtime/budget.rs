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
use crate::memory::room::{self, Mebibytes};
use crate::{Error, Result};

/// What ORT's kernels expect.
const ALIGNMENT: usize = 64;
/// The C heap keeps such blocks for each thread, where the arena would take a lock that all models share.
const LARGEST_ON_HEAP: usize = 1 << 10;

thread_local! {
    static IS_LOADING: Cell<bool> = const { Cell::new(false) };
}

type Allocate = unsafe extern "C-unwind" fn(*const Budget, usize) -> *mut c_void;

/// ORT sees the first fields as an `OrtAllocator`, whose own declaration lets no exception through.
#[repr(C)]
pub struct Budget {
    version: u32,
    allocate: Allocate,
    free: unsafe extern "C" fn(*const Budget, *mut c_void),
    info: extern "C" fn(&Budget) -> *const sys::OrtMemoryInfo,
    reserve: Allocate,

    memory: Owned<sys::OrtMemoryInfo>,
    arena: Arena,
    limit: usize,
    used: AtomicUsize,
    /// Whether the arena was drawn on since [`Budget::trim_if_quiet`] last looked.
    was_busy: AtomicBool,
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
            version: sys::ORT_API_VERSION,
            allocate,
            free,
            info,
            reserve: allocate,
            // SAFETY: the new object is ours.
            memory: unsafe {
                Owned::new(get!(CreateCpuMemoryInfo(kind, memory))?, ort::api().ReleaseMemoryInfo)?
            },
            arena: Arena::new(limit)?,
            limit,
            used: AtomicUsize::new(0),
            was_busy: AtomicBool::new(false),
        }));
        room::when_short(|| _ = budget.shrink());
        let (environment, table) = (runtime.environment.ptr().cast_mut(), ptr::from_ref(budget).cast_mut());
        // SAFETY: both live for ever, and ORT only reads the table.
        match unsafe { call!(RegisterAllocator(environment, table.cast())) } {
            // If another copy of rustops has the same ORT, its budget serves both.
            Err(error) if !error.message.contains("already been registered") => Err(error),
            _ => Ok(slot.insert(budget)),
        }
    }

    /// Whether a run has left Triton so little memory that the arena should not keep what it took.
    pub fn is_tight(&self) -> bool {
        room::ran_short()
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
        if idle > 0 && idle > room::free()? / 2 {
            self.shrink()?;
            room::release_freed_memory();
        }
        Ok(())
    }

    /// Names the limit in an error that a lack of memory caused.
    pub fn explain(&self, error: Error) -> Error {
        let message = error.message.replace("std::bad_alloc", "out of memory");
        if !message.contains("out of memory") {
            return error;
        }
        let limit = Mebibytes(self.limit);
        Error::unavailable(format!(
            "{message}. CPU models share a limit of {limit} (memory-limit-mib), or what is free if that is less"
        ))
    }

    /// Does `build`, whose allocations are a session's weights.
    pub fn load<T>(&self, build: impl FnOnce() -> Result<T>) -> Result<T> {
        IS_LOADING.set(true);
        let result = guard(build);
        IS_LOADING.set(false);
        result.map_err(|error| self.explain(error))
    }

    fn take(&self, bytes: usize) -> Option<NonNull<u8>> {
        let size = bytes.checked_add(size_of::<Header>() + ALIGNMENT)?;
        // In the arena, weights would stand between the gaps that runs need.
        let is_on_heap = size <= LARGEST_ON_HEAP || IS_LOADING.get();
        let add = |used: usize| used.checked_add(size).filter(|&used| used <= self.limit);
        self.used.fetch_update(Relaxed, Relaxed, add).ok()?;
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
            room::ensure_room_to_run(size)?;
            // SAFETY: any size may be asked for.
            return Ok(NonNull::new(unsafe { libc::malloc(size) }.cast()));
        }
        self.was_busy.store(true, Relaxed);
        Ok(self.arena.allocate(size))
    }
}

unsafe extern "C-unwind" fn allocate(budget: *const Budget, bytes: usize) -> *mut c_void {
    if bytes == 0 {
        return ptr::null_mut();
    }
    // SAFETY: ORT passes the budget that it was given.
    unsafe { &*budget }.take(bytes).map_or_else(throw_bad_alloc, |block| block.as_ptr().cast())
}

/// ORT would write through a null, and expects a C++ exception instead. Its own allocator can be made to throw one.
fn throw_bad_alloc() -> *mut c_void {
    // SAFETY: every `OrtAllocator` begins as a budget does. No machine has this much memory.
    unsafe {
        let Ok(plain) = get!(GetAllocatorWithDefaultOptions()) else { return ptr::null_mut() };
        let plain = plain.cast::<Budget>();
        ((*plain).allocate)(plain, 1 << 62)
    }
}

unsafe extern "C" fn free(budget: *const Budget, block: *mut c_void) {
    let Some(block) = NonNull::new(block) else { return };
    // SAFETY: the block came from `allocate`, on this budget.
    unsafe {
        let Header { start, size, is_on_heap } = block.cast::<Header>().sub(1).read();
        match is_on_heap {
            true => libc::free(start.as_ptr().cast()),
            false => (*budget).arena.free(start, size),
        }
        (*budget).used.fetch_sub(size, Relaxed);
    }
}

extern "C" fn info(budget: &Budget) -> *const sys::OrtMemoryInfo {
    budget.memory.get()
}
