//! CUDA graphs: a stream's work, captured once and then launched in one call.

use std::ptr;
use std::sync::Arc;

use cudarc::driver::sys::{self, CUgraphNodeType as NodeType, CUmemorytype as MemoryType};
use parking_lot::{Mutex, RwLock};
use tracing::debug;

use super::device::Device;
use super::driver::{Handle, Memory, call, get, memory_at};
use super::faults::Faults;
use super::stream::{ALIGNMENT, Buffer, Stream};
use crate::error::guard;
use crate::memory::host;
use crate::{Error, Result};

/// Written by a capture, and read by whatever would spoil one.
static CAPTURING: RwLock<()> = RwLock::new(());

/// Keeps captures from starting while the result lives. A wait for a whole device fails during one.
pub fn hold_off_captures() -> impl Sized {
    CAPTURING.read()
}

/// What the work that is being captured needs at each launch.
#[derive(Default)]
pub(super) struct Recording {
    pub faults: Faults,
    /// Workspace, and the pages of the constants.
    memory: Vec<Arc<Buffer>>,
    /// Where the last page's unused part starts, and its length.
    unused: (usize, usize),
    /// Each constant's address and contents. They are copied once the stream runs again.
    constants: Vec<(usize, Vec<u8>)>,
}

impl Recording {
    pub fn keep(&mut self, buffer: &Arc<Buffer>) {
        if !self.memory.iter().any(|kept| Arc::ptr_eq(kept, buffer)) {
            self.memory.push(buffer.clone());
        }
    }

    /// Device memory that holds `bytes` at every launch.
    pub fn constant(&mut self, device: &'static Device, bytes: Vec<u8>) -> Result<*const u8> {
        const PAGE: usize = 64 << 10;
        let len = bytes.len().next_multiple_of(ALIGNMENT);
        if len > self.unused.1 {
            let page = self.memory.push_mut(Buffer::on(device, len.max(PAGE))?.into());
            self.unused = (page.address() as usize, page.len());
        }
        let (address, left) = self.unused;
        self.unused = (address + len, left - len);
        self.constants.push((address, bytes));
        Ok(address as *const u8)
    }
}

pub struct Graph {
    launchable: Handle<sys::CUgraphExec_st>,
    faults: Arc<Mutex<Faults>>,
    _memory: Vec<Arc<Buffer>>,
    stream: Arc<Stream>,
}

impl Graph {
    /// Records what `work` queues on a [capturable](Stream::capturable) stream, and runs none of it. Its
    /// nodes must have run on the stream before, at the same sizes. `None` means that this is a bad moment.
    ///
    /// # Safety
    /// Pinned memory that `work` copies to the device still holds those bytes when it returns.
    pub unsafe fn capture<T>(
        stream: &Arc<Stream>,
        work: impl FnOnce() -> Result<T>,
    ) -> Result<Option<(Self, T)>> {
        assert!(stream.is_capturable());
        let Some(turn) = CAPTURING.try_write() else { return Ok(None) };
        stream.make_current()?;
        let (raw, mut captured) = (stream.raw().cast(), Captured(ptr::null_mut()));
        // Any stricter mode would forbid this thread, or all of them, to allocate.
        // SAFETY: the stream is live.
        unsafe {
            call!(cuStreamBeginCapture_v2(raw, sys::CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_RELAXED))?
        };
        *stream.state.recording.lock() = Some(Recording::default());
        let result = guard(work);
        let mut recording = stream.state.recording.lock().take().unwrap_or_default();
        // SAFETY: as above.
        let ended = unsafe { call!(cuStreamEndCapture(raw, &mut captured.0)) };
        drop(turn);
        if ended.is_err() {
            // The run's own error only names the call that a capture forbids.
            debug!("a capture failed: {:?}", result.err().or(ended.err()));
            return Err(Error::invalid("something waits for the GPU, as a node on the CPU must"));
        }
        let result = result?;
        // SAFETY: as the caller promises, and the driver has read pageable memory by the time a copy returns.
        let launchable = unsafe {
            captured.detach_from_host(stream.state.device, &mut recording)?;
            for (address, bytes) in &recording.constants {
                stream.copy(*address as *mut u8, bytes.as_ptr(), bytes.len())?;
            }
            Handle(get!(cuGraphInstantiateWithFlags(captured.0, 0))?)
        };
        let faults = Arc::new(Mutex::new(recording.faults));
        Ok(Some((Self { launchable, faults, _memory: recording.memory, stream: stream.clone() }, result)))
    }

    /// Queues the work again. The stream's next wait reports its faults.
    ///
    /// # Safety
    /// The memory that it was given, other than workspace, is still there for it to use.
    pub unsafe fn launch(&self) -> Result<()> {
        self.stream.make_current()?;
        self.stream.state.launched.lock().push(self.faults.clone());
        // SAFETY: as the caller promises.
        unsafe { call!(cuGraphLaunch(self.launchable.0, self.stream.raw().cast())) }
    }
}

