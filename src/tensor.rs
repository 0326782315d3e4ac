//! Element types, and a tensor that owns its memory.

use std::fmt;

use bytemuck::Pod;
use half::f16;
use half::slice::HalfFloatSliceExt;

use crate::{Error, Result};

/// The element types that Triton and ONNX share, numbered as in ONNX.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum DType {
    F32 = 1,
    U8 = 2,
    I8 = 3,
    U16 = 4,
    I16 = 5,
    I32 = 6,
    I64 = 7,
    String = 8,
    Bool = 9,
    F16 = 10,
    F64 = 11,
    U32 = 12,
    U64 = 13,
    BF16 = 16,
}

impl DType {
    pub const ALL: [Self; 14] = {
        use DType::*;
        [F32, U8, I8, U16, I16, I32, I64, String, Bool, F16, F64, U32, U64, BF16]
    };

    pub fn from_onnx(code: i32) -> Option<Self> {
        Self::ALL.into_iter().find(|&dtype| dtype as i32 == code)
    }

    /// Bytes per element. A string has no fixed size, and counts as 1.
    pub fn size(self) -> usize {
        match self {
            Self::U8 | Self::I8 | Self::Bool | Self::String => 1,
            Self::U16 | Self::I16 | Self::F16 | Self::BF16 => 2,
            Self::F32 | Self::I32 | Self::U32 => 4,
            Self::I64 | Self::U64 | Self::F64 => 8,
        }
    }
}

impl fmt::Display for DType {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(&format!("{self:?}").to_lowercase())
    }
}

/// A Rust type that a tensor can hold.
pub trait Element: Pod + Send + Sync {
    const DTYPE: DType;
}

impl Element for f32 {
    const DTYPE: DType = DType::F32;
}
impl Element for f16 {
    const DTYPE: DType = DType::F16;
}
impl Element for i32 {
    const DTYPE: DType = DType::I32;
}
impl Element for i64 {
    const DTYPE: DType = DType::I64;
}

/// The number of elements in `shape`, or an error if its bytes could not be counted.
pub fn element_count(shape: &[usize]) -> Result<usize> {
    if shape.contains(&0) {
        return Ok(0);
    }
    let count = shape.iter().try_fold(1usize, |count, &size| count.checked_mul(size));
    count
        .filter(|&count| count <= isize::MAX as usize / 8)
        .ok_or_else(|| Error::invalid(format!("shape {shape:?} is too large")))
}

/// The elements that `shape` would have with each 0 taken for 1, which bounds any product of its sizes. It saturates.
pub fn bounding_count(shape: &[usize]) -> usize {
    shape.iter().fold(1, |count, &size| count.saturating_mul(size.max(1)))
}

/// It saturates, so an empty tensor's other sizes may be anything.
fn byte_len(dtype: DType, shape: &[usize]) -> usize {
    shape.iter().fold(dtype.size(), |bytes, &size| bytes.saturating_mul(size))
}

/// A dense, row-major tensor in host memory.
#[derive(Clone, Debug, PartialEq)]
pub struct HostTensor {
    dtype: DType,
    shape: Vec<usize>,
    /// Words, so that every element type is aligned.
    words: Vec<u64>,
}

impl HostTensor {
    /// A tensor whose every byte is `byte`.
    pub fn filled(dtype: DType, shape: &[usize], byte: u8) -> Self {
        Self { dtype, shape: shape.to_vec(), words: vec![0; byte_len(dtype, shape).div_ceil(8)] }.fill(byte)
    }

    /// As [`filled`](Self::filled), for a shape that may be more than memory holds.
    pub fn try_filled(dtype: DType, shape: &[usize], byte: u8) -> Result<Self> {
        let words = crate::memory::host::zeros(byte_len(dtype, shape).div_ceil(8))?;
        Ok(Self { dtype, shape: shape.to_vec(), words }.fill(byte))
    }

    /// The last word's spare bytes stay 0, so that equal tensors compare equal.
    fn fill(mut self, byte: u8) -> Self {
        if byte != 0 {
            self.bytes_mut().fill(byte);
        }
        self
    }

