//! Small scratch memory that stays in its thread's cache.
//!
//! An allocator that threads share would hand each task the lines that another core wrote last.

use std::ops::Range;
use std::ptr::NonNull;
use std::sync::LazyLock;
use std::sync::atomic::{AtomicUsize, Ordering};

use memmap2::{MmapOptions, MmapRaw};
use parking_lot::Mutex;

use super::system::HUGE_PAGE;
use super::{available_threads, prefer_huge_pages};

/// Anything larger would not stay in a core's L2 cache anyway.
const STACK_BYTES: usize = 1 << 20;
/// Besides the pool's threads, each instance has one. Any more share these, and a stack takes memory only once used.
const STACKS_PER_CORE: usize = 4;

static STACKS: LazyLock<Option<Stacks>> =
    LazyLock::new(|| Stacks::new(STACKS_PER_CORE * available_threads()));
static THREADS_SEEN: AtomicUsize = AtomicUsize::new(0);

thread_local! {
    static THREAD: usize = THREADS_SEEN.fetch_add(1, Ordering::Relaxed);
}

/// `None` if the thread's stack has no room.
pub fn allocate(bytes: usize) -> Option<NonNull<u8>> {
    STACKS.as_ref()?.allocate(THREAD.with(|thread| *thread), bytes)
}

/// Says whether the memory came from [`allocate`]. Any thread may free it.
pub fn free(memory: NonNull<u8>) -> bool {
    STACKS.as_ref().is_some_and(|stacks| stacks.free(memory))
}

struct Stacks {
    map: MmapRaw,
    stacks: Vec<Stack>,
}

/// The offsets that are in use, in order.
#[derive(Default)]
#[repr(align(128))]
struct Stack(Mutex<Vec<Range<usize>>>);

impl Stacks {
    fn new(count: usize) -> Option<Self> {
        let map = MmapRaw::from(MmapOptions::new().len(count * STACK_BYTES + HUGE_PAGE).map_anon().ok()?);
        prefer_huge_pages(map.as_mut_ptr(), map.len());
        Some(Self { map, stacks: (0..count).map(|_| Stack::default()).collect() })
    }

    fn start(&self) -> *mut u8 {
        self.map.as_mut_ptr().map_addr(|address| address.next_multiple_of(HUGE_PAGE))
    }

    fn allocate(&self, thread: usize, bytes: usize) -> Option<NonNull<u8>> {
        let index = thread % self.stacks.len();
        let mut used = self.stacks[index].0.lock();
        let start = used.last().map_or(0, |last| last.end);
        used.push(start..start.checked_add(bytes.max(1)).filter(|&end| end <= STACK_BYTES)?);
        NonNull::new(self.start().wrapping_add(index * STACK_BYTES + start))
    }

    fn free(&self, memory: NonNull<u8>) -> bool {
        let offset = memory.addr().get().wrapping_sub(self.start().addr());
        let stack = self.stacks.get(offset / STACK_BYTES);
        stack.inspect(|stack| stack.0.lock().retain(|block| block.start != offset % STACK_BYTES)).is_some()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn blocks_never_overlap_and_all_room_comes_back() {
        let (stacks, mut rng) = (Stacks::new(2).unwrap(), fastrand::Rng::with_seed(0));
        let mut live = Vec::<(NonNull<u8>, usize)>::new();
        for _ in 0..2000 {
            let bytes = rng.usize(1..STACK_BYTES / 4);
            if let Some(memory) = stacks.allocate(rng.usize(..5), bytes) {
                let span =
                    |(memory, bytes): (NonNull<u8>, usize)| memory.addr().get()..memory.addr().get() + bytes;
                let new = span((memory, bytes));
                assert!(
                    live.iter().map(|&old| span(old)).all(|old| old.end <= new.start || new.end <= old.start)
                );
                assert!(new.end <= stacks.map.as_ptr().addr() + stacks.map.len());
                live.push((memory, bytes));
            } else {
                assert!(stacks.free(live.swap_remove(rng.usize(..live.len())).0));
            }
        }
        assert!(live.into_iter().all(|(memory, _)| stacks.free(memory)));
        assert!(stacks.allocate(0, STACK_BYTES + 1).is_none() && stacks.allocate(0, STACK_BYTES).is_some());
        assert!(!stacks.free(NonNull::from(&mut 0)));
    }
}
