//! Convolutions of channels-last maps through cuDNN, which ONNX Runtime's CUDA provider needs too.

use std::ffi::c_void;
use std::ptr;

use cudarc::cudnn::sys::{self, cudnnConvolutionFwdAlgo_t as Algorithm, cudnnStatus_t as Status};
use parking_lot::Mutex;

use super::driver::Handle;
use super::{Floats, Gpu, View};
use crate::tensor::DType;
use crate::{Error, Result};

/// The one that runs on tensor cores with channels last, and that can leave the activation out.
const FUSING: Algorithm = Algorithm::CUDNN_CONVOLUTION_FWD_ALGO_IMPLICIT_PRECOMP_GEMM;
/// It takes every shape.
const GENERAL: Algorithm = Algorithm::CUDNN_CONVOLUTION_FWD_ALGO_IMPLICIT_GEMM;

/// A tensor with four axes, of which the channels are the last.
#[derive(Clone, Copy, Debug)]
pub struct Map {
    pub values: Floats,
    pub shape: [usize; 4],
}

/// Pairs are (height, width). No tensor is empty.
#[derive(Clone, Copy, Debug)]
pub struct Convolution {
    pub input: Map,
    /// Output channels, height, width, and the input channels of a group.
    pub weight: Map,
    pub output: Map,
    pub stride: [usize; 2],
    pub padding: [usize; 2],
    pub dilation: [usize; 2],
}

/// What cuDNN can do to the sums on their way to the output.
#[derive(Clone, Copy, Debug)]
pub struct Epilogue {
    pub bias: Floats,
    /// Of the output's shape.
    pub residual: Option<Floats>,
    pub rectifies: bool,
}

/// A stream's cuDNN handle, made on first use.
#[derive(Default)]
pub(super) struct Dnn(Mutex<Option<Handle<sys::cudnnContext>>>);

impl Dnn {
    pub fn release(&self) {
        if let Some(handle) = self.0.lock().take() {
            // SAFETY: the handle is ours.
            unsafe { sys::cudnnDestroy(handle.0) };
        }
    }
}

impl Gpu<'_> {
    /// Returns whether the epilogue was applied. For some shapes cuDNN gives only the plain sums.
    ///
    /// # Safety
    /// The maps lie inside the call's tensors and workspace, and their shapes fit each other.
    pub unsafe fn convolve(&self, convolution: &Convolution, epilogue: Epilogue) -> Result<bool> {
        let Some(state) = &self.ours else { return Err(Error::internal("cuDNN runs only on our streams")) };
        let mut slot = state.dnn.0.lock();
        // SAFETY: as the caller promises, and the handle goes before its stream does.
        unsafe {
            let handle = match &*slot {
                Some(handle) => handle.0,
                None => slot.insert(create(self.stream.cast())?).0,
            };
            let call = Described::new(self, handle, convolution)?;
            match call.fused(epilogue)? {
                status if is_unsupported(status) => {}
                status => return check(status).map(|()| true),
            }
            match call.plain(FUSING)? {
                status if is_unsupported(status) => check(call.plain(GENERAL)?),
                status => check(status),
            }
            .map(|()| false)
        }
    }
}

/// # Safety
/// The stream is live, and its device is current.
unsafe fn create(stream: sys::cudaStream_t) -> Result<Handle<sys::cudnnContext>> {
    let mut handle = ptr::null_mut();
    // SAFETY: NVIDIA's library is fit to load, and is called only once it has been found.
    unsafe {
        if !sys::is_culib_present() {
            return Err(Error::unavailable("cuDNN (libcudnn.so.9) could not be loaded"));
        }
        check(sys::cudnnCreate(&mut handle))?;
        check(sys::cudnnSetStream(handle, stream)).inspect_err(|_| _ = sys::cudnnDestroy(handle))?;
    }
    Ok(Handle(handle))
}

struct Descriptor<T>(*mut T, unsafe fn(*mut T) -> Status);