impl Drop for Graph {
    fn drop(&mut self) {
        // SAFETY: the graph is ours, and the driver lets a launch of it finish.
        let _ =
            self.stream.make_current().and_then(|()| unsafe { call!(cuGraphExecDestroy(self.launchable.0)) });
    }
}

/// A graph that can still be edited. Null if its capture failed.
struct Captured(sys::CUgraph);

impl Captured {
    /// A launch repeats nothing that the host did, so the graph must neither read its memory nor write it.
    ///
    /// # Safety
    /// As for [`Graph::capture`].
    unsafe fn detach_from_host(&self, device: &'static Device, recording: &mut Recording) -> Result<()> {
        const SELF_CONTAINED: [NodeType; 5] = [
            NodeType::CU_GRAPH_NODE_TYPE_KERNEL,
            NodeType::CU_GRAPH_NODE_TYPE_MEMSET,
            NodeType::CU_GRAPH_NODE_TYPE_EMPTY,
            // cuBLAS may take its workspace with these.
            NodeType::CU_GRAPH_NODE_TYPE_MEM_ALLOC,
            NodeType::CU_GRAPH_NODE_TYPE_MEM_FREE,
        ];
        // SAFETY: the list is as long as stated. A type is read as a number, since drivers keep adding some.
        unsafe {
            let mut count = 0;
            call!(cuGraphGetNodes(self.0, ptr::null_mut(), &mut count))?;
            // Then ORT moves inputs and outputs outside the stream, where a capture cannot see it.
            if count == 0 {
                return Err(Error::invalid("nothing runs on the GPU"));
            }
            let mut nodes = vec![ptr::null_mut(); count];
            call!(cuGraphGetNodes(self.0, nodes.as_mut_ptr(), &mut count))?;
            for node in nodes {
                let mut kind = 0u32;
                call!(cuGraphNodeGetType(node, (&raw mut kind).cast()))?;
                if kind == NodeType::CU_GRAPH_NODE_TYPE_MEMCPY as u32 {
                    detach_copy(node, device, recording)?;
                } else if !SELF_CONTAINED.iter().any(|&own| own as u32 == kind) {
                    return Err(Error::invalid(format!(
                        "a node queues work of CUDA's graph node type {kind}"
                    )));
                }
            }
        }
        Ok(())
    }
}

impl Drop for Captured {
    fn drop(&mut self) {
        if !self.0.is_null() {
            // SAFETY: the graph is ours.
            let _ = unsafe { call!(cuGraphDestroy(self.0)) };
        }
    }
}

/// A captured copy keeps only an address. One from pinned memory is given a constant to read instead.
///
/// # Safety
/// As for [`Graph::capture`], and the node is a copy.
unsafe fn detach_copy(
    node: sys::CUgraphNode,
    device: &'static Device,
    recording: &mut Recording,
) -> Result<()> {
    let mut copy = std::mem::MaybeUninit::<sys::CUDA_MEMCPY3D>::zeroed();
    // SAFETY: the driver fills in both memory types, and zero is valid for the other fields.
    let mut copy = unsafe {
        call!(cuGraphMemcpyNodeGetParams(node, copy.as_mut_ptr()))?;
        copy.assume_init()
    };
    let start = |kind, on_host: *const u8, on_device: u64| match kind {
        MemoryType::CU_MEMORYTYPE_HOST => on_host,
        _ => on_device as *const u8,
    };
    if memory_at(start(copy.dstMemoryType, copy.dstHost.cast(), copy.dstDevice))? != Memory::Device {
        return Err(Error::invalid("the host reads values from the GPU during a run"));
    }
    let from = start(copy.srcMemoryType, copy.srcHost.cast(), copy.srcDevice).wrapping_add(copy.srcXInBytes);
    match memory_at(from)? {
        Memory::Device => Ok(()),
        Memory::Pinned if copy.Height <= 1 && copy.Depth <= 1 && copy.srcY == 0 && copy.srcZ == 0 => {
            // SAFETY: as the caller promises.
            let bytes = pageable_copy(unsafe { std::slice::from_raw_parts(from, copy.WidthInBytes) })?;
            copy.srcDevice = recording.constant(device, bytes)? as u64;
            (copy.srcMemoryType, copy.srcHost, copy.srcXInBytes) =
                (MemoryType::CU_MEMORYTYPE_DEVICE, ptr::null(), 0);
            // SAFETY: the constant is as long as the copy.
            unsafe { call!(cuGraphMemcpyNodeSetParams(node, &copy)) }
        }
        // Its owner was free to reuse it as soon as the copy had been queued.
        _ => Err(Error::invalid("a node copies from host memory that it does not keep")),
    }
}

pub(super) fn pageable_copy(bytes: &[u8]) -> Result<Vec<u8>> {
    let mut copy = host::with_capacity(bytes.len())?;
    copy.extend_from_slice(bytes);
    Ok(copy)
}
