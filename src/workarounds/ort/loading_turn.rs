//! Every release adds each new op domain to a process-wide table without a lock. TensorRT's caches have none.

use std::sync::atomic::{AtomicBool, Ordering};

use parking_lot::{RwLock, RwLockReadGuard, RwLockWriteGuard};

static LOADING: RwLock<()> = RwLock::new(());
/// Our own domain is in the table from the first session on.
static HAS_LOADED: AtomicBool = AtomicBool::new(false);

/// Held while a session loads.
pub enum LoadingTurn {
    Alone(RwLockWriteGuard<'static, ()>),
    Shared(RwLockReadGuard<'static, ()>),
}

impl LoadingTurn {
    /// A session that uses TensorRT or an op library must load `alone`.
    pub fn take(alone: bool) -> Self {
        match alone || !HAS_LOADED.load(Ordering::Acquire) {
            true => Self::Alone(LOADING.write()),
            false => Self::Shared(LOADING.read()),
        }
    }

    pub fn note_success(&self) {
        HAS_LOADED.store(true, Ordering::Release);
    }
}
