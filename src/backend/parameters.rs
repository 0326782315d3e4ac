//! A model's `parameters` and `optimization`, as session options.

use std::time::Duration;

use super::config::Config;
use crate::cpu::matmul::Precision;
use crate::runtime::{Optimization, ProviderOptions, SHRINKAGE, SessionOptions};
use crate::settings::Settings;
use crate::workarounds::ort::CONV_SEARCH;
use crate::{Result, ensure};

const DEVICE_INITIALIZERS: &str = "session.use_device_allocator_for_initializers";

pub struct Parameters {
    /// For a CPU instance.
    pub session: SessionOptions,
    /// CUDA options in the stock backend's older spelling.
    pub cuda: ProviderOptions,
    /// Whether auto-complete may turn batching on.
    pub batching: bool,
    /// Whether rows share a run. Unset: they do where that is shown to be safe.
    pub stacking: Option<bool>,
    /// For one run.
    pub time_limit: Option<Duration>,
}

impl Parameters {
    /// `shares_threads` and `precision` are the server's flags.
    pub fn parse(
        config: &Config,
        settings: &mut Settings,
        shares_threads: Option<bool>,
        precision: Precision,
    ) -> Result<Self> {
        let mut session = SessionOptions {
            name: config.name.clone(),
            optimization: match config.optimization.graph.level {
                -1 => Optimization::Basic,
                1 => Optimization::Extended,
                2 => Optimization::Off,
                _ => Optimization::All,
            },
            no_rewriting: settings.flag("rewriting")? == Some(false),
            precision: settings.precision()?.unwrap_or(precision),
            parallel: settings.numbered("execution_mode", &[false, true])?.unwrap_or(false),
            intra_threads: settings.threads("intra_op_thread_count")?,
            inter_threads: settings.threads("inter_op_thread_count")?,
            memory_arena: settings.flag("enable_mem_arena")?,
            memory_pattern: settings.flag("enable_mem_pattern")?,
            profile: settings.text("profile_file_prefix").map(Into::into),
            openvino: super::accelerators::wants_openvino(config)?,
            ..SessionOptions::default()
        };
        let asks_for_threads = session.parallel || session.intra_threads.is_some();
        session.own_threads = shares_threads.map_or(asks_for_threads, |shares| !shares);
        let arenas = settings.parsed(SHRINKAGE, "a list such as cpu:0;gpu:0", arena_list)?;
        session.shrinks_budget = arenas.as_ref().is_some_and(|arenas| arenas.contains("cpu"));
        session.run_entries.extend(arenas.map(|arenas| (SHRINKAGE.to_owned(), arenas)));
        if let Some(bit) = settings.bit(DEVICE_INITIALIZERS)? {
            session.session_entries.push((DEVICE_INITIALIZERS.to_owned(), bit));
        }

        let batching = settings.flag("batching")?.unwrap_or(true);
        ensure!(
            batching || !config.is_batched(),
            "parameter 'batching' is off, but max_batch_size is positive"
        );
        let stacking = settings.flag("stacking")?;
        let seconds = settings.number::<u32>("time_limit_seconds")?.unwrap_or(default_time_limit(config));
        let time_limit = (seconds > 0).then(|| Duration::from_secs(seconds.into()));
        let cuda = cuda_options(settings)?;
        Ok(Self { session, cuda, batching, stacking, time_limit })
    }
}

/// In seconds, or 0 for none.
fn default_time_limit(config: &Config) -> u32 {
    let accelerators = &config.optimization.execution_accelerators.gpu_execution_accelerator;
    match config.sequence_batching {
        // Later steps may rely on this one.
        Some(_) => 0,
        // It builds its engines during a run.
        None if accelerators.iter().any(|accelerator| accelerator.name == "tensorrt") => 3600,
        None => 600,
    }
}

/// ORT would reject a wrong list only at each run.
fn arena_list(text: &str) -> Option<String> {
    let is_arena = |arena: &str| {
        let (device, id) = arena.split_once(':').unwrap_or((arena, "0"));
        matches!(device, "cpu" | "gpu") && id.parse::<u16>().is_ok()
    };
    (text.is_empty() || text.split(';').all(is_arena)).then(|| text.to_owned())
}

fn cuda_options(settings: &mut Settings) -> Result<ProviderOptions> {
    let mut options = ProviderOptions::new();
    for (key, choices) in [
        (CONV_SEARCH, &["EXHAUSTIVE", "HEURISTIC", "DEFAULT"][..]),
        ("arena_extend_strategy", &["kNextPowerOfTwo", "kSameAsRequested"]),
    ] {
        options.extend(settings.numbered(key, choices)?.map(|choice| (key.to_owned(), choice.to_owned())));
    }
    let (limit, copies) = ("gpu_mem_limit", "do_copy_in_default_stream");
    options.extend(settings.number::<usize>(limit)?.map(|bytes| (limit.to_owned(), bytes.to_string())));
    options.extend(settings.bit(copies)?.map(|bit| (copies.to_owned(), bit)));
    Ok(options)
}
