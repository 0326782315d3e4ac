//! The Triton backend: the lifecycle of models and instances, and the path of a batch.

pub mod accelerators;
pub mod auto_complete;
pub mod batch_input;
pub mod config;
pub mod contract;
mod execute;
mod flags;
mod gather;
mod instance;
mod job;
mod model;
pub mod parameters;
mod pictures;
mod row_by_row;
mod run;
mod scatter;
mod stacking;
pub mod strings;
mod trimmer;
pub mod warm_up;
mod watch;

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use flags::Flags;
use instance::InstanceState;
use model::ModelState;
use trimmer::Trimmer;
use watch::Watcher;

use crate::Result;
use crate::error::guard;
use crate::memory::host::{self, Mebibytes};
use crate::runtime::{Budget, Runtime};
use crate::tickets::Tickets;
use crate::triton::{self, Attributes, Backend, Instance, Model, Request, Stateful};
use crate::workarounds::triton::{ModelKeeper, wait_for_instance_thread};

#[derive(Clone)]
struct BackendState {
    runtime: &'static Runtime,
    budget: &'static Budget,
    keeper: Arc<ModelKeeper>,
    watcher: Arc<Watcher>,
    _trimmer: Arc<Trimmer>,
    flags: Flags,
}

pub fn initialize(backend: Backend) -> Result<()> {
    triton::forward_logs();
    Backend::check_api_version()?;
    let flags = Flags::parse(&backend.config()?, &backend.folder()?)?;
    let runtime = Runtime::start(&flags.libraries, flags.pools)?;
    let budget = Budget::of(runtime, flags.memory_limit)?;
    tracing::info!("CPU models share a memory limit of {}", Mebibytes(flags.memory_limit));
    let watcher = Arc::new(Watcher::start(flags.tickets.as_deref().map(Tickets::open).transpose()?)?);
    if let Some(path) = &flags.tickets {
        let table = Tickets::open(path)?;
        host::count_as_taken(move || table.promised_bytes().load(Relaxed));
    }
    host::fit_heap()?;
    let (keeper, _trimmer) = (Arc::new(ModelKeeper::start()?), Arc::new(Trimmer::start(budget)?));
    backend.keep(BackendState { runtime, budget, keeper, watcher, _trimmer, flags })
}

/// The stock backend's defaults.
pub fn describe(attributes: &Attributes) -> Result<()> {
    attributes.prefer_instances(true, 1)?;
    attributes.prefer_instances(false, 2)?;
    attributes.load_instances_in_parallel()
}

/// # Safety
/// No model of the backend is left.
pub unsafe fn finalize(backend: Backend) -> Result<()> {
    // SAFETY: `initialize` kept this type.
    unsafe { backend.discard::<BackendState>() }
}

pub fn initialize_model(model: Model) -> Result<()> {
    // SAFETY: `initialize` kept this type, and the backend outlives its models.
    let backend = unsafe { model.backend()?.state::<BackendState>()?.as_ref() };
    model.keep(ModelState::new(model, backend.clone())?)
}

/// # Safety
/// No instance of the model is left.
pub unsafe fn finalize_model(model: Model) -> Result<()> {
    // SAFETY: the initialisers kept these types, and the backend outlives its models.
    unsafe {
        model.discard::<ModelState>()?;
        model.backend()?.state::<BackendState>()?.as_ref().budget.shrink()?;
    }
    host::release_freed_memory();
    Ok(())
}

pub fn initialize_instance(instance: Instance) -> Result<()> {
    // SAFETY: `initialize_model` kept this type, and the model outlives its instances.
    let model = unsafe { instance.model()?.state::<ModelState>()?.as_ref() };
    instance.keep(InstanceState::new(instance, model)?)?;
    wait_for_instance_thread();
    Ok(())
}

/// # Safety
/// The instance is not executing.
pub unsafe fn finalize_instance(instance: Instance) -> Result<()> {
    // SAFETY: `initialize_instance` kept this type.
    unsafe { instance.discard::<InstanceState>() }
}

/// Answers every request. After a panic, their own `Drop` does.
///
/// # Safety
/// The instance is not executing elsewhere.
pub unsafe fn execute(instance: Instance, requests: Vec<Request>) {
    let executed = guard(|| {
        // SAFETY: `initialize_instance` kept this type, and the caller has it alone.
        unsafe { instance.state::<InstanceState>()?.as_mut() }.execute(instance, requests);
        Ok(())
    });
    if let Err(error) = executed {
        tracing::error!("{error}");
    }
}
