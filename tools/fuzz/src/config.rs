//! A model's configuration, against a graph's signature: all that is read before a session exists.

use std::path::Path;

use arbitrary::{Result, Unstructured};
use rustops::backend::config::Config;
use rustops::backend::contract::Contract;
use rustops::backend::parameters::Parameters;
use rustops::backend::{auto_complete, batch_input, warm_up};
use rustops::graph::onnx::{Model, Tensor, ValueInfo};
use rustops::graph::{Extent, Rows, Signature};
use rustops::tensor::DType;
use rustops::triton::type_name;
use serde_json::{Value as Json, json};

const NAMES: [&str; 6] = ["a", "b", "c", "d", "", "é\0\""];
const TYPES: [DType; 4] = [DType::F32, DType::I32, DType::String, DType::Bool];
/// Either small, or more than any machine has.
const SIZES: [i64; 9] = [1, -1, 2, 3, 0, -2, 1 << 45, i64::MAX, i64::MIN];
const KEYS: &str = "batching rewriting execution_mode intra_op_thread_count inter_op_thread_count enable_mem_arena \
    enable_mem_pattern memory.enable_memory_arena_shrinkage session.use_device_allocator_for_initializers \
    profile_file_prefix cudnn_conv_algo_search arena_extend_strategy gpu_mem_limit do_copy_in_default_stream Unknown";
const KINDS: &str = "ELEMENT_COUNT ACCUMULATED_ELEMENT_COUNT ACCUMULATED_ELEMENT_COUNT_WITH_ZERO \
    MAX_ELEMENT_COUNT_AS_SHAPE ITEM_SHAPE ITEM_SHAPE_FLATTEN";

pub fn check(data: &[u8]) {
    let _ = run(&mut Unstructured::new(data));
}

fn run(u: &mut Unstructured) -> Result<()> {
    let (model, mut json) = (model(u)?, config(u)?);
    let (signature, rows) =
        (Signature::of(&model), Rows::of(&model.clone().into()).expect("a graph with no nodes"));
    for _ in 0..u.int_in_range(0..=2)? {
        damage(u, &mut json)?;
    }
    let Ok(mut config) = Config::parse(&json) else { return Ok(()) };
    let _ = Parameters::parse(&config, &mut config.settings(), u.arbitrary()?, Default::default());
    for (name, input) in config.model_warmup.iter().flat_map(|sample| &sample.inputs) {
        let _ = warm_up::tensor(&config, name, input, Path::new("absent"));
    }
    if !auto_complete::is_complete(&config) {
        if auto_complete::complete(
            &mut json,
            &config,
            &signature,
            &rows,
            u.int_in_range(0..=4)?,
            u.arbitrary()?,
        )
        .is_err()
        {
            return Ok(());
        }
        config = Config::parse(&json).expect("what auto-complete writes can be read");
    }
    let Ok(contract) = Contract::new(&config, &signature) else { return Ok(()) };

    // A batch indexes by these, with no further check.
    assert!(contract.feeds.iter().all(|feed| !contract.is_batched || (feed.rank > 0 && !feed.optional)));
    let sources = contract.fetches.iter().filter_map(|fetch| fetch.scatter_source);
    let mut sources = sources.chain(contract.derived.iter().map(|derived| derived.source));
    assert!(sources.all(|source| !contract.feeds[source].optional));
    for derived in &contract.derived {
        let rank = contract.feeds[derived.source].rank;
        let shape = |u: &mut Unstructured| (0..rank).map(|_| u.int_in_range(0..=4usize)).collect();
        let shapes: Vec<Vec<_>> = list(u, 3, shape)?;
        let shapes: Vec<_> = shapes.iter().map(Vec::as_slice).collect();
        if let Ok(tensor) = batch_input::compute(derived.kind, derived.dtype, &shapes) {
            assert_eq!(tensor.dtype(), derived.dtype);
        }
    }
    Ok(())
}

fn list<T>(
    u: &mut Unstructured,
    most: usize,
    item: impl Fn(&mut Unstructured) -> Result<T>,
) -> Result<Vec<T>> {
    (0..u.int_in_range(0..=most)?).map(|_| item(u)).collect()
}

