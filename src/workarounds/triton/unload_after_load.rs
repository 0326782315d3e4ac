//! Keeps a load from finishing before its instances' threads have gone idle.
//!
//! In Triton 2.51, an instance's thread reports its warm-up as done, and only then puts the instance back on
//! its list. An unload in between reads that empty list, and crashes. Triton calls no backend code after the
//! warm-up. But it loads each instance on a thread of its own, and joins that, so a thread-local value can
//! wait as the thread ends.

use std::cell::Cell;
use std::path::{Path, PathBuf};
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};
use std::{fs, thread};

const THREADS: &str = "/proc/self/task";
const LOOK_AGAIN: Duration = Duration::from_micros(200);
const LONGEST_WAIT: Duration = Duration::from_secs(2);
/// Where threads cannot be watched.
const PAUSE: Duration = Duration::from_millis(50);

thread_local! {
    static WAIT: Cell<Option<Wait>> = const { Cell::new(None) };
}

/// For the end of an instance's initialisation. The next thread that this one starts is the instance's.
pub fn wait_for_instance_thread() {
    static COUNT: AtomicU32 = AtomicU32::new(0);
    let name = format!("rustops-{:x}", COUNT.fetch_add(1, Relaxed) % (1 << 28));
    // A new thread inherits its name, and is then found by it.
    let _ = fs::write("/proc/thread-self/comm", &name);
    WAIT.set(Some(Wait { name }));
}

struct Wait {
    name: String,
}

impl Drop for Wait {
    fn drop(&mut self) {
        let Some(thread) = self.find() else { return thread::sleep(PAUSE) };
        let started = Instant::now();
        while self.state(&thread).is_some_and(|state| state != 'S') && started.elapsed() < LONGEST_WAIT {
            thread::sleep(LOOK_AGAIN);
        }
    }
}

impl Wait {
    fn find(&self) -> Option<PathBuf> {
        let own = fs::read_link("/proc/thread-self").ok()?;
        let threads = fs::read_dir(THREADS).ok()?.flatten().map(|entry| entry.path());
        let others: Vec<_> = threads.filter(|thread| thread.file_name() != own.file_name()).collect();
        others.into_iter().rev().find(|thread| self.state(thread).is_some())
    }

    /// None for a thread of another name.
    fn state(&self, thread: &Path) -> Option<char> {
        let status = fs::read_to_string(thread.join("stat")).ok()?;
        status.split_once(&format!("({}) ", self.name))?.1.chars().next()
    }
}
