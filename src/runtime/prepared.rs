//! Prepares a model for a session, and hands it to ORT.

use std::collections::BTreeMap;
use std::ffi::CString;
use std::sync::OnceLock;

use ort::AsPointer;
use ort::session::builder::SessionBuilder;
use tracing::{debug, info, warn};

use super::adapter::{Domain, Entry};
use super::api::call;
use super::{Runtime, SessionOptions, providers, tensorrt_graph, weights};
use crate::error::c_text;
use crate::graph::{self, ExternalFile, Graph, Id, OnnxFile, Prepared, Rewrite, Rows, Settings};
use crate::memory::host;
use crate::workarounds::ort::shape_hook_is_safe;
use crate::{Error, Result, ops};

pub(super) const DISABLED_OPTIMIZERS: &str = "optimization.disable_specified_optimizers";

/// A model as ORT will get it.
pub struct Loadable {
    /// Without its weights.
    pub file: OnnxFile,
    pub rows: Rows,
    pub has_static_shapes: bool,
    pub replay_obstacle: Option<String>,
    /// `None` if nothing was rewritten and no tensor is external. Then ORT reads the file itself.
    bytes: Option<Vec<u8>>,
    external: Vec<ExternalFile>,
    /// Whether a session goes on reading those.
    lends_weights: bool,
    /// Whether a node of ours has an input that is left out, before others.
    skips_inputs: bool,
}

impl Loadable {
    pub fn new(runtime: &Runtime, file: OnnxFile, options: &mut SessionOptions) -> Result<Self> {
        let path = file.path.clone();
        let Prepared { mut graph, rows, repairs, speed, has_external_data } =
            prepare(runtime, file, options)?;
        for Rewrite { description, .. } in &repairs.rewrites {
            info!("{}: repaired, so that {description}", options.name);
        }
        for Rewrite { description, nodes } in &speed.rewrites {
            debug!("{}: {description}, at {} node(s)", options.name, nodes.len());
        }
        // TensorRT's caches go by the content.
        let needs_content = tensorrt_graph::finish(&mut graph, options, runtime.minor_version)?;
        let is_as_stored =
            !(needs_content || graph.is_changed() || has_external_data || path.as_os_str().is_empty());
        let mut file = OnnxFile { path, model: graph.write() };
        let (has_static_shapes, replay_obstacle) =
            (graph::has_static_output_shapes(&graph), graph::replay_obstacle(&graph));
        let skips_inputs =
            graph.all_nodes().any(|node| node.domain == graph::DOMAIN && node.inputs.contains(&Id::ABSENT));
        // On the CPU that also saves a copy of the weights.
        let is_plain_cpu = options.gpu.is_none() && !options.openvino && !is_as_stored;
        let lends_weights = is_plain_cpu && weights::is_worth_lending(&graph, runtime.minor_version);
        drop(graph);
        let mut external = if is_plain_cpu || has_external_data || !file.fits_protobuf() {
            file.move_out_initializers()
        } else {
            Vec::new()
        };
        let bytes = (!is_as_stored).then(|| file.to_bytes()).transpose()?;
        file.drop_weights();
        host::release_freed_memory();
        if lends_weights {
            weights::gather(&mut external, options.budget)?;
        }
        host::ensure_free(bytes.as_ref().map_or(0, Vec::len))?;
        Ok(Self {
            file,
            rows,
            has_static_shapes,
            replay_obstacle,
            bytes,
            external,
            lends_weights,
            skips_inputs,
        })
    }

    /// What must outlive the session.
    pub fn into_lent_weights(self) -> Vec<ExternalFile> {
        if self.lends_weights { self.external } else { Vec::new() }
    }

    pub fn commit(&self, runtime: &Runtime, options: &SessionOptions) -> Result<ort::session::Session> {
        let mut builder = options.builder(runtime)?;
        for library in &options.op_libraries {
            builder = builder
                .with_operator_library(library)
                .map_err(|e| Error::from(e).within(library.display()))?;
        }
        if self.lends_weights {
            builder = builder.with_config_entry(weights::READ_IN_PLACE, "1")?;
        }
        let external = self.external.iter().map(|file| &file.contents[..]);
        let content: Vec<_> = self.bytes.as_deref().into_iter().chain(external).collect();
        // SAFETY: the builder's options are live, and the session will keep the stream.
        unsafe {
            our_domain(runtime, self.skips_inputs)?.add_to(builder.ptr_mut())?;
            providers::append(runtime, builder.ptr_mut(), options, &content)?;
        }
        match &self.bytes {
            Some(bytes) => commit_from_memory(builder, bytes, &self.external),
            None => Ok(builder.commit_from_file(&self.file.path)?),
        }
    }
}

/// Also checks the CUDA kernels that the graph needs.
fn prepare(runtime: &Runtime, file: OnnxFile, options: &SessionOptions) -> Result<Prepared> {
    let (speed_for, has_tf32) = options.passes()?;
    let settings = Settings {
        target: options.target(),
        speed_for: options.rewrites().then_some(speed_for),
        precision: options.precision,
        has_tf32,
        standard_deform_conv: tensorrt_graph::wants_standard_deform_conv(options),
        release: runtime.minor_version,
        lacks_kernel: &|op, inputs, opset| runtime.lacks_kernel(op, inputs, opset),
    };
    let Some(gpu) = &options.gpu else { return graph::prepare(file, &settings) };
    let prepared = graph::prepare(file.clone(), &settings)?;
    let check = |prepared: &Prepared| check_cuda_kernels(&prepared.graph, &options.name, gpu.stream.device());
    match check(&prepared) {
        // What loads must not depend on the passes for speed.
        Err(error) if !prepared.speed.rewrites.is_empty() => {
            warn!("{}: loads without rewriting, since {error}", options.name);
            let plain = graph::prepare(file, &Settings { speed_for: None, ..settings })?;
            check(&plain).map(|()| plain)
        }
        checked => checked.map(|()| prepared),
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
        // SAFETY: ORT only reads the files. It has copied them once the session exists, or else that keeps them.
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
        let infers_shapes = !skips_inputs || shape_hook_is_safe(declaration, runtime.minor_version);
        Entry { name: declaration.name, declaration, infers_shapes }
    };
    let domain = DOMAINS[usize::from(skips_inputs)].get_or_init(|| {
        Domain::new(graph::DOMAIN, ops::registry().chain(ops::private_registry()).map(entry))
    });
    domain.as_ref().map_err(Error::clone)
}

fn check_cuda_kernels(graph: &Graph, model: &str, device: usize) -> Result<()> {
    let mut counts = BTreeMap::new();
    for op in graph.all_nodes().filter_map(|node| node.declaration()) {
        counts.entry(op.name).or_insert((op, 0)).1 += 1;
    }
    for (op, nodes) in counts.into_values() {
        if !op.has_cuda() {
            warn!("{model}: {} has no CUDA kernel, so its {nodes} node(s) will run on the CPU", op.name);
        }
        ops::self_check(op, device)?;
    }
    Ok(())
}
