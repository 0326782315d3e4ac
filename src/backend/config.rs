//! The parts of a model's configuration that a backend acts on, from Triton's JSON.

use std::collections::BTreeMap;

use serde::{Deserialize, Deserializer};

use crate::settings::Settings;
use crate::{Error, Result};

#[derive(Debug, Default, Deserialize)]
#[serde(default)]
pub struct Config {
    pub name: String,
    pub max_batch_size: u32,
    pub input: Vec<Port>,
    pub output: Vec<Port>,
    pub batch_input: Vec<BatchInput>,
    pub batch_output: Vec<BatchOutput>,
    pub dynamic_batching: Option<serde::de::IgnoredAny>,
    pub sequence_batching: Option<SequenceBatching>,
    pub default_model_filename: String,
    pub cc_model_filenames: BTreeMap<String, String>,
    pub parameters: BTreeMap<String, Parameter>,
    pub optimization: Optimization,
    pub model_operations: ModelOperations,
    pub response_cache: Switch,
    pub model_warmup: Vec<Sample>,
    /// Whether `max_batch_size` is auto-complete's, and not the user's.
    #[serde(skip)]
    pub has_guessed_batch: bool,
}

impl Config {
    pub fn parse(json: &serde_json::Value) -> Result<Self> {
        Self::deserialize(json)
            .map_err(|error| Error::invalid(format!("cannot read the configuration: {error}")))
    }

    pub fn settings(&self) -> Settings<'_> {
        Settings::new("parameter", self.parameters.iter().map(|(key, value)| (key, &value.string_value)))
    }

    pub fn is_batched(&self) -> bool {
        self.max_batch_size > 0
    }

    /// Whether the batch size is all that can change the shapes of a run's inputs.
    pub fn has_fixed_shapes(&self) -> bool {
        let dims = self.input.iter().map(|port| &port.dims).chain(self.states().map(|state| &state.dims));
        !dims.flat_map(|dims| &dims.0).any(|&size| size == -1)
    }

    pub fn controls(&self) -> impl Iterator<Item = &ControlInput> {
        self.sequence_batching.iter().flat_map(|sequence| &sequence.control_input)
    }

    pub fn states(&self) -> impl Iterator<Item = &State> {
        self.sequence_batching.iter().flat_map(|sequence| &sequence.state)
    }

    /// The graph inputs that Triton or we supply, rather than the client.
    pub fn supplied_inputs(&self) -> impl Iterator<Item = &String> {
        let targets = self.batch_input.iter().flat_map(|input| &input.target_name);
        targets
            .chain(self.controls().map(|control| &control.name))
            .chain(self.states().map(|state| &state.input_name))
    }
}

/// An input or an output.
#[derive(Debug, Default, Deserialize)]
#[serde(default)]
pub struct Port {
    pub name: String,
    pub data_type: String,
    pub dims: Dims,
    pub reshape: Option<Reshape>,
    pub optional: bool,
    pub allow_ragged_batch: bool,
}

impl Port {
    /// The shape on the graph's side, without the batch.
    pub fn graph_dims(&self) -> &[i64] {
        &self.reshape.as_ref().map_or(&self.dims, |reshape| &reshape.shape).0
    }
}

#[derive(Debug, Default, Deserialize)]
#[serde(default)]
pub struct Reshape {
    pub shape: Dims,
}

/// Sizes, with -1 for any.
#[derive(Debug, Default)]
pub struct Dims(pub Vec<i64>);

impl<'de> Deserialize<'de> for Dims {
    /// Protobuf's JSON writes 64-bit numbers as strings, and Triton turns only some of them back.
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let size = |value: serde_json::Value| value.as_i64().or_else(|| value.as_str()?.parse().ok());
        let sizes: Option<_> = Vec::deserialize(deserializer)?.into_iter().map(size).collect();
        sizes.map(Self).ok_or_else(|| serde::de::Error::custom("a dimension is not a whole number"))
    }
}

#[derive(Debug, Deserialize)]
pub struct BatchInput {
    pub kind: BatchInputKind,
    pub target_name: Vec<String>,
    pub data_type: String,
    pub source_input: [String; 1],
}