impl<T> Descriptor<T> {
    /// # Safety
    /// cuDNN is loaded, and these are its functions for one kind of descriptor.
    unsafe fn new(
        create: unsafe fn(*mut *mut T) -> Status,
        destroy: unsafe fn(*mut T) -> Status,
        set: impl FnOnce(*mut T) -> Status,
    ) -> Result<Self> {
        let mut raw = ptr::null_mut();
        // SAFETY: as the caller promises.
        check(unsafe { create(&mut raw) })?;
        let descriptor = Self(raw, destroy);
        check(set(raw)).map(|()| descriptor)
    }
}

impl<T> Drop for Descriptor<T> {
    fn drop(&mut self) {
        // SAFETY: it is ours, and cuDNN is done with a descriptor when a call returns.
        unsafe { self.1(self.0) };
    }
}

/// A convolution as cuDNN takes it.
struct Described<'a> {
    gpu: &'a Gpu<'a>,
    handle: sys::cudnnHandle_t,
    of: &'a Convolution,
    input: Descriptor<sys::cudnnTensorStruct>,
    weight: Descriptor<sys::cudnnFilterStruct>,
    output: Descriptor<sys::cudnnTensorStruct>,
    window: Descriptor<sys::cudnnConvolutionStruct>,
}

const CHANNELS_LAST: sys::cudnnTensorFormat_t = sys::cudnnTensorFormat_t::CUDNN_TENSOR_NHWC;
const ZERO: *const c_void = ptr::from_ref(&0f32).cast();
const ONE: *const c_void = ptr::from_ref(&1f32).cast();

impl<'a> Described<'a> {
    unsafe fn new(gpu: &'a Gpu, handle: sys::cudnnHandle_t, of: &'a Convolution) -> Result<Self> {
        use sys::cudnnMathType_t::{CUDNN_FMA_MATH, CUDNN_TENSOR_OP_MATH};
        let is_exact = of.input.values.dtype() == DType::F32 && !gpu.allows_tf32;
        let [outputs, height, width, channels] = ints(of.weight.shape);
        let ([pad_y, pad_x], [step_y, step_x]) = (ints(of.padding), ints(of.stride));
        let [gap_y, gap_x] = ints(of.dilation);
        // SAFETY: there is a handle, so cuDNN is loaded.
        unsafe {
            let weight = Descriptor::new(
                sys::cudnnCreateFilterDescriptor,
                sys::cudnnDestroyFilterDescriptor,
                |raw| {
                    let dtype = data_type(of.weight.values);
                    sys::cudnnSetFilter4dDescriptor(
                        raw,
                        dtype,
                        CHANNELS_LAST,
                        outputs,
                        channels,
                        height,
                        width,
                    )
                },
            )?;
            let (create, destroy) =
                (sys::cudnnCreateConvolutionDescriptor, sys::cudnnDestroyConvolutionDescriptor);
            let window = Descriptor::new(create, destroy, |raw| {
                let mode = sys::cudnnConvolutionMode_t::CUDNN_CROSS_CORRELATION;
                let sums = sys::cudnnDataType_t::CUDNN_DATA_FLOAT;
                sys::cudnnSetConvolution2dDescriptor(
                    raw, pad_y, pad_x, step_y, step_x, gap_y, gap_x, mode, sums,
                )
            })?;
            check(sys::cudnnSetConvolutionGroupCount(window.0, of.input.shape[3] as i32 / channels))?;
            let math = if is_exact { CUDNN_FMA_MATH } else { CUDNN_TENSOR_OP_MATH };
            check(sys::cudnnSetConvolutionMathType(window.0, math))?;
            Ok(Self { gpu, handle, of, input: tensor(of.input)?, weight, output: tensor(of.output)?, window })
        }
    }

    /// Runs `call` with the workspace that the algorithm asks for.
    unsafe fn with_workspace(
        &self,
        algorithm: Algorithm,
        call: impl FnOnce(*mut c_void, usize) -> Status,
    ) -> Result<Status> {
        let (Self { handle, input, weight, output, window, .. }, mut bytes) = (self, 0);
        // SAFETY: the descriptors are live.
        let status = unsafe {
            sys::cudnnGetConvolutionForwardWorkspaceSize(
                *handle, input.0, weight.0, window.0, output.0, algorithm, &mut bytes,
            )
        };
        Ok(match status {
            Status::CUDNN_STATUS_SUCCESS if bytes == 0 => call(ptr::null_mut(), 0),
            Status::CUDNN_STATUS_SUCCESS => call(self.gpu.workspace::<u8>(&[bytes])?.address().cast(), bytes),
            failure => failure,
        })
    }

