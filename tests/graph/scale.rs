//! Loading does work in step with a graph's size, also where many nodes share one value.

use std::collections::HashSet;

use protobuf::Message;
use rustops::graph::onnx::{Model, Node, Opset, ValueInfo};
use rustops::graph::values::from_host;
use rustops::graph::{self, Extent, Signature};
use rustops::tensor::{DType, HostTensor};

/// The nodes that lead from one value to the next.
type Link = fn(&str, &str) -> Vec<Node>;

fn op(name: &str, inputs: &[&str], output: &str) -> Node {
    Node::of("", name, inputs, &[output])
}

/// A chain of links, loaded as a CPU session loads it.
fn load(link: Link, links: usize) -> Model {
    let mut model = Model { ir_version: Some(9), ..Model::default() };
    model.opset_import.push(Opset { version: Some(19), ..Opset::default() });
    let graph = model.graph.mut_or_insert_default();
    let declare = |name: &str| ValueInfo::of(name, DType::F32, Some(&vec![Extent::Fixed(32); 4]));
    graph.input = vec![declare("0"), declare("x")];
    for (name, shape) in [("weight", &[128, 128, 3, 3][..]), ("scale", &[])] {
        graph.initializer.push(from_host(name, &HostTensor::filled(DType::F32, shape, 0x3f)));
    }
    graph.node = (0..links).flat_map(|at| link(&at.to_string(), &(at + 1).to_string())).collect();
    graph.value_info = (1..links).map(|at| ValueInfo::of(&at.to_string(), DType::F32, None)).collect();
    graph.output.push(ValueInfo::of(&links.to_string(), DType::F32, None));

    let mut model = graph::parse(&model.write_to_bytes().unwrap().into()).unwrap();
    Signature::of(&model);
    graph::validate(&mut model).unwrap();
    graph::Rows::follow(&model);
    graph::claim(&mut model).unwrap();
    graph::optimize(&mut model, graph::Target::Cpu, false);
    graph::add_guards(&mut model, 19, graph::Target::Cpu).unwrap();
    graph::has_static_output_shapes(&model);
    model
}

#[test]
fn a_shared_weight_stays_shared() {
    let model = load(|from, to| vec![op("Conv", &[from, "weight"], to)], 100);
    assert_eq!(model.graph.node.iter().map(|node| &node.input[1]).collect::<HashSet<_>>().len(), 1);
}

#[test]
fn folding_makes_only_so_many_copies_of_a_shared_weight() {
    let link = |from: &str, to: &str| {
        let between = format!("{to}'");
        vec![op("DeformConv", &[from, "weight", "x"], &between), op("Mul", &[&between, "scale"], to)]
    };
    let model = load(link, 1000);
    // A copy for each would be 590 MB.
    assert!(model.compute_size() < 100 << 20);
    let unfolded = model.graph.node.iter().filter(|node| node.is("Mul")).count();
    assert!((1..1000).contains(&unfolded), "{unfolded}");
}

/// `cargo test --test graph scale -- --ignored --nocapture`
#[test]
#[ignore = "it only prints times"]
fn times() {
    let links: [(&str, Link); 6] = [
        ("our ops", |from, to| vec![Node::of("mmcv", "grid_sampler", &[from, "x"], &[to])]),
        ("domains", |from, to| vec![Node::of(to, "Op", &[from], &[to])]),
        ("samplers", |from, to| vec![op("GridSample", &[from, "x"], to)]),
        ("convolutions", |from, to| vec![op("Conv", &[from, "weight"], to)]),
        ("residuals", |from, to| {
            vec![op("Conv", &["x", "weight"], &format!("{to}'")), op("Add", &[&format!("{to}'"), from], to)]
        }),
        ("scales", |from, to| {
            vec![op(
                if from == "0" { "Conv" } else { "Mul" },
                &[from, if from == "0" { "weight" } else { "scale" }],
                to,
            )]
        }),
    ];
    for (name, link) in links {
        for count in [10_000, 100_000] {
            let start = std::time::Instant::now();
            load(link, count / link("0", "1").len());
            println!("{count} nodes, {name}: {:.2?}", start.elapsed());
        }
    }
}
