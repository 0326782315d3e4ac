//! Matrix products through cuBLAS, which is opened at run time.

use std::ptr;

use cudarc::cublas::sys::{self, cublasComputeType_t as Compute, cublasOperation_t, cudaDataType_t};
use cudarc::driver::sys::CUstream;
use parking_lot::Mutex;

use super::driver::Handle;
use super::{Floats, View};
use crate::tensor::DType;
use crate::{Error, Result};

/// A batch of row-major matrices. Strides count elements.
#[derive(Clone, Copy, Debug)]
pub struct Matrix {
    pub values: Floats,
    /// Between the rows as they are stored.
    pub row_stride: usize,
    pub batch_stride: usize,
    /// Whether a factor is stored as its transpose.
    pub is_transposed: bool,
}

impl Matrix {
    pub fn new(values: Floats, row_stride: usize, batch_stride: usize) -> Self {
        Self { values, row_stride, batch_stride, is_transposed: false }
    }

    pub fn transposed(self) -> Self {
        Self { is_transposed: true, ..self }
    }

    fn operation(&self) -> cublasOperation_t {
        if self.is_transposed { cublasOperation_t::CUBLAS_OP_T } else { cublasOperation_t::CUBLAS_OP_N }
    }

    fn data_type(&self) -> cudaDataType_t {
        if self.values.dtype() == DType::F16 {
            cudaDataType_t::CUDA_R_16F
        } else {
            cudaDataType_t::CUDA_R_32F
        }
    }
}

/// `product = scale * left * right`, summed in f32. The factors have one type; the product has that or f32.
#[derive(Clone, Copy, Debug)]
pub struct Gemm {
    pub batch: usize,
    pub rows: usize,
    pub columns: usize,
    pub depth: usize,
    pub scale: f32,
    /// `rows` by `depth`.
    pub left: Matrix,
    /// `depth` by `columns`.
    pub right: Matrix,
    pub product: Matrix,
}

/// A cuBLAS handle, made on first use.
#[derive(Default)]
pub(super) struct Blas {
    handle: Mutex<Option<Handle<sys::cublasContext>>>,
    /// Whether it serves one stream, and so need be told of it only once.
    has_one_stream: bool,
}

impl Blas {
    pub fn for_one_stream() -> Self {
        Self { has_one_stream: true, ..Self::default() }
    }

    /// # Safety
    /// The matrices are valid, and the device of `stream` is current, as it was at every earlier call.
    pub unsafe fn multiply(&self, stream: CUstream, gemm: &Gemm, allows_tf32: bool) -> Result<()> {
        let Gemm { batch, rows, columns, depth, scale, left, right, product } = *gemm;
        if batch == 0 || rows == 0 || columns == 0 {
            return Ok(());
        }
        let int = |size: usize| {
            i32::try_from(size).map_err(|_| Error::invalid(format!("a matrix side of {size} is too long")))
        };
        let is_tf32 = allows_tf32 && left.values.dtype() == DType::F32;
        let mut slot = self.handle.lock();
        let knows_stream = self.has_one_stream && slot.is_some();
        let handle = match &*slot {
            Some(handle) => handle.0,
            None => slot.insert(create()?).0,
        };
        // cuBLAS is column-major, so it is asked for the transpose: right times left.
        // SAFETY: as the caller promises, and the lock keeps the handle on this stream.
        unsafe {
            if !knows_stream {
                check(sys::cublasSetStream_v2(handle, stream.cast()))?;
            }
            check(sys::cublasGemmStridedBatchedEx(
                handle,
                right.operation(),
                left.operation(),
                int(columns)?,
                int(rows)?,
                int(depth)?,
                ptr::from_ref(&scale).cast(),
                right.values.address().cast(),
                right.data_type(),
                int(right.row_stride.max(1))?,
                right.batch_stride as i64,
                left.values.address().cast(),
                left.data_type(),
                int(left.row_stride.max(1))?,
                left.batch_stride as i64,
                ptr::from_ref(&0f32).cast(),
                product.values.address().cast(),
                product.data_type(),
                int(product.row_stride)?,
                product.batch_stride as i64,
                int(batch)?,
                if is_tf32 { Compute::CUBLAS_COMPUTE_32F_FAST_TF32 } else { Compute::CUBLAS_COMPUTE_32F },
                sys::cublasGemmAlgo_t::CUBLAS_GEMM_DEFAULT,
            ))
        }
    }

    /// Destroys the handle, which still refers to the last stream that it was given.
    pub fn release(&self) {
        if let Some(handle) = self.handle.lock().take() {
            // SAFETY: the handle is ours.
            unsafe { sys::cublasDestroy_v2(handle.0) };
        }
    }
}

fn create() -> Result<Handle<sys::cublasContext>> {
    let mut handle = ptr::null_mut();
    // SAFETY: NVIDIA's library is fit to load, and is called only once it has been found.
    unsafe {
        if !sys::is_culib_present() {
            return Err(Error::unavailable("cuBLAS (libcublas.so.13 or .12) could not be loaded"));
        }
        check(sys::cublasCreate_v2(&mut handle))?;
        // Otherwise the parts of a long f16 sum may be added in f16.
        let sums_in_f32 = sys::cublasMath_t::CUBLAS_MATH_DISALLOW_REDUCED_PRECISION_REDUCTION;
        check(sys::cublasSetMathMode(handle, sums_in_f32))
            .inspect_err(|_| _ = sys::cublasDestroy_v2(handle))?;
    }
    Ok(Handle(handle))
}

fn check(status: sys::cublasStatus_t) -> Result<()> {
    status.result().map_err(|_| Error::internal(format!("cuBLAS failed with {status:?}")))
}
