//! A model, loaded into an ORT session.

use std::path::PathBuf;

use ort::value::ValueType;
use tracing::{info, warn};

use super::adapter::with_pool_size;
use super::missing_ops::OpUse;
use super::prepared::Loadable;
use super::{Runtime, SessionOptions, runner};
use crate::cpu::available_threads;
use crate::cuda::hold_off_captures;
use crate::graph::{Extent, ExternalFile, OnnxFile, Rows, Signature};
use crate::memory::host;
use crate::tensor::DType;
use crate::workarounds::ort::{LoadingTurn, messages, search_briefly};
use crate::{Error, Result};

/// A loaded model. Any number of [`Runner`](super::Runner)s may use a CPU session at once.
pub struct Session {
    // Dropped first: it uses the weights, and the stream in `options`.
    pub(super) inner: ort::session::Session,
    _weights: Vec<ExternalFile>,
    pub(super) options: SessionOptions,
    pub signature: Signature,
    pub rows: Rows,
    /// Whether equal input shapes always give equal output shapes.
    pub has_static_shapes: bool,
}

impl Session {
    pub fn load(runtime: &Runtime, file: OnnxFile, options: SessionOptions) -> Result<Self> {
        match options.budget {
            Some(budget) => budget.load(|| Self::build(runtime, file, options)),
            None => Self::build(runtime, file, options),
        }
    }

    pub fn options(&self) -> &SessionOptions {
        &self.options
    }

    fn build(runtime: &Runtime, file: OnnxFile, mut options: SessionOptions) -> Result<Self> {
        let uses_tensorrt = options.gpu.as_ref().is_some_and(|gpu| gpu.tensorrt.is_some());
        let turn = LoadingTurn::take(uses_tensorrt || !options.op_libraries.is_empty());
        // The CUDA provider waits for its whole device as it starts.
        let _quiet = options.gpu.is_some().then(hold_off_captures);

        options.op_libraries = open_op_libraries(runtime, &file, &options)?;
        let mut signature = Signature::of(&file.model);
        let model = Loadable::new(runtime, file, &mut options)?;
        let has_static_shapes = model.has_static_shapes;
        // Otherwise each run would reserve the first run's sizes, and then take its own as well.
        options.memory_pattern.get_or_insert(has_static_shapes);
        if let Some(gpu) = options.gpu.as_mut().filter(|_| !has_static_shapes) {
            search_briefly(&mut gpu.cuda);
        }
        let mut obstacle = options
            .cuda_graphs
            .then(|| runner::obstacle(runtime, &signature, &options).or(model.replay_obstacle.clone()))
            .flatten();
        options.cuda_graphs &= obstacle.is_none();
        let commit = |options: &SessionOptions| {
            let threads =
                if options.own_threads { options.intra_thread_count() } else { runtime.pools.intra };
            with_pool_size(if threads == 0 { available_threads() } else { threads }, || {
                model.commit(runtime, options)
            })
        };
        let mut inner = commit(&options);
        // The stock backend may have made the process's environment first, without shared pools.
        if inner.as_ref().is_err_and(|error| messages::lacks_shared_pools(&error.message)) {
            options.own_threads = true;
            inner = commit(&options);
        }
        if options.cuda_graphs
            && let Err(error) = &inner
        {
            (options.cuda_graphs, obstacle) = (false, Some(format!("it does not load with them: {error}")));
            inner = commit(&options);
        }
        let inner = inner.map_err(|error| explain(runtime, &model.file, &options, error))?;
        obstacle.inspect(|reason| runner::log_refusal(&options, reason));
        turn.note_success();

        let rows = model.rows.clone();
        let _weights = model.into_lent_weights();
        add_inferred_types(&mut signature, &inner);
        // Loading has freed several copies of the weights.
        host::release_freed_memory();
        Ok(Self { inner, _weights, options, signature, rows, has_static_shapes })
    }

    /// Stops profiling, and returns the file that ORT wrote.
    pub fn end_profiling(&mut self) -> Result<PathBuf> {
        Ok(self.inner.end_profiling()?.into())
    }
}

/// For the outputs that the file gives no type.
fn add_inferred_types(signature: &mut Signature, session: &ort::session::Session) {
    for (own, inferred) in signature.outputs.iter_mut().zip(session.outputs()) {
        let (None, ValueType::Tensor { ty, shape, dimension_symbols }) = (own.dtype, inferred.dtype()) else {
            continue;
        };
        own.dtype = DType::from_onnx(ort::sys::ONNXTensorElementDataType::from(*ty) as i32);
        let extent = |(&size, name): (&i64, &String)| match usize::try_from(size) {
            Ok(size) => Extent::Fixed(size),
            Err(_) if name.is_empty() || name.starts_with("unk__") => Extent::Unknown,
            Err(_) => Extent::Named(name.clone()),
        };
        // An unknown rank looks like a scalar's.
        if !shape.is_empty() {
            own.dims.get_or_insert_with(|| shape.iter().zip(dimension_symbols.iter()).map(extent).collect());
        }
    }
}

/// Returns the libraries to register.
fn open_op_libraries(runtime: &Runtime, file: &OnnxFile, options: &SessionOptions) -> Result<Vec<PathBuf>> {
    let mut libraries = Vec::new();
    for path in &options.op_libraries {
        let is_mmdeploys =
            path.file_name().is_some_and(|name| name.as_encoded_bytes().starts_with(b"libmmdeploy_"));
        match runtime.open_op_library(path) {
            Ok(()) if libraries.contains(path) => {}
            Ok(()) => libraries.push(path.clone()),
            // It seldom loads beside another ORT than its own, and we have every op that it comes with.
            Err(error) if is_mmdeploys => {
                warn!(
                    "{}: {error}. rustops has mmdeploy's ops, so remove it from model_operations",
                    options.name
                );
            }
            Err(error) => return Err(error),
        }
    }
    if !libraries.is_empty() {
        for op in runtime.contested_ops(file, &libraries)? {
            info!("{}: an op library also defines {op}; the rustops kernel runs", options.name);
        }
    }
    Ok(libraries)
}

/// ORT stops at the first op that it lacks. Users want them all.
fn explain(runtime: &Runtime, file: &OnnxFile, options: &SessionOptions, error: Error) -> Error {
    match runtime.missing_ops(file, &options.op_libraries) {
        Ok(missing) if !missing.is_empty() => Error::invalid(format!(
            "{} uses ops that rustops and ONNX Runtime 1.{} do not have: {}. Name an op library that defines them",
            file.path.display(),
            runtime.minor_version,
            missing.iter().map(OpUse::to_string).collect::<Vec<_>>().join(", ")
        )),
        // While ORT folds constants, it does not name the node that failed, which may be a guard.
        _ if messages::is_wrong_index(&error.message) => Error::invalid(format!(
            "a node that reads only constants meets an integer division by zero, or overflow, an empty input or a wrong index: {error}"
        )),
        _ => error,
    }
}