#[derive(Clone, Copy, Debug, Deserialize)]
pub enum BatchInputKind {
    #[serde(rename = "BATCH_ELEMENT_COUNT")]
    ElementCount,
    #[serde(rename = "BATCH_ACCUMULATED_ELEMENT_COUNT")]
    AccumulatedCount,
    #[serde(rename = "BATCH_ACCUMULATED_ELEMENT_COUNT_WITH_ZERO")]
    AccumulatedCountWithZero,
    #[serde(rename = "BATCH_MAX_ELEMENT_COUNT_AS_SHAPE")]
    MaxCountAsShape,
    #[serde(rename = "BATCH_ITEM_SHAPE")]
    ItemShape,
    #[serde(rename = "BATCH_ITEM_SHAPE_FLATTEN")]
    ItemShapeFlatten,
}

/// Its only kind is BATCH_SCATTER_WITH_INPUT_SHAPE.
#[derive(Debug, Deserialize)]
pub struct BatchOutput {
    pub target_name: Vec<String>,
    pub source_input: [String; 1],
}

#[derive(Debug, Default, Deserialize)]
#[serde(default)]
pub struct SequenceBatching {
    pub control_input: Vec<ControlInput>,
    pub state: Vec<State>,
}

#[derive(Debug, Deserialize)]
pub struct ControlInput {
    pub name: String,
    pub control: [Control; 1],
}

#[derive(Debug, Default, Deserialize)]
#[serde(default)]
pub struct Control {
    data_type: String,
    int32_false_true: Vec<i32>,
    fp32_false_true: Vec<f32>,
    bool_false_true: Vec<bool>,
}

impl Control {
    pub fn data_type(&self) -> &str {
        match self {
            _ if !self.int32_false_true.is_empty() => "TYPE_INT32",
            _ if !self.fp32_false_true.is_empty() => "TYPE_FP32",
            _ if !self.bool_false_true.is_empty() => "TYPE_BOOL",
            _ => &self.data_type,
        }
    }
}

#[derive(Debug, Default, Deserialize)]
#[serde(default)]
pub struct State {
    pub input_name: String,
    pub output_name: String,
    pub data_type: String,
    pub dims: Dims,
    pub initial_state: Vec<serde::de::IgnoredAny>,
    pub use_same_buffer_for_input_output: bool,
}

/// An entry of `model_warmup`.
#[derive(Debug, Default, Deserialize)]
#[serde(default)]
pub struct Sample {
    pub name: String,
    pub batch_size: u32,
    pub inputs: BTreeMap<String, SampleInput>,
    count: u32,
}

impl Sample {
    pub fn runs(&self) -> u32 {
        if self.batch_size == 0 { 0 } else { self.count.max(1) }
    }
}

/// It is all zeros, unless it is random or from a file.
#[derive(Debug, Default, Deserialize)]
#[serde(default)]
pub struct SampleInput {
    pub data_type: String,
    pub dims: Dims,
    pub random_data: Option<bool>,
    pub input_data_file: Option<String>,
}

#[derive(Debug, Default, Deserialize)]
#[serde(default)]
pub struct Parameter {
    pub string_value: String,
}

#[derive(Debug, Default, Deserialize)]
#[serde(default)]
pub struct Optimization {
    pub graph: GraphOptimization,
    pub execution_accelerators: Accelerators,
    pub cuda: CudaOptimization,
    /// On if absent, like the next.
    pub input_pinned_memory: Option<Switch>,
    pub output_pinned_memory: Option<Switch>,
}

#[derive(Debug, Default, Deserialize)]
#[serde(default)]
pub struct CudaOptimization {
    pub graphs: bool,
}

#[derive(Debug, Default, Deserialize)]
#[serde(default)]
pub struct GraphOptimization {
    pub level: i32,
}

#[derive(Debug, Default, Deserialize)]
#[serde(default)]
pub struct Accelerators {
    pub gpu_execution_accelerator: Vec<Accelerator>,
    pub cpu_execution_accelerator: Vec<Accelerator>,
}

#[derive(Debug, Default, Deserialize)]
#[serde(default)]
pub struct Accelerator {
    pub name: String,
    pub parameters: BTreeMap<String, String>,
}

#[derive(Debug, Default, Deserialize)]
#[serde(default)]
pub struct ModelOperations {
    pub op_library_filename: Vec<String>,
}

#[derive(Debug, Default, Deserialize)]
#[serde(default)]
pub struct Switch {
    pub enable: bool,
}
