//! Small valid models, which between them hold all that loading rewrites.

use rustops::graph::Extent;
use rustops::graph::onnx::{Attribute, Function, Graph, Model, Node, Opset, ValueInfo};
use rustops::graph::values::from_host;
use rustops::tensor::{DType, HostTensor};

pub const ALL: &[fn() -> Model] = &[
    convolutions,
    transformer,
    deformable,
    samplers,
    || attention(false),
    || attention(true),
    detector,
    control_flow,
];

#[derive(Default)]
struct Builder(Graph);

impl Builder {
    fn fresh_name(&self) -> String {
        format!("v{}", self.0.input.len() + self.0.initializer.len() + self.0.node.len())
    }

    /// Its first size is dynamic.
    fn input(&mut self, dtype: DType, sizes: &[usize]) -> String {
        let batch = Extent::Named("batch".to_owned());
        let dims: Vec<_> = [batch].into_iter().chain(sizes.iter().copied().map(Extent::Fixed)).collect();
        let name = self.fresh_name();
        self.0.input.push(ValueInfo::of(&name, dtype, Some(&dims)));
        name
    }

    fn constant(&mut self, tensor: HostTensor) -> String {
        let name = self.fresh_name();
        self.0.initializer.push(from_host(&name, &tensor));
        name
    }

    fn weight(&mut self, shape: &[usize]) -> String {
        self.constant(HostTensor::filled(DType::F32, shape, 0x3f))
    }

    fn ints(&mut self, values: &[i64]) -> String {
        self.constant(HostTensor::new(&[values.len()], values))
    }

    fn index(&mut self, value: i64) -> String {
        self.constant(HostTensor::new(&[], &[value]))
    }

    fn add_with<const OUTPUTS: usize>(&mut self, node: Node) -> [String; OUTPUTS] {
        let outputs = std::array::from_fn(|index| format!("{}.{index}", self.fresh_name()));
        self.0.node.push(Node { output: outputs.to_vec(), ..node });
        outputs
    }

    fn add(&mut self, node: Node) -> String {
        let [output] = self.add_with(node);
        output
    }

    fn op(&mut self, op: &str, inputs: &[&str]) -> String {
        self.add(node(op, inputs))
    }

    /// An op whose inputs after the first are lists of integers.
    fn with_lists(&mut self, op: &str, input: &str, lists: &[&[i64]]) -> String {
        let mut node = node(op, &[input]);
        node.input.extend(lists.iter().map(|list| self.ints(list)));
        self.add(node)
    }

    fn transpose(&mut self, input: &str, order: &[i64]) -> String {
        self.add(node("Transpose", &[input]).with("perm", order))
    }

    /// The list `[size of input's axis * factor]`, as exporters compute it.
    fn size(&mut self, input: &str, axis: i64, factor: i64) -> String {
        let (shape, axis, factor) = (self.op("Shape", &[input]), self.index(axis), self.index(factor));
        let size = self.op("Gather", &[&shape, &axis]);
        let product = self.op("Mul", &[&size, &factor]);
        self.with_lists("Unsqueeze", &product, &[&[0]])
    }

    fn reshape(&mut self, input: &str, first: &str, rest: &[i64]) -> String {
        let rest = self.ints(rest);
        let sizes = self.add(node("Concat", &[first, &rest]).with("axis", 0));
        self.op("Reshape", &[input, &sizes])
    }

    fn model(mut self, outputs: &[&str]) -> Model {
        self.0.output.extend(outputs.iter().map(|name| ValueInfo::of(name, DType::F32, None)));
        let opset_import = vec![Opset { version: Some(19), ..Opset::default() }];
        Model { ir_version: Some(9), opset_import, graph: Some(self.0).into(), ..Model::default() }
    }
}

fn node(op: &str, inputs: &[&str]) -> Node {
    Node::of("", op, inputs, &[])
}

