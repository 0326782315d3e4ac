//! What the instances of one model version share.

use std::collections::HashMap;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Weak};

use parking_lot::{Mutex, Once};

use super::config::Config;
use super::parameters::Parameters;
use super::{BackendState, accelerators, auto_complete, pictures};
use crate::Result;
use crate::cuda::{Stream, device_info};
use crate::graph::{OnnxFile, Rows, Signature};
use crate::pipeline::Pipeline;
use crate::runtime::{Pinning, SHRINKAGE, Session, SessionOptions};
use crate::triton::Model;
use crate::workarounds::ort::search_briefly;

pub struct ModelState {
    pub backend: BackendState,
    pub config: Config,
    pub parameters: Parameters,
    pub version_folder: PathBuf,
    /// For a model that takes pictures, and not tensors.
    pub pipeline: Option<Arc<Pipeline>>,
    /// The log says only once why rows run singly.
    pub stacking_note: Once,
    /// The file that auto-complete read, kept for the first session.
    unused_file: Mutex<Option<OnnxFile>>,
    /// By the index of their stage.
    cpu_sessions: Mutex<HashMap<usize, Weak<Session>>>,
}

impl ModelState {
    pub fn new(model: Model, backend: BackendState) -> Result<Self> {
        let (mut json, folder) = (model.config()?, model.folder()?);
        let config = Config::parse(&json)?;
        let version_folder = folder.join(model.version()?.to_string());
        let mut settings = config.settings();
        let mut parameters =
            Parameters::parse(&config, &mut settings, backend.flags.shares_threads, backend.flags.precision)?;
        let pipeline = pictures::read_pipeline(&config, &version_folder, &mut settings)?.map(Arc::new);
        settings.warn_of_unknown(&config.name);
        let locate = |name: &String| locate_library(name, [&version_folder, &folder]);
        parameters.session.op_libraries =
            config.model_operations.op_library_filename.iter().map(locate).collect();
        let [inputs, outputs] =
            [&config.optimization.input_pinned_memory, &config.optimization.output_pinned_memory]
                .map(|switch| switch.as_ref().is_none_or(|switch| switch.enable));
        parameters.session.pinning = Pinning { inputs, outputs };

        let (stacking_note, unused_file, cpu_sessions) = Default::default();
        let mut state = Self {
            backend,
            config,
            parameters,
            version_folder,
            pipeline,
            stacking_note,
            unused_file,
            cpu_sessions,
        };
        if model.may_auto_complete()? && !auto_complete::is_complete(&state.config) {
            let default_batch =
                if state.parameters.batching { state.backend.flags.default_max_batch_size } else { 0 };
            match &state.pipeline {
                Some(pipeline) => pictures::complete(&mut json, &state.config, pipeline, default_batch),
                None => state.complete_from_graph(&mut json, default_batch)?,
            }
            model.set_config(&json)?;
            let has_guessed_batch = !state.config.is_batched();
            state.config = Config { has_guessed_batch, ..Config::parse(&model.config()?)? };
        }
        let has_fixed_shapes = state.config.has_fixed_shapes() && state.pipeline.is_none();
        // ORT keeps a plan for each new input shape, for ever. Clients choose the shapes.
        if !has_fixed_shapes {
            state.parameters.session.memory_pattern.get_or_insert(false);
        }
        if !has_fixed_shapes || state.config.max_batch_size > 1 {
            search_briefly(&mut state.parameters.cuda);
        }
        Ok(state)
    }

    fn complete_from_graph(&self, json: &mut serde_json::Value, default_batch: u32) -> Result<()> {
        let file = self.read(0, None)?;
        let mut signature = Signature::of(&file.model);
        if signature.outputs.iter().any(|output| output.dtype.is_none()) {
            // ORT works out a type that the file leaves out.
            signature = self.cpu_session(0)?.signature.clone();
        }
        let rows = Rows::of(&file)?;
        auto_complete::complete(
            json,
            &self.config,
            &signature,
            &rows,
            default_batch,
            self.parameters.stacking,
        )?;
        *self.unused_file.lock() = Some(file);
        Ok(())
    }

    /// The network of a pipeline's stage. For tensors, the file of that name, or the default one.
    fn read(&self, stage: usize, name: Option<&String>) -> Result<OnnxFile> {
        if let Some(pipeline) = &self.pipeline {
            return OnnxFile::read(&pipeline.stages[stage].network);
        }
        let unused = self.unused_file.lock().take().filter(|_| name.is_none());
        let name = name.unwrap_or(&self.config.default_model_filename);
        let path = self.version_folder.join(if name.is_empty() { "model.onnx" } else { name });
        unused.map_or_else(|| OnnxFile::read(&path), Ok)
    }

    /// One session, and so one copy of the weights, however many instances ask.
    pub fn cpu_session(&self, stage: usize) -> Result<Arc<Session>> {
        let mut sessions = self.cpu_sessions.lock();
        let shared = sessions.entry(stage).or_default();
        if let Some(session) = shared.upgrade() {
            return Ok(session);
        }
        let mut options = self.parameters.session.clone();
        if options.memory_arena != Some(false) {
            options.budget = Some(self.backend.budget);
            // ORT can shrink only arenas that it owns.
            options.run_entries.retain(|(key, _)| key != SHRINKAGE);
        }
        let session = Arc::new(Session::load(self.backend.runtime, self.read(stage, None)?, options)?);
        *shared = Arc::downgrade(&session);
        Ok(session)
    }

    /// A session for one instance, since a session has one stream.
    pub fn gpu_session(&self, stage: usize, stream: Arc<Stream>) -> Result<Arc<Session>> {
        let (major, minor) = device_info(stream.device())?.capability;
        let file = self.read(stage, self.config.cc_model_filenames.get(&format!("{major}.{minor}")))?;
        let cuda_graphs = stream.is_capturable();
        let gpu = Some(accelerators::gpu(&self.config, self.parameters.cuda.clone(), stream)?);
        let mut options = SessionOptions { gpu, cuda_graphs, ..self.parameters.session.clone() };
        // ORT adds only the time to the prefix, so instances would write one file.
        static SESSIONS: AtomicUsize = AtomicUsize::new(0);
        if let Some(prefix) = &mut options.profile {
            prefix.as_mut_os_string().push(format!("_{}", SESSIONS.fetch_add(1, Ordering::Relaxed)));
        }
        Ok(Arc::new(Session::load(self.backend.runtime, file, options)?))
    }
}

/// A name that is in none of the folders goes to the loader as it is.
fn locate_library(name: &str, folders: [&Path; 2]) -> PathBuf {
    folders
        .into_iter()
        .map(|folder| folder.join(name))
        .find(|path| path.exists())
        .unwrap_or_else(|| name.into())
}
