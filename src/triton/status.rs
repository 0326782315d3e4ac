//! Triton's errors, to and from ours.

use std::ffi::{CStr, c_char};
use std::ptr;

use super::sys::*;
use crate::error::{Kind, c_text, guard};
use crate::{Error, Result};

/// Null, or an error that its receiver must delete.
pub type Status = *mut TRITONSERVER_Error;

/// Calls a function whose last parameter receives its result.
macro_rules! get {
    ($function:ident($($argument:expr),* $(,)?)) => {{
        let mut result = std::mem::MaybeUninit::zeroed();
        $crate::triton::status::check($function($($argument,)* result.as_mut_ptr()))
            .map(|()| result.assume_init())
    }};
}

pub(super) use get;

const CODES: [(Kind, TRITONSERVER_Error_Code); 3] = [
    (Kind::Invalid, TRITONSERVER_errorcode_enum_TRITONSERVER_ERROR_INVALID_ARG),
    (Kind::Unavailable, TRITONSERVER_errorcode_enum_TRITONSERVER_ERROR_UNAVAILABLE),
    (Kind::Cancelled, TRITONSERVER_errorcode_enum_TRITONSERVER_ERROR_CANCELLED),
];

/// # Safety
/// `status` is null, or ours to delete.
pub(super) unsafe fn check(status: Status) -> Result<()> {
    if status.is_null() {
        return Ok(());
    }
    // SAFETY: the message is copied before the error is deleted.
    unsafe {
        let code = TRITONSERVER_ErrorCode(status);
        let kind = CODES.iter().find(|entry| entry.1 == code).map_or(Kind::Internal, |entry| entry.0);
        let error = Error::new(kind, text(TRITONSERVER_ErrorMessage(status)));
        TRITONSERVER_ErrorDelete(status);
        Err(error)
    }
}

/// # Safety
/// `pointer` is a C string.
pub(super) unsafe fn text(pointer: *const c_char) -> String {
    // SAFETY: as the caller promises.
    unsafe { CStr::from_ptr(pointer) }.to_string_lossy().into_owned()
}

pub(super) fn to_status(result: Result<(), &Error>) -> Status {
    let Err(error) = result else { return ptr::null_mut() };
    let code = CODES.iter().find(|entry| entry.0 == error.kind);
    let code = code.map_or(TRITONSERVER_errorcode_enum_TRITONSERVER_ERROR_INTERNAL, |entry| entry.1);
    // SAFETY: Triton copies the message.
    unsafe { TRITONSERVER_ErrorNew(code, c_text(&error.message).as_ptr()) }
}

/// Runs the body of an entry point, and turns its error or panic into a status.
pub fn status_of(body: impl FnOnce() -> Result<()>) -> Status {
    to_status(guard(body).as_ref().copied())
}
