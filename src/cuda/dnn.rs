//! Convolutions of channels-last maps through cuDNN, which ONNX Runtime's CUDA provider needs too.

use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::ffi::c_void;
use std::ptr;

use cudarc::cudnn::sys::{self, cudnnConvolutionFwdAlgo_t as Algorithm, cudnnStatus_t as Status};
use parking_lot::Mutex;

use super::driver::Handle;
use super::{Floats, Gpu, View};
use crate::tensor::DType;
use crate::{Error, Result};

/// The first runs on tensor cores, and is the only one that adds a bias with no activation. The second takes
/// every shape.
const ALGORITHMS: [Algorithm; 2] = [
    Algorithm::CUDNN_CONVOLUTION_FWD_ALGO_IMPLICIT_PRECOMP_GEMM,
    Algorithm::CUDNN_CONVOLUTION_FWD_ALGO_IMPLICIT_GEMM,
];
/// Clients choose the sizes, so a stream starts afresh once it has this many plans.
const MOST_PLANS: usize = 8192;

const CHANNELS_LAST: sys::cudnnTensorFormat_t = sys::cudnnTensorFormat_t::CUDNN_TENSOR_NHWC;
const ZERO: *const c_void = ptr::from_ref(&0f32).cast();
const ONE: *const c_void = ptr::from_ref(&1f32).cast();

/// Shapes have their channels last, and none is empty. Pairs are (height, width).
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Convolution {
    pub input: [usize; 4],
    /// Output channels, height, width, and the input channels of a group.
    pub weight: [usize; 4],
    pub output: [usize; 4],
    pub stride: [usize; 2],
    pub padding: [usize; 2],
    pub dilation: [usize; 2],
    /// Whether the epilogue ends in a Relu.
    pub rectifies: bool,
}

/// All have one type. The bias and the residual, which has the output's shape, belong to the epilogue.
#[derive(Clone, Copy, Debug)]
pub struct ConvolutionTensors {
    pub input: Floats,
    pub weight: Floats,
    pub bias: Floats,
    pub residual: Option<Floats>,
    pub output: Floats,
}

/// A stream's cuDNN handle, made on first use, and its plans.
#[derive(Default)]
pub(super) struct Dnn(Mutex<Option<Started>>);

struct Started {
    handle: Descriptor<sys::cudnnContext>,
    /// By whether they are in f16, and whether they may use TF32.
    plans: HashMap<(Convolution, bool, bool), Plan>,
}

impl Dnn {
    /// Destroys the handle, which refers to the stream.
    pub fn release(&self) {
        self.0.lock().take();
    }
}

impl Gpu<'_> {
    /// Returns whether the epilogue was applied. Otherwise the output holds the plain sums.
    ///
    /// # Safety
    /// The tensors have those shapes, which fit each other.
    pub unsafe fn convolve(&self, convolution: &Convolution, tensors: &ConvolutionTensors) -> Result<bool> {
        let Some(state) = &self.ours else { return Err(Error::internal("cuDNN runs only on our streams")) };
        let mut slot = state.dnn.0.lock();
        let is_half = tensors.input.dtype() == DType::F16;
        // SAFETY: as the caller promises, and the handle goes before its stream does.
        unsafe {
            let Started { handle, plans } = match &mut *slot {
                Some(started) => started,
                empty => empty.insert(Started { handle: start(self.stream.cast())?, plans: HashMap::new() }),
            };
            if plans.len() == MOST_PLANS {
                plans.clear();
            }
            let plan = match plans.entry((*convolution, is_half, self.allows_tf32)) {
                Entry::Occupied(known) => known.into_mut(),
                Entry::Vacant(new) => {
                    new.insert(Plan::new(handle.raw(), convolution, is_half, self.allows_tf32)?)
                }
            };
            let workspace = match plan.workspace {
                0 => ptr::null_mut(),
                bytes => self.workspace::<u8>(&[bytes])?.address().cast(),
            };
            // Which shapes cuDNN fuses, and how it declines the others, varies with its release.
            plan.fuses = plan.fuses && check(plan.fused(handle.raw(), tensors, workspace)).is_ok();
            if !plan.fuses {
                check(plan.plain(handle.raw(), tensors, workspace))?;
            }
            Ok(plan.fuses)
        }
    }
}

