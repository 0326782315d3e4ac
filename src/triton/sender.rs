//! What another thread may ask about the client behind a request.

use std::ffi::CStr;
use std::ptr;

use super::status::get;
use super::sys::*;
use crate::tickets::PARAMETER;

pub struct Sender(pub(super) *mut TRITONBACKEND_Request);

// SAFETY: its methods read only a flag that is atomic, and parameters that no longer change.
unsafe impl Send for Sender {}

impl Sender {
    /// # Safety
    /// The request is not finished.
    pub unsafe fn has_cancelled(&self) -> bool {
        // SAFETY: as the caller promises.
        unsafe { get!(TRITONBACKEND_RequestIsCancelled(self.0)) }.unwrap_or(false)
    }

    /// The number that `rustops serve` gave the request.
    ///
    /// # Safety
    /// The request is not finished.
    pub unsafe fn ticket(&self) -> Option<i64> {
        // SAFETY: as the caller promises. A parameter's type says what its value points to.
        unsafe {
            // The last is the shield's, whatever the client wrote.
            (0..get!(TRITONBACKEND_RequestParameterCount(self.0)).ok()?).rev().find_map(|index| {
                let (mut key, mut kind) = (ptr::null(), 0);
                let value = get!(TRITONBACKEND_RequestParameter(self.0, index, &mut key, &mut kind)).ok()?;
                (CStr::from_ptr(key).to_bytes() == PARAMETER.as_bytes()).then_some(())?;
                if kind == TRITONSERVER_parametertype_enum_TRITONSERVER_PARAMETER_STRING {
                    return CStr::from_ptr(value.cast()).to_str().ok()?.parse().ok();
                }
                (kind == TRITONSERVER_parametertype_enum_TRITONSERVER_PARAMETER_INT).then(|| *value.cast())
            })
        }
    }
}
