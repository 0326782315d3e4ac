//! A configuration checked against its graph: what each run is fed, and what it fetches.

use std::ffi::CString;
use std::sync::Arc;

use super::config::{BatchInputKind, Config, Port};
use crate::error::c_text;
use crate::graph::{Extent, Signature, Value};
use crate::tensor::DType;
use crate::triton::{Unwritten, type_name};
use crate::workarounds::triton::configs::{StatePair, check_cached_reshape, check_state_order};
use crate::{Error, Result, bail, ensure};

pub struct Contract {
    pub is_batched: bool,
    /// Nobody has promised that outputs begin with the batch, so a lone request gets whatever the run gives.
    pub has_guessed_batch: bool,
    /// With a response cache: one of the clients' outputs, and a shape for it.
    pub cached_output: Option<Arc<Unwritten>>,
    /// A step of a sequence is run even if it was cancelled, since the next may rely on it.
    pub is_sequence: bool,
    /// A user's op may keep a state for each row of a sequence batch, which must then not be run in parts.
    pub keeps_rows: bool,
    pub feeds: Vec<Feed>,
    pub derived: Vec<Derived>,
    pub fetches: Vec<Fetch>,
}

/// A graph input that requests bring.
pub struct Feed {
    pub name: CString,
    pub dtype: DType,
    /// In a request, with the batch axis.
    pub rank: usize,
    pub layout: Layout,
    pub optional: bool,
    /// Triton gives a string correlation id in a buffer of the longest that it allows.
    pub is_padded: bool,
    /// A state with no initial value, which Triton starts with whatever its memory held before.
    pub starts_unset: bool,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Layout {
    /// Requests' rows follow each other along axis 0.
    Rows,
    /// Requests' elements follow each other in one flat list.
    Ragged,
    /// The graph has rank 0 where the configuration has ones.
    Scalar,
}

/// A graph input that we compute from the shapes of a feed.
pub struct Derived {
    pub name: CString,
    pub dtype: DType,
    pub kind: BatchInputKind,
    pub source: usize,
}

/// A graph output that goes to clients, to the sequence's state, or to both.
pub struct Fetch {
    pub name: CString,
    pub dtype: DType,
    /// As configured, with -1 in front for the batch.
    pub dims: Vec<i64>,
    /// Triton will apply a `reshape`, and relies on `dims` holding.
    pub is_reshaped: bool,
    pub is_state: bool,
    /// The graph's input of the same name. ORT then hands that back, and writes no memory that it was given.
    pub is_input: bool,
    /// The feed whose shape says how much of a flat output each request gets.
    pub scatter_source: Option<usize>,
}

impl Contract {
    pub fn new(config: &Config, signature: &Signature) -> Result<Self> {
        let checker = Checker { config, signature };
        refuse_what_triton_serves_wrongly(config)?;
        let mut feeds: Vec<_> =
            config.input.iter().map(|port| checker.client_feed(port)).collect::<Result<_>>()?;
        for input in config.controls() {
            feeds.push(Feed {
                is_padded: true,
                ..checker.feed(&input.name, input.control[0].data_type(), &[1])?
            });
        }
        for state in config.states() {
            let feed = checker.feed(&state.input_name, &state.data_type, &state.dims.0)?;
            feeds.push(Feed { starts_unset: state.initial_state.is_empty(), ..feed });
        }
        let source = |name: &String| {
            let index = config.input.iter().position(|port| port.name == *name && !port.optional);
            index.ok_or_else(|| Error::invalid(format!("source_input '{name}' is not a required input")))
        };
        let mut derived = Vec::new();
        for input in &config.batch_input {
            for name in &input.target_name {
                let (_, dtype) = find("input", &signature.inputs, name, &input.data_type)?;
                ensure!(
                    matches!(dtype, DType::I32 | DType::F32),
                    "batch_input '{name}' must be INT32 or FP32"
                );
                derived.push(Derived {
                    name: c_text(name),
                    dtype,
                    kind: input.kind,
                    source: source(&input.source_input[0])?,
                });
            }
        }
        for Value { name, .. } in signature.required_inputs() {
            let mut given = config.input.iter().map(|port| &port.name).chain(config.supplied_inputs());
            ensure!(
                given.any(|given| given == name),
                "the graph needs input '{name}', which the configuration lacks"
            );
        }

        let mut fetches = Vec::new();
        for port in &config.output {
            let scatter = config.batch_output.iter().find(|output| output.target_name.contains(&port.name));
            let scatter_source = scatter.map(|output| source(&output.source_input[0])).transpose()?;
            let fetch = checker.fetch(&port.name, &port.data_type, port.graph_dims(), scatter_source)?;
            fetches.push(Fetch { is_reshaped: port.reshape.is_some(), ..fetch });
        }
        for state in
            config.states().filter(|state| config.output.iter().all(|port| port.name != state.output_name))
        {
            fetches.push(checker.fetch(&state.output_name, &state.data_type, &state.dims.0, None)?);
        }
        let is_sequence = config.sequence_batching.is_some();
        Ok(Self {
            is_batched: config.is_batched(),
            has_guessed_batch: config.has_guessed_batch,
            cached_output: fetches.first().filter(|_| config.response_cache.enable).map(|fetch| {
                let shape = fetch.dims.iter().map(|&size| size.max(1) as usize).collect();
                Arc::new(Unwritten { name: fetch.name.clone(), dtype: fetch.dtype, shape })
            }),
            is_sequence,
            keeps_rows: is_sequence && !config.model_operations.op_library_filename.is_empty(),
            feeds,
            derived,
            fetches,
        })
    }
}

struct Checker<'a> {
    config: &'a Config,
    signature: &'a Signature,
}

