//! A request that we own. However it ends, it gets exactly one final response and one release.

use std::ffi::{CStr, CString, c_void};
use std::ptr;
use std::sync::Arc;

use tracing::error;

use super::status::{check, get, to_status};
use super::sys::*;
use super::{Instance, ModelShare, Sender, Status, type_code};
use crate::memory::{Place, Region, host};
use crate::tensor::DType;
use crate::{Error, Result};

const HOST: TRITONSERVER_MemoryType = TRITONSERVER_memorytype_enum_TRITONSERVER_MEMORY_CPU;
const GPU: TRITONSERVER_MemoryType = TRITONSERVER_memorytype_enum_TRITONSERVER_MEMORY_GPU;

/// Nanoseconds on the clock that Triton's statistics use, which `Instant` does not expose.
pub fn now() -> u64 {
    let mut time = libc::timespec { tv_sec: 0, tv_nsec: 0 };
    // SAFETY: the pointer is to a local.
    unsafe { libc::clock_gettime(libc::CLOCK_MONOTONIC, &mut time) };
    time.tv_sec as u64 * 1_000_000_000 + time.tv_nsec as u64
}

/// The phases of one run, each from [`now`].
#[derive(Clone, Copy)]
pub struct Timing {
    pub started: u64,
    pub inputs_ready: u64,
    pub computed: u64,
    pub ended: u64,
}

impl Timing {
    pub fn at(time: u64) -> Self {
        Self { started: time, inputs_ready: time, computed: time, ended: time }
    }
}

impl Instance {
    /// Differs between live instances.
    pub fn id(self) -> usize {
        self.0.addr()
    }

    /// Reports a successful run.
    pub fn report_batch(self, rows: usize, timing: Timing) {
        let Timing { started, inputs_ready, computed, ended } = timing;
        // SAFETY: the handle is live.
        let status = unsafe {
            TRITONBACKEND_ModelInstanceReportBatchStatistics(
                self.0,
                rows as u64,
                started,
                inputs_ready,
                computed,
                ended,
            )
        };
        log_failure("report a batch", status);
    }
}

/// An input, valid until its request is finished.
pub struct Input {
    /// With the batch dimension, and after any `reshape`.
    pub shape: Vec<usize>,
    /// Its bytes, in order. A piece may start at any address, and end inside an element.
    pub pieces: Vec<Region>,
}

/// An output that is named in a response, and gets no memory.
pub struct Unwritten {
    pub name: CString,
    pub dtype: DType,
    pub shape: Vec<usize>,
}

pub struct Request {
    /// Null once finished.
    raw: *mut TRITONBACKEND_Request,
    /// Null until it is needed.
    response: *mut TRITONBACKEND_Response,
    instance: Instance,
    unwritten: Option<Arc<Unwritten>>,
}

impl Request {
    /// # Safety
    /// `raw` was passed to this instance's execute call, which then returns success. It is adopted only once.
    pub unsafe fn adopt(instance: Instance, raw: *mut TRITONBACKEND_Request) -> Self {
        Self { raw, response: ptr::null_mut(), instance, unwritten: None }
    }

    pub fn sender(&self) -> Sender {
        Sender(self.raw)
    }

    /// Triton's cache stores an error as a success, but declines a response in which an output has no memory.
    pub fn keep_failure_from_cache(&mut self, output: Option<Arc<Unwritten>>) {
        self.unwritten = output;
    }

    pub fn starts_sequence(&self) -> Result<bool> {
        // SAFETY: the request is ours.
        let flags = unsafe { get!(TRITONBACKEND_RequestFlags(self.raw)) }?;
        Ok(flags & tritonserver_requestflag_enum_TRITONSERVER_REQUEST_FLAG_SEQUENCE_START != 0)
    }

    /// Keeps the request's model loaded.
    pub fn share_model(&self) -> Result<ModelShare> {
        let mut factory = ptr::null_mut();
        // SAFETY: the request is ours.
        unsafe { check(TRITONBACKEND_ResponseFactoryNew(&mut factory, self.raw)) }
            .map(|()| ModelShare(factory))
    }

