//! From a model file to an ORT session.

use std::ffi::CString;
use std::path::PathBuf;
use std::sync::OnceLock;
use std::sync::atomic::{AtomicBool, Ordering};

use ort::AsPointer;
use ort::session::builder::SessionBuilder;
use ort::value::ValueType;
use parking_lot::RwLock;
use tracing::{debug, info, warn};

use super::adapter::{Domain, Entry};
use super::api::call;
use super::export::hook_is_safe;
use super::missing_ops::OpUse;
use super::{Runtime, SessionOptions, providers};
use crate::error::c_text;
use crate::graph::nodes::{all_nodes, count_ops};
use crate::graph::{self, Extent, ExternalFile, OnnxFile, Rewrite, Rows, Signature};
use crate::memory::room;
use crate::tensor::DType;
use crate::{Error, Result, ops};

/// A loaded model. Any number of [`Runner`](super::Runner)s may use a CPU session at once.
pub struct Session {
    // Dropped first: it uses the stream in `options`.
    pub(super) inner: ort::session::Session,
    pub options: SessionOptions,
    pub signature: Signature,
    pub rows: Rows,
    /// Whether equal input shapes always give equal output shapes.
    pub has_static_shapes: bool,
}

impl Session {
    pub fn load(runtime: &Runtime, file: OnnxFile, mut options: SessionOptions) -> Result<Self> {
        // ORT adds each new domain to a process-wide table without a lock, and TensorRT's caches have none.
        static LOADING: RwLock<()> = RwLock::new(());
        static HAS_LOADED: AtomicBool = AtomicBool::new(false);
        let uses_tensorrt = options.gpu.as_ref().is_some_and(|gpu| gpu.tensorrt.is_some());
        let alone = !HAS_LOADED.load(Ordering::Acquire) || uses_tensorrt || !options.op_libraries.is_empty();
        let _turn = if alone { (Some(LOADING.write()), None) } else { (None, Some(LOADING.read())) };

        options.op_libraries = open_op_libraries(runtime, &file, &options)?;
        let mut signature = Signature::of(&file.model);
        let (model, rows) = Prepared::new(runtime, file, &mut options, uses_tensorrt)?;
        let has_static_shapes = graph::has_static_output_shapes(&model.file.model);
        // Otherwise each run would reserve the first run's sizes, and then take its own as well.
        options.memory_pattern.get_or_insert(has_static_shapes);
        let mut inner = model.commit(runtime, &options);
        // The stock backend may have made the process's environment first, without shared pools.
        if inner.as_ref().is_err_and(|error| error.message.contains("CreateEnvWithGlobalThreadPools")) {
            options.own_threads = true;
            inner = model.commit(runtime, &options);
        }
        let inner = inner.map_err(|error| explain(runtime, &model.file, &options, error))?;
        HAS_LOADED.store(true, Ordering::Release);

        drop(model);
        add_inferred_types(&mut signature, &inner);
        // Loading has freed several copies of the weights.
        room::release_freed_memory();
        Ok(Self { inner, options, signature, rows, has_static_shapes })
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

/// A model as ORT will get it.
struct Prepared {
    file: OnnxFile,
    /// `None` if nothing was rewritten and no tensor is external. Then ORT reads the file itself.
    bytes: Option<Vec<u8>>,
    external: Vec<ExternalFile>,
}

impl Prepared {
    /// `needs_content` asks for the bytes of an unchanged model too.
    fn new(
        runtime: &Runtime,
        mut file: OnnxFile,
        options: &mut SessionOptions,
        needs_content: bool,
    ) -> Result<(Self, Rows)> {
        graph::refuse_private_ops(&file.model)?;
        let has_external_data = file.read_external_data()?;
        file.ensure_room_to_load(options.rewrites())?;
        let mut changed = has_external_data | graph::validate(&mut file.model)?;
        changed |= graph::inline_where_needed(&mut file.model);
        if let Some(Rewrite { description, .. }) = graph::repair(&mut file.model) {
            info!("{}: repaired, so that {description}", options.name);
            changed = true;
        }
        let mut rows = Rows::follow(&file.model);
        changed |= rows.drop_stale_sizes(&mut file.model);
        changed |= graph::claim(&mut file.model)?;
        if options.rewrites() {
            let optimized = graph::optimize(&mut file.model);
            changed |= !optimized.rewrites.is_empty();
            for Rewrite { description, nodes } in &optimized.rewrites {
                debug!("{}: {description}, at {} node(s)", options.name, nodes.len());
            }
            if optimized.keeps_layout {
                let key = "optimization.disable_specified_optimizers";
                options.session_entries.push((key.to_owned(), "NchwcTransformer".to_owned()));
            }
        }
        changed |= graph::replace_lacking(&mut file.model, &|op, inputs, opset| {
            runtime.lacks_kernel(op, inputs, opset)
        })?;
        changed |=
            graph::add_guards(&mut file.model, options.gpu.is_none().then_some(runtime.minor_version))?;
        if let Some(gpu) = &options.gpu {
            check_cuda_kernels(&file, &options.name, gpu.stream.device())?;
        }
        if !changed && !needs_content {
            // ORT is about to read the weights again.
            file.model.graph.mut_or_insert_default().initializer.iter_mut().for_each(|t| t.clear_raw_data());
            return Ok((Self { file, bytes: None, external: Vec::new() }, rows));
        }
        let is_large = has_external_data || !file.fits_protobuf();
        let external = if is_large { file.move_out_initializers() } else { Vec::new() };
        let bytes = file.to_bytes()?;
        room::ensure_room(bytes.len())?;
        Ok((Self { bytes: Some(bytes), file, external }, rows))
    }

    fn commit(&self, runtime: &Runtime, options: &SessionOptions) -> Result<ort::session::Session> {
        let mut builder = options.builder(runtime)?;
        for library in &options.op_libraries {
            builder = builder
                .with_operator_library(library)
                .map_err(|e| Error::from(e).within(library.display()))?;
        }
        let nodes = all_nodes(&self.file.model);
        let skips_inputs =
            nodes.iter().any(|node| node.domain() == graph::DOMAIN && node.input.contains(&String::new()));
        let external = self.external.iter().map(|file| &file.contents[..]);
        let content: Vec<_> = self.bytes.as_deref().into_iter().chain(external).collect();
        // SAFETY: the builder's options are live, and the session will keep the stream.
        unsafe {
            our_domain(runtime, skips_inputs)?.add_to(builder.ptr_mut())?;
            providers::append(runtime, builder.ptr_mut(), options, &content)?;
        }
        match &self.bytes {
            Some(bytes) => commit_from_memory(builder, bytes, &self.external),
            None => Ok(builder.commit_from_file(&self.file.path)?),
        }
    }
}

fn commit_from_memory(
    mut builder: SessionBuilder,
    model: &[u8],
    external: &[ExternalFile],
) -> Result<ort::session::Session> {
    if !external.is_empty() {
        let names: Vec<CString> = external.iter().map(|file| c_text(&file.location)).collect();
        let names: Vec<_> = names.iter().map(|name| name.as_ptr()).collect();
        let starts: Vec<_> = external.iter().map(|file| file.contents.as_ptr().cast_mut().cast()).collect();
        let lens: Vec<_> = external.iter().map(|file| file.contents.len()).collect();
        // SAFETY: ORT only reads the files, and has copied what it needs once the session exists.
        unsafe {
            let (options, count) = (builder.ptr_mut(), external.len());
            call!(AddExternalInitializersFromMemory(
                options,
                names.as_ptr(),
                starts.as_ptr(),
                lens.as_ptr(),
                count
            ))?;
        }
    }
    Ok(builder.commit_from_memory(model)?)
}

/// Our ops under our private domain. `skips_inputs` says that a node has an input named `""` before others.
fn our_domain(runtime: &Runtime, skips_inputs: bool) -> Result<&'static Domain> {
    static DOMAINS: [OnceLock<Result<Domain>>; 2] = [OnceLock::new(), OnceLock::new()];
    let entry = |declaration: &'static ops::Declaration| {
        let infers_shapes = !skips_inputs || hook_is_safe(declaration, runtime.minor_version);
        Entry { name: declaration.name, declaration, infers_shapes }
    };
    let domain = DOMAINS[usize::from(skips_inputs)].get_or_init(|| {
        Domain::new(graph::DOMAIN, ops::registry().chain(ops::private_registry()).map(entry))
    });
    domain.as_ref().map_err(Error::clone)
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

fn check_cuda_kernels(file: &OnnxFile, model: &str, device: usize) -> Result<()> {
    for ((domain, name), nodes) in count_ops(&file.model) {
        match ops::registry().find(|op| domain == graph::DOMAIN && op.name == name) {
            Some(op) if op.has_cuda() => ops::self_check(op, device)?,
            Some(_) => {
                warn!("{model}: {name} has no CUDA kernel, so its {nodes} node(s) will run on the CPU")
            }
            None => {}
        }
    }
    Ok(())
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
        _ if error.message.starts_with("indices element out of data bounds") => Error::invalid(format!(
            "a node that reads only constants meets an integer division by zero, or overflow, an empty input or a wrong index: {error}"
        )),
        _ => error,
    }
}
