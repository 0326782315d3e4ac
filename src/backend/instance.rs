//! One instance: its way into a session, and what it remembers from batch to batch.

use std::ffi::CString;
use std::sync::Arc;
use std::time::Duration;

use tracing::info;

use super::contract::Contract;
use super::model::ModelState;
use super::scatter::ShapeMemo;
use super::watch::Watcher;
use super::{stacking, warm_up};
use crate::Result;
use crate::cuda::{Stream, device_info};
use crate::memory::Place;
use crate::runtime::Runner;
use crate::triton::Instance;
use crate::workarounds::triton::{ModelKeeper, WarmUpRequests};

pub struct InstanceState {
    pub contract: Contract,
    /// Whether rows share a run.
    pub stacks: bool,
    /// The stacked runs since the last good one that failed although no request in them was bad.
    pub futile_runs: u32,
    pub runner: Runner,
    pub watcher: Arc<Watcher>,
    pub time_limit: Option<Duration>,
    pub shapes: ShapeMemo,
    pub host_policy: CString,
    /// Where we ask Triton to put outputs.
    pub output_place: Place,
    pub keeper: Arc<ModelKeeper>,
    pub warm_up_requests: WarmUpRequests,
}

impl InstanceState {
    pub fn new(instance: Instance, model: &ModelState) -> Result<Self> {
        let optimization = &model.config.optimization;
        let new_stream = if optimization.cuda.graphs { Stream::capturable } else { Stream::lasting };
        let stream = instance.gpu()?.map(new_stream).transpose()?.map(Arc::new);
        let session = match &stream {
            None => model.cpu_session()?,
            Some(stream) => {
                stream.make_current()?;
                let free_before = device_info(stream.device())?.free_memory;
                let session = model.gpu_session(stream.clone())?;
                if model.backend.flags.tracks_gpu_memory {
                    let used = free_before.saturating_sub(device_info(stream.device())?.free_memory);
                    instance.report_gpu_memory(stream.device(), used)?;
                }
                session
            }
        };
        let contract = Contract::new(&model.config, &session.signature)?;
        let obstacle = stacking::obstacle(&model.config, &contract, &session, model.parameters.stacking);
        if let Some(reason) = obstacle.as_ref().filter(|_| model.config.max_batch_size > 1) {
            model.stacking_note.call_once(|| info!("{}: rows run singly, since {reason}", model.config.name));
        }
        let (options, place) = (session.options(), session.options().place());
        let threads = match options.own_threads {
            true => format!("{} thread(s) of its session's own", options.intra_thread_count()),
            false => "the shared threads".to_owned(),
        };
        let device =
            stream.as_ref().map_or("the CPU".to_owned(), |stream| format!("GPU {}", stream.device()));
        info!("{}: instance {} runs on {device}, with {threads}", model.config.name, instance.name()?);
        let mut state = Self {
            contract,
            stacks: obstacle.is_none(),
            futile_runs: 0,
            watcher: model.backend.watcher.clone(),
            time_limit: model.parameters.time_limit,
            shapes: ShapeMemo::default(),
            host_policy: instance.host_policy()?,
            // The cache stores only host memory.
            output_place: if model.config.response_cache.enable { Place::Host } else { place },
            keeper: model.backend.keeper.clone(),
            warm_up_requests: WarmUpRequests(warm_up::batch_count(&model.config)),
            runner: Runner::new(session)?,
        };
        state.warm_up(&model.config, &model.version_folder.with_file_name("warmup"))?;
        Ok(state)
    }
}
