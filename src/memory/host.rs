//! How much host memory the process may still take.
//!
//! Linux grants an allocation that a container has no room for, and kills the process when it is written.

use std::fmt;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::sync::{LazyLock, OnceLock};

use sysinfo::{CGroupLimits, ProcessRefreshKind, ProcessesToUpdate, System};

use crate::{Error, Result};

/// Smaller buffers are never refused.
const SMALLEST_CHECKED: usize = 256 << 10;
/// What a run leaves free for requests and responses: one part in this many of all memory, up to a size.
const SPARE_SHARE: usize = 8;
const MOST_SPARE: usize = 64 << 20;
const KEPT_SHARE: usize = 64;
/// The size up to which the C heap would keep freed blocks, left to itself.
const LARGEST_KEPT: usize = 32 << 20;

static RELEASE: OnceLock<Box<dyn Fn() + Send + Sync>> = OnceLock::new();
static PROMISED: OnceLock<Box<dyn Fn() -> usize + Send + Sync>> = OnceLock::new();
/// What may be taken without asking the system, which takes a fraction of a millisecond.
static CREDIT: AtomicUsize = AtomicUsize::new(0);
static IS_SHORT: AtomicBool = AtomicBool::new(false);

/// A size for messages.
pub struct Mebibytes(pub usize);

impl fmt::Display for Mebibytes {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "{} MiB", self.0.div_ceil(1 << 20))
    }
}

fn survey() -> Result<(System, Option<CGroupLimits>)> {
    let (mut system, own) =
        (System::new().map_err(Error::unavailable)?, sysinfo::Pid::from_u32(std::process::id()));
    system.refresh_memory();
    let nothing = ProcessRefreshKind::nothing().without_tasks();
    system.refresh_processes_specifics(ProcessesToUpdate::Some(&[own]), false, nothing);
    let limits = system.process(own).and_then(sysinfo::Process::cgroup_limits);
    Ok((system, limits))
}

/// The bytes that the container may use, or else those that the machine has.
pub fn total() -> Result<usize> {
    let (system, limits) = survey()?;
    Ok(limits.map_or(system.total_memory(), |limits| limits.total_memory) as usize)
}

/// The bytes that the process can take now.
pub fn free() -> Result<usize> {
    free_and_total().map(|(free, _)| free)
}

fn free_and_total() -> Result<(usize, usize)> {
    let (system, limits) = survey()?;
    let total = limits.as_ref().map_or(system.total_memory(), |limits| limits.total_memory);
    // A container's own count of free memory leaves out the file cache, which would make way.
    let in_container = limits.map_or(u64::MAX, |limits| total.saturating_sub(held(limits.rss, total)));
    let free = in_container.min(system.available_memory() + system.free_swap()) as usize;
    Ok((free.saturating_sub(PROMISED.get().map_or(0, |promised| promised())), total as usize))
}

/// What a container cannot do without: its `counted` bytes, and our code, which that count leaves to the file cache.
fn held(counted: u64, total: u64) -> u64 {
    let status = std::fs::read_to_string("/proc/self/status").unwrap_or_default();
    let own = |field| {
        let kibibytes = status.split_once(field).and_then(|(_, rest)| rest.split_whitespace().next());
        kibibytes.and_then(|number| number.parse::<u64>().ok()).unwrap_or(0) << 10
    };
    // The count is brought up to date only now and then.
    counted.max(own("RssAnon:")) + own("RssFile:").min(total / SPARE_SHARE as u64)
}

/// Whether a buffer is so small a part of all memory that it may be kept for its next use.
pub fn may_keep(bytes: usize) -> bool {
    static LARGEST: LazyLock<usize> =
        LazyLock::new(|| total().map_or(usize::MAX, |total| total / KEPT_SHARE));
    bytes <= *LARGEST
}

/// Has `release` called before a lack of room becomes an error. Only the first call counts.
pub fn when_short(release: impl Fn() + Send + Sync + 'static) {
    let _ = RELEASE.set(Box::new(release));
}

/// Has the bytes that another process has promised away counted as taken. Only the first call counts.
pub fn count_as_taken(promised: impl Fn() -> usize + Send + Sync + 'static) {
    let _ = PROMISED.set(Box::new(promised));
}

