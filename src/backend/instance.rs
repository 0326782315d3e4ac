//! One instance of a model, which serves either tensors or pictures.

use std::ffi::CString;
use std::sync::Arc;
use std::time::Duration;

use tracing::info;

use super::contract::Contract;
use super::model::ModelState;
use super::pictures::PictureServer;
use super::scatter::ShapeMemo;
use super::watch::Watcher;
use super::{stacking, warm_up};
use crate::Result;
use crate::cuda::{Stream, device_info};
use crate::memory::Place;
use crate::runtime::{Runner, Session};
use crate::triton::{Instance, Request};
use crate::workarounds::triton::{ModelKeeper, WarmUpRequests};

pub struct InstanceState {
    server: Server,
    keeper: Arc<ModelKeeper>,
    warm_up_requests: WarmUpRequests,
}

enum Server {
    Tensors(Box<TensorServer>),
    Pictures(PictureServer),
}

impl InstanceState {
    pub fn new(instance: Instance, model: &ModelState) -> Result<Self> {
        let new_stream =
            if model.config.optimization.cuda.graphs { Stream::capturable } else { Stream::lasting };
        let stream = instance.gpu()?.map(new_stream).transpose()?.map(Arc::new);
        let (mut gpu_bytes, mut sessions) = (0, Vec::new());
        let mut load = |stage| {
            let Some(stream) = &stream else { return model.cpu_session(stage) };
            stream.make_current()?;
            let free_before = device_info(stream.device())?.free_memory;
            let session = model.gpu_session(stage, stream.clone())?;
            if model.backend.flags.tracks_gpu_memory {
                gpu_bytes += free_before.saturating_sub(device_info(stream.device())?.free_memory);
                instance.report_gpu_memory(stream.device(), gpu_bytes)?;
            }
            Ok(session)
        };
        for stage in 0..model.pipeline.as_ref().map_or(1, |pipeline| pipeline.stages.len()) {
            sessions.push(load(stage)?);
        }
        let options = sessions[0].options();
        let threads = match options.own_threads {
            true => format!("{} thread(s) of its session's own", options.intra_thread_count()),
            false => "the shared threads".to_owned(),
        };
        let device = stream.map_or("the CPU".to_owned(), |stream| format!("GPU {}", stream.device()));
        info!("{}: instance {} runs on {device}, with {threads}", model.config.name, instance.name()?);
        let server = match &model.pipeline {
            Some(pipeline) => {
                Server::Pictures(PictureServer::new(instance, model, pipeline.clone(), sessions)?)
            }
            None => Server::Tensors(TensorServer::new(instance, model, sessions.remove(0))?.into()),
        };
        let warm_up_requests = WarmUpRequests(warm_up::batch_count(&model.config));
        Ok(Self { server, keeper: model.backend.keeper.clone(), warm_up_requests })
    }

    pub fn execute(&mut self, instance: Instance, requests: Vec<Request>) {
        let Some(requests) = self.warm_up_requests.filter(requests) else { return };
        let share = requests.first().and_then(|request| request.share_model().ok());
        match &mut self.server {
            Server::Tensors(server) => server.execute(instance, requests),
            Server::Pictures(server) => server.execute(instance, requests),
        }
        if let Some(share) = share {
            self.keeper.keep(instance, share);
        }
    }
}

/// An instance's way into a session, and what it remembers from batch to batch.
pub struct TensorServer {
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
}

impl TensorServer {
    fn new(instance: Instance, model: &ModelState, session: Arc<Session>) -> Result<Self> {
        let contract = Contract::new(&model.config, &session.signature)?;
        let obstacle = stacking::obstacle(&model.config, &contract, &session, model.parameters.stacking);
        if let Some(reason) = obstacle.as_ref().filter(|_| model.config.max_batch_size > 1) {
            model.stacking_note.call_once(|| info!("{}: rows run singly, since {reason}", model.config.name));
        }
        let mut server = Self {
            contract,
            stacks: obstacle.is_none(),
            futile_runs: 0,
            watcher: model.backend.watcher.clone(),
            time_limit: model.parameters.time_limit,
            shapes: ShapeMemo::default(),
            host_policy: instance.host_policy()?,
            // The cache stores only host memory.
            output_place: if model.config.response_cache.enable {
                Place::Host
            } else {
                session.options().place()
            },
            runner: Runner::new(session)?,
        };
        warm_up::for_each_sample(model, |sample, tensors| server.run_sample(&model.config, sample, tensors))?;
        Ok(server)
    }
}
