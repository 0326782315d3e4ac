//! A kernel's view of the GPU, for one run of one node.

use std::cell::RefCell;
use std::ffi::c_void;
use std::ptr;
use std::sync::Arc;

use bytemuck::Pod;
use cudarc::driver::sys;

use super::device::Device;
use super::driver::call;
use super::faults::{Faults, Message};
use super::graph::pageable_copy;
use super::modules::Kernel;
use super::route::{Visit, Waypoint};
use super::stream::{StreamState, queue_copy};
use super::workspace::Workspace;
use super::{Buffer, Fault, Floats, Gemm, Pointer, View};
use crate::tensor::{DType, element_count};
use crate::{Error, Result, ensure};

/// Threads in a block, unless a kernel says otherwise. `BLOCK` in kernels/common.cuh.
pub const BLOCK: usize = 256;

/// Grids have one axis, because the other two stop at 65,535 blocks.
#[derive(Clone, Copy, Debug)]
pub struct Grid {
    pub blocks: usize,
    pub threads: usize,
}

impl Grid {
    pub fn blocks(blocks: usize) -> Self {
        Self { blocks, threads: BLOCK }
    }

    /// At least `count` threads.
    pub fn over(count: usize) -> Self {
        Self::blocks(count.div_ceil(BLOCK))
    }
}

pub struct Gpu<'a> {
    /// Whether f32 matrix products may round their factors to TF32.
    pub allows_tf32: bool,
    /// Names the node in a fault that is reported after the node has returned.
    label: &'a str,
    pub(super) device: &'static Device,
    pub(super) stream: sys::CUstream,
    /// Present if the stream is a [`Stream`](super::Stream), whose owner collects the faults.
    pub(super) ours: Option<Arc<StreamState>>,
    faults: RefCell<Faults>,
    visit: RefCell<Option<Visit>>,
    workspace: RefCell<Option<Workspace>>,
}

impl<'a> Gpu<'a> {
    /// # Safety
    /// `stream` is a `cudaStream_t` that outlives the result.
    pub unsafe fn new(stream: *mut c_void, label: &'a str) -> Result<Self> {
        let stream = stream.cast();
        let ours = StreamState::find(stream);
        let device = match &ours {
            Some(state) => state.device.make_current().map(|()| state.device)?,
            // SAFETY: as the caller promises.
            None => unsafe { Device::of_stream(stream) }?,
        };
        let (faults, visit, workspace) = Default::default();
        Ok(Self { allows_tf32: false, label, device, stream, ours, faults, visit, workspace })
    }

    /// The size of the L2 cache.
    pub fn cache_bytes(&self) -> usize {
        self.device.cache_bytes
    }

    /// Working memory for the work that this run queues. It is aligned to 256 bytes, with arbitrary contents.
    pub fn workspace<T: Copy>(&self, shape: &[usize]) -> Result<Pointer<T>> {
        Ok(Pointer::new(self.allocate(shape, size_of::<T>())?))
    }

    pub fn float_workspace(&self, dtype: DType, shape: &[usize]) -> Result<Floats> {
        Floats::new(dtype, self.allocate(shape, dtype.size())?)
    }

    /// Memory that outlives the run, for a weight that [`Op::prepare`](crate::ops::Op::prepare) lays out.
    pub fn buffer(&self, bytes: usize) -> Result<Buffer> {
        Buffer::on(self.device, bytes)
    }

    fn allocate(&self, shape: &[usize], element_size: usize) -> Result<*mut u8> {
        let bytes = element_count(shape)?.saturating_mul(element_size).max(1);
        let mut workspace = self.workspace.borrow_mut();
        // SAFETY: the stream outlives `self`.
        let start = || unsafe { Workspace::new(self.device, self.stream, self.ours.as_ref()) };
        let address = workspace.get_or_insert_with(start).allocate(bytes);
        address.map_err(|error| error.within(format!("workspace of shape {shape:?}")))
    }

    /// Queues a kernel, unless the grid is empty.
    ///
    /// # Safety
    /// `P` is the `#[repr(C)]` twin of the kernel's struct. Given these values, the kernel stays inside the
    /// call's tensors and workspace, and writes no input.
    pub unsafe fn launch<P>(&self, kernel: impl Into<Kernel>, grid: Grid, parameters: &P) -> Result<()> {
        let kernel = kernel.into();
        if grid.blocks == 0 {
            return Ok(());
        }
        let size = size_of::<P>();
        let mut extra: [*const c_void; 5] = [
            ptr::without_provenance(sys::CU_LAUNCH_PARAM_BUFFER_POINTER_AS_INT as usize),
            ptr::from_ref(parameters).cast(),
            ptr::without_provenance(sys::CU_LAUNCH_PARAM_BUFFER_SIZE_AS_INT as usize),
            ptr::from_ref(&size).cast(),
            ptr::null(),
        ];
        let (stream, extra) = (self.stream, extra.as_mut_ptr().cast());
        // The driver refuses a count that saturated.
        let [blocks, threads] = [grid.blocks, grid.threads].map(|count| count.try_into().unwrap_or(u32::MAX));
        // SAFETY: as the caller promises. The driver copies the parameters before it returns.
        let launched = self.device.modules.function(kernel).and_then(|function| unsafe {
            call!(cuLaunchKernel(function, blocks, 1, 1, threads, 1, 1, 0, stream, ptr::null_mut(), extra))
        });
        launched.map_err(|error| error.within(format!("kernel {}", kernel.name)))
    }

