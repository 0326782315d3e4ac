//! How to build and run a session.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::sync::Arc;

use ort::AsPointer;
use ort::session::builder::{GraphOptimizationLevel, SessionBuilder};

use super::api::call;
use super::{Budget, Pinning, Runtime};
use crate::cpu::available_threads;
use crate::cpu::matmul::Precision;
use crate::cuda::{Stream, device_info};
use crate::graph::Target;
use crate::memory::Place;
use crate::{Error, Result};

/// Keys and values, as an execution provider spells them.
pub type ProviderOptions = BTreeMap<String, String>;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Optimization {
    Off,
    Basic,
    Extended,
    #[default]
    All,
}

#[derive(Clone)]
pub struct Gpu {
    /// ORT's kernels, ours and the caller's copies all run on it.
    pub stream: Arc<Stream>,
    pub cuda: ProviderOptions,
    /// With these, TensorRT takes what it can before CUDA does.
    pub tensorrt: Option<ProviderOptions>,
}

impl Gpu {
    pub(super) fn allows_tf32(&self) -> bool {
        !self.cuda.get("use_tf32").is_some_and(|flag| matches!(&**flag, "0" | "false" | "False"))
    }
}

/// Set to `tf32` or `f32`, it gives CPU sessions the graph that a GPU with or without TF32 gets, to check its answers.
const REHEARSAL: &str = "RUSTOPS_REHEARSE_GPU_PASSES";

#[derive(Clone, Default)]
pub struct SessionOptions {
    /// Names the session in the log.
    pub name: String,
    pub optimization: Optimization,
    /// Leaves out our passes for speed. Our ops still load.
    pub no_rewriting: bool,
    /// Of the products in our CPU kernels.
    pub precision: Precision,
    /// Runs independent nodes at the same time.
    pub parallel: bool,
    /// Threads for the session alone, instead of the shared pools.
    pub own_threads: bool,
    pub intra_threads: Option<usize>,
    pub inter_threads: Option<usize>,
    pub memory_arena: Option<bool>,
    /// Where it takes host memory from, instead of an arena of its own.
    pub budget: Option<&'static Budget>,
    /// Whether the budget is shrunk after each batch.
    pub shrinks_budget: bool,
    pub pinning: Pinning,
    pub memory_pattern: Option<bool>,
    pub session_entries: Vec<(String, String)>,
    pub run_entries: Vec<(String, String)>,
    pub op_libraries: Vec<PathBuf>,
    /// Where ORT writes a profile, as a prefix of the file's name.
    pub profile: Option<PathBuf>,
    pub gpu: Option<Gpu>,
    /// Whether runs on repeated shapes become CUDA graphs. It takes a capturable stream, and loading clears it
    /// for a model that cannot be captured.
    pub cuda_graphs: bool,
    pub openvino: bool,
}

impl SessionOptions {
    /// Where the session keeps its tensors.
    pub fn place(&self) -> Place {
        self.gpu.as_ref().map_or(Place::Host, |gpu| Place::Gpu(gpu.stream.device()))
    }

    pub fn target(&self) -> Target {
        match &self.gpu {
            None => Target::Cpu,
            Some(Gpu { tensorrt: None, .. }) => Target::Cuda,
            Some(_) => Target::TensorRt,
        }
    }

    /// The target that our passes serve, and whether its tensor cores take f32.
    pub(super) fn passes(&self) -> Result<(Target, bool)> {
        let Some(gpu) = &self.gpu else {
            return Ok(match std::env::var(REHEARSAL).as_deref() {
                Ok(form @ ("tf32" | "f32")) => (Target::Cuda, form == "tf32"),
                _ => (Target::Cpu, false),
            });
        };
        Ok((self.target(), gpu.allows_tf32() && device_info(gpu.stream.device())?.capability >= (8, 0)))
    }

    /// Names the budget's limit in an error that a lack of memory caused.
    pub(super) fn explain(&self, error: Error) -> Error {
        match self.budget {
            Some(budget) => budget.explain(error),
            None => error,
        }
    }

    /// Whether our passes for speed apply. OpenVINO has its own.
    pub fn rewrites(&self) -> bool {
        !self.no_rewriting && self.optimization != Optimization::Off && !self.openvino
    }

    /// For a session with threads of its own.
    pub fn intra_thread_count(&self) -> usize {
        self.intra_threads.unwrap_or_else(available_threads)
    }

    /// Everything but the providers and the ops.
    pub(super) fn builder(&self, runtime: &Runtime) -> Result<SessionBuilder> {
        let level = match self.optimization {
            Optimization::Off => GraphOptimizationLevel::Disable,
            Optimization::Basic => GraphOptimizationLevel::Level1,
            Optimization::Extended => GraphOptimizationLevel::Level2,
            Optimization::All => GraphOptimizationLevel::All,
        };
        let mut builder = SessionBuilder::new(&runtime.environment)?
            .with_log_id(&self.name)?
            .with_optimization_level(level)?
            .with_parallel_execution(self.parallel)?;
        if self.own_threads {
            builder = builder
                .with_independent_thread_pool()?
                .with_intra_threads(self.intra_thread_count())?
                .with_inter_threads(self.inter_threads.unwrap_or_else(available_threads))?
                .with_config_entry("session.force_spinning_stop", "1")?;
        }
        if let Some(enabled) = self.memory_pattern {
            builder = builder.with_memory_pattern(enabled)?;
        }
        if self.memory_arena == Some(false) {
            // SAFETY: the builder's options are live.
            unsafe { call!(DisableCpuMemArena(builder.ptr_mut()))? };
        }
        if self.budget.is_some() {
            builder = builder.with_env_allocators()?;
        }
        if let Some(prefix) = &self.profile {
            builder = builder.with_profiling(prefix)?;
        }
        for (key, value) in &self.session_entries {
            builder = builder.with_config_entry(key, value)?;
        }
        Ok(builder)
    }
}
