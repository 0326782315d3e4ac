//! `execution_accelerators`, as options for ORT's providers.

use std::sync::Arc;

use tracing::warn;

use super::config::{Accelerator, Config};
use crate::cuda::Stream;
use crate::runtime::{Gpu, ProviderOptions, STANDARD_DEFORM_CONV};
use crate::settings::Settings;
use crate::{Result, bail, ensure};

// TensorRT's keys are ORT's, except that a few lack the `trt_` in front.
const TENSORRT_NUMBERS: &str = "trt_max_partition_iterations trt_min_subgraph_size trt_dla_core \
    trt_builder_optimization_level trt_auxiliary_streams trt_ep_context_embed_mode";
const TENSORRT_FLAGS: &str = "int8_use_native_calibration_table trt_dla_enable trt_engine_cache_enable \
    trt_timing_cache_enable trt_force_timing_cache trt_dump_subgraphs trt_detailed_build_log \
    trt_dump_ep_context_model trt_force_sequential_engine_build trt_build_heuristics_enable \
    trt_sparsity_enable trt_layer_norm_fp32_fallback trt_context_memory_sharing_enable";
const TENSORRT_TEXTS: &str = "int8_calibration_table_name trt_engine_cache_path trt_engine_cache_prefix \
    trt_timing_cache_path trt_ep_context_file_path trt_tactic_sources trt_extra_plugin_lib_paths \
    trt_profile_min_shapes trt_profile_opt_shapes trt_profile_max_shapes";

pub fn wants_openvino(config: &Config) -> Result<bool> {
    let accelerators = &config.optimization.execution_accelerators.cpu_execution_accelerator;
    for Accelerator { name, .. } in accelerators {
        ensure!(
            name == "openvino",
            "cpu_execution_accelerator '{name}' is unknown; there is only 'openvino'"
        );
    }
    Ok(!accelerators.is_empty())
}

/// `cuda` holds the options from `parameters`, which the accelerator's own override.
pub fn gpu(config: &Config, mut cuda: ProviderOptions, stream: Arc<Stream>) -> Result<Gpu> {
    let mut tensorrt = None;
    for Accelerator { name, parameters } in
        &config.optimization.execution_accelerators.gpu_execution_accelerator
    {
        match name.as_str() {
            "cuda" => cuda.extend(cuda_options(Settings::new("cuda parameter", parameters))?),
            "tensorrt" => {
                tensorrt =
                    Some(tensorrt_options(&config.name, Settings::new("tensorrt parameter", parameters))?)
            }
            _ => bail!("gpu_execution_accelerator '{name}' is unknown; there are 'cuda' and 'tensorrt'"),
        }
    }
    Ok(Gpu { stream, cuda, tensorrt })
}

/// ORT checks the other keys itself.
fn cuda_options(mut settings: Settings) -> Result<ProviderOptions> {
    let mut options = ProviderOptions::new();
    for key in ["do_copy_in_default_stream", "use_ep_level_unified_stream"] {
        options.extend(settings.bit(key)?.map(|bit| (key.to_owned(), bit)));
    }
    // The instance decides these.
    for key in ["has_user_compute_stream", "user_compute_stream"] {
        settings.text(key);
    }
    let rest = settings.rest().filter(|(key, value)| !key.is_empty() && !value.is_empty());
    options.extend(rest.map(|(key, value)| (key.to_owned(), value.to_owned())));
    Ok(options)
}

fn tensorrt_options(model: &str, mut settings: Settings) -> Result<ProviderOptions> {
    let mut options = ProviderOptions::new();
    let mut set = |key: &str, value: Option<String>| {
        options.extend(value.map(|value| (format!("trt_{}", key.trim_start_matches("trt_")), value)));
    };
    let precision =
        |text: &str| ["fp32", "fp16", "bf16", "int8"].into_iter().find(|p| text.eq_ignore_ascii_case(p));
    if let Some(precision) = settings.parsed("precision_mode", "FP32, FP16, BF16 or INT8", precision)? {
        set(&format!("{precision}_enable"), (precision != "fp32").then(|| "1".to_owned()));
    }
    set(
        "max_workspace_size",
        settings.number::<usize>("max_workspace_size_bytes")?.map(|bytes| bytes.to_string()),
    );
    for key in TENSORRT_NUMBERS.split(' ') {
        set(key, settings.number::<i32>(key)?.map(|number| number.to_string()));
    }
    for key in TENSORRT_FLAGS.split(' ') {
        set(key, settings.bit(key)?);
    }
    for key in TENSORRT_TEXTS.split(' ') {
        set(key, settings.text(key).filter(|text| !text.is_empty()).map(str::to_owned));
    }
    if settings.flag("trt_cuda_graph_enable")? == Some(true) {
        warn!("{model}: trt_cuda_graph_enable is ignored, since it would replay the first request's buffers");
    }
    options.extend(settings.bit(STANDARD_DEFORM_CONV)?.map(|bit| (STANDARD_DEFORM_CONV.to_owned(), bit)));
    if let Some(complaint) = settings.unknown().next() {
        bail!("{complaint}");
    }
    Ok(options)
}
