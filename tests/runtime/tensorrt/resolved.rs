//! A model as the TensorRT provider would see it, and the provider's rules for what it sees.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::ffi::CString;
use std::sync::Arc;

use rustops::Result;
use rustops::error::c_text;
use rustops::graph::onnx::{Model, ValueInfo};
use rustops::graph::{DOMAIN, Extent, Graph, OnnxFile, Signature};
use rustops::memory::{Place, Region};
use rustops::runtime::{Destination, Optimization, Runner, Session, SessionOptions};
use rustops::tensor::{DType, HostTensor};
use serde_json::{Value, json};

use crate::gpu_providers::{Options, RESOLVED, RUNTIME, accelerator, load_file, logged};

pub const POINTS: [&str; 3] = ["min", "opt", "max"];
/// ORT adds these for the CPU's kernels, after the providers have chosen their nodes.
const LATE_CASTS: &str = "InsertedPrecisionFreeCast_";
const GUARD: &str = "rustops_guard";
const OLD_GUARD: &str = "rustops_old_guard";

pub type Tensors = BTreeMap<String, HostTensor>;

pub struct Resolved {
    pub model: Model,
    pub provider: Options,
    pub log: String,
}

impl Resolved {
    /// The providers choose their nodes after ORT's basic optimisations.
    pub fn of(file: &OnnxFile, tensorrt: Value, adjust: impl FnOnce(&mut Value)) -> Result<Self> {
        let mut config = accelerator("tensorrt", tensorrt);
        config["optimization"]["graph"] = json!({"level": -1});
        adjust(&mut config);
        let saved = tempfile::Builder::new().suffix(".onnx").tempfile().unwrap();
        RESOLVED.set(Some(c_text(saved.path().to_str().unwrap())));
        let (options, log) = logged(|| load_file(file.clone(), &config));
        RESOLVED.take();
        let provider = options?.swap_remove(0);
        Ok(Self { model: OnnxFile::read(saved.path())?.model, provider, log })
    }

    pub fn count(&self, op: &str) -> usize {
        self.model.graph.node.iter().filter(|node| node.op_type() == op).count()
    }

    pub fn cuts(&self) -> usize {
        self.model.graph.node.iter().filter(|node| !node.is_standard()).count()
    }

    /// All that would enter an engine, wherever TensorRT were to cut.
    pub fn engine_inputs(&self) -> BTreeMap<&str, Option<&ValueInfo>> {
        let graph = &self.model.graph;
        let infos = graph.value_info.iter().chain(&graph.input).chain(&graph.output);
        let infos: HashMap<_, _> = infos.map(|info| (info.name(), info)).collect();
        let constants: HashSet<_> = graph.initializer.iter().map(|tensor| tensor.name()).collect();
        let typed = Graph::read(self.model.clone()).unwrap();
        let read = typed.nodes().filter(|node| node.domain != DOMAIN).flat_map(|node| typed.reads(node));
        let read: HashSet<_> = read.map(|value| typed.name(value)).collect();
        let names = graph.node.iter().flat_map(|node| &node.output).map(String::as_str);
        (names.chain(graph.input.iter().map(ValueInfo::name)))
            .filter(|name| read.contains(name) && !(name.starts_with(LATE_CASTS) || constants.contains(name)))
            .map(|name| (name, infos.get(name).copied()))
            .collect()
    }

    /// A value's entry in each profile.
    pub fn profile(&self, point: &str, value: &str) -> Vec<Vec<i64>> {
        let list = self.provider.get(&format!("trt_profile_{point}_shapes"));
        let entries =
            list.into_iter().flat_map(|list| list.split(',')).map(|entry| entry.split_once(':').unwrap());
        let numbers =
            |sizes: &str| sizes.split('x').map(|size| size.parse::<i32>().unwrap().into()).collect();
        entries.filter(|(name, _)| *name == value).map(|(_, sizes)| numbers(sizes)).collect()
    }

    pub fn has_profiles(&self) -> bool {
        self.provider.contains_key("trt_profile_min_shapes")
    }

    /// `GetSupportedList` wants a size or a name for each dimension, and `CreateNodeComputeInfoFromGraph` wants
    /// profiles for all dynamic inputs or none.
    pub fn assert_accepted(&self) {
        let (mut shapeless, mut unprofiled) = (Vec::new(), Vec::new());
        for (name, info) in self.engine_inputs() {
            let Some(dims) = info.and_then(ValueInfo::dims).filter(|dims| !dims.contains(&Extent::Unknown))
            else {
                shapeless.push(name);
                continue;
            };
            let is_dynamic = dims.iter().any(|dim| matches!(dim, Extent::Named(_)));
            if is_dynamic && self.has_profiles() && self.cuts() > 0 && self.profile("min", name).is_empty() {
                unprofiled.push(name);
            }
        }
        assert!(shapeless.is_empty(), "no shape specified: {shapeless:?}");
        assert!(unprofiled.is_empty(), "no associated shape profiles: {unprofiled:?}");
        // `DetectTensorRTGraphCycles` takes nodes of one name for one node.
        let cuts = self.model.graph.node.iter().filter(|node| !node.is_standard());
        assert_eq!(cuts.map(|node| node.name()).collect::<HashSet<_>>().len(), self.cuts());
    }

