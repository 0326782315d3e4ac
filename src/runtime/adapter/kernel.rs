//! The life of one node's kernel: create, compute, destroy.

use std::cell::Cell;
use std::ffi::{c_char, c_void};

use ort::sys;

use super::host::SessionHost;
use super::{Provider, Variant, attributes};
use crate::cpu::{Cpu, available_threads};
use crate::cuda::{Gpu, Waypoint};
use crate::ops::{Attributes, Call, Declaration, NO_TF32, Outputs, PreparedOp, Tensor};
use crate::runtime::api::{call, describe, get, signed, status_of};
use crate::tensor::DType;
use crate::{Error, Result};

thread_local! {
    static POOL_SIZE: Cell<Option<usize>> = const { Cell::new(None) };
}

/// Tells the kernels that `load` makes how many threads their session has, which ORT does not.
#[cfg(feature = "server")]
pub fn with_pool_size<T>(threads: usize, load: impl FnOnce() -> T) -> T {
    let outer = POOL_SIZE.replace(Some(threads));
    let loaded = load();
    POOL_SIZE.set(outer);
    loaded
}

struct Kernel {
    /// Names the node in errors.
    label: String,
    declaration: &'static Declaration,
    op: PreparedOp,
    main: DType,
    threads: usize,
    provider: Provider,
    /// Which outputs the node names.
    wanted: Vec<bool>,
    refuses_tf32: bool,
    waypoint: Waypoint,
}

pub unsafe extern "system" fn create(
    op: *const sys::OrtCustomOp,
    _: *const sys::OrtApi,
    info: *const sys::OrtKernelInfo,
    kernel: *mut *mut c_void,
) -> sys::OrtStatusPtr {
    // SAFETY: ORT keeps `info` alive during the callback, and gives the kernel back to `destroy`,
    // even after a failure here.
    status_of(|| unsafe {
        *kernel = std::ptr::null_mut();
        *kernel = Box::into_raw(Box::new(Kernel::new(Variant::behind(op), info)?)).cast();
        Ok(())
    })
}

pub unsafe extern "system" fn compute(
    kernel: *mut c_void,
    context: *mut sys::OrtKernelContext,
) -> sys::OrtStatusPtr {
    // SAFETY: `create` made the kernel, and the context lives during the callback.
    status_of(|| unsafe {
        let kernel = &*kernel.cast::<Kernel>();
        kernel.run(context).map_err(|error| error.within(&kernel.label))
    })
}

pub unsafe extern "system" fn destroy(kernel: *mut c_void) {
    if !kernel.is_null() {
        // SAFETY: `create` boxed it, and ORT is done with it.
        let kernel = unsafe { Box::from_raw(kernel.cast::<Kernel>()) };
        let _ = crate::error::guard(|| {
            drop(kernel);
            Ok(())
        });
    }
}

impl Kernel {
    /// # Safety
    /// `info` is live.
    unsafe fn new(variant: &Variant, info: *const sys::OrtKernelInfo) -> Result<Self> {
        let Variant { declaration, provider, main, .. } = *variant;
        // SAFETY: only `info` is read, and constants live as long as the session.
        unsafe {
            let output_name =
                |index| text(|name, len| call!(KernelInfo_GetOutputName(info, index, name, len)));
            let outputs: Vec<_> = (0..get!(KernelInfo_GetOutputCount(info))?).map(output_name).collect();
            let label = match text(|name, len| call!(KernelInfo_GetNodeName(info, name, len))) {
                name if name.is_empty() => {
                    format!("the {} node that gives '{}'", declaration.name, outputs.join("', '"))
                }
                name => format!("{} node '{name}'", declaration.name),
            };
            let build = || {
                let op = (declaration.build)(&Attributes(&|name| attributes::of_kernel(info, name)))?;
                let constants: Vec<_> =
                    (0..get!(KernelInfo_GetInputCount(info))?).map(|i| constant(info, i)).collect();
                match provider {
                    Provider::Cpu => PreparedOp::for_cpu(op, &constants),
                    Provider::Cuda => Ok(PreparedOp::for_cuda(op, &constants)),
                }
            };
            let op = build().map_err(|error: Error| error.within(&label))?;
            Ok(Self {
                label,
                declaration,
                op,
                main,
                threads: POOL_SIZE.get().unwrap_or_else(available_threads),
                provider,
                refuses_tf32: attributes::of_kernel(info, NO_TF32).is_some(),
                // Each session has a logger of its own, and nothing else tells sessions apart.
                waypoint: Waypoint::new(get!(KernelInfo_GetLogger(info)).map_or(0, |logger| logger.addr())),
                wanted: outputs.iter().map(|name| !name.is_empty()).collect(),
            })
        }
    }

