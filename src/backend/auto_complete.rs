//! Fills in what a configuration leaves out, from the graph's signature.

use serde_json::{Value as Json, json};
use tracing::{info, warn};

use super::config::Config;
use crate::graph::{Extent, Rows, Signature, Value};
use crate::triton::type_name;
use crate::{Result, ensure};

/// A complete configuration is left exactly as it is, even without a scheduler.
pub fn is_complete(config: &Config) -> bool {
    !(config.output.is_empty() || config.input.is_empty() && config.batch_input.is_empty())
}

/// Completes `json`, which `config` was read from. `default_batch` is 0 where batching is turned off,
/// and `stacking` is the parameter of that name.
pub fn complete(
    json: &mut Json,
    config: &Config,
    signature: &Signature,
    rows: &Rows,
    default_batch: u32,
    stacking: Option<bool>,
) -> Result<()> {
    let mut max_batch_size = config.max_batch_size;
    if max_batch_size == 0 && default_batch > 0 {
        let by_axes = match config.dynamic_batching {
            // The user has asked for batches, so names need not show them.
            Some(_) => fixed_axis(signature),
            None => signature.batching_obstacle().or_else(|| rows.stride_obstacle()),
        };
        match by_axes.or_else(|| rows.batching_obstacle()).or_else(|| listed_obstacle(config, signature)) {
            None => max_batch_size = default_batch,
            Some(reason) => info!("{}: serving unbatched, since {reason}", config.name),
        }
    }
    json["max_batch_size"] = json!(max_batch_size);
    // A batcher would only keep rows that run singly from idle instances.
    let stacks = stacking.unwrap_or_else(|| {
        !config.batch_input.is_empty()
            || config.input.iter().any(|port| port.allow_ragged_batch)
            || rows
                .stacking_obstacle(|name| {
                    config.output.is_empty() || config.output.iter().any(|port| port.name == name)
                })
                .is_none()
    });
    if max_batch_size > 1 && stacks && config.dynamic_batching.is_none() && config.sequence_batching.is_none()
    {
        json["dynamic_batching"] = json!({});
    }

    let is_batched = max_batch_size > 0;
    if config.input.is_empty() {
        let inputs =
            signature.required_inputs().filter(|input| config.supplied_inputs().all(|n| *n != input.name));
        let describe = |input @ Value { name, dims, .. }: &Value| {
            input.tensor_type()?;
            ensure!(
                dims.is_some(),
                "the graph does not give the rank of input '{name}': list it in config.pbtxt"
            );
            port(input, is_batched)
        };
        json["input"] = inputs.map(describe).collect::<Result<_>>()?;
    }
    if config.output.is_empty() {
        let outputs =
            signature.outputs.iter().filter(|output| config.states().all(|s| s.output_name != output.name));
        let describe = |output @ Value { name, dims, .. }: &Value| {
            if dims.is_none() {
                warn!(
                    "{}: the graph does not give the rank of output '{name}'; it is listed as [-1]",
                    config.name
                );
            }
            port(output, is_batched)
        };
        json["output"] = outputs.map(describe).collect::<Result<_>>()?;
    }
    Ok(())
}

fn fixed_axis(signature: &Signature) -> Option<String> {
    let is_open =
        |value: &Value| matches!(value.dims.as_deref(), Some([Extent::Named(_) | Extent::Unknown, ..]));
    let value = signature.required_inputs().chain(&signature.outputs).find(|value| !is_open(value))?;
    Some(format!("'{}' {} does not begin with a dynamic axis", value.name, value.shape_text()))
}

/// A list that the user did write shows whether its dims leave room for a batch axis.
fn listed_obstacle(config: &Config, signature: &Signature) -> Option<String> {
    config.input.iter().chain(&config.output).find_map(|port| {
        let value =
            signature.inputs.iter().chain(&signature.outputs).find(|value| value.name == port.name)?;
        let has_every_axis = value.dims.as_ref()?.len() == port.graph_dims().len();
        has_every_axis.then(|| format!("the configuration gives every axis of '{}'", port.name))
    })
}

fn port(value: &Value, is_batched: bool) -> Result<Json> {
    let size = |extent: &Extent| if let Extent::Fixed(size @ 1..) = extent { *size as i64 } else { -1 };
    let dims =
        value.dims.as_ref().map_or(vec![-1], |dims| dims.iter().skip(is_batched.into()).map(size).collect());
    let mut port = json!({"name": value.name, "data_type": type_name(value.tensor_type()?), "dims": dims});
    // Triton has no way to write empty dims.
    if dims.is_empty() {
        port["dims"] = json!([1]);
        if is_batched {
            port["reshape"] = json!({"shape": []});
        }
    }
    Ok(port)
}