fn ours(op: &str, inputs: &[&str]) -> Node {
    Node::of("mmdeploy", op, inputs, &[])
}

fn convolutions() -> Model {
    let mut b = Builder::default();
    let (x, weight, list) = (b.input(DType::F32, &[4, 6, 6]), b.weight(&[4, 4, 3, 3]), b.weight(&[4]));
    let (scale, bound, up) = (b.weight(&[4, 1, 1]), b.weight(&[]), b.weight(&[4, 3, 2, 2]));
    let first = b.add(node("Conv", &[&x, &weight]).with("pads", [1; 4]).with("group", 1));
    let normal = b.op("BatchNormalization", &[&first, &list, &list, &list, &list]);
    let active = b.op("Relu", &[&normal]);
    let alias = b.op("Identity", &[&weight]);
    let second = b.add(node("Conv", &[&active, &alias, &list]).with("pads", [1; 4]));
    let scaled = b.op("Mul", &[&second, &scale]);
    let sum = b.op("Add", &[&scaled, &x]);
    let clipped = b.op("Clip", &[&sum, "", &bound]);
    let third = b.op("Conv", &[&active, &weight]);
    let gate = b.op("Sigmoid", &[&third]);
    let gated = b.op("Mul", &[&third, &gate]);
    let mean = b.with_lists("ReduceMean", &gated, &[&[1]]);
    let large = b.add(node("ConvTranspose", &[&clipped, &up]).with("strides", [2, 2]));
    let leaky = b.op("LeakyRelu", &[&large]);
    let deformed = b.add(ours("MMCVDeformConv2d", &[&x, &x, &weight]));
    let shifted = b.op("Add", &[&deformed, &scale]);
    b.model(&[&mean, &leaky, &shifted])
}

fn transformer() -> Model {
    let mut b = Builder::default();
    let (x, matrix, list) = (b.input(DType::F32, &[5, 8]), b.weight(&[8, 8]), b.weight(&[8]));
    let normal = b.op("LayerNormalization", &[&x, &list, &list]);
    let [query, key, value] = [[0, 2, 1, 3], [0, 2, 3, 1], [0, 2, 1, 3]].map(|order| {
        let tokens = b.op("MatMul", &[&normal, &matrix]);
        let heads = b.with_lists("Reshape", &tokens, &[&[0, 0, 2, 4]]);
        b.transpose(&heads, &order)
    });
    let (scores, mask) = (b.op("MatMul", &[&query, &key]), b.weight(&[5, 5]));
    let masked = b.op("Add", &[&scores, &mask]);
    let weights = b.op("Softmax", &[&masked]);
    let mixed = b.op("MatMul", &[&weights, &value]);
    let by_token = b.transpose(&mixed, &[0, 2, 1, 3]);
    let merged = b.with_lists("Reshape", &by_token, &[&[0, 0, 8]]);
    let product = b.op("MatMul", &[&merged, &matrix]);
    let active = b.op("Relu", &[&product]);
    let sum = b.op("Add", &[&active, &x]);
    b.model(&[&sum])
}

fn deformable() -> Model {
    let mut b = Builder::default();
    let (x, offsets, weight) =
        (b.input(DType::F32, &[2, 6, 6]), b.weight(&[3, 2, 1, 1]), b.weight(&[2, 2, 1, 1]));
    let joined = b.op("Conv", &[&x, &offsets]);
    let [rows, columns, logits] = b.add_with(node("Split", &[&joined]).with("axis", 1));
    let offset = b.add(node("Concat", &[&rows, &columns]).with("axis", 1));
    let mask = b.op("Sigmoid", &[&logits]);
    let first = b.add(ours("MMCVModulatedDeformConv2d", &[&x, &offset, &mask, &weight]));
    let first = b.op("Relu", &[&first]);

    let joined = b.op("Conv", &[&first, &offsets]);
    let (twice, three, zero, one) = (b.size(&joined, 1, 2), b.ints(&[3]), b.ints(&[0]), b.ints(&[1]));
    let end = b.op("Div", &[&twice, &three]);
    let offset = b.op("Slice", &[&joined, &zero, &end, &one]);
    let logits = b.with_lists("Slice", &joined, &[&[2], &[i64::MAX], &[1], &[1]]);
    let mask = b.op("Sigmoid", &[&logits]);
    let second = b.add(node("DeformConv", &[&first, &weight, &offset, "", &mask]).with("strides", [1, 1]));
    b.model(&[&second])
}

