//! A share in a model, which keeps it loaded.

use super::status::check;
use super::sys::*;

/// A response factory is the only share that a backend can get.
pub struct ModelShare(pub(super) *mut TRITONBACKEND_ResponseFactory);

// SAFETY: factories are made to be used and deleted on a backend's own threads.
unsafe impl Send for ModelShare {}

impl Drop for ModelShare {
    fn drop(&mut self) {
        // SAFETY: the factory is ours.
        let _ = unsafe { check(TRITONBACKEND_ResponseFactoryDelete(self.0)) };
    }
}
