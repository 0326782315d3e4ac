//! The threads and memory that a kernel borrows from the program that runs it.

use std::marker::PhantomData;
use std::ops::{Deref, DerefMut};
use std::ptr::NonNull;
use std::sync::{LazyLock, OnceLock};

use bytemuck::Pod;
use fearless_simd::Level;

use super::SharedSlice;
use crate::error::guard;
use crate::{Error, Result};

/// One cache line, and one AVX-512 vector.
const ALIGNMENT: usize = 64;

pub(super) const HUGE_PAGE: usize = 2 << 20;

/// More than a task takes for itself, which is too often for a system call.
const LARGE_SCRATCH: usize = 4 << 20;

/// The cores that the affinity mask and the cgroup quota allow.
pub fn available_threads() -> usize {
    static THREADS: LazyLock<usize> =
        LazyLock::new(|| std::thread::available_parallelism().map_or(1, usize::from));
    *THREADS
}

/// Asks for huge pages behind a large buffer. Kernels walk many planes at once, and each is another page.
pub fn prefer_huge_pages(start: *mut u8, bytes: usize) {
    let skipped = start.align_offset(HUGE_PAGE);
    let len = bytes.saturating_sub(skipped) / HUGE_PAGE * HUGE_PAGE;
    if len > 0 {
        // SAFETY: the advice changes no contents, and is ignored where it does not apply.
        unsafe { libc::madvise(start.wrapping_add(skipped).cast(), len, libc::MADV_HUGEPAGE) };
    }
}

/// Makes memory fit to be read, with arbitrary contents and at no cost. Zeroing would double the writes of the
/// kernels that memory bounds.
///
/// The compiler must assume that the empty assembly stores to every byte, so none is uninitialised afterwards.
///
/// # Safety
/// The bytes are the caller's to write. Their pages are not under `MADV_FREE`, which could change them later.
pub unsafe fn initialize_arbitrarily(start: *mut u8, bytes: usize) {
    // SAFETY: it runs no instruction, which stands for storing whichever bytes are there.
    unsafe {
        std::arch::asm!("/* {} {} */", in(reg) start, in(reg) bytes, options(nostack, preserves_flags))
    };
}

/// A thread pool and an allocator. ONNX Runtime's are the usual ones.
///
/// # Safety
/// `parallel_for` must call `task` once for each index, and return after the last call has.
/// `allocate` must return memory of the size asked for, which nobody else uses until `free`.
pub unsafe trait Host: Sync {
    /// `task` never panics.
    fn parallel_for(&self, count: usize, task: &(dyn Fn(usize) + Sync)) -> Result<()>;

    fn allocate(&self, bytes: usize) -> Option<NonNull<u8>>;

    /// # Safety
    /// `memory` came from `allocate`, and is not used again.
    unsafe fn free(&self, memory: NonNull<u8>);
}

/// The calling thread and the C heap. New memory reads as NaN, which exposes a read before a write.
pub struct SerialHost;

// SAFETY: the loop visits each index once, and malloc's memory is the caller's alone.
unsafe impl Host for SerialHost {
    fn parallel_for(&self, count: usize, task: &(dyn Fn(usize) + Sync)) -> Result<()> {
        (0..count).for_each(task);
        Ok(())
    }

    fn allocate(&self, bytes: usize) -> Option<NonNull<u8>> {
        // SAFETY: any size may be asked for, and that many bytes are written only on success.
        unsafe {
            NonNull::new(libc::malloc(bytes).cast::<u8>()).inspect(|memory| memory.write_bytes(0xff, bytes))
        }
    }

    unsafe fn free(&self, memory: NonNull<u8>) {
        // SAFETY: the caller got it from `allocate`.
        unsafe { libc::free(memory.as_ptr().cast()) }
    }
}

/// A kernel's view of the processor.
#[derive(Clone, Copy)]
pub struct Cpu<'a> {
    pub host: &'a dyn Host,
    pub level: Level,
    /// How many threads to cut work for. Results must not depend on it.
    pub threads: usize,
}

impl<'a> Cpu<'a> {
    pub fn new(host: &'a dyn Host) -> Self {
        Self { host, level: Level::new(), threads: available_threads() }
    }

