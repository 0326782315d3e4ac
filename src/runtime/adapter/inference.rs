//! ORT's shape-inference hook.

use std::ffi::{CStr, CString};
use std::sync::atomic::{AtomicUsize, Ordering};

use ort::sys;

use super::{Variant, attributes};
use crate::error::c_text;
use crate::ops::{Attributes, Dim, Shapes};
use crate::runtime::api::{Owned, call, dimensions, get, ort_type, status_of};
use crate::tensor::DType;
use crate::{Error, Result};

pub unsafe extern "system" fn infer_shapes(
    op: *const sys::OrtCustomOp,
    context: *mut sys::OrtShapeInferContext,
) -> sys::OrtStatusPtr {
    status_of(|| {
        // A node that cannot be read gets no shapes. Creating its kernel reports the cause.
        // SAFETY: ORT keeps the context alive during the callback.
        let _ = unsafe { infer(Variant::behind(op), context) };
        Ok(())
    })
}

/// # Safety
/// `context` is live.
unsafe fn infer(variant: &Variant, context: *mut sys::OrtShapeInferContext) -> Result<()> {
    let declaration = variant.declaration;
    // SAFETY: the context owns the input descriptions.
    unsafe {
        let op = (declaration.build)(&Attributes(&|name| attributes::of_inference(context, name)))?;
        let mut names = Vec::new();
        let inputs = (0..get!(ShapeInferContext_GetInputCount(context))?).map(|input| {
            let info = get!(ShapeInferContext_GetInputTypeShape(context, input)).ok();
            read_shape(info.filter(|info| !info.is_null())?, &mut names).ok()
        });
        let shapes = op.output_shapes(&Shapes(inputs.collect()));

        // ORT asks only the first variant, so the element type comes from the node.
        let main = get!(ShapeInferContext_GetInputTypeShape(context, declaration.main_input().unwrap_or(0)))?;
        let mut code = 0i32;
        call!(GetTensorElementType(main, (&raw mut code).cast()))?;
        let main = DType::from_onnx(code).ok_or_else(|| Error::invalid("unknown element type"))?;
        for (index, (port, shape)) in declaration.outputs.iter().zip(shapes).enumerate() {
            // The hook cannot tell whether the node has an optional output, and old releases abort if not.
            if let Some(shape) = shape.filter(|_| !port.optional) {
                write_shape(context, index, port.dtype_for(main).unwrap_or(main), &shape, &names)?;
            }
        }
    }
    Ok(())
}

/// # Safety
/// `info` is live.
unsafe fn read_shape(
    info: *const sys::OrtTensorTypeAndShapeInfo,
    names: &mut Vec<CString>,
) -> Result<Vec<Dim>> {
    // SAFETY: there is a slot for each axis, and the names are copied while `info` lives.
    unsafe {
        let sizes = dimensions(info)?;
        if sizes.is_empty() {
            return Err(Error::invalid("the hook shows an unknown rank as rank 0"));
        }
        let mut symbols = vec![c"".as_ptr(); sizes.len()];
        call!(GetSymbolicDimensions(info, symbols.as_mut_ptr(), symbols.len()))?;
        let read = |(size, symbol)| match (usize::try_from(size), CStr::from_ptr(symbol)) {
            (Ok(size), _) => Dim::Fixed(size),
            (_, name) if name.is_empty() => Dim::Unknown,
            (_, name) => {
                names.push(name.to_owned());
                Dim::Named(names.len() - 1)
            }
        };
        Ok(sizes.into_iter().zip(symbols).map(read).collect())
    }
}

/// # Safety
/// `context` is live.
unsafe fn write_shape(
    context: *mut sys::OrtShapeInferContext,
    output: usize,
    dtype: DType,
    shape: &[Dim],
    names: &[CString],
) -> Result<()> {
    // ORT takes a nameless -1 for a size, and takes two equal names for equal sizes.
    static UNKNOWNS: AtomicUsize = AtomicUsize::new(0);
    let name = |dim: &Dim| match *dim {
        Dim::Fixed(_) => CString::default(),
        Dim::Named(index) => names[index].clone(),
        Dim::Unknown => c_text(&format!("rustops_{}", UNKNOWNS.fetch_add(1, Ordering::Relaxed))),
    };
    let symbols: Vec<_> = shape.iter().map(name).collect();
    let mut symbols: Vec<_> = symbols.iter().map(|symbol| symbol.as_ptr()).collect();
    let sizes: Vec<_> = shape.iter().map(|dim| dim.size().map_or(-1, |size| size as i64)).collect();
    // SAFETY: ORT copies both lists.
    unsafe {
        let info =
            Owned::new(get!(CreateTensorTypeAndShapeInfo())?, ort::api().ReleaseTensorTypeAndShapeInfo)?;
        call!(SetTensorElementType(info.get(), ort_type(Some(dtype))))?;
        call!(SetDimensions(info.get(), sizes.as_ptr(), sizes.len()))?;
        call!(SetSymbolicDimensions(info.get(), symbols.as_mut_ptr(), symbols.len()))?;
        call!(ShapeInferContext_SetOutputTypeShape(context, output, info.get()))
    }
}
