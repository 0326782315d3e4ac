//! Streams and device memory that we own.

use std::collections::BTreeMap;
use std::ffi::c_void;
use std::sync::Arc;

use cudarc::driver::sys;
use parking_lot::{Mutex, RwLock};

use super::blas::Blas;
use super::device::Device;
use super::dnn::Dnn;
use super::driver::{Handle, call, get};
use super::faults::Faults;
use super::graph::Recording;
use super::has_kernels;
use crate::{Error, Result};

/// That of the driver's own allocations.
pub(super) const ALIGNMENT: usize = 256;

/// What ops find again when ONNX Runtime hands them one of our streams.
pub(super) struct StreamState {
    pub device: &'static Device,
    pub blas: Blas,
    pub dnn: Dnn,
    pub faults: Mutex<Faults>,
    /// Those of the graphs that have been launched since the last wait.
    pub launched: Mutex<Vec<Arc<Mutex<Faults>>>>,
    pub keeps_workspace: bool,
    /// Absent while a node uses it.
    pub workspace: Mutex<Option<Arc<Buffer>>>,
    /// Present during a capture.
    pub recording: Mutex<Option<Recording>>,
}

static OUR_STREAMS: RwLock<BTreeMap<usize, Arc<StreamState>>> = RwLock::new(BTreeMap::new());

impl StreamState {
    pub fn find(stream: sys::CUstream) -> Option<Arc<Self>> {
        OUR_STREAMS.read().get(&stream.addr()).cloned()
    }
}

/// A queue of work on one GPU. It serves one batch at a time, so that a fault reaches the batch that caused it.
pub struct Stream {
    raw: Handle<sys::CUstream_st>,
    pub(super) state: Arc<StreamState>,
    is_capturable: bool,
}

impl Stream {
    /// Each piece of its workspace is an allocation, whose bounds a memory checker knows.
    pub fn new(device: usize) -> Result<Self> {
        Self::create(device, false, false)
    }

    /// For serving. It keeps its workspace, which then takes no call to the driver.
    pub fn lasting(device: usize) -> Result<Self> {
        Self::create(device, true, false)
    }

    /// A lasting stream for [graphs](super::Graph). It is not ordered with the default stream, since any thread's
    /// use of that would then fail during a capture.
    pub fn capturable(device: usize) -> Result<Self> {
        Self::create(device, true, true)
    }

    fn create(device: usize, keeps_workspace: bool, is_capturable: bool) -> Result<Self> {
        if !has_kernels() {
            return Err(Error::unavailable("this build has no CUDA kernels (built without nvcc)"));
        }
        let device = Device::get(device)?;
        device.make_current()?;
        let flags = match is_capturable {
            true => sys::CUstream_flags::CU_STREAM_NON_BLOCKING,
            false => sys::CUstream_flags::CU_STREAM_DEFAULT,
        };
        // SAFETY: the device is current.
        let raw = unsafe { get!(cuStreamCreate(flags as u32)) }?;
        let state = Arc::new(StreamState {
            device,
            blas: Blas::for_one_stream(),
            dnn: Dnn::default(),
            faults: Mutex::default(),
            launched: Mutex::default(),
            keeps_workspace,
            workspace: Mutex::default(),
            recording: Mutex::default(),
        });
        OUR_STREAMS.write().insert(raw.addr(), state.clone());
        Ok(Self { raw: Handle(raw), state, is_capturable })
    }

    pub fn is_capturable(&self) -> bool {
        self.is_capturable
    }

    pub fn device(&self) -> usize {
        self.state.device.ordinal
    }

    /// The `cudaStream_t`.
    pub fn raw(&self) -> *mut c_void {
        self.raw.0.cast()
    }

    /// Makes the stream's GPU the calling thread's.
    pub fn make_current(&self) -> Result<()> {
        self.state.device.make_current()
    }

    /// Queues a copy between any of pageable memory, pinned memory and the memory of any GPU.
    ///
    /// # Safety
    /// Both ranges are valid and apart, and only this stream touches them until [`synchronize`](Self::synchronize).
    pub unsafe fn copy(&self, to: *mut u8, from: *const u8, bytes: usize) -> Result<()> {
        self.make_current()?;
        // SAFETY: as the caller promises.
        unsafe { queue_copy(self.raw.0, to, from, bytes) }
    }

    /// Waits for all that is queued, and returns the first fault that a kernel raised since the last wait.
    pub fn synchronize(&self) -> Result<()> {
        self.make_current()?;
        let mut faults = self.state.faults.lock();
        // SAFETY: the stream is live.
        let result = unsafe { call!(cuStreamSynchronize(self.raw.0)) }.and(faults.take());
        self.state.launched.lock().drain(..).map(|faults| faults.lock().check()).fold(result, Result::and)
    }
}

impl Drop for Stream {
    fn drop(&mut self) {
        let _ = self.synchronize();
        self.state.blas.release();
        self.state.dnn.release();
        OUR_STREAMS.write().remove(&self.raw.0.addr());
        // SAFETY: the stream is ours, and idle.
        let _ = unsafe { call!(cuStreamDestroy_v2(self.raw.0)) };
    }
}

/// # Safety
/// As for [`Stream::copy`], and the stream's device is current.
pub(super) unsafe fn queue_copy(
    stream: sys::CUstream,
    to: *mut u8,
    from: *const u8,
    bytes: usize,
) -> Result<()> {
    if bytes == 0 {
        return Ok(());
    }
    // SAFETY: as the caller promises. The driver tells the kind of memory from its address.
    unsafe { call!(cuMemcpyAsync(to as u64, from as u64, bytes, stream)) }
}

/// Memory on a stream's GPU, with arbitrary contents. Dropping it waits for that GPU.
pub struct Buffer {
    device: &'static Device,
    address: sys::CUdeviceptr,
    len: usize,
}

impl Buffer {
    pub fn new(stream: &Stream, bytes: usize) -> Result<Self> {
        Self::on(stream.state.device, bytes)
    }

    pub(super) fn on(device: &'static Device, bytes: usize) -> Result<Self> {
        device.make_current()?;
        // SAFETY: the device is current. The driver refuses a size of zero.
        let address = unsafe { get!(cuMemAlloc_v2(bytes.max(1))) };
        let address =
            address.map_err(|error| error.within(format!("{bytes} bytes on GPU {}", device.ordinal)))?;
        Ok(Self { device, address, len: bytes })
    }

    pub fn address(&self) -> *mut u8 {
        self.address as *mut u8
    }

    pub fn len(&self) -> usize {
        self.len
    }

    pub fn is_empty(&self) -> bool {
        self.len == 0
    }
}

impl Drop for Buffer {
    fn drop(&mut self) {
        // SAFETY: the memory is ours.
        let _ = self.device.make_current().and_then(|()| unsafe { call!(cuMemFree_v2(self.address)) });
    }
}