fn samplers() -> Model {
    let mut b = Builder::default();
    let (x, grid) = (b.input(DType::F32, &[2, 6, 6]), b.input(DType::F32, &[3, 3, 2]));
    let (boxes, images, tokens) =
        (b.input(DType::F32, &[4]), b.input(DType::I64, &[]), b.input(DType::F32, &[3, 4]));
    let sampled = b.add(node("GridSample", &[&x, &grid]).with("padding_mode", "border"));
    let marked = b.add(ours("Mark", &[&sampled]));
    let pooled = b.add(node("RoiAlign", &[&marked, &boxes, &images]).with("sampling_ratio", 2));
    let [mixed, _] = b.add_with(ours("ScaledDotProductAttentionTRT", &[&tokens, &tokens, &tokens]));
    b.model(&[&pooled, &mixed])
}

/// mmcv's deformable attention with 2 heads of 3 channels, 5 queries, and 2 points on maps of 2x2 and 1x2.
fn attention(is_sliced: bool) -> Model {
    const HEADS_FIRST: &[i64] = &[0, 2, 1, 3, 4];
    let mut b = Builder::default();
    let source = b.input(DType::F32, &[60]);
    let (images, maps) = (b.size(&source, 0, 1), b.size(&source, 0, 2));
    let value = b.reshape(&source, &images, &[6, 2, 3]);
    let locations = b.reshape(&source, &images, &[5, 2, 2, 2, 2]);
    let weights = b.reshape(&source, &images, &[5, 2, 2, 2]);
    let parts = if is_sliced {
        [[0, 4], [4, 6]].map(|[start, end]| b.with_lists("Slice", &value, &[&[start], &[end], &[1]]))
    } else {
        let sizes = b.ints(&[4, 2]);
        b.add_with(node("Split", &[&value, &sizes]).with("axis", 1))
    };
    let [two, one] = [2f32, 1.0].map(|number| b.constant(HostTensor::new(&[], &[number])));
    let doubled = b.op("Mul", &[&locations, &two]);
    let grids = b.op("Sub", &[&doubled, &one]);
    let layers = [0, 1].map(|level| {
        let flat = b.reshape(&parts[level as usize], &images, &[-1, 6]);
        let planes = b.transpose(&flat, &[0, 2, 1]);
        let (map, number) = (b.reshape(&planes, &maps, &[3, 2 - level, 2]), b.index(level));
        let own = b.add(node("Gather", &[&grids, &number]).with("axis", 3));
        let own = b.transpose(&own, HEADS_FIRST);
        let grid = b.reshape(&own, &maps, &[5, 2, 2]);
        let samples = b.add(if is_sliced {
            ours("grid_sampler", &[&map, &grid])
        } else {
            node("GridSample", &[&map, &grid])
        });
        b.with_lists("Unsqueeze", &samples, &[&[-2]])
    });
    let stack = b.add(node("Concat", &[&layers[0], &layers[1]]).with("axis", -2));
    let (samples, weights) = (b.reshape(&stack, &maps, &[3, 5, 4]), b.transpose(&weights, HEADS_FIRST));
    let weights = b.reshape(&weights, &maps, &[1, 5, 4]);
    let products = b.op("Mul", &[&samples, &weights]);
    let sums = b.with_lists("ReduceSum", &products, &[&[-1]]);
    let sums = b.reshape(&sums, &images, &[6, 5]);
    let output = b.transpose(&sums, &[0, 2, 1]);
    b.model(&[&output])
}

