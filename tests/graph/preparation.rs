//! What is written into a graph, and learnt from it, before ORT sees it.

use rustops::graph::onnx::{Model, Node, ValueInfo};
use rustops::graph::values::from_host;
use rustops::graph::{Extent, claim, has_static_output_shapes};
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

fn deform_conv() -> Node {
    Node::of("mmdeploy", "MMCVModulatedDeformConv2d", &["x", "x", "x", "weight", ""], &["y"])
        .with_ints("stride", &[2, 2])
}

#[test]
fn claimed_nodes_get_the_shapes_that_tensorrt_needs() {
    let mut model = model(vec![deform_conv()]);
    assert!(claim(&mut model).unwrap());
    let (node, info) = (&model.graph.node[0], &model.graph.value_info[0]);
    assert_eq!((node.domain(), node.input.len(), model.opset_import[0].domain()), ("rustops", 4, "rustops"));
    let dims = vec![Extent::Named("batch".to_owned()), Extent::Fixed(6), Extent::Fixed(4), Extent::Unknown];
    assert_eq!((info.name(), info.dtype(), info.dims()), ("y", Some(DType::F16), Some(dims)));
}

#[test]
fn standard_ops_and_generic_names_in_other_domains_are_left_alone() {
    let mut model = model(vec![Node::of("", "NonMaxSuppression", &["x", "x"], &["y"])]);
    assert!(!claim(&mut model).unwrap());
    model.graph.mut_or_insert_default().node[0] = Node::of("acme", "LayerNorm", &["x"], &["y"]);
    claim(&mut model).unwrap();
    assert_eq!(model.graph.node[0].domain(), "acme");
}

#[test]
fn an_op_of_either_openmmlab_domain_is_claimed_in_both() {
    const DOMAINS: [&str; 2] = ["mmdeploy", "mmcv"];
    for op in ops::registry().filter(|op| op.domains.iter().any(|domain| DOMAINS.contains(domain))) {
        for (domain, name) in
            DOMAINS.into_iter().flat_map(|domain| op.names().map(move |name| (domain, name)))
        {
            let mut model = model(vec![Node::of(domain, name, &["x"], &["y"])]);
            claim(&mut model).unwrap();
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
        (vec![rotated.with_float("iou_threshold", 0.5).with_float("score_threshold", 0.1)], false),
        (vec![Node::of("acme", "Relu", &["x"], &["y"])], false),
    ] {
        let mut model = model(nodes);
        claim(&mut model).unwrap();
        let ops: Vec<_> = model.graph.node.iter().map(Node::op_type).collect();
        assert_eq!(has_static_output_shapes(&model), is_static, "{ops:?}");
    }
}