    /// `None` if the request does not bring it. Triton has checked its type against the configuration.
    pub fn input(&self, name: &CStr, host_policy: &CStr) -> Result<Option<Input>> {
        // SAFETY: the request is ours, and Triton skips the properties whose pointers are null.
        unsafe {
            let Ok(input) = get!(TRITONBACKEND_RequestInput(self.raw, name.as_ptr())) else {
                return Ok(None);
            };
            let (policy, mut dims, mut rank) = (host_policy.as_ptr(), ptr::null(), 0);
            let (no_name, no_type, no_size) = (ptr::null_mut(), ptr::null_mut(), ptr::null_mut());
            let count = get!(TRITONBACKEND_InputPropertiesForHostPolicy(
                input, policy, no_name, no_type, &mut dims, &mut rank, no_size
            ))?;
            let size = |axis| {
                usize::try_from(*dims.add(axis)).map_err(|_| Error::invalid("an input has a negative size"))
            };
            let piece = |index| {
                let (mut address, mut len, mut kind, mut device) = (ptr::null(), 0, HOST, 0);
                check(TRITONBACKEND_InputBufferForHostPolicy(
                    input,
                    policy,
                    index,
                    &mut address,
                    &mut len,
                    &mut kind,
                    &mut device,
                ))?;
                to_region(address.cast_mut(), len as usize, kind, device)
            };
            let shape = (0..rank as usize).map(size).collect::<Result<_>>()?;
            Ok(Some(Input { shape, pieces: (0..count).map(piece).collect::<Result<_>>()? }))
        }
    }

    /// Every output that the client asked for. A sequence batcher's padding asks for none.
    pub fn requested_outputs(&self) -> Result<impl Iterator<Item = Result<&CStr>>> {
        // SAFETY: the request is ours, and keeps the names.
        unsafe {
            let name = |index| Ok(CStr::from_ptr(get!(TRITONBACKEND_RequestOutputName(self.raw, index))?));
            Ok((0..get!(TRITONBACKEND_RequestOutputCount(self.raw))?).map(name))
        }
    }

    fn response(&mut self) -> Result<*mut TRITONBACKEND_Response> {
        if self.response.is_null() {
            // SAFETY: the request is ours.
            unsafe { check(TRITONBACKEND_ResponseNew(&mut self.response, self.raw))? };
        }
        Ok(self.response)
    }

    /// Adds an output to the response, once for each name. It may lie anywhere, whatever is `preferred`.
    pub fn output(
        &mut self,
        name: &CStr,
        dtype: DType,
        shape: &[usize],
        len: usize,
        preferred: Place,
    ) -> Result<Region> {
        let output = self.name_output(name, dtype, shape)?;
        // SAFETY: the output is new, and has no memory yet.
        allocate(len, preferred, |address, kind, device| unsafe {
            TRITONBACKEND_OutputBuffer(output, address, len as u64, kind, device)
        })
    }

    fn name_output(
        &mut self,
        name: &CStr,
        dtype: DType,
        shape: &[usize],
    ) -> Result<*mut TRITONBACKEND_Output> {
        let (response, mut output) = (self.response()?, ptr::null_mut());
        let (dtype, dims, rank) = (type_code(dtype), shape.as_ptr().cast(), shape.len() as u32);
        // SAFETY: the response is ours, and sizes have the bits of the i64 that Triton reads.
        unsafe {
            check(TRITONBACKEND_ResponseOutput(response, &mut output, name.as_ptr(), dtype, dims, rank))
        }?;
        Ok(output)
    }

    /// Memory for a sequence's next state, which takes effect at [`State::commit`].
    pub fn state(
        &mut self,
        name: &CStr,
        dtype: DType,
        shape: &[usize],
        len: usize,
        preferred: Place,
    ) -> Result<State> {
        let mut raw = ptr::null_mut();
        let (dims, rank) = (shape.as_ptr().cast(), shape.len() as u32);
        // SAFETY: as in `name_output`.
        unsafe {
            check(TRITONBACKEND_StateNew(&mut raw, self.raw, name.as_ptr(), type_code(dtype), dims, rank))?;
            let region = allocate(len, preferred, |address, kind, device| {
                TRITONBACKEND_StateBuffer(raw, address, len as u64, kind, device)
            })?;
            Ok(State { raw, region })
        }
    }

