//! A model file, through everything that loading does before ORT gets it.

mod mutations;
mod patterns;

use std::collections::HashSet;

use arbitrary::Unstructured;
use protobuf::Message;
use rustops::graph::onnx::{Graph, Model, Node, ValueInfo};
use rustops::graph::{self, Rewrite, Rows, Settings, Signature, Target};

pub fn check(data: &[u8]) {
    if let Ok(file) = model_file(&mut Unstructured::new(data)) {
        let _ = load(file);
    }
}

/// Mostly a valid pattern with some changes to its structure, and now and then to its bytes.
fn model_file(source: &mut Unstructured) -> arbitrary::Result<Vec<u8>> {
    let Some(pattern) = patterns::ALL.get(source.choose_index(patterns::ALL.len() + 1)?) else {
        return Ok(source.bytes(source.len())?.to_vec());
    };
    let mut model = pattern();
    for _ in 0..source.int_in_range(0..=12)? {
        mutations::mutate(&mut model, source)?;
    }
    let mut file = model.write_to_bytes().expect("a small model");
    for _ in 0..source.int_in_range(0..=15u8)?.saturating_sub(12) {
        let at = source.choose_index(file.len())?;
        file[at] = source.arbitrary()?;
    }
    Ok(file)
}

/// Returns the rewrites for the CPU.
fn load(file: Vec<u8>) -> rustops::Result<Vec<Rewrite>> {
    let original = graph::parse(&file.into())?;
    for has_tf32 in [false, true] {
        prepare(&original, Target::Cuda, has_tf32).ok();
    }
    prepare(&original, Target::Cpu, false)
}

fn prepare(original: &Model, target: Target, has_tf32: bool) -> rustops::Result<Vec<Rewrite>> {
    Signature::of(original).batching_obstacle();
    // Auto-complete does this before anything has checked the model.
    let rows = Rows::of(&original.clone().into())?;
    rows.batching_obstacle().or(rows.stacking_obstacle(|_| true));
    let settings = Settings { has_tf32, release: 19, lacks_kernel: &|_, _, _| true, ..Settings::new(target) };
    let prepared = graph::prepare(original.clone().into(), &settings)?;
    let is_unsettled = |node: &graph::Node| node.domain == graph::DOMAIN && node.op.starts_with("Adopted");
    assert!(!prepared.graph.all_nodes().any(is_unsettled));
    graph::has_static_output_shapes(&prepared.graph);
    let mut model = prepared.graph.write();

    // A declaration may be filled in, or lose a stale size.
    let names = |model: &Model| Vec::from_iter(model.graph.output.iter().map(|own| own.name().to_owned()));
    assert_eq!(names(&model), names(original));
    for (own, old) in model.graph.output.iter().zip(&original.graph.output) {
        assert_eq!(own.dtype(), old.dtype().or(own.dtype()), "{:?}", original.graph);
    }
    // A function sees only its own inputs.
    let functions_are_closed = original.functions.iter().all(|function| {
        let output =
            function.output.iter().map(|name| ValueInfo { name: Some(name.clone()), ..ValueInfo::default() });
        let body = Graph { node: function.node.clone(), output: output.collect(), ..Graph::default() };
        is_well_formed(&body, &function.input.iter().map(String::as_str).collect())
    });
    if functions_are_closed && is_well_formed(&original.graph, &HashSet::new()) {
        assert!(is_well_formed(&model.graph, &HashSet::new()), "{:?}", model.graph.node);
        let required =
            |model| Vec::from_iter(Signature::of(model).required_inputs().map(|input| input.name.clone()));
        assert_eq!(required(&model), required(original));
        graph::validate(&mut model).expect("every constant keeps its data");
    }
    Ok(prepared.speed.rewrites)
}

fn writes(node: &Node) -> impl Iterator<Item = &str> {
    node.output.iter().map(String::as_str).filter(|name| !name.is_empty())
}

/// Whether each value is made once, and before it is read.
fn is_well_formed<'a>(graph: &'a Graph, outer: &HashSet<&'a str>) -> bool {
    let mut known = outer.clone();
    if !graph.initializer.iter().all(|tensor| known.insert(tensor.name())) {
        return false;
    }
    known.extend(graph.input.iter().map(ValueInfo::name));
    let nodes_fit = graph.node.iter().all(|node| {
        node.input.iter().all(|name| name.is_empty() || known.contains(name.as_str()))
            && node.subgraphs().all(|inner| is_well_formed(inner, &known))
            && writes(node).all(|name| known.insert(name))
    });
    nodes_fit && !known.contains("") && graph.output.iter().all(|output| known.contains(output.name()))
}

#[test]
fn the_patterns_are_well_formed_and_fire_the_passes() {
    let mut fired = HashSet::new();
    for pattern in patterns::ALL {
        assert!(is_well_formed(&pattern().graph, &HashSet::new()));
        let rewrites = load(pattern().write_to_bytes().unwrap()).unwrap();
        fired.extend(rewrites.into_iter().map(|rewrite| rewrite.description));
    }
    let always = [
        "traced deformable",
        "DeformConv",
        "GridSample",
        "RoiAlign",
        "LayerNorm",
        "offsets",
        "BatchNorm",
        "an activ",
        "an output",
    ];
    // These need a CPU on which plain convolutions are taken over.
    let layers =
        ["a convolution", "MatMul", "attention", "a residual Add is", "a residual Add after", "a layer"];
    let has_fired = |start: &&str| fired.iter().any(|description| description.starts_with(start));
    assert!(always.iter().all(has_fired), "{fired:#?}");
    assert!(layers.iter().all(has_fired) || !has_fired(&layers[0]), "{fired:#?}");
}
