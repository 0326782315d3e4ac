//! Calling the CUDA driver, which is opened at run time.

use std::sync::LazyLock;

use cudarc::driver::{DriverError, sys};

use crate::error::Kind;
use crate::{Error, Result};

/// Calls a driver function.
macro_rules! call {
    ($function:ident($($argument:expr),* $(,)?)) => {
        $crate::cuda::driver::check(stringify!($function), cudarc::driver::sys::$function($($argument),*))
    };
}

/// Calls a driver function whose first parameter receives its result.
macro_rules! get {
    ($function:ident($($argument:expr),* $(,)?)) => {{
        let mut result = std::mem::MaybeUninit::zeroed();
        $crate::cuda::driver::call!($function(result.as_mut_ptr(), $($argument),*)).map(|()| result.assume_init())
    }};
}

pub(super) use {call, get};

pub(super) fn check(function: &str, status: sys::CUresult) -> Result<()> {
    let kind = match status {
        sys::CUresult::CUDA_SUCCESS => return Ok(()),
        sys::CUresult::CUDA_ERROR_OUT_OF_MEMORY => Kind::Unavailable,
        _ => Kind::Internal,
    };
    let error = DriverError(status);
    let text = error.error_string().unwrap_or_default().to_string_lossy();
    Err(Error::new(kind, format!("{function} failed: {text} (CUDA error {})", status as u32)))
}

/// Starts the driver. This comes before any other call, because cudarc panics if the library is missing.
pub(super) fn device_count() -> Result<usize> {
    static COUNT: LazyLock<Result<usize>> = LazyLock::new(|| {
        // SAFETY: NVIDIA's library is fit to load, and is called only once it has been found.
        unsafe {
            if !sys::is_culib_present() {
                return Err(Error::unavailable("no CUDA driver: libcuda.so.1 could not be loaded"));
            }
            let unusable = |error| Error::unavailable(format!("the CUDA driver cannot start: {error}"));
            call!(cuInit(0)).map_err(unusable)?;
            Ok(get!(cuDeviceGetCount())? as usize)
        }
    });
    COUNT.clone()
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Memory {
    Pageable,
    Pinned,
    Device,
}

/// A device must be current.
pub(super) fn memory_at(address: *const u8) -> Result<Memory> {
    let (mut attribute, mut kind) = (sys::CUpointer_attribute::CU_POINTER_ATTRIBUTE_MEMORY_TYPE, 0u32);
    let mut result = (&raw mut kind).cast();
    // SAFETY: there is one result. This call, unlike the one for a single attribute, takes any address.
    unsafe { call!(cuPointerGetAttributes(1, &mut attribute, &mut result, address as u64)) }?;
    Ok(match kind {
        0 => Memory::Pageable,
        _ if kind == sys::CUmemorytype::CU_MEMORYTYPE_HOST as u32 => Memory::Pinned,
        _ => Memory::Device,
    })
}

/// One of NVIDIA's opaque pointers.
pub(super) struct Handle<T>(pub *mut T);

// SAFETY: any thread may use a handle once its context is current, and using one needs `unsafe` in any case.
unsafe impl<T> Send for Handle<T> {}
// SAFETY: as above.
unsafe impl<T> Sync for Handle<T> {}