    /// Runs the model at each point of a profile, and holds every size, name and profile to what it computes.
    pub fn assert_true(&self, profile: usize, shape_at: impl Fn(&str, usize) -> Vec<usize>) {
        let described = self.engine_inputs();
        let mut model = self.model.clone();
        let graph = model.graph.mut_or_insert_default();
        graph.value_info.clear();
        let untyped = |name: &str| ValueInfo { name: Some(name.to_owned()), ..ValueInfo::default() };
        graph.output = described.keys().map(|name| untyped(name)).collect();
        // Loading guards the same nodes again, under the same names.
        let nodes = graph.node.iter_mut().flat_map(|node| node.input.iter_mut().chain(&mut node.output));
        let constants = graph.initializer.iter_mut().flat_map(|tensor| &mut tensor.name);
        let outputs = graph.output.iter_mut().flat_map(|info| &mut info.name);
        for name in nodes.chain(constants).chain(outputs) {
            *name = name.replace(GUARD, OLD_GUARD);
        }
        graph.node.iter_mut().for_each(|node| node.name = None);
        let (inputs, session) = (Signature::of(&model).inputs, on_cpu(model));
        for (point, word) in POINTS.into_iter().enumerate() {
            let input = |name: &str, dtype: Option<DType>| {
                let stated = self.profile(word, name).get(profile).cloned();
                let stated = stated.map(|shape| shape.into_iter().map(|size| size as usize).collect());
                HostTensor::filled(dtype.unwrap(), &stated.unwrap_or_else(|| shape_at(name, point)), 0x3c)
            };
            let inputs = inputs.iter().map(|own| (own.name.clone(), input(&own.name, own.dtype))).collect();
            let mut named = HashMap::new();
            for (name, tensor) in run(&session, &inputs) {
                let name = name.replace(OLD_GUARD, GUARD);
                let (dims, shape) = (described[&*name].unwrap().dims().unwrap(), tensor.shape());
                assert_eq!(dims.len(), shape.len(), "the rank of {name}");
                for (dim, &size) in dims.iter().zip(shape) {
                    let said = match dim {
                        Extent::Fixed(size) => *size,
                        name => *named.entry(name.to_string()).or_insert(size),
                    };
                    assert_eq!(said, size, "{name} is {shape:?}, and said to be {dims:?}");
                }
                let Some(entry) = self.profile(word, &name).into_iter().nth(profile) else { continue };
                let is_static = dims.iter().all(|dim| matches!(dim, Extent::Fixed(_)));
                let is_shape = entry.iter().map(|&size| size as usize).eq(shape.iter().copied());
                let is_content = is_static && entry.iter().map(|&size| size as f64).eq(tensor.to_f64());
                assert!(is_shape || is_content, "{name} is {shape:?}, and its {word} profile {entry:?}");
            }
        }
    }
}

pub fn on_cpu(model: Model) -> Arc<Session> {
    let saved = tempfile::NamedTempFile::new().unwrap();
    let file = OnnxFile { path: saved.path().to_owned(), model };
    std::fs::write(&file.path, file.to_bytes().unwrap()).unwrap();
    let options = SessionOptions { optimization: Optimization::Off, ..SessionOptions::default() };
    Arc::new(Session::load(*RUNTIME, file, options).unwrap())
}

pub fn run(session: &Arc<Session>, inputs: &Tensors) -> Tensors {
    let mut runner = Runner::new(session.clone()).unwrap();
    let input_names: Vec<CString> = inputs.keys().map(|name| c_text(name)).collect();
    // SAFETY: the tensors outlive the run.
    let borrow = |own: &HostTensor| unsafe {
        runner.borrow(own.dtype(), own.shape().to_vec(), Region::of(own.bytes()))
    };
    let bound: Vec<_> = input_names
        .iter()
        .zip(inputs.values())
        .map(|(name, tensor)| (&**name, borrow(tensor).unwrap()))
        .collect();
    let outputs = session.signature.outputs.iter().map(|output| output.name.clone());
    let names: Vec<_> = outputs.clone().map(|name| c_text(&name)).collect();
    let wanted: Vec<_> = names.iter().map(|name| (&**name, Destination::Anywhere(Place::Host))).collect();
    outputs.zip(runner.run(&bound, &wanted).unwrap().iter().map(|value| value.to_host().unwrap())).collect()
}
