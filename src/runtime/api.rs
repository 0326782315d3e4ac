//! Calling ORT's C API, for what the `ort` crate does not cover soundly.

use std::ptr::{self, NonNull};

use ort::sys::{self, ONNXTensorElementDataType as OrtType};

use crate::error::{Kind, c_text, guard};
use crate::tensor::DType;
use crate::{Error, Result};

/// Calls a function that returns a status.
macro_rules! call {
    ($function:ident($($argument:expr),* $(,)?)) => {
        ort::Error::result_from_status((ort::api().$function)($($argument),*)).map_err($crate::Error::from)
    };
}

/// Calls a function whose last parameter receives its result.
macro_rules! get {
    ($function:ident($($argument:expr),* $(,)?)) => {{
        let mut result = std::mem::MaybeUninit::zeroed();
        $crate::runtime::api::call!($function($($argument,)* result.as_mut_ptr())).map(|()| result.assume_init())
    }};
}

pub(super) use {call, get};

impl<R> From<ort::Error<R>> for Error {
    fn from(error: ort::Error<R>) -> Self {
        use ort::ErrorCode::{InvalidArgument, InvalidGraph, InvalidProtobuf};
        let is_invalid = matches!(error.code(), InvalidArgument | InvalidGraph | InvalidProtobuf);
        Self::new(if is_invalid { Kind::Invalid } else { Kind::Internal }, error.message().trim_end())
    }
}

/// Runs the body of a callback from ORT, and turns its error or panic into a status.
pub(super) fn status_of(body: impl FnOnce() -> Result<()>) -> sys::OrtStatusPtr {
    let Err(error) = guard(body) else { return sys::OrtStatusPtr(ptr::null_mut()) };
    let code = match error.kind {
        Kind::Invalid => sys::OrtErrorCode::ORT_INVALID_ARGUMENT,
        _ => sys::OrtErrorCode::ORT_FAIL,
    };
    // SAFETY: ORT copies the message.
    unsafe { (ort::api().CreateStatus)(code, c_text(&error.message).as_ptr()) }
}

/// An ORT object that is released on drop.
pub(super) struct Owned<T> {
    pointer: NonNull<T>,
    release: unsafe extern "system" fn(*mut T),
}

// SAFETY: ORT's objects are not tied to a thread. Using one through `get` needs `unsafe` in any case.
unsafe impl<T> Send for Owned<T> {}
// SAFETY: as above.
unsafe impl<T> Sync for Owned<T> {}

impl<T> Owned<T> {
    /// # Safety
    /// `pointer` is null or ours to `release`.
    pub unsafe fn new(pointer: *mut T, release: unsafe extern "system" fn(*mut T)) -> Result<Self> {
        let pointer = NonNull::new(pointer).ok_or_else(|| Error::internal("ONNX Runtime returned null"))?;
        Ok(Self { pointer, release })
    }

    pub fn get(&self) -> *mut T {
        self.pointer.as_ptr()
    }
}

impl<T> Drop for Owned<T> {
    fn drop(&mut self) {
        // SAFETY: `new`'s caller made it ours.
        unsafe { (self.release)(self.get()) }
    }
}

pub(super) fn ort_type(dtype: Option<DType>) -> OrtType {
    // SAFETY: both enums are 32 bits wide, and ORT's has every ONNX number that DType has, and 0 for "any".
    unsafe { std::mem::transmute::<i32, OrtType>(dtype.map_or(0, |dtype| dtype as i32)) }
}

/// # Safety
/// `info` is live.
pub(super) unsafe fn dimensions(info: *const sys::OrtTensorTypeAndShapeInfo) -> Result<Vec<i64>> {
    // SAFETY: the buffer is as long as ORT asked for.
    unsafe {
        let mut dims = vec![0; get!(GetDimensionsCount(info))?];
        call!(GetDimensions(info, dims.as_mut_ptr(), dims.len()))?;
        Ok(dims)
    }
}

/// A tensor's element type, shape and address.
///
/// # Safety
/// `value` is live.
pub(super) unsafe fn describe(value: *const sys::OrtValue) -> Result<(DType, Vec<usize>, *mut u8)> {
    // SAFETY: the caller keeps the value alive. The type is read as a number, since ORT keeps adding types.
    unsafe {
        let info = Owned::new(get!(GetTensorTypeAndShape(value))?, ort::api().ReleaseTensorTypeAndShapeInfo)?;
        let mut code = 0i32;
        call!(GetTensorElementType(info.get(), (&raw mut code).cast()))?;
        let dtype = DType::from_onnx(code);
        let dtype =
            dtype.ok_or_else(|| Error::invalid(format!("ONNX element type {code} is not supported")))?;
        let shape = dimensions(info.get())?.into_iter().map(|size| size as usize).collect();
        Ok((dtype, shape, get!(GetTensorMutableData(value.cast_mut()))?.cast()))
    }
}

pub(super) fn signed(shape: &[usize]) -> Vec<i64> {
    shape.iter().map(|&size| size as i64).collect()
}

/// Describes ordinary host memory.
pub(super) fn host_memory() -> Result<Owned<sys::OrtMemoryInfo>> {
    let (allocator, memory) = (sys::OrtAllocatorType::OrtArenaAllocator, sys::OrtMemType::OrtMemTypeDefault);
    // SAFETY: the new object is ours.
    unsafe { Owned::new(get!(CreateCpuMemoryInfo(allocator, memory))?, ort::api().ReleaseMemoryInfo) }
}