/// # Safety
/// The stream is live, and its device is current.
unsafe fn start(stream: sys::cudaStream_t) -> Result<Descriptor<sys::cudnnContext>> {
    // SAFETY: NVIDIA's library is fit to load, and is called only once it has been found.
    unsafe {
        if !sys::is_culib_present() {
            return Err(Error::unavailable("cuDNN (libcudnn.so.9) could not be loaded"));
        }
        Descriptor::new(sys::cudnnCreate, sys::cudnnDestroy, |handle| sys::cudnnSetStream(handle, stream))
    }
}

/// One of cuDNN's objects, and the function that destroys it.
struct Descriptor<T>(Handle<T>, unsafe fn(*mut T) -> Status);

impl<T> Descriptor<T> {
    /// # Safety
    /// cuDNN is loaded, and these are its functions for one kind of object.
    unsafe fn new(
        create: unsafe fn(*mut *mut T) -> Status,
        destroy: unsafe fn(*mut T) -> Status,
        set: impl FnOnce(*mut T) -> Status,
    ) -> Result<Self> {
        let mut raw = ptr::null_mut();
        // SAFETY: as the caller promises.
        check(unsafe { create(&mut raw) })?;
        let descriptor = Self(Handle(raw), destroy);
        check(set(raw)).map(|()| descriptor)
    }

    fn raw(&self) -> *mut T {
        self.0.0
    }
}

impl<T> Drop for Descriptor<T> {
    fn drop(&mut self) {
        // SAFETY: it is ours, and cuDNN is done with a descriptor when a call returns.
        unsafe { self.1(self.raw()) };
    }
}

/// A convolution as cuDNN takes it. Asking for its workspace takes longer than queueing it.
struct Plan {
    input: Descriptor<sys::cudnnTensorStruct>,
    weight: Descriptor<sys::cudnnFilterStruct>,
    bias: Descriptor<sys::cudnnTensorStruct>,
    output: Descriptor<sys::cudnnTensorStruct>,
    window: Descriptor<sys::cudnnConvolutionStruct>,
    activation: Descriptor<sys::cudnnActivationStruct>,
    algorithm: Algorithm,
    workspace: usize,
    fuses: bool,
}

