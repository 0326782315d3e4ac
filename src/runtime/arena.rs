//! The one arena that CPU sessions share, so that together they stay under one limit.

use std::sync::Arc;

use ort::AsPointer;
use parking_lot::Mutex;

use super::api::{Owned, call, get, host_memory};
use super::{Destination, Runner, Runtime, Session, SessionOptions};
use crate::error::Kind;
use crate::graph::onnx::{Model, Node, Opset, ValueInfo};
use crate::graph::{Extent, OnnxFile};
use crate::memory::room::Mebibytes;
use crate::memory::{Place, Region};
use crate::tensor::DType;
use crate::{Error, Result};

/// The run option that gives idle parts of arenas back to the system.
pub const SHRINKAGE: &str = "memory.enable_memory_arena_shrinkage";

pub struct Arena {
    limit: usize,
    /// ORT shrinks an arena only at the end of a run. This runs a graph that does nothing.
    shrinker: Mutex<Runner>,
}

impl Arena {
    /// An environment has one arena, so the first call sets the limit for good.
    pub fn of(runtime: &Runtime, limit: usize) -> Result<&'static Self> {
        static ARENA: Mutex<Option<&'static Arena>> = Mutex::new(None);
        let mut arena = ARENA.lock();
        if let Some(arena) = *arena {
            return Ok(arena);
        }
        register(runtime, limit)?;
        let options = SessionOptions {
            own_threads: true,
            intra_threads: Some(1),
            shares_arena: true,
            run_entries: vec![(SHRINKAGE.to_owned(), "cpu:0".to_owned())],
            ..SessionOptions::default()
        };
        let shrinker = Runner::new(Arc::new(Session::load(runtime, idle_model(), options)?))?;
        Ok(arena.insert(Box::leak(Box::new(Self { limit, shrinker: Mutex::new(shrinker) }))))
    }

    /// Gives every part that holds no tensor back to the system.
    pub fn shrink(&self) -> Result<()> {
        let mut runner = self.shrinker.lock();
        // SAFETY: the tensor is empty.
        let input = unsafe { runner.borrow(DType::U8, vec![0], Region::of(&[]))? };
        runner.run(&[(c"x", input)], &[(c"y", Destination::Anywhere(Place::Host))]).map(drop)
    }

    /// Does `work`, which draws on the arena. If that runs out, the error names the limit.
    pub fn within_limit<T>(&self, mut work: impl FnMut() -> Result<T>) -> Result<T> {
        // Parts that earlier runs left may each be too small, and together use up the limit.
        let mut may_retry = true;
        loop {
            let error = match work() {
                Err(error) if is_shortage(&error) => error,
                other => return other,
            };
            self.shrink()?;
            let wanted = wanted_bytes(&error);
            let can_fit = wanted.is_none_or(|bytes| bytes <= self.limit);
            if !(can_fit && std::mem::take(&mut may_retry)) {
                let cause = wanted.map_or(error.message, |bytes| {
                    format!("out of memory for a tensor of {}", Mebibytes(bytes))
                });
                let limit = Mebibytes(self.limit);
                let message = format!("{cause}. CPU models share a limit of {limit}: see memory-limit-mib");
                return Err(Error::new(if can_fit { Kind::Unavailable } else { Kind::Invalid }, message));
            }
        }
    }
}

fn is_shortage(error: &Error) -> bool {
    wanted_bytes(error).is_some() || error.message.contains("out of memory")
}

/// ORT gives a lack of memory no code of its own. These are its words for the arena's limit, and the system's.
fn wanted_bytes(error: &Error) -> Option<usize> {
    let phrases = ["is smaller than requested bytes of ", "memory for requested buffer of size "];
    let (_, rest) = phrases.into_iter().find_map(|phrase| error.message.split_once(phrase))?;
    rest.split(|c: char| !c.is_ascii_digit()).next()?.parse().ok()
}

fn register(runtime: &Runtime, limit: usize) -> Result<()> {
    let memory = host_memory()?;
    // SAFETY: ORT copies the settings, and the environment lives for ever.
    let registered = unsafe {
        let settings = get!(CreateArenaCfgV2(&c"max_mem".as_ptr(), &limit, 1))?;
        let settings = Owned::new(settings, ort::api().ReleaseArenaCfg)?;
        call!(CreateAndRegisterAllocator(runtime.environment.ptr().cast_mut(), memory.get(), settings.get()))
    };
    match registered {
        // Another copy of rustops has the same ORT, and its arena serves both.
        Err(error) if error.message.contains("already been registered") => Ok(()),
        other => other,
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
