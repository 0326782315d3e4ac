//! The memory that runs draw on: one range of addresses, of which it is known exactly which pages are resident.
//!
//! ORT's arenas cannot say whether a block is new to the system, and give a part back only when all of it is idle.

use std::ffi::c_void;
use std::io;
use std::ops::Range;
use std::ptr::{self, NonNull};

use parking_lot::Mutex;

use crate::cpu::prefer_huge_pages;
use crate::memory::free_ranges::FreeRanges;
use crate::memory::host;
use crate::{Error, Result};

/// The run option that gives idle parts of ORT's own arenas back to the system.
pub const SHRINKAGE: &str = "memory.enable_memory_arena_shrinkage";

/// Memory is taken and given back in these, which are huge pages where the system has them.
const SLAB: usize = 2 << 20;
const PAGE: usize = 4 << 10;
const GRAIN: usize = 256;
const ANONYMOUS: i32 = libc::MAP_PRIVATE | libc::MAP_ANONYMOUS | libc::MAP_NORESERVE;

/// Lives as long as the process.
pub(super) struct Arena {
    start: NonNull<u8>,
    state: Mutex<State>,
    /// Held from asking the system for room until the pages are taken, so that no two runs are told of the same room.
    growth: Mutex<()>,
}

struct State {
    unused: FreeRanges,
    is_resident: Vec<bool>,
}

// SAFETY: the state says which thread may use which part of the range.
unsafe impl Send for Arena {}
// SAFETY: as above.
unsafe impl Sync for Arena {}

impl Arena {
    /// Addresses cost nothing, so there are enough for `limit` bytes in use with gaps between them.
    pub fn new(limit: usize) -> Result<Self> {
        let mut slabs = limit.min(host::total()?).div_ceil(SLAB) * 3;
        while slabs > 0 {
            // SAFETY: the mapping is new.
            let mapped =
                unsafe { libc::mmap(ptr::null_mut(), (slabs + 1) * SLAB, libc::PROT_NONE, ANONYMOUS, -1, 0) };
            if mapped != libc::MAP_FAILED {
                let start = mapped.cast::<u8>().map_addr(|address| address.next_multiple_of(SLAB));
                let mut state = State { unused: FreeRanges::default(), is_resident: vec![false; slabs] };
                state.unused.give(0..slabs * SLAB);
                let start = NonNull::new(start).ok_or_else(|| Error::internal("memory was mapped at 0"))?;
                return Ok(Self { start, state: Mutex::new(state), growth: Mutex::new(()) });
            }
            slabs /= 2;
        }
        Err(Error::unavailable(format!("cannot reserve memory: {}", io::Error::last_os_error())))
    }

    pub fn allocate(&self, bytes: usize) -> Option<NonNull<u8>> {
        let mut state = self.state.lock();
        let block = state.unused.take(bytes.checked_next_multiple_of(GRAIN)?)?;
        let slabs = block.start / SLAB..block.end.div_ceil(SLAB);
        let is_ready = !state.is_resident[slabs.clone()].contains(&false);
        drop(state);
        if !is_ready && self.grow(slabs).is_none() {
            self.state.lock().unused.give(block);
            return None;
        }
        // SAFETY: the block lies in the range.
        Some(unsafe { self.start.add(block.start) })
    }

    /// # Safety
    /// `memory` came from [`allocate`](Self::allocate) for as many `bytes`, and is not used again.
    pub unsafe fn free(&self, memory: NonNull<u8>, bytes: usize) {
        let offset = memory.addr().get() - self.start.addr().get();
        self.state.lock().unused.give(offset..offset + bytes.next_multiple_of(GRAIN));
    }

    /// The bytes that [`shrink`](Self::shrink) would give back.
    pub fn idle_bytes(&self) -> usize {
        self.state.lock().idle_runs().iter().map(|run| run.len() * SLAB).sum()
    }

    /// Gives every slab that is not in use back to the system.
    pub fn shrink(&self) -> Result<()> {
        let mut state = self.state.lock();
        for run in state.idle_runs() {
            let (address, len) = self.bytes_of(&run);
            state.is_resident[run].fill(false);
            // SAFETY: no block lies in these slabs.
            if unsafe { libc::mmap(address, len, libc::PROT_NONE, ANONYMOUS | libc::MAP_FIXED, -1, 0) }
                != address
            {
                return Err(Error::internal(io::Error::last_os_error()));
            }
        }
        Ok(())
    }

    /// Makes slabs resident that a block of the caller's lies in, and so that cannot be given back meanwhile.
    fn grow(&self, slabs: Range<usize>) -> Option<()> {
        let _alone = self.growth.lock();
        let missing = self.state.lock().runs(slabs, false);
        host::ensure_free_to_run(missing.iter().map(|run| run.len() * SLAB).sum()).ok()?;
        for run in missing {
            let (address, len) = self.bytes_of(&run);
            // SAFETY: the slabs are ours, and nobody uses them until they are marked as resident.
            unsafe {
                (libc::mprotect(address, len, libc::PROT_READ | libc::PROT_WRITE) == 0).then_some(())?;
                // Many systems give huge pages only on request, and only to memory that is not yet resident.
                prefer_huge_pages(address.cast(), len);
                // The system counts a page only once it is written. Linux before 5.14 lacks this call.
                if libc::madvise(address, len, libc::MADV_POPULATE_WRITE) != 0 {
                    (0..len)
                        .step_by(PAGE)
                        .for_each(|offset| address.cast::<u8>().add(offset).write_volatile(0));
                }
            }
            self.state.lock().is_resident[run].fill(true);
        }
        Some(())
    }

    fn bytes_of(&self, slabs: &Range<usize>) -> (*mut c_void, usize) {
        (self.start.as_ptr().wrapping_add(slabs.start * SLAB).cast(), slabs.len() * SLAB)
    }
}

impl State {
    /// The stretches within `slabs` that are resident, or that are not.
    fn runs(&self, slabs: Range<usize>, resident: bool) -> Vec<Range<usize>> {
        let (mut runs, mut start) = (Vec::new(), slabs.start);
        for run in self.is_resident.get(slabs).unwrap_or_default().chunk_by(bool::eq) {
            runs.extend((run[0] == resident).then_some(start..start + run.len()));
            start += run.len();
        }
        runs
    }

    fn idle_runs(&self) -> Vec<Range<usize>> {
        self.unused.all().flat_map(|gap| self.runs(gap.start.div_ceil(SLAB)..gap.end / SLAB, true)).collect()
    }
}