    /// # Safety
    /// `context` is live, and belongs to this node.
    unsafe fn run(&self, context: *mut sys::OrtKernelContext) -> Result<()> {
        // SAFETY: the context holds its inputs until the callback returns.
        let inputs = unsafe {
            let input = |index| {
                let is_on_gpu =
                    self.provider == Provider::Cuda && !self.declaration.host_inputs.contains(&index);
                let tensor = tensor(get!(KernelContext_GetInput(context, index))?)?;
                Ok(tensor.map(|tensor| if is_on_gpu { tensor.on_gpu() } else { tensor }))
            };
            let inputs: Result<Vec<_>> =
                (0..get!(KernelContext_GetInputCount(context))?).map(input).collect();
            inputs?
        };
        let outputs = ContextOutputs { context, wanted: &self.wanted };
        match self.provider {
            Provider::Cpu => {
                // SAFETY: the context outlives the call.
                let host = unsafe { SessionHost::new(context) };
                let op = self.op.on_cpu();
                op.run_cpu(&Call::new(
                    Cpu { threads: self.threads, ..Cpu::new(&host) },
                    self.declaration,
                    op,
                    inputs,
                    &outputs,
                )?)
            }
            Provider::Cuda => {
                // SAFETY: as above.
                let gpu = unsafe { self.gpu(context) }?;
                let op = self.op.on_cuda(&gpu, self.main, &inputs)?;
                Call::new(gpu, self.declaration, op, inputs, &outputs)?.run(op)
            }
        }
    }

    /// The stream is asked for at every run, because ORT may give each run another.
    ///
    /// # Safety
    /// `context` outlives the result.
    unsafe fn gpu(&self, context: *const sys::OrtKernelContext) -> Result<Gpu<'_>> {
        // From ORT's cuda_resource.h. The setting comes as the pointer's own value.
        const RESOURCE_VERSION: i32 = 3;
        const USE_TF32: i32 = 10011;
        // SAFETY: the context keeps its stream alive.
        unsafe {
            let mut gpu = Gpu::new(get!(KernelContext_GetGPUComputeStream(context))?, &self.label)?;
            let setting = get!(KernelContext_GetResource(context, RESOURCE_VERSION, USE_TF32));
            gpu.allows_tf32 = !self.refuses_tf32 && setting.is_ok_and(|setting| !setting.is_null());
            gpu.pass(&self.waypoint).map(|()| gpu)
        }
    }
}

fn text(read: impl Fn(*mut c_char, *mut usize) -> Result<()>) -> String {
    attributes::to_string(bytemuck::cast_slice(&attributes::list(read).unwrap_or_default()))
}

/// # Safety
/// `value` is null, or live and unchanged for `'a`.
unsafe fn tensor<'a>(value: *const sys::OrtValue) -> Result<Option<Tensor<'a>>> {
    if value.is_null() {
        return Ok(None);
    }
    // SAFETY: as the caller promises.
    unsafe {
        let (dtype, shape, address) = describe(value)?;
        Ok(Some(Tensor::new(dtype, shape, address)))
    }
}

/// An input that is an initializer which no request can override.
///
/// # Safety
/// `info` is live for `'a`.
unsafe fn constant<'a>(info: *const sys::OrtKernelInfo, input: usize) -> Option<Tensor<'a>> {
    let mut is_constant = 0;
    // SAFETY: as the caller promises.
    unsafe {
        let value = get!(KernelInfoGetConstantInput_tensor(info, input, &mut is_constant)).ok()?;
        if is_constant == 0 { None } else { tensor(value).ok()? }
    }
}

struct ContextOutputs<'a> {
    context: *mut sys::OrtKernelContext,
    wanted: &'a [bool],
}

// SAFETY: ORT gives each output memory of its own, of the type that the variant declares.
unsafe impl Outputs for ContextOutputs<'_> {
    fn is_wanted(&self, index: usize) -> bool {
        self.wanted.get(index) == Some(&true)
    }

    fn allocate(&self, index: usize, _: DType, shape: &[usize]) -> Result<*mut u8> {
        let dims = signed(shape);
        // SAFETY: the context outlives `self`.
        unsafe {
            let value = get!(KernelContext_GetOutput(self.context, index, dims.as_ptr(), dims.len()))?;
            if value.is_null() {
                return Err(Error::invalid(format!("the node has no output {index}")));
            }
            Ok(get!(GetTensorMutableData(value))?.cast())
        }
    }
}