/// Whether, since the last call, an allocation has left under an eighth of all memory free.
pub fn ran_short() -> bool {
    IS_SHORT.load(Relaxed) && IS_SHORT.swap(false, Relaxed)
}

/// Fails unless `bytes` more fit now. For memory that others allocate, and abort the process if they cannot.
pub fn ensure_free(bytes: usize) -> Result<()> {
    // This may use most of what runs leave.
    ensure(bytes, |spare| spare / 4)
}

/// As [`ensure_free`], but with some to spare.
pub fn ensure_free_to_run(bytes: usize) -> Result<()> {
    ensure(bytes, |spare| spare)
}

fn ensure(bytes: usize, to_leave: fn(usize) -> usize) -> Result<()> {
    if bytes < SMALLEST_CHECKED || CREDIT.fetch_update(Relaxed, Relaxed, |own| own.checked_sub(bytes)).is_ok()
    {
        return Ok(());
    }
    let check = || {
        let (free, total) = free_and_total()?;
        let spare = MOST_SPARE.min(total / SPARE_SHARE);
        let left = free.saturating_sub(bytes);
        // Others take memory meanwhile, so the credit is far less than what is left.
        CREDIT.store((left.saturating_sub(spare) / 8).min(spare / 4), Relaxed);
        if left < to_leave(spare) {
            let (bytes, free) = (Mebibytes(bytes), Mebibytes(free.saturating_sub(to_leave(spare))));
            return Err(Error::unavailable(format!(
                "out of memory: {bytes} are needed, and {free} are free"
            )));
        }
        IS_SHORT.fetch_or(left < total / SPARE_SHARE, Relaxed);
        // This meets the process's own resource limits. A probe on the C heap would teach that to keep large blocks.
        memmap2::MmapMut::map_anon(bytes).map(drop).map_err(|_| not_allocated(bytes))
    };
    check().or_else(|error| {
        RELEASE.get().ok_or(error)?();
        release_freed_memory();
        check()
    })
}

/// An empty list with room for `count` values.
pub fn with_capacity<T>(count: usize) -> Result<Vec<T>> {
    let bytes = count.saturating_mul(size_of::<T>());
    ensure_free(bytes)?;
    let mut values = Vec::new();
    values.try_reserve_exact(count).map(|()| values).map_err(|_| not_allocated(bytes))
}

fn not_allocated(bytes: usize) -> Error {
    Error::unavailable(format!("out of memory: {} could not be allocated", Mebibytes(bytes)))
}

/// As [`with_capacity`], but full.
pub fn zeros<T: Default + Clone>(count: usize) -> Result<Vec<T>> {
    let mut values = with_capacity(count)?;
    values.resize(count, T::default());
    Ok(values)
}

/// Gives the system the free pages that the C heap would otherwise keep.
pub fn release_freed_memory() {
    // SAFETY: no memory that is in use changes.
    #[cfg(target_env = "gnu")]
    unsafe {
        libc::malloc_trim(0);
    }
}

/// Keeps what the C heap holds on to in proportion to all memory. It would keep up to 64 MiB for each thread.
pub fn fit_heap() -> Result<()> {
    let largest_kept = total()? / 512;
    if largest_kept < LARGEST_KEPT {
        // SAFETY: no memory that is in use changes.
        #[cfg(target_env = "gnu")]
        unsafe {
            libc::mallopt(libc::M_MMAP_THRESHOLD, largest_kept as i32);
            libc::mallopt(libc::M_TRIM_THRESHOLD, 2 * largest_kept as i32);
        }
    }
    Ok(())
}

/// Gives the system back the whole pages within `bytes`, which stay allocated.
///
/// # Safety
/// They are private, anonymous memory, and nothing reads them again.
pub unsafe fn discard(bytes: *const [u8]) {
    // SAFETY: it only reads a setting.
    let page = unsafe { libc::sysconf(libc::_SC_PAGESIZE) } as usize;
    let skipped = bytes.cast::<u8>().align_offset(page);
    let len = bytes.len().saturating_sub(skipped) / page * page;
    // SAFETY: as the caller promises. A failure only keeps the pages.
    unsafe {
        libc::madvise(bytes.cast::<u8>().wrapping_add(skipped).cast_mut().cast(), len, libc::MADV_DONTNEED)
    };
}
