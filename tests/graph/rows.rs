//! Following a batch through graphs that make no sense. Auto-complete does so before anything has checked them.

use rustops::graph::onnx::{Model, Node, Opset, ValueInfo};
use rustops::graph::values::from_host;
use rustops::graph::{Extent, Graph, Rows, Settings, Stage, Target};
use rustops::ops;
use rustops::tensor::{DType, HostTensor};

const OPS: &str = "Add AffineGrid ArgMax Attention BatchNormalization Cast Col2Im Compress Concat ConstantOfShape Conv \
    ConvTranspose CumSum DeformConv DepthToSpace Div Einsum Equal Expand Flatten Gather GatherElements GatherND Gemm \
    GlobalMaxPool GridSample LSTM LayerNormalization MatMul MaxPool MeanVarianceNormalization Mod Mul NonZero OneHot \
    Pad QuantizeLinear Range ReduceProd Reshape Resize RoiAlign RotaryEmbedding ScatterElements ScatterND Shape Shape \
    Size Slice Softmax Split Squeeze Sub Tile TopK Transpose Trilu Unsqueeze Where";
const ATTRIBUTES: &str = "axes axis batch_dims blocksize ceil_mode dilations dim end ends k keepdims kernel_shape pads perm \
    split start starts strides to";
const NUMBERS: [i64; 12] = [0, 0, 1, 1, 2, 3, 7, -1, -1, -2, i64::MAX, i64::MIN];

fn numbers(rng: &mut fastrand::Rng, len: usize) -> Vec<i64> {
    (0..len).map(|_| rng.choice(NUMBERS).unwrap()).collect()
}

fn senseless(rng: &mut fastrand::Rng, names: &[(&str, &str)]) -> Model {
    let mut model = Model { ir_version: Some(8), ..Model::default() };
    model.opset_import.push(Opset { version: rng.choice([9, 11, 18]), ..Opset::default() });
    let (graph, mut values) = (model.graph.mut_or_insert_default(), vec!["x".to_owned(), String::new()]);
    let extents = [Extent::Unknown, Extent::Unknown, Extent::Fixed(1), Extent::Fixed(2), Extent::Fixed(0)];
    let dims: Vec<_> = (0..rng.usize(..5)).map(|_| rng.choice(&extents).unwrap().clone()).collect();
    graph.input.push(ValueInfo::of("x", DType::F32, Some(&dims)));
    for at in 0..5 {
        let shape: Vec<_> = (0..rng.choice([0, 1, 1, 1, 2, 4]).unwrap()).map(|_| rng.usize(..4)).collect();
        values.push(format!("constant{at}"));
        let tensor = HostTensor::new(&shape, &numbers(rng, shape.iter().product()));
        graph.initializer.push(from_host(&values[values.len() - 1], &tensor));
    }
    for at in 0..12 {
        let inputs: Vec<_> = (0..rng.usize(..6)).map(|_| &**rng.choice(&values).unwrap()).collect();
        let ((domain, op), outputs) = (rng.choice(names).unwrap(), [format!("a{at}"), format!("b{at}")]);
        let mut node = Node::of(domain, op, &inputs, &[&*outputs[0], &outputs[1]][..rng.usize(..=2)]);
        for name in ATTRIBUTES.split_whitespace() {
            let len = rng.usize(..16);
            node = if len < 4 { node.with(name, numbers(rng, len)) } else { node };
        }
        values.extend(node.output.clone());
        graph.node.push(node.with("equation", rng.choice(["ab,bc->ac", "...a,é->...", "aa->a"]).unwrap()));
    }
    graph.output.push(ValueInfo::of(&values[values.len() - 1], DType::F32, None));
    model
}

#[test]
fn every_graph_gets_a_verdict() {
    let standard = OPS.split_whitespace().map(|op| ("", op));
    let names: Vec<_> =
        standard.clone().chain(standard).chain(ops::registry().map(|op| ("mmdeploy", op.name))).collect();
    let (mut rng, mut stacked) = (fastrand::Rng::with_seed(1), 0);
    for _ in 0..20_000 {
        let mut graph = Graph::read(senseless(&mut rng, &names)).unwrap();
        Stage::Repair.run(&mut graph, &Settings::new(Target::Cpu));
        let rows = Rows::follow_and_mend(&mut graph);
        if rows.stacking_obstacle(|_| true).is_none() {
            assert_eq!(rows.batching_obstacle(), None);
            stacked += 1;
        }
    }
    assert!((1..2000).contains(&stacked), "{stacked}");
}
