//! From a model file to the graph that ORT gets.

use std::ffi::CString;
use std::sync::OnceLock;

use ort::AsPointer;
use ort::session::builder::SessionBuilder;
use tracing::{debug, info, warn};

use super::adapter::{Domain, Entry};
use super::api::call;
use super::{Runtime, SessionOptions, providers, tensorrt_graph};
use crate::error::c_text;
use crate::graph::nodes::{all_nodes, count_ops};
use crate::graph::onnx::Model;
use crate::graph::{self, ExternalFile, OnnxFile, Rewrite, Rows};
use crate::memory::host;
use crate::workarounds::ort::shape_hook_is_safe;
use crate::{Error, Result, ops};

pub(super) const DISABLED_OPTIMIZERS: &str = "optimization.disable_specified_optimizers";

/// A model as ORT will get it.
pub struct Prepared {
    pub file: OnnxFile,
    /// `None` if nothing was rewritten and no tensor is external. Then ORT reads the file itself.
    bytes: Option<Vec<u8>>,
    external: Vec<ExternalFile>,
}

impl Prepared {
    /// `needs_content` asks for the bytes of an unchanged model too.
    pub fn new(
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
        let keeps_deform_conv = tensorrt_graph::standardize(&mut file.model, options)?;
        changed |= graph::claim(&mut file.model)?;
        if options.rewrites() {
            changed |= rewrite(&mut file.model, options)?;
        }
        changed |= graph::replace_lacking(&mut file.model, &|op, inputs, opset| {
            !(keeps_deform_conv && op == "DeformConv") && runtime.lacks_kernel(op, inputs, opset)
        })?;
        changed |= graph::add_guards(&mut file.model, runtime.minor_version, options.target())?;
        changed |= tensorrt_graph::finish(&mut file.model, options, runtime.minor_version)?;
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
        host::ensure_free(bytes.len())?;
        Ok((Self { bytes: Some(bytes), file, external }, rows))
    }

    pub fn commit(&self, runtime: &Runtime, options: &SessionOptions) -> Result<ort::session::Session> {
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

/// Applies the passes for speed, and returns whether the model changed.
fn rewrite(model: &mut Model, options: &mut SessionOptions) -> Result<bool> {
    let (target, has_tf32) = options.passes()?;
    let original = options.gpu.as_ref().map(|gpu| (model.clone(), gpu.stream.device()));
    let optimized = graph::optimize(model, target, has_tf32);
    // What loads must not depend on these passes.
    if let Some((original, device)) = original.filter(|_| !optimized.rewrites.is_empty())
        && let Err(error) = our_ops(model).into_iter().try_for_each(|(op, _)| ops::self_check(op, device))
    {
        warn!("{}: loads without rewriting, since {error}", options.name);
        *model = original;
        return Ok(false);
    }
    for Rewrite { description, nodes } in &optimized.rewrites {
        debug!("{}: {description}, at {} node(s)", options.name, nodes.len());
    }
    if optimized.keeps_layout {
        options.session_entries.push((DISABLED_OPTIMIZERS.to_owned(), "NchwcTransformer".to_owned()));
    }
    Ok(!optimized.rewrites.is_empty())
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
        let infers_shapes = !skips_inputs || shape_hook_is_safe(declaration, runtime.minor_version);
        Entry { name: declaration.name, declaration, infers_shapes }
    };
    let domain = DOMAINS[usize::from(skips_inputs)].get_or_init(|| {
        Domain::new(graph::DOMAIN, ops::registry().chain(ops::private_registry()).map(entry))
    });
    domain.as_ref().map_err(Error::clone)
}

/// Each with its number of nodes.
fn our_ops(model: &Model) -> Vec<(&'static ops::Declaration, usize)> {
    let found = count_ops(model).into_iter().filter_map(|((domain, name), nodes)| {
        let mut ours = ops::registry().chain(ops::private_registry());
        Some((ours.find(|op| domain == graph::DOMAIN && op.name == name)?, nodes))
    });
    found.collect()
}

fn check_cuda_kernels(file: &OnnxFile, model: &str, device: usize) -> Result<()> {
    for (op, nodes) in our_ops(&file.model) {
        if !op.has_cuda() {
            warn!("{model}: {} has no CUDA kernel, so its {nodes} node(s) will run on the CPU", op.name);
        }
        ops::self_check(op, device)?;
    }
    Ok(())
}
