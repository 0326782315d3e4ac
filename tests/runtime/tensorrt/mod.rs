//! Graphs as they are prepared for the TensorRT provider.

mod resolved;

use resolved::{POINTS, Resolved, Tensors, on_cpu, run};
use rustops::graph::onnx::{Model, Node, Opset, ValueInfo};
use rustops::graph::values::from_host;
use rustops::graph::{DOMAIN, Extent, Graph, OnnxFile, Signature};
use rustops::runtime::extend_profiles;
use rustops::tensor::{DType, HostTensor};
use serde_json::{Value, from_value, json};

fn op(name: &str, inputs: &[&str], output: &str) -> Node {
    Node::of("", name, inputs, &[output])
}

fn random(shape: &[usize]) -> HostTensor {
    let mut rng = fastrand::Rng::with_seed(shape[0] as u64);
    HostTensor::new(shape, &(0..shape.iter().product()).map(|_| rng.f32() - 0.5).collect::<Vec<_>>())
}

/// From `x` to `y`: a strided convolution to `onnx::skip`, a DCNv2 with a skip connection round it, and then `tail`.
/// As in mmdeploy's files, the output's dimensions have the input's names, though not its sizes.
fn residual_block(tail: Vec<Node>) -> OnnxFile {
    let mut model = Model { ir_version: Some(7), ..Model::default() };
    model.opset_import.push(Opset { version: Some(11), ..Opset::default() });
    let graph = model.graph.mut_or_insert_default();
    let named = |name: &str| Extent::Named(name.to_owned());
    let dims = [named("batch"), Extent::Fixed(2), named("height"), Extent::Unknown];
    graph.input.push(ValueInfo::of("x", DType::F32, Some(&dims)));
    graph.output.push(ValueInfo::of(
        "y",
        DType::F32,
        Some(&["batch", "height", "height", "height"].map(named)),
    ));
    for (name, filters) in [("stem", 2), ("to_offset", 18), ("to_mask", 9), ("weight", 2)] {
        graph.initializer.push(from_host(name, &random(&[filters, 2, 3, 3])));
    }
    let conv = |input, weight, output| op("Conv", &[input, weight], output).with("pads", [1; 4]);
    let inputs = ["onnx::skip", "offset", "mask", "weight"];
    graph.node = vec![
        conv("x", "stem", "onnx::skip").with("strides", [2, 2]),
        conv("onnx::skip", "to_offset", "offset"),
        conv("onnx::skip", "to_mask", "mask"),
        Node::of("mmdeploy", "MMCVModulatedDeformConv2d", &inputs, &["deformed"]).with("padding", [1, 1]),
        op("Add", &["deformed", "onnx::skip"], "sum"),
    ];
    graph.node.extend(tail);
    OnnxFile { path: "model.onnx".into(), model }
}

fn plain_block() -> OnnxFile {
    residual_block(vec![op("Relu", &["sum"], "y")])
}

/// Its last sizes depend on the data.
fn block_with_a_count() -> OnnxFile {
    let axes = |node: Node| node.with("axes", [0, 1]);
    residual_block(vec![
        op("NonZero", &["sum"], "found"),
        op("Cast", &["found"], "places").with("to", DType::F32 as i64),
        axes(op("Unsqueeze", &["places"], "y")),
    ])
}

fn profiles(lists: [&str; 3]) -> Value {
    POINTS.iter().zip(lists).map(|(point, list)| (format!("trt_profile_{point}_shapes"), list)).collect()
}

const RANGE: [&str; 3] = ["x:1x2x5x8", "x:2x2x9x12", "x:3x2x14x21"];

fn some_shape(_: &str, point: usize) -> Vec<usize> {
    vec![point + 1, 2, 5 + point, 9 + 3 * point]
}

fn prepared(file: &OnnxFile, tensorrt: Value) -> Resolved {
    let resolved = Resolved::of(file, tensorrt, |config| {
        config["parameters"]["rewriting"] = json!({"string_value": "0"})
    });
    resolved.unwrap()
}

#[test]
fn every_value_has_a_true_shape_with_no_nameless_dimension() {
    for file in [plain_block(), block_with_a_count()] {
        let resolved = prepared(&file, json!({}));
        assert!(resolved.cuts() == 1 && resolved.engine_inputs().contains_key("onnx::skip"));
        resolved.assert_accepted();
        resolved.assert_true(0, some_shape);
    }
}

#[test]
fn every_profile_reaches_across_the_cuts() {
    let lists = RANGE.map(|first| format!("{first},x:4x2x30x31"));
    let resolved = prepared(&plain_block(), profiles(lists.each_ref().map(String::as_str)));
    assert_eq!(resolved.profile("opt", "deformed"), [[2, 2, 5, 6], [4, 2, 15, 16]]);
    resolved.assert_accepted();
    (0..2).for_each(|profile| resolved.assert_true(profile, some_shape));
}