/// Outputs that need converting, rows picked at a fixed stride, and nodes that need guards.
fn detector() -> Model {
    let mut b = Builder::default();
    let (boxes, scores, count) =
        (b.input(DType::F32, &[3, 1, 4]), b.input(DType::F32, &[3, 2]), b.input(DType::I64, &[]));
    let limits = ["num_classes", "topk", "keep_topk"].into_iter();
    let nms = limits.fold(ours("TRTBatchedNMS", &[&boxes, &scores]), |nms, name| nms.with(name, 2));
    let [found, labels] = b.add_with(nms.with("iou_threshold", 0.5).with("score_threshold", 0.1));
    b.0.output.push(ValueInfo::of(&labels, DType::I32, Some(&[Extent::Unknown, Extent::Unknown])));
    b.0.value_info.push(ValueInfo::of(&found, DType::F32, Some(&[Extent::Unknown, Extent::Unknown])));
    let [_, best] = b.add_with(node("TopK", &[&scores, &count]));
    let (row, zero, stride) = (b.op("Div", &[&best, &count]), b.index(0), b.index(3));
    let images = b.op("Range", &[&zero, &count, &stride]);
    let starts = b.op("Mul", &[&images, &stride]);
    let rows = b.op("Add", &[&row, &starts]);
    let (picked, list) = (b.op("Gather", &[&found, &rows]), b.weight(&[3]));
    let normal = b.op("InstanceNormalization", &[&picked, &list, &list]);
    let (sizes, filled) = (b.ints(&[2, 2]), from_host("", &HostTensor::new(&[1], &[7i32])));
    let mut fill = Node { input: vec![sizes], ..Node::constant("", filled) };
    fill.set_op_type("ConstantOfShape".to_owned());
    let sevens = b.add(fill);
    b.op("Mod", &[&labels, &sevens]);
    b.model(&[&normal])
}

fn control_flow() -> Model {
    let mut b = Builder::default();
    let (x, number, flag) =
        (b.input(DType::F32, &[2, 6, 6]), b.input(DType::I64, &[]), b.input(DType::Bool, &[]));
    let sampled = b.op("GridSample", &[&x, &x]);
    let body = |name: &str, inputs: &[&str], inner: Node, outputs: &[&str]| {
        let declare =
            |names: &[&str]| Vec::from_iter(names.iter().map(|name| ValueInfo::of(name, DType::I64, None)));
        let node = vec![Node { output: vec!["inner".to_owned()], ..inner }];
        let graph = Graph { node, input: declare(inputs), output: declare(outputs), ..Graph::default() };
        Attribute { name: Some(name.to_owned()), g: Some(graph).into(), ..Attribute::default() }
    };
    let branches = vec![
        body("then_branch", &[], Node::of("local", "outer", &[&number], &[]), &["inner"]),
        body("else_branch", &[], ours("GatherTopk", &[&sampled, &number]), &["inner"]),
    ];
    let chosen = b.add(Node { attribute: branches, ..node("If", &[&flag]) });
    let turn = body("body", &["step", "go", "kept"], node("Mod", &["kept", "step"]), &["go", "inner"]);
    let result = b.add(Node { attribute: vec![turn], ..node("Loop", &[&number, "", &chosen]) });
    let function = |name: &str, node: Node| Function {
        name: Some(name.to_owned()),
        domain: Some("local".to_owned()),
        input: vec!["a".to_owned()],
        output: node.output.clone(),
        node: vec![node],
        ..Function::default()
    };
    let functions = vec![
        function("outer", Node::of("local", "square", &["a"], &["b"])),
        function("square", Node::of("", "Div", &["a", "a"], &["b"])),
    ];
    Model { functions, ..b.model(&[&result]) }
}
