//! The Triton backend: the lifecycle of models and instances, and the path of a batch.

pub mod accelerators;
pub mod auto_complete;
mod batch_input;
pub mod config;
pub mod contract;
mod execute;
mod flags;
mod gather;
mod instance;
mod job;
mod model;
pub mod parameters;
mod scatter;
mod settings;
pub mod strings;
pub mod transfer;

use flags::Flags;
use instance::InstanceState;
use model::ModelState;

use crate::Result;
use crate::error::guard;
use crate::runtime::Runtime;
use crate::triton::{self, Attributes, Backend, Instance, Model, Request, Stateful};

#[derive(Clone)]
struct BackendState {
    runtime: &'static Runtime,
    flags: Flags,
}

pub fn initialize(backend: Backend) -> Result<()> {
    triton::forward_logs();
    Backend::check_api_version()?;
    let flags = Flags::parse(&backend.config()?, &backend.folder()?)?;
    backend.keep(BackendState { runtime: Runtime::start(&flags.libraries, flags.pools)?, flags })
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
    // SAFETY: `initialize_model` kept this type.
    unsafe { model.discard::<ModelState>() }
}

pub fn initialize_instance(instance: Instance) -> Result<()> {
    // SAFETY: `initialize_model` kept this type, and the model outlives its instances.
    let model = unsafe { instance.model()?.state::<ModelState>()?.as_ref() };
    instance.keep(InstanceState::new(instance, model)?)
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