    /// Runs `task` for each index, in parallel. An error or a panic skips the tasks that have not begun.
    pub fn for_each(&self, count: usize, task: impl Fn(usize) -> Result<()> + Sync) -> Result<()> {
        if count <= 1 {
            return (0..count).try_for_each(task);
        }
        let failure = OnceLock::new();
        self.host.parallel_for(count, &|index| {
            if failure.get().is_none()
                && let Err(error) = guard(|| task(index))
            {
                failure.get_or_init(|| error);
            }
        })?;
        failure.into_inner().map_or(Ok(()), Err)
    }

    /// Runs `task` on each `len`-long chunk of `values`, in parallel, with the chunk's index.
    pub fn for_each_chunk<T: Send>(
        &self,
        values: &mut [T],
        len: usize,
        task: impl Fn(usize, &mut [T]) -> Result<()> + Sync,
    ) -> Result<()> {
        let total = values.len();
        let shared = SharedSlice::new(values);
        self.for_each(total.div_ceil(len.max(1)), |index| {
            // SAFETY: each index comes once, and has a range of its own.
            task(index, unsafe { shared.part(index * len..total.min((index + 1) * len)) })
        })
    }

    /// Working memory of the given shape, aligned to a cache line. Its contents are arbitrary.
    pub fn scratch<T: Pod>(&self, shape: &[usize]) -> Result<Scratch<'a, T>> {
        self.reserve(shape)
    }

    /// The same for any type. It can be read as a slice only if any bytes are a valid `T`.
    pub(super) fn reserve<T>(&self, shape: &[usize]) -> Result<Scratch<'a, T>> {
        const { assert!(align_of::<T>() <= ALIGNMENT) };
        let bytes = shape.iter().try_fold(size_of::<T>(), |bytes, &size| bytes.checked_mul(size));
        let memory = bytes.and_then(|bytes| self.host.allocate(bytes.checked_add(ALIGNMENT)?));
        let Some((bytes, memory)) = bytes.zip(memory) else {
            return Err(Error::unavailable(format!("out of memory for scratch space of shape {shape:?}")));
        };
        if bytes > LARGE_SCRATCH {
            prefer_huge_pages(memory.as_ptr(), bytes);
        }
        // SAFETY: the host has just lent us this many bytes.
        unsafe { initialize_arbitrarily(memory.as_ptr(), bytes + ALIGNMENT) };
        Ok(Scratch { host: self.host, memory, len: bytes / size_of::<T>(), element: PhantomData })
    }
}

/// A slice on loan from the host's allocator.
pub struct Scratch<'a, T> {
    host: &'a dyn Host,
    memory: NonNull<u8>,
    len: usize,
    element: PhantomData<T>,
}

// SAFETY: it owns its memory as a Vec does, and the host is Sync.
unsafe impl<T: Send> Send for Scratch<'_, T> {}
// SAFETY: as above.
unsafe impl<T: Sync> Sync for Scratch<'_, T> {}

impl<T> Scratch<'_, T> {
    pub(super) fn capacity(&self) -> usize {
        self.len
    }

    pub(super) fn start(&self) -> *mut T {
        self.memory.as_ptr().map_addr(|address| address.next_multiple_of(ALIGNMENT)).cast()
    }
}

impl<T: Pod> Deref for Scratch<'_, T> {
    type Target = [T];

    fn deref(&self) -> &[T] {
        // SAFETY: the allocation has room for the alignment and `len` values, it is initialised, and any bytes are a
        // valid T.
        unsafe { std::slice::from_raw_parts(self.start(), self.len) }
    }
}

impl<T: Pod> DerefMut for Scratch<'_, T> {
    fn deref_mut(&mut self) -> &mut [T] {
        // SAFETY: as in `deref`, and the borrow is exclusive.
        unsafe { std::slice::from_raw_parts_mut(self.start(), self.len) }
    }
}

impl<T> Drop for Scratch<'_, T> {
    fn drop(&mut self) {
        // SAFETY: the memory came from this host, and no borrow outlives `self`.
        unsafe { self.host.free(self.memory) }
    }
}
