//! Reading attributes through ORT, which does not tell an attribute's type: each is tried in turn.

use std::ffi::c_char;
use std::ptr;

use bytemuck::{Pod, Zeroable};
use ort::sys::{self, OrtOpAttrType};

use crate::error::c_text;
use crate::ops::Attribute;
use crate::runtime::api::{Owned, call, describe, get};
use crate::tensor::{DType, HostTensor};
use crate::{Error, Result};

/// # Safety
/// `info` is live.
pub unsafe fn of_kernel(info: *const sys::OrtKernelInfo, name: &str) -> Option<Attribute> {
    let name = c_text(name);
    let name = name.as_ptr();
    // SAFETY: each buffer is as long as its size argument says.
    unsafe {
        let int = || get!(KernelInfoGetAttribute_int64(info, name)).map(|value| vec![value]);
        let float = || get!(KernelInfoGetAttribute_float(info, name)).map(|value| vec![value]);
        let ints = || list(|values, len| call!(KernelInfoGetAttributeArray_int64(info, name, values, len)));
        let floats = || list(|values, len| call!(KernelInfoGetAttributeArray_float(info, name, values, len)));
        let text = || list::<c_char>(|text, len| call!(KernelInfoGetAttribute_string(info, name, text, len)));
        (int().or_else(|_| ints()).map(Attribute::Ints))
            .or_else(|_| float().or_else(|_| floats()).map(Attribute::Floats))
            .or_else(|_| text().map(|text| to_text(bytemuck::cast_slice(&text))))
            .or_else(|_| tensor(info, name).map(Attribute::from))
            .ok()
    }
}

/// The shape hook cannot read tensor attributes.
///
/// # Safety
/// `context` is live.
pub unsafe fn of_inference(context: *const sys::OrtShapeInferContext, name: &str) -> Option<Attribute> {
    /// # Safety
    /// `attribute` is live, and `T` is the element of `kind`.
    unsafe fn read<T: Pod>(attribute: *const sys::OrtOpAttr, kind: OrtOpAttrType) -> Option<Vec<T>> {
        let mut bytes = 0;
        // SAFETY: the first call only reports the size, and the second gets a buffer of that size.
        unsafe {
            let _ = call!(ReadOpAttr(attribute, kind, ptr::null_mut(), 0, &mut bytes));
            let mut values = vec![T::zeroed(); bytes.div_ceil(size_of::<T>())];
            call!(ReadOpAttr(attribute, kind, values.as_mut_ptr().cast(), bytes, &mut bytes)).ok()?;
            Some(values).filter(|values| !values.is_empty())
        }
    }

    use OrtOpAttrType::*;
    // SAFETY: the attribute lives as long as the context.
    unsafe {
        let found = get!(ShapeInferContext_GetAttribute(context, c_text(name).as_ptr())).ok();
        let found = found.filter(|found| !found.is_null())?;
        let ints = read(found, ORT_OP_ATTR_INT).or_else(|| read(found, ORT_OP_ATTR_INTS));
        let floats = || read(found, ORT_OP_ATTR_FLOAT).or_else(|| read(found, ORT_OP_ATTR_FLOATS));
        (ints.map(Attribute::Ints))
            .or_else(|| floats().map(Attribute::Floats))
            .or_else(|| read(found, ORT_OP_ATTR_STRING).map(|text| to_text(&text)))
    }
}

/// Reads a non-empty list through a function that gives only its length when the buffer is null.
pub fn list<T: Zeroable + Clone>(read: impl Fn(*mut T, *mut usize) -> Result<()>) -> Result<Vec<T>> {
    let mut len = 0;
    read(ptr::null_mut(), &mut len)?;
    if len == 0 {
        // Old releases answer so for an attribute of another type.
        return Err(Error::invalid("the list is empty"));
    }
    let mut values = vec![T::zeroed(); len];
    read(values.as_mut_ptr(), &mut len)?;
    Ok(values)
}

pub fn to_string(bytes: &[u8]) -> String {
    String::from_utf8_lossy(bytes).trim_end_matches('\0').to_owned()
}

fn to_text(bytes: &[u8]) -> Attribute {
    Attribute::Text(to_string(bytes))
}

/// # Safety
/// `info` and `name` are live.
unsafe fn tensor(info: *const sys::OrtKernelInfo, name: *const c_char) -> Result<HostTensor> {
    // SAFETY: the value is ours, in host memory, and is copied before it is released.
    unsafe {
        let value = get!(KernelInfoGetAttribute_tensor(info, name, get!(GetAllocatorWithDefaultOptions())?))?;
        let value = Owned::new(value, ort::api().ReleaseValue)?;
        let (dtype, shape, address) = describe(value.get())?;
        let mut tensor = HostTensor::filled(dtype, &shape, 0);
        if dtype != DType::String && !tensor.bytes().is_empty() {
            ptr::copy_nonoverlapping(address, tensor.bytes_mut().as_mut_ptr(), tensor.bytes().len());
        }
        Ok(tensor)
    }
}