    /// # Panics
    /// If `bytes` is not the size of the tensor.
    pub fn from_bytes(dtype: DType, shape: &[usize], bytes: &[u8]) -> Self {
        let mut tensor = Self::filled(dtype, shape, 0);
        tensor.bytes_mut().copy_from_slice(bytes);
        tensor
    }

    /// # Panics
    /// If `values` does not fill `shape`.
    pub fn new<T: Element>(shape: &[usize], values: &[T]) -> Self {
        Self::from_bytes(T::DTYPE, shape, bytemuck::cast_slice(values))
    }

    /// Values drawn evenly from `range`.
    pub fn random(shape: &[usize], range: std::ops::Range<f32>, rng: &mut fastrand::Rng) -> Self {
        let draw = |_| range.start + rng.f32() * (range.end - range.start);
        Self::new(shape, &(0..shape.iter().product()).map(draw).collect::<Vec<_>>())
    }

    pub fn dtype(&self) -> DType {
        self.dtype
    }

    pub fn shape(&self) -> &[usize] {
        &self.shape
    }

    pub fn bytes(&self) -> &[u8] {
        &bytemuck::cast_slice(&self.words)[..byte_len(self.dtype, &self.shape)]
    }

    pub fn bytes_mut(&mut self) -> &mut [u8] {
        let len = byte_len(self.dtype, &self.shape);
        &mut bytemuck::cast_slice_mut(&mut self.words)[..len]
    }

    /// # Panics
    /// If `T` is not the element type.
    pub fn values<T: Element>(&self) -> &[T] {
        assert_eq!(self.dtype, T::DTYPE);
        bytemuck::cast_slice(self.bytes())
    }

    /// # Panics
    /// If `T` is not the element type.
    pub fn values_mut<T: Element>(&mut self) -> &mut [T] {
        assert_eq!(self.dtype, T::DTYPE);
        bytemuck::cast_slice_mut(self.bytes_mut())
    }

    /// The values of any numeric tensor. Strings have none.
    pub fn to_f64(&self) -> Vec<f64> {
        fn widen<T: Pod>(bytes: &[u8], convert: impl Fn(T) -> f64) -> Vec<f64> {
            bytemuck::cast_slice(bytes).iter().copied().map(convert).collect()
        }
        let bytes = self.bytes();
        match self.dtype {
            DType::F32 => widen::<f32>(bytes, f64::from),
            DType::F16 => widen::<f16>(bytes, f64::from),
            DType::BF16 => widen::<half::bf16>(bytes, f64::from),
            DType::F64 => widen::<f64>(bytes, f64::from),
            DType::U8 | DType::Bool => widen::<u8>(bytes, f64::from),
            DType::I8 => widen::<i8>(bytes, f64::from),
            DType::U16 => widen::<u16>(bytes, f64::from),
            DType::I16 => widen::<i16>(bytes, f64::from),
            DType::U32 => widen::<u32>(bytes, f64::from),
            DType::I32 => widen::<i32>(bytes, f64::from),
            DType::U64 => widen(bytes, |value: u64| value as f64),
            DType::I64 => widen(bytes, |value: i64| value as f64),
            DType::String => Vec::new(),
        }
    }

    /// An f16 tensor as f32. Any other tensor is returned as it is.
    pub fn to_single(self) -> Self {
        if self.dtype != DType::F16 {
            return self;
        }
        let mut wide = Self::filled(DType::F32, &self.shape, 0);
        self.values::<f16>().convert_to_f32_slice(wide.values_mut());
        wide
    }

    /// An f32 tensor rounded to f16. Any other tensor is returned as it is.
    pub fn to_half(&self) -> Self {
        if self.dtype != DType::F32 {
            return self.clone();
        }
        let mut rounded = Self::filled(DType::F16, &self.shape, 0);
        rounded.values_mut::<f16>().convert_from_f32_slice(self.values());
        rounded
    }
}