#[test]
fn a_shape_that_crosses_a_cut_has_its_elements_for_a_profile() {
    let tail = vec![
        op("Shape", &["x"], "sizes"),
        op("ReduceMean", &["sum"], "mean"),
        op("Expand", &["mean", "sizes"], "y"),
    ];
    let resolved = prepared(&residual_block(tail), profiles(RANGE));
    resolved.assert_accepted();
    resolved.assert_true(0, some_shape);

    // The providers of 1.23 to 1.29 swap the last two, so there they are made equal.
    let (usual, most) = ([2, 2, 9, 12], [3, 2, 14, 21]);
    for (release, middle) in [(22, usual), (23, most), (29, most), (30, usual)] {
        let (mut graph, mut provider) =
            (Graph::read(resolved.model.clone()).unwrap(), from_value(profiles(RANGE)).unwrap());
        extend_profiles(&mut graph, &mut provider, "m", release).unwrap();
        let extended = Resolved { model: graph.write(), provider, log: String::new() };
        assert_eq!(POINTS.map(|point| extended.profile(point, "sizes")), [[[1, 2, 5, 8]], [middle], [most]]);
    }
}

fn float(name: &str, value: f32) -> Node {
    Node::constant(name, from_host("", &HostTensor::new(&[], &[value])))
}

#[test]
fn profiles_reach_through_a_range_of_fractions() {
    let tail = vec![
        float("start", 0.5),
        float("step", 0.75),
        op("Size", &["sum"], "count"),
        op("Cast", &["count"], "real").with("to", DType::F32 as i64),
        op("Sub", &["real", "start"], "limit"),
        op("Range", &["start", "limit", "step"], "centres"),
        op("Unsqueeze", &["centres"], "y").with("axes", [0, 1, 2]),
    ];
    let resolved = prepared(&residual_block(tail), profiles(RANGE));
    assert_eq!(resolved.profile("min", "centres"), [[31]]);
    resolved.assert_accepted();
    resolved.assert_true(0, some_shape);
}

/// ORT would join the two before it transposes them, in a value of its own.
#[test]
fn orts_optimisers_add_no_nameless_value() {
    let tail = vec![
        Node::constant("matrix", from_host("", &random(&[2, 3]))),
        Node::constant("bias", from_host("", &random(&[3]))),
        op("Transpose", &["sum"], "last").with("perm", [0, 2, 3, 1]),
        op("Transpose", &["deformed"], "also").with("perm", [0, 2, 3, 1]),
        op("Concat", &["last", "also"], "both").with("axis", 1),
        op("MatMul", &["both", "matrix"], "product"),
        op("Add", &["product", "bias"], "y"),
    ];
    prepared(&residual_block(tail), profiles(RANGE)).assert_accepted();
}

#[test]
fn nameless_cuts_are_told_apart() {
    let second = Node::of("mmdeploy", "MMCVDeformConv2d", &["sum", "offset", "weight"], &["y"]);
    let second = second.with("padding", [1, 1]);
    let resolved = prepared(&residual_block(vec![second]), json!({}));
    assert_eq!(resolved.cuts(), 2);
    resolved.assert_accepted();
}

#[test]
fn profiles_across_cuts_are_said_to_defeat_the_engine_cache() {
    let cache = tempfile::tempdir().unwrap();
    let mut options = profiles(RANGE);
    options["trt_engine_cache_enable"] = json!("true");
    options["trt_engine_cache_path"] = json!(cache.path());
    let is_said =
        |options: &Value| prepared(&plain_block(), options.clone()).log.contains("again at each load");
    assert!(is_said(&options));
    options["standard_deform_conv"] = json!("true");
    assert!(!is_said(&options));
}

/// The block without its deformable convolution.
fn standard_block(tail: Node) -> OnnxFile {
    let mut file = residual_block(vec![tail]);
    file.model.graph.mut_or_insert_default().node[3] = op("Neg", &["onnx::skip"], "deformed");
    file
}

#[test]
fn a_guard_cuts_only_before_a_node_that_tensorrt_lacks() {
    // CUDA's provider would leave this one to the CPU.
    let uneven = op("ConvTranspose", &["sum", "weight"], "y").with("pads", [1, 1, 0, 0]);
    let resolved = prepared(&standard_block(uneven), profiles(RANGE));
    assert_eq!((resolved.cuts(), json!(resolved.provider)), (0, profiles(RANGE)));

    let resolved = prepared(&standard_block(op("Unique", &["sum"], "y").with("axis", 0)), profiles(RANGE));
    assert!(resolved.count("ArrayFeatureExtractor") == 1 && resolved.has_profiles(), "{}", resolved.log);
    resolved.assert_accepted();
    resolved.assert_true(0, some_shape);
}

#[test]
fn a_size_that_the_data_decides_needs_a_range_from_the_user() {
    let resolved = prepared(&block_with_a_count(), profiles(RANGE));
    assert!(!resolved.has_profiles() && resolved.log.contains("no range for 'found'"), "{}", resolved.log);

    let lists = [0, 1, 2].map(|point| format!("{},found:4x{}", RANGE[point], 10 * point));
    let resolved = prepared(&block_with_a_count(), profiles(lists.each_ref().map(String::as_str)));
    assert_eq!(resolved.profile("max", "places"), [[4, 20]]);
    resolved.assert_accepted();
}