    unsafe fn fused(&self, Epilogue { bias, residual, rectifies }: Epilogue) -> Result<Status> {
        use sys::cudnnActivationMode_t::{CUDNN_ACTIVATION_IDENTITY, CUDNN_ACTIVATION_RELU};
        let Convolution { input, weight, output, .. } = *self.of;
        // SAFETY: as `convolve`'s caller promises. A term whose factor is zero is not read.
        unsafe {
            let (create, destroy) =
                (sys::cudnnCreateActivationDescriptor, sys::cudnnDestroyActivationDescriptor);
            let activation = Descriptor::new(create, destroy, |raw| {
                let mode = if rectifies { CUDNN_ACTIVATION_RELU } else { CUDNN_ACTIVATION_IDENTITY };
                sys::cudnnSetActivationDescriptor(
                    raw,
                    mode,
                    sys::cudnnNanPropagation_t::CUDNN_PROPAGATE_NAN,
                    0.0,
                )
            })?;
            let biases = tensor(Map { values: bias, shape: [1, 1, 1, output.shape[3]] })?;
            self.with_workspace(FUSING, |workspace, bytes| {
                sys::cudnnConvolutionBiasActivationForward(
                    self.handle,
                    ONE,
                    self.input.0,
                    input.values.address().cast(),
                    self.weight.0,
                    weight.values.address().cast(),
                    self.window.0,
                    FUSING,
                    workspace,
                    bytes,
                    if residual.is_some() { ONE } else { ZERO },
                    self.output.0,
                    residual.unwrap_or(output.values).address().cast(),
                    biases.0,
                    bias.address().cast(),
                    activation.0,
                    self.output.0,
                    output.values.address().cast(),
                )
            })
        }
    }

    unsafe fn plain(&self, algorithm: Algorithm) -> Result<Status> {
        let Convolution { input, weight, output, .. } = *self.of;
        // SAFETY: as `convolve`'s caller promises.
        unsafe {
            self.with_workspace(algorithm, |workspace, bytes| {
                sys::cudnnConvolutionForward(
                    self.handle,
                    ONE,
                    self.input.0,
                    input.values.address().cast(),
                    self.weight.0,
                    weight.values.address().cast(),
                    self.window.0,
                    algorithm,
                    workspace,
                    bytes,
                    ZERO,
                    self.output.0,
                    output.values.address().cast(),
                )
            })
        }
    }
}

unsafe fn tensor(map: Map) -> Result<Descriptor<sys::cudnnTensorStruct>> {
    let [images, height, width, channels] = ints(map.shape);
    // SAFETY: the caller has a handle, so cuDNN is loaded.
    unsafe {
        Descriptor::new(sys::cudnnCreateTensorDescriptor, sys::cudnnDestroyTensorDescriptor, |raw| {
            sys::cudnnSetTensor4dDescriptor(
                raw,
                CHANNELS_LAST,
                data_type(map.values),
                images,
                channels,
                height,
                width,
            )
        })
    }
}

/// cuDNN refuses a size that saturated.
fn ints<const N: usize>(sizes: [usize; N]) -> [i32; N] {
    sizes.map(|size| size.try_into().unwrap_or(-1))
}

fn data_type(values: Floats) -> sys::cudnnDataType_t {
    match values.dtype() {
        DType::F16 => sys::cudnnDataType_t::CUDNN_DATA_HALF,
        _ => sys::cudnnDataType_t::CUDNN_DATA_FLOAT,
    }
}

/// The thousands give a status's kind, and the rest its cause.
fn is_unsupported(status: Status) -> bool {
    status as u32 / 1000 == Status::CUDNN_STATUS_NOT_SUPPORTED as u32 / 1000
}

fn check(status: Status) -> Result<()> {
    status.result().map_err(|_| Error::internal(format!("cuDNN failed with status {}", status as u32)))
}
