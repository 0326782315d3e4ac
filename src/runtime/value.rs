//! Tensors that go into a run or come out of one.

use std::ffi::c_char;
use std::ptr;

use ort::sys;

use super::api::{Owned, call, describe, get, ort_type, signed};
use crate::memory::{Place, Region, host};
use crate::tensor::{DType, HostTensor, element_count};
use crate::{Result, ensure};

const CPP_STRING_BYTES: usize = 32;

/// The region always holds exactly the elements that the type and the shape describe.
pub struct Value {
    raw: Owned<sys::OrtValue>,
    dtype: DType,
    shape: Vec<usize>,
    region: Region,
    is_borrowed: bool,
}

impl Value {
    pub fn dtype(&self) -> DType {
        self.dtype
    }

    pub fn shape(&self) -> &[usize] {
        &self.shape
    }

    /// The elements, for as long as this value lives. Empty for strings.
    pub fn region(&self) -> Region {
        self.region
    }

    /// The elements of a numeric output that lies in host memory.
    pub fn host_bytes(&self) -> Option<&[u8]> {
        let Region { address, len, place } = self.region;
        // A run may write to a borrowed value.
        let is_readable = place == Place::Host && !self.is_borrowed && self.dtype != DType::String;
        match len {
            _ if !is_readable => None,
            0 => Some(&[]),
            // SAFETY: the run has filled the region, which holds still while `self` lives.
            _ => Some(unsafe { std::slice::from_raw_parts(address, len) }),
        }
    }

    /// Whether its memory is the caller's, and so outlasts the value.
    pub(super) fn is_borrowed(&self) -> bool {
        self.is_borrowed
    }

    pub(super) fn raw(&self) -> *mut sys::OrtValue {
        self.raw.get()
    }

    /// # Safety
    /// `raw` is ours, and its data lies in `place`.
    pub(super) unsafe fn adopt(raw: Owned<sys::OrtValue>, place: Place) -> Result<Self> {
        // SAFETY: the value is live.
        let (dtype, shape, address) = unsafe { describe(raw.get())? };
        let len = if dtype == DType::String { 0 } else { element_count(&shape)? * dtype.size() };
        Ok(Self { raw, dtype, shape, region: Region { address, len, place }, is_borrowed: false })
    }

    /// # Safety
    /// `memory` describes the region, which is as [`Runner::borrow`](super::Runner::borrow) needs it.
    pub(super) unsafe fn borrow(
        memory: &Owned<sys::OrtMemoryInfo>,
        dtype: DType,
        shape: Vec<usize>,
        region: Region,
    ) -> Result<Self> {
        let needed = element_count(&shape)? * dtype.size();
        ensure!(region.len == needed, "{dtype} {shape:?} takes {needed} bytes, not {}", region.len);
        // ORT refuses a null address, even for no data.
        let address = if needed == 0 { ptr::dangling_mut::<u128>().cast() } else { region.address.cast() };
        let (dims, element) = (signed(&shape), ort_type(Some(dtype)));
        // SAFETY: as the caller promises.
        let raw = unsafe {
            let raw = get!(CreateTensorWithDataAsOrtValue(
                memory.get(),
                address,
                needed,
                dims.as_ptr(),
                dims.len(),
                element
            ))?;
            Owned::new(raw, ort::api().ReleaseValue)?
        };
        Ok(Self { raw, dtype, shape, region, is_borrowed: true })
    }

    /// A string tensor in host memory. Elements may hold any bytes.
    pub fn from_strings(shape: &[usize], elements: &[&[u8]]) -> Result<Self> {
        ensure!(elements.len() == element_count(shape)?, "{} strings do not fill {shape:?}", elements.len());
        // ORT keeps each element as a C++ string, outside its arenas.
        host::ensure_free(elements.iter().map(|bytes| CPP_STRING_BYTES + bytes.len()).sum())?;
        let (dims, element) = (signed(shape), ort_type(Some(DType::String)));
        // SAFETY: each element's buffer is resized to the bytes that are copied into it.
        unsafe {
            let raw = get!(CreateTensorAsOrtValue(
                get!(GetAllocatorWithDefaultOptions())?,
                dims.as_ptr(),
                dims.len(),
                element
            ))?;
            let raw = Owned::new(raw, ort::api().ReleaseValue)?;
            for (index, bytes) in elements.iter().enumerate().filter(|(_, bytes)| !bytes.is_empty()) {
                let buffer: *mut c_char =
                    get!(GetResizedStringTensorElementBuffer(raw.get(), index, bytes.len()))?;
                ptr::copy_nonoverlapping(bytes.as_ptr(), buffer.cast(), bytes.len());
            }
            Self::adopt(raw, Place::Host)
        }
    }

    /// A string tensor's elements end to end, and the bounds between them, from 0 to the total length.
    pub fn strings(&self) -> Result<(Vec<u8>, Vec<usize>)> {
        let count = element_count(&self.shape)?;
        let mut bounds = host::zeros(count + 1)?;
        // SAFETY: both buffers have the sizes that ORT asks for.
        let bytes = unsafe {
            let raw = self.raw.get();
            let mut bytes = host::zeros::<u8>(get!(GetStringTensorDataLength(raw))?)?;
            call!(GetStringTensorContent(
                raw,
                bytes.as_mut_ptr().cast(),
                bytes.len(),
                bounds.as_mut_ptr(),
                count
            ))?;
            bytes
        };
        bounds[count] = bytes.len();
        Ok((bytes, bounds))
    }

    /// A copy of a numeric tensor that lies in host memory.
    pub fn to_host(&self) -> Result<HostTensor> {
        ensure!(self.region.place == Place::Host && self.dtype != DType::String, "not a numeric host tensor");
        let mut tensor = HostTensor::filled(self.dtype, &self.shape, 0);
        if self.region.len > 0 {
            // SAFETY: the region holds this tensor while `self` lives.
            unsafe {
                ptr::copy_nonoverlapping(
                    self.region.address,
                    tensor.bytes_mut().as_mut_ptr(),
                    self.region.len,
                )
            };
        }
        Ok(tensor)
    }
}
