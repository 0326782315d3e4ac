//! One of ORT's arenas, on its own.

use std::ptr::NonNull;
use std::sync::Arc;

use ort::{AsPointer, sys};
use parking_lot::Mutex;

use super::api::{Owned, call, get, host_memory};
use super::{Destination, Runner, Runtime, Session, SessionOptions};
use crate::Result;
use crate::graph::onnx::{Model, Node, Opset, ValueInfo};
use crate::graph::{Extent, OnnxFile};
use crate::memory::{Place, Region};
use crate::tensor::DType;

/// The run option that gives idle parts of arenas back to the system.
pub const SHRINKAGE: &str = "memory.enable_memory_arena_shrinkage";

/// An arena never gives its first part back. One this large is not on the C heap, where parts that come and go would
/// leave pages behind in every thread's share.
const FIRST_PART: usize = 32 << 20;

/// ORT makes an arena only for a session, and shrinks it only after a run. This one's graph does nothing.
pub(super) struct Arena {
    allocator: Owned<sys::OrtAllocator>,
    idle: Mutex<Runner>,
}

impl Arena {
    pub fn new(runtime: &Runtime) -> Result<Self> {
        let options = SessionOptions {
            own_threads: true,
            intra_threads: Some(1),
            run_entries: vec![(SHRINKAGE.to_owned(), "cpu:0".to_owned())],
            ..SessionOptions::default()
        };
        let (session, memory) = (Session::load(runtime, idle_model(), options)?, host_memory()?);
        // SAFETY: the session is live, and the wrapper that ORT returns is ours.
        let allocator = unsafe {
            Owned::new(
                get!(CreateAllocator(session.inner.ptr(), memory.get()))?,
                ort::api().ReleaseAllocator,
            )?
        };
        let arena = Self { allocator, idle: Mutex::new(Runner::new(Arc::new(session))?) };
        // SAFETY: the memory is new.
        arena.allocate(FIRST_PART).inspect(|&memory| unsafe { arena.free(memory) });
        Ok(arena)
    }

    pub fn allocate(&self, bytes: usize) -> Option<NonNull<u8>> {
        // SAFETY: the arena is live, and made for concurrent use.
        NonNull::new(unsafe { get!(AllocatorAlloc(self.allocator.get(), bytes)) }.ok()?.cast())
    }

    /// # Safety
    /// `memory` came from [`allocate`](Self::allocate), and is not used again.
    pub unsafe fn free(&self, memory: NonNull<u8>) {
        // SAFETY: as the caller promises.
        let _ = unsafe { call!(AllocatorFree(self.allocator.get(), memory.as_ptr().cast())) };
    }

    /// Gives every part that is not in use back to the system.
    pub fn shrink(&self) -> Result<()> {
        let mut runner = self.idle.lock();
        // SAFETY: the tensor is empty.
        let input = unsafe { runner.borrow(DType::U8, vec![0], Region::of(&[]))? };
        runner.run(&[(c"x", input)], &[(c"y", Destination::Anywhere(Place::Host))]).map(drop)
    }
}

fn idle_model() -> OnnxFile {
    let opset = Opset { version: Some(13), ..Opset::default() };
    let mut model = Model { ir_version: Some(8), opset_import: vec![opset], ..Model::default() };
    let graph = model.graph.mut_or_insert_default();
    let empty = |name| vec![ValueInfo::of(name, DType::U8, Some(&[Extent::Unknown]))];
    graph.set_name("idle".to_owned());
    (graph.input, graph.output) = (empty("x"), empty("y"));
    // A node that is rewritten makes the session load from memory.
    graph.node.push(Node::of("mmdeploy", "Mark", &["x"], &["y"]));
    OnnxFile { path: "idle.onnx".into(), model }
}