impl Checker<'_> {
    fn with_batch(&self, dims: &[i64]) -> Vec<i64> {
        self.config.is_batched().then_some(-1).into_iter().chain(dims.iter().copied()).collect()
    }

    fn client_feed(&self, port: &Port) -> Result<Feed> {
        let name = &port.name;
        let (value, dtype) = find("input", &self.signature.inputs, name, &port.data_type)?;
        if port.optional {
            ensure!(value.optional, "input '{name}' cannot be optional: the graph has no initializer for it");
            ensure!(!self.config.is_batched(), "input '{name}' can be optional only with max_batch_size 0");
        }
        if !port.allow_ragged_batch {
            return Ok(Feed {
                optional: port.optional,
                ..self.feed(name, &port.data_type, port.graph_dims())?
            });
        }
        let is_flat =
            value.dims.as_deref().is_none_or(|dims| matches!(dims, [Extent::Named(_) | Extent::Unknown]));
        ensure!(is_flat, "ragged input '{name}' must be [-1] in the graph, not {}", value.shape_text());
        let rank = self.with_batch(port.graph_dims()).len();
        Ok(Feed {
            name: c_text(name),
            dtype,
            rank,
            layout: Layout::Ragged,
            optional: port.optional,
            is_padded: false,
            starts_unset: false,
        })
    }

    fn feed(&self, name: &str, data_type: &str, dims: &[i64]) -> Result<Feed> {
        let (value, dtype) = find("input", &self.signature.inputs, name, data_type)?;
        self.check_dims("input", value, dims)?;
        let layout =
            if value.dims.as_ref().is_some_and(Vec::is_empty) { Layout::Scalar } else { Layout::Rows };
        Ok(Feed {
            name: c_text(name),
            dtype,
            rank: self.with_batch(dims).len(),
            layout,
            optional: false,
            is_padded: false,
            starts_unset: false,
        })
    }

    fn fetch(
        &self,
        name: &str,
        data_type: &str,
        dims: &[i64],
        scatter_source: Option<usize>,
    ) -> Result<Fetch> {
        let (value, dtype) = find("output", &self.signature.outputs, name, data_type)?;
        if scatter_source.is_none() {
            self.check_dims("output", value, dims)?;
        }
        let is_state = self.config.states().any(|state| state.output_name == name);
        Ok(Fetch {
            name: c_text(name),
            dtype,
            dims: self.with_batch(dims),
            is_reshaped: false,
            is_state,
            is_input: self.signature.inputs.iter().any(|input| input.name == name),
            scatter_source,
        })
    }

    /// A dynamic size on either side fits any other, except that an input cannot be freer than the graph.
    fn check_dims(&self, side: &str, value: &Value, dims: &[i64]) -> Result<()> {
        let (Some(mut graph), name) = (value.dims.as_deref(), &value.name) else { return Ok(()) };
        let (shape, limit) = (value.shape_text(), self.config.max_batch_size);
        if graph.is_empty() && dims.iter().all(|&size| size == 1) {
            return Ok(());
        }
        if self.config.is_batched() {
            graph = match graph {
                [Extent::Named(_) | Extent::Unknown, rest @ ..] => rest,
                [Extent::Fixed(1), rest @ ..] if limit == 1 => rest,
                _ => {
                    bail!("max_batch_size is {limit}, but {side} '{name}' {shape} has no dynamic first axis")
                }
            };
        }
        let fits = |(extent, &size): (&Extent, &i64)| match *extent {
            Extent::Fixed(fixed @ 1..) => size == fixed as i64 || (size == -1 && side == "output"),
            _ => true,
        };
        ensure!(
            graph.len() == dims.len() && graph.iter().zip(dims).all(fits),
            "{side} '{name}' is {shape} in the graph, but {:?} in the configuration{}",
            self.with_batch(dims),
            if self.config.is_batched() { ", counting the batch axis" } else { "" }
        );
        Ok(())
    }
}

fn find<'a>(side: &str, values: &'a [Value], name: &str, data_type: &str) -> Result<(&'a Value, DType)> {
    let Some(value) = values.iter().find(|value| value.name == name) else {
        let names: Vec<_> = values.iter().filter(|value| !value.optional).map(|value| &value.name).collect();
        bail!("the graph has no {side} '{name}'; it has {names:?}");
    };
    let dtype = value.tensor_type()?;
    let in_graph = type_name(dtype);
    ensure!(
        in_graph == data_type,
        "{side} '{name}' is {in_graph} in the graph, but {data_type} in the configuration"
    );
    Ok((value, dtype))
}

fn refuse_what_triton_serves_wrongly(config: &Config) -> Result<()> {
    let pairs = config.states().map(|state| StatePair {
        input: &state.input_name,
        output: &state.output_name,
        shares_buffer: state.use_same_buffer_for_input_output,
    });
    check_state_order(pairs.collect())?;
    let mut cached = config.output.iter().filter(|_| config.response_cache.enable);
    cached.try_for_each(|port| check_cached_reshape(&port.name, &port.dims.0, port.graph_dims()))
}
