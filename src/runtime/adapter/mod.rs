//! The one adapter from our op declarations to ORT's custom ops.
//!
//! `ort`'s own `Operator` does not fit: it lets panics through, aliases `&mut self` between concurrent runs,
//! and always installs the shape hook.

mod attributes;
mod host;
mod inference;
mod kernel;

use std::ffi::{CString, c_char, c_int};

#[cfg(feature = "server")]
pub use kernel::with_pool_size;
use ort::sys::{self, OrtCustomOp, OrtCustomOpInputOutputCharacteristic as Characteristic};

use super::api::{Owned, call, get, ort_type};
use crate::Result;
use crate::error::c_text;
use crate::ops::{Declaration, Port};
use crate::tensor::DType;

/// An op under one of its names.
pub struct Entry {
    pub name: &'static str,
    pub declaration: &'static Declaration,
    pub infers_shapes: bool,
}

/// A set of ops under one domain name. It must outlive every session that it is added to.
pub struct Domain {
    raw: Owned<sys::OrtCustomOpDomain>,
    _variants: Vec<Variant>,
}

impl Domain {
    pub fn new(name: &str, entries: impl IntoIterator<Item = Entry>) -> Result<Self> {
        let mut variants = Vec::new();
        for entry in entries {
            let has_cuda = entry.declaration.has_cuda() && crate::cuda::has_kernels();
            for provider in [Provider::Cpu].into_iter().chain(has_cuda.then_some(Provider::Cuda)) {
                variants
                    .extend(entry.declaration.types.iter().map(|&main| Variant::new(&entry, main, provider)));
            }
        }
        // SAFETY: ORT keeps pointers into `variants`, whose elements do not move again.
        unsafe {
            let raw = get!(CreateCustomOpDomain(c_text(name).as_ptr()))?;
            let raw = Owned::new(raw, ort::api().ReleaseCustomOpDomain)?;
            for variant in &variants {
                call!(CustomOpDomain_Add(raw.get(), std::ptr::from_ref(variant).cast()))?;
            }
            Ok(Self { raw, _variants: variants })
        }
    }

    /// # Safety
    /// `options` is live, and not in use elsewhere.
    pub unsafe fn add_to(&'static self, options: *mut sys::OrtSessionOptions) -> Result<()> {
        // SAFETY: the domain lives for ever.
        unsafe { call!(AddCustomOpDomain(options, self.raw.get())) }
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Provider {
    Cpu,
    Cuda,
}

/// An op for one element type and provider. ORT sees the first field, and hands its address to every callback.
#[repr(C)]
struct Variant {
    table: OrtCustomOp,
    name: CString,
    declaration: &'static Declaration,
    main: DType,
    provider: Provider,
}

impl Variant {
    fn new(entry: &Entry, main: DType, provider: Provider) -> Self {
        let table = OrtCustomOp {
            version: sys::ORT_API_VERSION,
            GetName: Some(name),
            GetExecutionProviderType: Some(provider_name),
            GetInputTypeCount: Some(port_count::<true>),
            GetOutputTypeCount: Some(port_count::<false>),
            GetInputType: Some(port_type::<true>),
            GetOutputType: Some(port_type::<false>),
            GetInputCharacteristic: Some(port_characteristic::<true>),
            GetOutputCharacteristic: Some(port_characteristic::<false>),
            GetInputMemoryType: Some(input_memory),
            GetVariadicInputMinArity: Some(constant::<1>),
            GetVariadicInputHomogeneity: Some(constant::<1>),
            GetVariadicOutputMinArity: Some(constant::<1>),
            GetVariadicOutputHomogeneity: Some(constant::<1>),
            GetStartVersion: Some(constant::<1>),
            GetEndVersion: Some(constant::<{ c_int::MAX }>),
            CreateKernelV2: Some(kernel::create),
            KernelComputeV2: Some(kernel::compute),
            KernelDestroy: Some(kernel::destroy),
            InferOutputShapeFn: entry.infers_shapes.then_some(inference::infer_shapes),
            CreateKernel: None,
            KernelCompute: None,
            GetMayInplace: None,
            ReleaseMayInplace: None,
            GetAliasMap: None,
            ReleaseAliasMap: None,
        };
        Self { table, name: c_text(entry.name), declaration: entry.declaration, main, provider }
    }

    /// # Safety
    /// `op` is a pointer that [`Domain::new`] gave to ORT, as it is in every callback, and its domain is live.
    unsafe fn behind<'a>(op: *const OrtCustomOp) -> &'a Self {
        // SAFETY: `table` is the first field.
        unsafe { &*op.cast() }
    }

    fn ports(&self, inputs: bool) -> &'static [Port] {
        if inputs { self.declaration.inputs } else { self.declaration.outputs }
    }
}

unsafe extern "system" fn name(op: *const OrtCustomOp) -> *const c_char {
    // SAFETY: ORT passes the op that it was given.
    unsafe { Variant::behind(op) }.name.as_ptr()
}

unsafe extern "system" fn provider_name(op: *const OrtCustomOp) -> *const c_char {
    // SAFETY: as in `name`.
    match unsafe { Variant::behind(op) }.provider {
        Provider::Cpu => c"CPUExecutionProvider".as_ptr(),
        Provider::Cuda => c"CUDAExecutionProvider".as_ptr(),
    }
}

unsafe extern "system" fn port_count<const INPUT: bool>(op: *const OrtCustomOp) -> usize {
    // SAFETY: as in `name`.
    unsafe { Variant::behind(op) }.ports(INPUT).len()
}

unsafe extern "system" fn port_type<const INPUT: bool>(
    op: *const OrtCustomOp,
    index: usize,
) -> sys::ONNXTensorElementDataType {
    // SAFETY: as in `name`.
    let variant = unsafe { Variant::behind(op) };
    ort_type(variant.ports(INPUT).get(index).and_then(|port| port.dtype_for(variant.main)))
}

unsafe extern "system" fn port_characteristic<const INPUT: bool>(
    op: *const OrtCustomOp,
    index: usize,
) -> Characteristic {
    // SAFETY: as in `name`.
    match unsafe { Variant::behind(op) }.ports(INPUT).get(index) {
        Some(port) if !port.optional => Characteristic::INPUT_OUTPUT_REQUIRED,
        _ => Characteristic::INPUT_OUTPUT_OPTIONAL,
    }
}

unsafe extern "system" fn input_memory(op: *const OrtCustomOp, index: usize) -> sys::OrtMemType {
    // SAFETY: as in `name`.
    let variant = unsafe { Variant::behind(op) };
    if variant.provider == Provider::Cuda && variant.declaration.host_inputs.contains(&index) {
        sys::OrtMemType::OrtMemTypeCPUInput
    } else {
        sys::OrtMemType::OrtMemTypeDefault
    }
}

extern "system" fn constant<const VALUE: c_int>(_: *const OrtCustomOp) -> c_int {
    VALUE
}
