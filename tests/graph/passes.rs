//! What the passes report and leave in a graph. Their answers are checked in backend/test_rewriting.py.

use rustops::graph::onnx::{Model, Node, Opset, ValueInfo};
use rustops::graph::values::from_host;
use rustops::graph::{Graph, Report, Settings, Stage, Target};
use rustops::tensor::{DType, HostTensor};

/// From the f32 input "x" and the constant "weight" to the output "y".
fn model(nodes: Vec<Node>) -> Model {
    let mut model = Model { ir_version: Some(9), ..Model::default() };
    model.opset_import.push(Opset { version: Some(19), ..Opset::default() });
    let graph = model.graph.mut_or_insert_default();
    graph.input.push(ValueInfo::of("x", DType::F32, None));
    graph.output.push(ValueInfo::of("y", DType::F32, None));
    graph.initializer.push(from_host("weight", &HostTensor::filled(DType::F32, &[32, 32, 3, 3], 0)));
    graph.node = nodes;
    model
}

fn optimize(model: &mut Model, target: Target, has_tf32: bool) -> Report {
    let (mut graph, settings) =
        (Graph::read(model.clone()).unwrap(), Settings { has_tf32, ..Settings::new(target) });
    Stage::Claim.run(&mut graph, &settings);
    let report = Stage::Speed.run(&mut graph, &settings);
    *model = graph.write();
    report
}

fn node(op: &str, inputs: &[&str], output: &str) -> Node {
    Node::of("", op, inputs, &[output])
}

fn ops(model: &Model) -> Vec<&str> {
    model.graph.node.iter().map(Node::op_type).collect()
}

fn report(optimized: &Report) -> Vec<String> {
    optimized
        .rewrites
        .iter()
        .map(|rewrite| format!("{}: {}", rewrite.nodes.join(" "), rewrite.description))
        .collect()
}

#[test]
fn the_report_names_each_pass_and_its_nodes() {
    let deform = Node { name: Some("block".to_owned()), ..node("DeformConv", &["x", "weight", "x"], "a") };
    let mut model = model(vec![deform, node("Relu", &["a"], "b"), node("GridSample", &["b", "x"], "y")]);
    assert_eq!(
        report(&optimize(&mut model, Target::Cpu, false)),
        [
            "block: DeformConv runs on our kernel",
            "y: GridSample runs on our kernel",
            "block: an activation is folded in"
        ]
    );
    assert_eq!(ops(&model), ["FusedDeformConv", "grid_sampler"]);
}

#[test]
fn a_pass_that_declines_says_why_unless_another_takes_the_node() {
    let nearest = node("GridSample", &["x", "x"], "a").with("mode", "nearest");
    let mut model =
        model(vec![nearest, node("DeformConv", &["a", "x", "x"], "b"), node("GridSample", &["b", "x"], "y")]);
    let declined = optimize(&mut model, Target::Cpu, false).declined;
    let declined: Vec<_> = declined.iter().map(|own| (own.nodes.join(" "), own.reason)).collect();
    let expected =
        [("b", "its weight is not a constant"), ("a", "our kernel lacks this mode, or these sizes")];
    assert_eq!(declined, expected.map(|(node, reason)| (node.to_owned(), reason)));
}

/// Separate analyses once kept separate lists of ops, and one that a list lacked stopped a rewrite.
#[test]
fn a_rewrite_sees_through_any_element_wise_op() {
    for op in ["Softplus", "Mish", "Tanh", "Cos", "Selu"] {
        let mut model = model(vec![
            node("DeformConv", &["x", "weight", "x"], "a"),
            node(op, &["a"], "b"),
            node("GridSample", &["b", "x"], "y"),
        ]);
        optimize(&mut model, Target::Cpu, false);
        assert_eq!(ops(&model), ["FusedDeformConv", op, "grid_sampler"]);
    }
}

#[test]
fn a_cycle_or_a_value_with_two_sources_is_refused() {
    for (nodes, cause) in [
        (vec![node("Neg", &["y"], "a"), node("Neg", &["a"], "y")], "a cycle, which node 'a'"),
        (vec![node("Neg", &["x"], "y"), node("Abs", &["x"], "y")], "'y' is the output of two nodes"),
        (vec![node("Neg", &["x"], "weight")], "'weight' is given to the graph"),
    ] {
        let refusal = Graph::read(model(nodes)).err().unwrap();
        assert!(refusal.message.contains(cause), "{refusal}");
    }
}

/// By the kernel's account of the CPU.
fn has_vectors_as_wide_as_orts() -> bool {
    let description = std::fs::read_to_string("/proc/cpuinfo").unwrap();
    let has = |flag| description.split_whitespace().any(|own| own == flag);
    if has("avx512f") { has("avx512_vbmi2") && has("gfni") } else { has("avx2") && has("fma") }
}

