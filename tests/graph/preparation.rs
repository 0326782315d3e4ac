//! What is written into a graph, and learnt from it, before ORT sees it.

use rustops::graph::onnx::{Model, Node, ValueInfo};
use rustops::graph::values::from_host;
use rustops::graph::{Extent, Graph, Settings, Stage, Target, has_static_output_shapes};
use rustops::ops;
use rustops::tensor::{DType, HostTensor};

fn model(nodes: Vec<Node>) -> Model {
    let mut model = Model { ir_version: Some(8), ..Model::default() };
    let graph = model.graph.mut_or_insert_default();
    let dims = [Extent::Named("batch".to_owned()), Extent::Fixed(4), Extent::Fixed(10), Extent::Unknown];
    graph.input.push(ValueInfo::of("x", DType::F16, Some(&dims)));
    graph.initializer.push(from_host("weight", &HostTensor::filled(DType::F16, &[6, 4, 3, 3], 0)));
    graph.node = nodes;
    model
}

fn claimed(nodes: Vec<Node>) -> Graph {
    let mut graph = Graph::read(model(nodes)).unwrap();
    Stage::Claim.run(&mut graph, &Settings::new(Target::Cpu));
    graph
}

fn deform_conv() -> Node {
    Node::of("mmdeploy", "MMCVModulatedDeformConv2d", &["x", "x", "x", "weight", ""], &["y"])
        .with("stride", [2, 2])
}

#[test]
fn claimed_nodes_get_the_shapes_that_tensorrt_needs() {
    let graph = claimed(vec![deform_conv()]);
    assert!(graph.is_changed());
    let model = graph.write();
    let (node, info) = (&model.graph.node[0], &model.graph.value_info[0]);
    assert_eq!((node.domain(), node.input.len(), model.opset_import[0].domain()), ("rustops", 4, "rustops"));
    let dims = vec![Extent::Named("batch".to_owned()), Extent::Fixed(6), Extent::Fixed(4), Extent::Unknown];
    assert_eq!((info.name(), info.dtype(), info.dims()), ("y", Some(DType::F16), Some(dims)));
}

#[test]
fn standard_ops_and_generic_names_in_other_domains_are_left_alone() {
    assert!(!claimed(vec![Node::of("", "NonMaxSuppression", &["x", "x"], &["y"])]).is_changed());
    let model = claimed(vec![Node::of("acme", "LayerNorm", &["x"], &["y"])]).write();
    assert_eq!(model.graph.node[0].domain(), "acme");
}

#[test]
fn an_op_of_either_openmmlab_domain_is_claimed_in_both() {
    const DOMAINS: [&str; 2] = ["mmdeploy", "mmcv"];
    for op in ops::registry().filter(|op| op.domains.iter().any(|domain| DOMAINS.contains(domain))) {
        for (domain, name) in
            DOMAINS.into_iter().flat_map(|domain| op.names().map(move |name| (domain, name)))
        {
            let model = claimed(vec![Node::of(domain, name, &["x"], &["y"])]).write();
            assert_ne!(model.graph.node[0].domain(), domain, "{name}");
        }
    }
}

#[test]
fn shapes_are_static_unless_a_requests_values_can_reach_them() {
    let node = |op, inputs: &[&str], output| Node::of("", op, inputs, &[output]);
    let rotated = Node::of("mmdeploy", "NMSRotated", &["x", "x"], &["y"]);
    for (nodes, is_static) in [
        (vec![deform_conv()], true),
        (vec![node("Shape", &["x"], "s"), node("Abs", &["s"], "t"), node("Reshape", &["x", "t"], "y")], true),
        (vec![node("Cast", &["x"], "s"), node("Abs", &["s"], "t"), node("Reshape", &["x", "t"], "y")], false),
        (vec![node("Reshape", &["x", "t"], "y"), node("Abs", &["x"], "t")], false),
        (vec![node("ConstantOfShape", &["x"], "y")], false),
        (vec![node("NonZero", &["x"], "y")], false),
        (vec![rotated.with("iou_threshold", 0.5).with("score_threshold", 0.1)], false),
        (vec![Node::of("acme", "Relu", &["x"], &["y"])], false),
    ] {
        let graph = claimed(nodes);
        let ops: Vec<_> = graph.nodes().map(|node| &node.op).collect();
        assert_eq!(has_static_output_shapes(&graph), is_static, "{ops:?}");
    }
}
