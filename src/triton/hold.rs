//! Keeps a model from being destroyed while Triton is still leaving one of its batches.
//!
//! Triton destroys an unloaded model as its last request is released, which happens inside our execute call. The
//! instance's thread then signals a scheduler that has been freed, and corrupts the heap.

use std::collections::HashMap;
use std::sync::Arc;
use std::thread::JoinHandle;
use std::time::Duration;

use parking_lot::{Condvar, Mutex, MutexGuard};

use super::Instance;
use super::status::check;
use super::sys::*;
use crate::{Error, Result};

/// Triton needs microseconds, but on a busy host its thread may wait several time slices for them.
const GRACE: Duration = Duration::from_millis(50);

/// A share in a model. A response factory is the only kind that a backend can get.
pub struct Hold(pub(super) *mut TRITONBACKEND_ResponseFactory);

// SAFETY: factories are made to be used and deleted on a backend's own threads.
unsafe impl Send for Hold {}

impl Drop for Hold {
    fn drop(&mut self) {
        // SAFETY: the factory is ours.
        let _ = unsafe { check(TRITONBACKEND_ResponseFactoryDelete(self.0)) };
    }
}

/// A thread that lets each hold go once it has waited out the grace.
pub struct Holder {
    shared: Arc<(Mutex<Waiting>, Condvar)>,
    thread: Option<JoinHandle<()>>,
}

#[derive(Default)]
struct Waiting {
    /// The latest of each instance.
    holds: HashMap<usize, Hold>,
    is_closed: bool,
}

impl Holder {
    pub fn start() -> Result<Self> {
        let shared = Arc::<(Mutex<Waiting>, Condvar)>::default();
        let own = shared.clone();
        let thread = std::thread::Builder::new().name("rustops-holder".to_owned()).spawn(move || {
            let (mut waiting, wake) = (own.0.lock(), &own.1);
            while !waiting.is_closed {
                let holds = std::mem::take(&mut waiting.holds);
                if holds.is_empty() {
                    wake.wait(&mut waiting);
                } else {
                    MutexGuard::unlocked(&mut waiting, || {
                        std::thread::sleep(GRACE);
                        drop(holds);
                    });
                }
            }
        });
        Ok(Self { shared, thread: Some(thread.map_err(Error::unavailable)?) })
    }

    /// For the end of an execute call.
    pub fn keep(&self, instance: Instance, hold: Hold) {
        self.shared.0.lock().holds.insert(instance.0.addr(), hold);
        self.shared.1.notify_one();
    }
}

impl Drop for Holder {
    fn drop(&mut self) {
        self.shared.0.lock().is_closed = true;
        self.shared.1.notify_one();
        self.thread.take().map(JoinHandle::join);
    }
}
