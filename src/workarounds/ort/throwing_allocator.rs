//! Every release writes through a null that an allocator returns. The only failure that it expects is a C++
//! exception, which its C API gives no way to raise.
//!
//! So ORT calls a few lines of C. They ask our allocator, and if that refuses, have the C++ library throw
//! `std::bad_alloc`. The exception passes through no Rust frame.

use std::ffi::c_void;
use std::path::Path;

use libloading::os::unix::Library;
use ort::sys::{ORT_API_VERSION, OrtMemoryInfo};

use crate::{Error, Result};

type Allocate = unsafe extern "C" fn(*const ThrowingAllocator, usize) -> *mut c_void;
type Free = unsafe extern "C" fn(*const ThrowingAllocator, *mut c_void);
type Info = unsafe extern "C" fn(*const ThrowingAllocator) -> *const OrtMemoryInfo;

/// `std::__throw_bad_alloc()`, which the standard containers call, and so is part of the C++ library's ABI.
const THROW_BAD_ALLOC: &str = "_ZSt17__throw_bad_allocv";

unsafe extern "C" {
    /// Only ORT may call it.
    fn rustops_allocate_or_throw(allocator: *const ThrowingAllocator, bytes: usize) -> *mut c_void;
}

/// An `OrtAllocator` of API version 19, and then what the C code needs.
#[repr(C)]
pub struct ThrowingAllocator {
    version: u32,
    allocate: Allocate,
    free: Free,
    info: Info,
    reserve: Allocate,

    try_allocate: Allocate,
    throw_bad_alloc: unsafe extern "C" fn(),
}

// Later versions of the table go on where our own fields lie.
const _: () = assert!(ORT_API_VERSION < 23);

impl ThrowingAllocator {
    /// `try_allocate` returns null to refuse. `ort_library` is loaded, and stays so.
    pub fn new(ort_library: &Path, try_allocate: Allocate, free: Free, info: Info) -> Result<Self> {
        // SAFETY: ORT is not loaded anew, and keeps its C++ library loaded. The symbol has this signature.
        let found = unsafe {
            let find = |library: Library| library.get(THROW_BAD_ALLOC).map(|symbol| *symbol);
            Library::new(ort_library).and_then(find).or_else(|_| find(Library::this()))
        };
        let throw_bad_alloc =
            found.map_err(|error| Error::unavailable(format!("cannot find the C++ library: {error}")))?;
        let allocate = rustops_allocate_or_throw;
        Ok(Self {
            version: ORT_API_VERSION,
            allocate,
            free,
            info,
            reserve: allocate,
            try_allocate,
            throw_bad_alloc,
        })
    }
}