    /// # Safety
    /// Each matrix lies inside the call's tensors and workspace.
    pub unsafe fn gemm(&self, gemm: &Gemm) -> Result<()> {
        let blas = self.ours.as_ref().map_or(&self.device.blas, |state| &state.blas);
        // SAFETY: as the caller promises.
        unsafe { blas.multiply(self.stream, gemm, self.allows_tf32) }
    }

    /// Sets every byte of `count` elements: 0 gives zeros, and 0xff gives integers of -1.
    ///
    /// # Safety
    /// They lie inside an output or workspace.
    pub unsafe fn fill(&self, to: impl View, count: usize, byte: u8) -> Result<()> {
        if count == 0 {
            return Ok(());
        }
        // SAFETY: as the caller promises.
        unsafe { call!(cuMemsetD8Async(to.address() as u64, byte, count * to.element_size(), self.stream)) }
    }

    /// # Safety
    /// Both hold `count` elements of one type, and do not overlap.
    pub unsafe fn copy<V: View>(&self, to: V, from: V, count: usize) -> Result<()> {
        // SAFETY: as the caller promises.
        unsafe { queue_copy(self.stream, to.address(), from.address(), count * to.element_size()) }
    }

    /// Puts a small table into workspace. A captured graph gives it these values at every launch.
    pub fn upload<T: Pod>(&self, values: &[T]) -> Result<Pointer<T>> {
        let table = self.workspace(&[values.len()])?;
        // SAFETY: the sizes match.
        unsafe { self.write(table, values) }.map(|()| table)
    }

    /// As [`upload`](Self::upload), to memory that the caller chooses.
    ///
    /// # Safety
    /// The values fit there, inside an output or workspace.
    pub unsafe fn write<T: Pod>(&self, to: Pointer<T>, values: &[T]) -> Result<()> {
        // `values` may be pinned, and would then be read only later.
        let bytes = pageable_copy(bytemuck::cast_slice(values))?;
        let mut recording = self.ours.as_ref().map(|state| state.recording.lock());
        let from = match recording.as_deref_mut() {
            Some(Some(recording)) => recording.constant(self.device, bytes)?,
            _ => bytes.as_ptr(),
        };
        // SAFETY: as the caller promises, and the driver has read pageable memory by the time it returns.
        unsafe { self.copy(to, Pointer::new(from), values.len()) }
    }

    /// Waits for the stream, and reads one value. Only an output whose size depends on the data is worth that.
    ///
    /// # Safety
    /// `from` is in workspace or a tensor.
    pub unsafe fn read<T: Pod>(&self, from: Pointer<T>) -> Result<T> {
        let is_captured = self.ours.as_ref().is_some_and(|state| state.recording.lock().is_some());
        ensure!(!is_captured, "it waits for a value from the GPU");
        let mut value = T::zeroed();
        // SAFETY: the copy ends before `value` is used.
        unsafe { self.copy(Pointer::new((&raw mut value).cast()), from, 1) }?;
        self.wait().map(|()| value)
    }

    /// Lets a kernel fail the request. `message` is given the value that the kernel raised.
    pub fn fault(&self, message: impl Fn(i64) -> String + Send + 'static) -> Result<Fault> {
        if let Some(visit) = &*self.visit.borrow() {
            return visit.add(self.labelled(message));
        }
        let Some(state) = &self.ours else { return self.faults.borrow_mut().add(Box::new(message)) };
        match &mut *state.recording.lock() {
            Some(recording) => recording.faults.add(self.labelled(message)),
            None => state.faults.lock().add(self.labelled(message)),
        }
    }

    fn labelled(&self, message: impl Fn(i64) -> String + Send + 'static) -> Message {
        let label = self.label.to_owned();
        Box::new(move |value| Error::invalid(message(value)).within(&label).message)
    }

    /// Lets a later node of the session wait for this one's faults, if the stream is another program's.
    pub fn pass(&mut self, waypoint: &Waypoint) -> Result<()> {
        if self.ours.is_none() {
            self.visit = waypoint.visit(self.stream, || self.wait())?.into();
        }
        Ok(())
    }

    /// Ends the run. On another program's stream no owner collects faults, so this may wait for them.
    pub fn finish(&self) -> Result<()> {
        self.end(false)
    }

    /// The same for a node that has failed, and so ends its session's run.
    pub fn abandon(&self) -> Result<()> {
        self.end(true)
    }

    fn end(&self, has_failed: bool) -> Result<()> {
        if let Some(visit) = self.visit.take() {
            return visit.end(has_failed, || self.wait());
        }
        let mut faults = self.faults.borrow_mut();
        if faults.is_empty() { Ok(()) } else { self.wait().and(faults.take()) }
    }

    /// Waits for the stream.
    pub fn wait(&self) -> Result<()> {
        // SAFETY: the stream is live.
        unsafe { call!(cuStreamSynchronize(self.stream)) }
    }
}

impl Drop for Gpu<'_> {
    fn drop(&mut self) {
        // After a panic, a kernel may still be about to write a report that is about to be reused.
        let _ = self.abandon();
    }
}