impl Plan {
    unsafe fn new(
        handle: sys::cudnnHandle_t,
        of: &Convolution,
        is_half: bool,
        allows_tf32: bool,
    ) -> Result<Self> {
        use sys::cudnnActivationMode_t::{CUDNN_ACTIVATION_IDENTITY, CUDNN_ACTIVATION_RELU};
        use sys::cudnnDataType_t::{CUDNN_DATA_FLOAT, CUDNN_DATA_HALF};
        use sys::cudnnMathType_t::{CUDNN_FMA_MATH, CUDNN_TENSOR_OP_MATH};
        let dtype = if is_half { CUDNN_DATA_HALF } else { CUDNN_DATA_FLOAT };
        let groups = of.input[3] / of.weight[3];
        // SAFETY: there is a handle, so cuDNN is loaded.
        unsafe {
            let tensor = |shape| {
                let [n, h, w, c] = ints(shape);
                let set = |raw| sys::cudnnSetTensor4dDescriptor(raw, CHANNELS_LAST, dtype, n, c, h, w);
                Descriptor::new(sys::cudnnCreateTensorDescriptor, sys::cudnnDestroyTensorDescriptor, set)
            };
            let (input, output) = (tensor(of.input)?, tensor(of.output)?);

            let [k, h, w, c] = ints(of.weight);
            let set = |raw| sys::cudnnSetFilter4dDescriptor(raw, dtype, CHANNELS_LAST, k, c, h, w);
            let weight =
                Descriptor::new(sys::cudnnCreateFilterDescriptor, sys::cudnnDestroyFilterDescriptor, set)?;

            let [[top, left], [down, across], [y, x]] = [of.padding, of.stride, of.dilation].map(ints);
            let (mode, sums) = (sys::cudnnConvolutionMode_t::CUDNN_CROSS_CORRELATION, CUDNN_DATA_FLOAT);
            let set =
                |raw| sys::cudnnSetConvolution2dDescriptor(raw, top, left, down, across, y, x, mode, sums);
            let window = Descriptor::new(
                sys::cudnnCreateConvolutionDescriptor,
                sys::cudnnDestroyConvolutionDescriptor,
                set,
            )?;
            check(sys::cudnnSetConvolutionGroupCount(window.raw(), groups as i32))?;
            let math = if is_half || allows_tf32 { CUDNN_TENSOR_OP_MATH } else { CUDNN_FMA_MATH };
            check(sys::cudnnSetConvolutionMathType(window.raw(), math))?;

            let mode = if of.rectifies { CUDNN_ACTIVATION_RELU } else { CUDNN_ACTIVATION_IDENTITY };
            let nans = sys::cudnnNanPropagation_t::CUDNN_PROPAGATE_NAN;
            let set = |raw| sys::cudnnSetActivationDescriptor(raw, mode, nans, 0.0);
            let activation = Descriptor::new(
                sys::cudnnCreateActivationDescriptor,
                sys::cudnnDestroyActivationDescriptor,
                set,
            )?;

            let mut workspace = 0;
            let mut ask = |algorithm| {
                let (x, w, window, y) = (input.raw(), weight.raw(), window.raw(), output.raw());
                check(sys::cudnnGetConvolutionForwardWorkspaceSize(
                    handle,
                    x,
                    w,
                    window,
                    y,
                    algorithm,
                    &mut workspace,
                ))
                .map(|()| algorithm)
            };
            let algorithm = ask(ALGORITHMS[0]).or_else(|_| ask(ALGORITHMS[1]))?;
            // Its kernels for narrow groups have no epilogue.
            let fuses = algorithm == ALGORITHMS[0] && groups == 1;
            let bias = tensor([1, 1, 1, of.output[3]])?;
            Ok(Self { input, weight, bias, output, window, activation, algorithm, workspace, fuses })
        }
    }

    unsafe fn fused(
        &self,
        handle: sys::cudnnHandle_t,
        tensors: &ConvolutionTensors,
        workspace: *mut c_void,
    ) -> Status {
        let ConvolutionTensors { input, weight, bias, residual, output } = *tensors;
        // SAFETY: as `convolve`'s caller promises. A term whose factor is zero is not read.
        unsafe {
            sys::cudnnConvolutionBiasActivationForward(
                handle,
                ONE,
                self.input.raw(),
                input.address().cast(),
                self.weight.raw(),
                weight.address().cast(),
                self.window.raw(),
                self.algorithm,
                workspace,
                self.workspace,
                if residual.is_some() { ONE } else { ZERO },
                self.output.raw(),
                residual.unwrap_or(output).address().cast(),
                self.bias.raw(),
                bias.address().cast(),
                self.activation.raw(),
                self.output.raw(),
                output.address().cast(),
            )
        }
    }

    unsafe fn plain(
        &self,
        handle: sys::cudnnHandle_t,
        tensors: &ConvolutionTensors,
        workspace: *mut c_void,
    ) -> Status {
        // SAFETY: as `convolve`'s caller promises.
        unsafe {
            sys::cudnnConvolutionForward(
                handle,
                ONE,
                self.input.raw(),
                tensors.input.address().cast(),
                self.weight.raw(),
                tensors.weight.address().cast(),
                self.window.raw(),
                self.algorithm,
                workspace,
                self.workspace,
                ZERO,
                self.output.raw(),
                tensors.output.address().cast(),
            )
        }
    }
}

/// cuDNN refuses the -1 that stands for a size that is too large.
fn ints<const N: usize>(sizes: [usize; N]) -> [i32; N] {
    sizes.map(|size| size.try_into().unwrap_or(-1))
}

fn check(status: Status) -> Result<()> {
    status.result().map_err(|_| Error::internal(format!("cuDNN failed with status {}", status as u32)))
}