fn word(u: &mut Unstructured, words: &'static str) -> Result<&'static str> {
    u.choose(&words.split(' ').collect::<Vec<_>>()).copied()
}

fn model(u: &mut Unstructured) -> Result<Model> {
    let value = |u: &mut Unstructured| {
        let named = |name: &str| Extent::Named(name.to_owned());
        let extents =
            [named("n"), Extent::Unknown, named("m"), Extent::Fixed(1), Extent::Fixed(2), Extent::Fixed(0)];
        let dims = list(u, 3, |u| u.choose(&extents).cloned())?;
        let is_ranked = !u.ratio(1, 8)?;
        Ok(ValueInfo::of(u.choose(&NAMES)?, *u.choose(&TYPES)?, is_ranked.then_some(&dims)))
    };
    let mut model = Model::default();
    let graph = model.graph.mut_or_insert_default();
    (graph.input, graph.output) = (list(u, 3, value)?, list(u, 2, value)?);
    let initializer = |name: &&str| Tensor { name: Some((*name).to_owned()), ..Tensor::default() };
    graph.initializer = list(u, 1, |u| u.choose(&NAMES).map(initializer))?;
    Ok(model)
}

fn dims(u: &mut Unstructured) -> Result<Vec<i64>> {
    list(u, 3, |u| u.choose(&SIZES).copied())
}

/// The fields of every kind of entry at once. Each kind ignores those of the others.
fn entry(u: &mut Unstructured) -> Result<Json> {
    let (name, other, data_type) = (u.choose(&NAMES)?, u.choose(&NAMES)?, type_name(*u.choose(&TYPES)?));
    let reshape = u.ratio(1, 4)?.then_some(json!({"shape": dims(u)?}));
    Ok(json!({
        "name": name, "data_type": data_type, "dims": dims(u)?, "reshape": reshape,
        "optional": u.ratio(1, 8)?, "allow_ragged_batch": u.ratio(1, 8)?,
        "kind": format!("BATCH_{}", word(u, KINDS)?), "target_name": [name], "source_input": [other],
        "control": [{"data_type": data_type, "int32_false_true": list(u, 1, |_| Ok(1))?}],
        "input_name": name, "output_name": other, "random_data": u.arbitrary::<Option<bool>>()?,
    }))
}

fn config(u: &mut Unstructured) -> Result<Json> {
    let parameter = |u: &mut Unstructured| {
        Ok((word(u, KEYS)?.to_owned(), json!({"string_value": u.arbitrary::<&str>()?})))
    };
    let sample = |u: &mut Unstructured| {
        let (name, count) = (*u.choose(&NAMES)?, u.arbitrary::<u32>()?);
        Ok(json!({"batch_size": u.int_in_range(0..=2)?, "count": count, "inputs": {name: entry(u)?}}))
    };
    let sequences =
        |u: &mut Unstructured| Ok(json!({"control_input": list(u, 1, entry)?, "state": list(u, 1, entry)?}));
    Ok(json!({
        "max_batch_size": u.int_in_range(0..=2)?, "input": list(u, 2, entry)?, "output": list(u, 2, entry)?,
        "batch_input": list(u, 1, entry)?, "batch_output": list(u, 1, entry)?,
        "sequence_batching": list(u, 1, sequences)?.pop(), "model_warmup": list(u, 1, sample)?,
        "optimization": {"graph": {"level": u.int_in_range(-2..=3)?}},
        "parameters": Json::Object(list(u, 2, parameter)?.into_iter().collect()),
    }))
}

/// Puts a value of any type somewhere in the tree.
fn damage(u: &mut Unstructured, json: &mut Json) -> Result<()> {
    let mut children: Vec<_> = match json {
        Json::Array(values) => values.iter_mut().collect(),
        Json::Object(fields) => fields.values_mut().collect(),
        _ => Vec::new(),
    };
    if !children.is_empty() {
        let child = children.swap_remove(u.choose_index(children.len())?);
        if u.ratio(3, 4)? {
            return damage(u, child);
        }
        let size = u.choose(&SIZES)?;
        let others = [
            json!(null),
            json!(size),
            json!(size.to_string()),
            json!(0.5),
            json!([]),
            json!({}),
            json!(true),
        ];
        *child = u.choose(&others)?.clone();
    }
    Ok(())
}
