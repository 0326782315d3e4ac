//! A pipeline in a model's configuration.

use std::path::Path;

use serde_json::{Value as Json, json};

use crate::backend::config::{self, Config};
use crate::pipeline::{Argument, Field, Pipeline, Port, holds_pipeline};
use crate::settings::Settings;
use crate::triton::type_name;
use crate::{Result, bail, ensure};

/// `None` for a model of tensors, which is any that names its file or has a model.onnx, unless a parameter
/// says.
pub fn read_pipeline(config: &Config, folder: &Path, settings: &mut Settings) -> Result<Option<Pipeline>> {
    let names_file = !config.default_model_filename.is_empty() || !config.cc_model_filenames.is_empty();
    let is_wanted = settings.flag("pipeline")?.unwrap_or_else(|| !names_file && holds_pipeline(folder));
    is_wanted.then(|| Pipeline::read(folder, None, settings)).transpose()
}

/// Completes `json`, which `config` was read from. `default_batch` is 0 where batching is turned off.
pub fn complete(json: &mut Json, config: &Config, pipeline: &Pipeline, default_batch: u32) {
    let max_batch_size = if config.is_batched() { config.max_batch_size } else { default_batch };
    json["max_batch_size"] = json!(max_batch_size);
    if max_batch_size > 1 && config.dynamic_batching.is_none() && config.sequence_batching.is_none() {
        json["dynamic_batching"] = json!({});
    }
    let describe =
        |Port { name, dtype, dims }| json!({"name": name, "data_type": type_name(dtype), "dims": dims});
    if config.input.is_empty() {
        let input = |argument: Argument| {
            let mut port = describe(argument.port());
            port["optional"] = json!(argument != Argument::Image);
            port["allow_ragged_batch"] = json!(max_batch_size > 0 && argument.port().dims.contains(&-1));
            port
        };
        json["input"] = pipeline.arguments().into_iter().map(input).collect();
    }
    if config.output.is_empty() {
        json["output"] = pipeline.fields().into_iter().map(|field| describe(field.port())).collect();
    }
}

/// Those that the configuration lists, which may be only some.
pub fn listed(config: &Config, pipeline: &Pipeline) -> Result<(Vec<Argument>, Vec<Field>)> {
    ensure!(
        config.sequence_batching.is_none() && config.batch_input.is_empty() && config.batch_output.is_empty(),
        "a pipeline cannot have sequence_batching, batch_input or batch_output"
    );
    let arguments = find_all("input", &config.input, pipeline.arguments(), Argument::port)?;
    ensure!(arguments.contains(&Argument::Image), "a pipeline needs the input 'image'");
    Ok((arguments, find_all("output", &config.output, pipeline.fields(), Field::port)?))
}

fn find_all<T: Copy>(
    side: &str,
    listed: &[config::Port],
    known: Vec<T>,
    port: fn(T) -> Port,
) -> Result<Vec<T>> {
    let find = |config::Port { name, data_type, dims, reshape, .. }: &config::Port| {
        let Some(&found) = known.iter().find(|&&own| port(own).name == name) else {
            let names: Vec<_> = known.iter().map(|&own| port(own).name).collect();
            bail!(
                "the pipeline has no {side} '{name}', only {}. To serve the network's tensors instead, \
                 name its file in default_model_filename",
                names.join(", ")
            );
        };
        let (wanted_type, wanted) = (type_name(port(found).dtype), port(found).dims);
        ensure!(
            data_type == wanted_type && dims.0 == wanted && reshape.is_none(),
            "{side} '{name}' must be {wanted_type} with dims {wanted:?}, and no reshape"
        );
        Ok(found)
    };
    listed.iter().map(find).collect()
}