#[test]
fn a_profile_of_the_wrong_rank_is_refused() {
    for file in [plain_block(), standard_block(op("Relu", &["sum"], "y"))] {
        let error = Resolved::of(&file, profiles(["x:1x2", "x:1x2", "x:2x2"]), |_| {}).err().unwrap();
        assert!(error.message.contains("trt_profile shapes of 'x' must have 4 sizes"), "{error}");
    }
}

#[test]
fn standard_deform_conv_leaves_one_engine_that_computes_the_same() {
    let mut options = profiles(RANGE);
    options["standard_deform_conv"] = json!("true");
    let resolved = Resolved::of(&plain_block(), options, |_| {}).unwrap();
    assert_eq!((resolved.cuts(), resolved.count("DeformConv")), (0, 1));
    assert_eq!(json!(resolved.provider), profiles(RANGE));
    let graph = &resolved.model.graph;
    let bias = &graph.node.iter().find(|node| node.is("DeformConv")).unwrap().input[3];
    assert!(!bias.is_empty());

    let inputs = Tensors::from([("x".to_owned(), random(&[2, 2, 7, 10]))]);
    let [ours, standard] = [plain_block().model, resolved.model].map(|model| run(&on_cpu(model), &inputs));
    assert_eq!(ours["y"].shape(), standard["y"].shape());
    assert!(
        ours["y"].to_f64().iter().zip(standard["y"].to_f64()).all(|(own, other)| (own - other).abs() < 1e-5)
    );
}

#[test]
fn our_nodes_are_told_when_tf32_is_off() {
    let is_told = |flag: &str| {
        let cuda = json!({"name": "cuda", "parameters": {"use_tf32": flag}});
        let resolved = Resolved::of(&plain_block(), json!({}), |config| {
            let list = &mut config["optimization"]["execution_accelerators"]["gpu_execution_accelerator"];
            list.as_array_mut().unwrap().push(cuda);
        });
        let model = resolved.unwrap().model;
        Graph::read(model).unwrap().nodes().find(|node| node.domain == DOMAIN).unwrap().has("rustops_no_tf32")
    };
    assert_eq!(["0", "false", "1"].map(is_told), [true, true, false]);
}

/// A size for each of an input's dimensions, which grows with `point` and is the same for the same name.
fn corpus_shape(dims: &[Extent], point: usize) -> Vec<usize> {
    let size = |dim: &Extent| match dim.to_string().as_str() {
        "batch" => point + 1,
        name => name.parse().unwrap_or(32 * (4 + point + name.len() % 2)),
    };
    dims.iter().map(size).collect()
}

#[test]
#[ignore = "needs RUSTOPS_CORPUS, a folder of real exports"]
fn real_exports_keep_the_providers_rules() {
    let corpus = std::fs::read_dir(std::env::var_os("RUSTOPS_CORPUS").unwrap()).unwrap();
    let mut folders: Vec<_> =
        corpus.map(|entry| entry.unwrap().path()).filter(|path| path.is_dir()).collect();
    folders.sort();
    assert!(!folders.is_empty());
    for folder in folders {
        let file = OnnxFile::read(&folder).unwrap();
        let inputs = Signature::of(&file.model).inputs;
        let shape_at = |name: &str, point| {
            corpus_shape(
                inputs.iter().find(|input| input.name == name).unwrap().dims.as_ref().unwrap(),
                point,
            )
        };
        let lists = [0, 1, 2].map(|point| {
            let sizes =
                |name| shape_at(name, point).iter().map(usize::to_string).collect::<Vec<_>>().join("x");
            inputs
                .iter()
                .map(|input| format!("{}:{}", input.name, sizes(&input.name)))
                .collect::<Vec<_>>()
                .join(",")
        });
        let mut options = profiles(lists.each_ref().map(String::as_str));
        let served = Resolved::of(&file, options.clone(), |_| {}).unwrap();
        println!(
            "{}: {} cuts, {} values\n{}",
            folder.display(),
            served.cuts(),
            served.engine_inputs().len(),
            served.log
        );
        served.assert_accepted();
        let counts = ["NonZero", "NonMaxSuppression", "NMSMatch", "NMSRotated"].map(|op| served.count(op));
        assert_eq!(served.has_profiles(), counts == [0; 4]);
        // The passes' own ops cannot be loaded a second time.
        prepared(&file, options.clone()).assert_true(0, shape_at);

        if file.model.graph.node.iter().any(|node| node.op_type().contains("DeformConv")) {
            options["standard_deform_conv"] = json!("true");
            let standard = prepared(&file, options);
            println!("{} cuts with standard_deform_conv", standard.cuts());
            assert!(standard.count("DeformConv") > 0 && standard.cuts() == 0);
            standard.assert_accepted();
            standard.assert_true(0, shape_at);
        }
    }
}
