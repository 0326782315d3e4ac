//! Keeps a model from being destroyed while Triton is still leaving one of its batches.
//!
//! Triton 2.51 destroys an unloaded model as its last request is released, which happens inside our execute
//! call. The instance's thread then signals a scheduler that has been freed, and corrupts the heap.

use std::collections::HashMap;
use std::sync::Arc;
use std::thread::JoinHandle;
use std::time::Duration;

use parking_lot::{Condvar, Mutex, MutexGuard};

use crate::triton::{Instance, ModelShare};
use crate::{Error, Result};

/// Triton needs microseconds, but on a busy host its thread may wait several time slices for them.
const GRACE: Duration = Duration::from_millis(50);

/// A thread that lets each share go once it has waited out the grace.
pub struct ModelKeeper {
    shared: Arc<(Mutex<Waiting>, Condvar)>,
    thread: Option<JoinHandle<()>>,
}

#[derive(Default)]
struct Waiting {
    /// The latest of each instance.
    shares: HashMap<usize, ModelShare>,
    is_closed: bool,
}

impl ModelKeeper {
    pub fn start() -> Result<Self> {
        let shared = Arc::<(Mutex<Waiting>, Condvar)>::default();
        let own = shared.clone();
        let thread = std::thread::Builder::new().name("rustops-keeper".to_owned()).spawn(move || {
            let (mut waiting, wake) = (own.0.lock(), &own.1);
            while !waiting.is_closed {
                let shares = std::mem::take(&mut waiting.shares);
                if shares.is_empty() {
                    wake.wait(&mut waiting);
                } else {
                    MutexGuard::unlocked(&mut waiting, || {
                        std::thread::sleep(GRACE);
                        drop(shares);
                    });
                }
            }
        });
        Ok(Self { shared, thread: Some(thread.map_err(Error::unavailable)?) })
    }

    /// For the end of an execute call.
    pub fn keep(&self, instance: Instance, share: ModelShare) {
        self.shared.0.lock().shares.insert(instance.id(), share);
        self.shared.1.notify_one();
    }
}

impl Drop for ModelKeeper {
    fn drop(&mut self) {
        self.shared.0.lock().is_closed = true;
        self.shared.1.notify_one();
        self.thread.take().map(JoinHandle::join);
    }
}
