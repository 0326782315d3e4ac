//! Device addresses, laid out as kernels take them. The default of each is null, for an absent tensor.

use std::marker::PhantomData;

use super::twin;
use crate::tensor::DType;
use crate::{Result, bail};

/// The start of an array in device memory.
pub trait View: Copy {
    fn address(self) -> *mut u8;

    fn element_size(self) -> usize;
}

/// `T*` in a kernel.
#[derive(Clone, Copy, Debug, Default)]
#[repr(transparent)]
pub struct Pointer<T>(usize, PhantomData<T>);

impl<T: Copy> Pointer<T> {
    pub fn new(address: *const u8) -> Self {
        Self(address as usize, PhantomData)
    }

    pub fn skip(self, count: usize) -> Self {
        Self::new(advance(self, count))
    }
}

impl<T: Copy> View for Pointer<T> {
    fn address(self) -> *mut u8 {
        self.0 as *mut u8
    }

    fn element_size(self) -> usize {
        size_of::<T>()
    }
}

twin! {
    "common.cuh": Floats;
    /// f32 or f16 values, which a kernel reads and writes as f32.
    #[derive(Clone, Copy, Debug, Default)]
    pub struct Floats {
        start: Pointer<u8>,
        is_half: bool,
    }
}

impl Floats {
    pub fn new(dtype: DType, address: *const u8) -> Result<Self> {
        match dtype {
            DType::F32 | DType::F16 => {
                Ok(Self { start: Pointer::new(address), is_half: dtype == DType::F16 })
            }
            other => bail!("expected f32 or f16, not {other}"),
        }
    }

    pub fn dtype(self) -> DType {
        if self.is_half { DType::F16 } else { DType::F32 }
    }

    pub fn skip(self, count: usize) -> Self {
        Self { start: Pointer::new(advance(self, count)), ..self }
    }
}

impl From<Pointer<f32>> for Floats {
    fn from(pointer: Pointer<f32>) -> Self {
        Self { start: Pointer::new(pointer.address()), is_half: false }
    }
}

impl View for Floats {
    fn address(self) -> *mut u8 {
        self.start.address()
    }

    fn element_size(self) -> usize {
        self.dtype().size()
    }
}

twin! {
    "common.cuh": Ints;
    /// i32 or i64 values, which a kernel reads and writes as i64.
    #[derive(Clone, Copy, Debug, Default)]
    pub struct Ints {
        start: Pointer<u8>,
        is_64: bool,
    }
}

impl Ints {
    pub fn new(dtype: DType, address: *const u8) -> Result<Self> {
        match dtype {
            DType::I32 | DType::I64 => Ok(Self { start: Pointer::new(address), is_64: dtype == DType::I64 }),
            other => bail!("expected i32 or i64, not {other}"),
        }
    }
}

impl View for Ints {
    fn address(self) -> *mut u8 {
        self.start.address()
    }

    fn element_size(self) -> usize {
        if self.is_64 { 8 } else { 4 }
    }
}

fn advance(view: impl View, count: usize) -> *mut u8 {
    view.address().wrapping_add(count * view.element_size())
}
