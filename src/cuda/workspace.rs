//! The device memory that one run of one node works in.

use std::sync::Arc;

use cudarc::driver::sys;

use super::device::Device;
use super::driver::{call, get};
use super::stream::{ALIGNMENT, Buffer, StreamState};
use crate::{Error, Result};

/// Workspace up to this size stays between requests, so that a steady load allocates nothing.
pub(super) const KEPT_WORKSPACE: usize = 512 << 20;

/// Every node on a stream can use the same block, since their work runs in turn. Dropping this gives it back.
pub(super) struct Workspace {
    device: &'static Device,
    stream: sys::CUstream,
    /// Present if the stream keeps a block.
    keeper: Option<Arc<StreamState>>,
    block: Option<Arc<Buffer>>,
    /// How long a block would have to be, to hold all that it may be asked to.
    demand: usize,
    pooled: Vec<sys::CUdeviceptr>,
    allocated: Vec<Buffer>,
}

impl Workspace {
    /// # Safety
    /// `stream` is on `device`, and outlives the result.
    pub unsafe fn new(
        device: &'static Device,
        stream: sys::CUstream,
        ours: Option<&Arc<StreamState>>,
    ) -> Self {
        let keeper = ours.filter(|state| state.keeps_workspace).cloned();
        let block = keeper.as_ref().and_then(|state| state.workspace.lock().take());
        Self { device, stream, keeper, block, demand: 0, pooled: Vec::new(), allocated: Vec::new() }
    }

    pub fn allocate(&mut self, bytes: usize) -> Result<*mut u8> {
        let start = self.demand.next_multiple_of(ALIGNMENT);
        let will_fit = self.keeper.is_some() && start.saturating_add(bytes) <= KEPT_WORKSPACE;
        if will_fit {
            self.demand = start + bytes;
            if let Some(block) = self.block.as_ref().filter(|block| self.demand <= block.len()) {
                return Ok(block.address().wrapping_add(start));
            }
        }
        if self.is_captured() {
            let most = KEPT_WORKSPACE >> 20;
            return Err(Error::unavailable(format!(
                "a graph has only the kept workspace, {most} MiB at most"
            )));
        }
        // The pool would go on holding memory that the next block is about to replace.
        let Some(pool) = self.device.pool.as_ref().filter(|_| !will_fit) else {
            return Ok(self.allocated.push_mut(Buffer::on(self.device, bytes)?).address());
        };
        // SAFETY: the stream is live, and on the pool's device.
        let address = unsafe { get!(cuMemAllocFromPoolAsync(bytes, pool.0, self.stream)) }?;
        self.pooled.push(address);
        Ok(address as *mut u8)
    }

    fn is_captured(&self) -> bool {
        self.keeper.as_ref().is_some_and(|state| state.recording.lock().is_some())
    }
}

impl Drop for Workspace {
    fn drop(&mut self) {
        for &address in &self.pooled {
            // SAFETY: the memory goes back only after the work that is already queued.
            let _ = unsafe { call!(cuMemFreeAsync(address, self.stream)) };
        }
        self.allocated.clear();
        let Some(keeper) = &self.keeper else { return };
        if let Some(recording) = &mut *keeper.recording.lock() {
            self.block.iter().for_each(|block| recording.keep(block));
        } else if self.demand > self.block.as_ref().map_or(0, |block| block.len()) {
            // The old block goes first. The spare quarter keeps sizes that creep up from waiting each time.
            self.block = None;
            let bytes = KEPT_WORKSPACE.min(self.demand + self.demand / 4);
            self.block = Buffer::on(self.device, bytes).ok().map(Arc::new);
        }
        *keeper.workspace.lock() = self.block.take();
    }
}
