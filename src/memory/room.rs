//! How much host memory the process may still take.
//!
//! Linux grants an allocation that a container has no room for, and kills the process when it is written.

use std::fmt;
use std::sync::OnceLock;

use sysinfo::{CGroupLimits, ProcessRefreshKind, ProcessesToUpdate, System};

use crate::{Error, Result};

/// Asking the system takes a fraction of a millisecond, which only a large buffer is worth.
pub const SMALLEST_CHECKED: usize = 64 << 20;

static RELEASE: OnceLock<Box<dyn Fn() + Send + Sync>> = OnceLock::new();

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
    let (system, limits) = survey()?;
    // A container's own count of free memory leaves out the file cache, which would make way.
    let in_container = limits.map_or(u64::MAX, |limits| limits.total_memory.saturating_sub(limits.rss));
    Ok(in_container.min(system.available_memory() + system.free_swap()) as usize)
}

/// Has `release` called before [`ensure_room`] gives up. Only the first call counts.
pub fn when_short(release: impl Fn() + Send + Sync + 'static) {
    let _ = RELEASE.set(Box::new(release));
}

/// Fails unless `bytes` more fit now. For memory that others allocate, and abort the process if they cannot.
pub fn ensure_room(bytes: usize) -> Result<()> {
    if bytes < SMALLEST_CHECKED {
        return Ok(());
    }
    let check = || {
        let free = free()?;
        if bytes > free {
            let (bytes, free) = (Mebibytes(bytes), Mebibytes(free));
            return Err(Error::unavailable(format!(
                "out of memory: {bytes} are needed, and {free} are free"
            )));
        }
        // This meets the process's own resource limits.
        reserve::<u8>(bytes).map(|probe| drop(std::hint::black_box(probe)))
    };
    check().or_else(|error| {
        RELEASE.get().ok_or(error)?();
        check()
    })
}

/// An empty list with room for `count` values.
pub fn with_capacity<T>(count: usize) -> Result<Vec<T>> {
    ensure_room(count.saturating_mul(size_of::<T>()))?;
    reserve(count)
}

fn reserve<T>(count: usize) -> Result<Vec<T>> {
    let (mut values, bytes) = (Vec::new(), Mebibytes(count.saturating_mul(size_of::<T>())));
    let refused = |_| Error::unavailable(format!("out of memory: {bytes} could not be allocated"));
    values.try_reserve_exact(count).map(|()| values).map_err(refused)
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

/// Has the C heap give each large block back as it is freed, rather than keep as much as it ever held.
pub fn keep_heap_small() {
    // SAFETY: no memory that is in use changes.
    #[cfg(target_env = "gnu")]
    unsafe {
        libc::mallopt(libc::M_MMAP_THRESHOLD, 1 << 20);
        libc::mallopt(libc::M_TRIM_THRESHOLD, 4 << 20);
    }
}
