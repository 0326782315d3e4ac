//! The steps of loading that only a session on TensorRT takes.

use std::ops::RangeInclusive;

use tracing::{info, warn};

use super::prepared::DISABLED_OPTIMIZERS;
use super::{Gpu, ProviderOptions, SessionOptions};
use crate::Result;
use crate::graph::tensorrt::{self, PROFILE_KEYS, Profiles};
use crate::graph::{DOMAIN, Graph};
use crate::ops::NO_TF32;

/// A flag among TensorRT's options that is ours, and does not reach the provider.
pub const STANDARD_DEFORM_CONV: &str = "standard_deform_conv";

/// In these releases the provider swaps the usual and the largest elements of a value that describes a shape.
const SWAPS_SHAPE_VALUES: RangeInclusive<u32> = 23..=29;

/// These optimisers of ORT's add values that have no named dimensions, after we have named ours. TensorRT
/// does their work itself.
const ADD_VALUES: &str = "MatMulAddFusion;SliceConcatToSpaceToDepthFusion;TransposeOptimizer";

pub(super) fn wants_standard_deform_conv(options: &SessionOptions) -> bool {
    let flag = options.gpu.as_ref().and_then(|gpu| gpu.tensorrt.as_ref()?.get(STANDARD_DEFORM_CONV));
    flag.is_some_and(|flag| flag == "1")
}

/// Comes last. Returns whether the session is on TensorRT. `release` is ORT's minor version.
pub(super) fn finish(graph: &mut Graph, options: &mut SessionOptions, release: u32) -> Result<bool> {
    let allows_tf32 = options.gpu.as_ref().is_some_and(Gpu::allows_tf32);
    let Some(Gpu { tensorrt: Some(provider), .. }) = &mut options.gpu else { return Ok(false) };
    options.session_entries.push((DISABLED_OPTIMIZERS.to_owned(), ADD_VALUES.to_owned()));
    if !allows_tf32 {
        graph.mark(|node| node.domain == DOMAIN, NO_TF32, 1);
    }
    extend_profiles(graph, provider, &options.name, release)?;
    Ok(true)
}

/// Adds to the user's `trt_profile` shapes those of the values at the cuts. `name` is the model's.
pub fn extend_profiles(
    graph: &mut Graph,
    provider: &mut ProviderOptions,
    name: &str,
    release: u32,
) -> Result<()> {
    let lists = PROFILE_KEYS.map(|key| provider.get(key).map_or("", String::as_str));
    let Some(mut given) = Profiles::parse(lists) else { return Ok(()) };
    let Some(mut carried) = tensorrt::carry_across_cuts(graph, &given)? else { return Ok(()) };
    // A user who names inner values may have given all that the cuts need.
    if let Some(gap) = carried.gap.as_ref().filter(|_| !carried.names_inner_values) {
        warn!(
            "{name}: the trt_profile shapes are ignored, since they give no range for '{gap}', which may enter an \
             engine. TensorRT will build its engines for the sizes that it meets"
        );
        provider.retain(|key, _| !PROFILE_KEYS.contains(&&**key));
        return Ok(());
    }
    if carried.has_varying_shape_tensor
        && !carried.names_inner_values
        && SWAPS_SHAPE_VALUES.contains(&release)
    {
        info!(
            "{name}: engines are tuned for trt_profile_max_shapes, since a shape passes from one to another"
        );
        given.0.values_mut().flatten().for_each(|[_, usual, most]| usual.clone_from(most));
        carried = tensorrt::carry_across_cuts(graph, &given)?.unwrap_or(carried);
    }
    // It takes a cached engine to be stale unless the profiles name that engine's inputs and nothing else.
    if provider.get("trt_engine_cache_enable").is_some_and(|flag| flag == "1") && carried.profiles != given {
        warn!(
            "{name}: ONNX Runtime builds a cut graph's engines again at each load if it has trt_profile \
             shapes. Set trt_timing_cache_enable to shorten that, or remove the shapes"
        );
    }
    provider.extend(PROFILE_KEYS.map(str::to_owned).into_iter().zip(carried.profiles.lists()));
    Ok(())
}