#[test]
fn a_packed_weight_replaces_the_original() {
    let mut model = model(vec![node("Conv", &["x", "weight"], "y")]);
    // Only some CPUs take convolutions over.
    let is_taken = has_vectors_as_wide_as_orts();
    optimize(&mut model, Target::Cpu, false);
    assert_eq!(
        ops(&model),
        if is_taken { &["MoveChannels", "ChannelsLastConv", "MoveChannels"][..] } else { &["Conv"] }
    );
    let constants: Vec<_> = model.graph.initializer.iter().map(|tensor| tensor.name()).collect();
    assert_eq!(constants.contains(&"weight"), !is_taken);
    assert_eq!(constants.len(), if is_taken { 2 } else { 1 });
}

#[test]
fn an_output_that_nothing_reads_is_dropped() {
    for (reader, outputs) in [(node("Neg", &["mixed"], "y"), 1), (node("Add", &["mixed", "weights"], "y"), 2)]
    {
        let attention =
            Node::of("mmdeploy", "ScaledDotProductAttentionTRT", &["x"; 3], &["mixed", "weights"]);
        let mut model = model(vec![attention, reader]);
        assert_eq!(optimize(&mut model, Target::Cpu, false).rewrites.len(), 2 - outputs);
        assert_eq!(model.graph.node[0].output.len(), outputs);
    }
}

#[test]
fn nodes_that_were_never_read_stay() {
    let mut model = model(vec![node("Neg", &["x"], "unread"), node("GridSample", &["x", "x"], "y")]);
    optimize(&mut model, Target::Cpu, false);
    assert_eq!(ops(&model), ["Neg", "grid_sampler"]);
}

#[test]
fn cuda_takes_over_f16_too_and_tensorrt_nothing() {
    let half = node("Cast", &["x"], "half").with("to", DType::F16 as i64);
    for (standard, ours) in [("GridSample", "grid_sampler"), ("RoiAlign", "StandardRoiAlign")] {
        let inputs = &["half", "half", "x"][..if standard == "RoiAlign" { 3 } else { 2 }];
        for (target, op) in [(Target::Cpu, standard), (Target::Cuda, ours), (Target::TensorRt, standard)] {
            let mut model = model(vec![half.clone(), node(standard, inputs, "y")]);
            optimize(&mut model, target, true);
            assert_eq!(ops(&model), ["Cast", op]);
        }
    }
}

#[test]
fn a_node_stays_if_an_input_has_no_name() {
    let mut model = model(vec![node("RoiAlign", &["x", "", "x"], "y")]);
    optimize(&mut model, Target::Cpu, false);
    assert_eq!(ops(&model), ["RoiAlign"]);
}

#[test]
fn a_sampler_moves_only_if_it_is_certain_to_be_f32() {
    for (source, moves) in [
        (node("Relu", &["x"], "a"), true),
        (node("Cast", &["x"], "a").with("to", DType::F32 as i64), true),
        (node("Cast", &["x"], "a").with("to", DType::F64 as i64), false),
        (Node::of("acme", "Relu", &["x"], &["a"]), false),
    ] {
        let mut model = model(vec![source, node("GridSample", &["a", "x"], "y")]);
        assert_eq!(
            optimize(&mut model, Target::Cpu, false).rewrites.len(),
            usize::from(moves),
            "{:?}",
            model.graph.node[0]
        );
    }
}

/// ORT reports what is wrong with these, so the passes must only get through them.
#[test]
fn malformed_graphs_keep_their_output() {
    const OPS: &str = "Add BatchNormalization Clip Concat Conv ConvTranspose DeformConv Gather GridSample Identity \
        MMCVDeformConv2d MMCVModulatedDeformConv2d Mul NonMaxSuppression Relu Reshape RoiAlign ScatterND \
        Shape Sigmoid Slice Split Transpose";
    let (names, values) = (OPS.split(' ').collect::<Vec<_>>(), ["y", "a", "b", "c", "x", "weight", ""]);
    let mut rng = fastrand::Rng::with_seed(7);
    for _ in 0..3000 {
        let random = |at: usize| {
            let inputs: Vec<_> =
                (0..rng.usize(..6)).map(|_| *rng.choice(&values[at + 1..]).unwrap()).collect();
            node(rng.choice(&names).unwrap(), &inputs, values[at])
        };
        let mut model = model((0..4).map(random).collect());
        optimize(&mut model, Target::Cpu, false);
        assert!(model.graph.node.iter().any(|node| node.output == ["y"]), "{:?}", model.graph.node);
    }
}