    /// Sends the response and lets the request go. No copy from or to its memory may still be under way.
    pub fn finish(mut self, result: Result<(), &Error>, timing: Timing) {
        self.conclude(result, timing);
    }

    fn conclude(&mut self, result: Result<(), &Error>, timing: Timing) {
        let Timing { started, inputs_ready, computed, ended } = timing;
        if let Some(output) = self.unwritten.take().filter(|_| result.is_err()) {
            let _ = self.name_output(&output.name, output.dtype, &output.shape);
        }
        let response = self.response();
        let raw = std::mem::replace(&mut self.raw, ptr::null_mut());
        let succeeded = result.is_ok() && response.is_ok();
        // SAFETY: the request is ours until it is released. Sending consumes the response, but not the error.
        unsafe {
            // Before the response, so that a client who has it finds it counted.
            let status = TRITONBACKEND_ModelInstanceReportStatistics(
                self.instance.0,
                raw,
                succeeded,
                started,
                inputs_ready,
                computed,
                ended,
            );
            log_failure("report a request", status);
            match response {
                Ok(response) => {
                    let error = to_status(result);
                    let last = tritonserver_responsecompleteflag_enum_TRITONSERVER_RESPONSE_COMPLETE_FINAL;
                    log_failure("send a response", TRITONBACKEND_ResponseSend(response, last, error));
                    let _ = check(error);
                }
                Err(error) => error!("cannot create a response: {error}"),
            }
            let all = tritonserver_requestreleaseflag_enum_TRITONSERVER_REQUEST_RELEASE_ALL;
            log_failure("release a request", TRITONBACKEND_RequestRelease(raw, all));
        }
    }
}

impl Drop for Request {
    fn drop(&mut self) {
        if !self.raw.is_null() {
            self.conclude(
                Err(&Error::internal("rustops panicked while it held the request")),
                Timing::at(now()),
            );
        }
    }
}

/// Valid until its request is finished.
pub struct State {
    raw: *mut TRITONBACKEND_State,
    pub region: Region,
}

impl State {
    /// # Safety
    /// Its request is not finished yet.
    pub unsafe fn commit(self) -> Result<()> {
        // SAFETY: as the caller promises.
        unsafe { check(TRITONBACKEND_StateUpdate(self.raw)) }
    }
}

/// `request` gets the address to fill in, and the memory type and device, both ways.
fn allocate(
    len: usize,
    preferred: Place,
    request: impl FnOnce(&mut *mut c_void, &mut TRITONSERVER_MemoryType, &mut i64) -> Status,
) -> Result<Region> {
    // Triton's gRPC allocator throws when it gets no memory, and nothing catches that. Sending takes a second copy.
    host::ensure_free(len.saturating_mul(2))?;
    let (mut kind, mut device) =
        if let Place::Gpu(device) = preferred { (GPU, device as i64) } else { (HOST, 0) };
    let mut address = ptr::null_mut();
    // SAFETY: the status is new.
    unsafe { check(request(&mut address, &mut kind, &mut device))? };
    to_region(address, len, kind, device)
}

fn to_region(address: *mut c_void, len: usize, kind: TRITONSERVER_MemoryType, device: i64) -> Result<Region> {
    if address.is_null() && len > 0 {
        return Err(Error::unavailable(format!("Triton gave no memory for {len} bytes")));
    }
    let place = if kind == GPU { Place::Gpu(device as usize) } else { Place::Host };
    Ok(Region { address: address.cast(), len, place })
}

/// For a status fresh from a call whose failure cannot be passed on.
fn log_failure(action: &str, status: Status) {
    // SAFETY: the status is new.
    if let Err(error) = unsafe { check(status) } {
        error!("cannot {action}: {error}");
    }
}
