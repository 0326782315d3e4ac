//! Which rule serves which op. An op that has none is taken to mix the rows of a batch.

use std::collections::HashMap;
use std::sync::LazyLock;

use super::fact::{Axis, product};
use super::site::{Shapes, Site};
use super::{layers, moves, reshape};
use crate::graph::declaration_of;
use crate::ops;

type Rule = fn(&Site) -> Shapes;

const STANDARD: &[(&str, Rule)] = &[
    (
        "Abs Acos Acosh Asin Asinh Atan Atanh BitwiseNot Cast Ceil Celu Clip Cos Cosh Dropout Elu Erf Exp Floor Gelu \
         HardSigmoid HardSwish Identity IsInf IsNaN LeakyRelu Log Mish Neg Not RandomNormalLike RandomUniformLike Reciprocal \
         RegexFullMatch Relu Round \
         Selu Shrink Sigmoid Sign Sin Sinh Softplus Softsign Sqrt Swish Tan Tanh ThresholdedRelu",
        pointwise,
    ),
    ("CastLike", |site| {
        site.ignore(1);
        pointwise(site)
    }),
    (
        "Add And BitShift BitwiseAnd BitwiseOr BitwiseXor Div Equal Greater GreaterOrEqual Less LessOrEqual Max Mean \
         Min Mod Mul Or Pow PRelu StringConcat Sub Sum Where Xor",
        |site| layers::elementwise(site, 0..site.inputs.len()),
    ),
    ("QuantizeLinear DequantizeLinear", layers::quantize),
    ("DynamicQuantizeLinear", |site| Some([layers::across(site, ..)?, vec![Vec::new(); 2]].concat())),
    ("BatchNormalization", |site| {
        let is_training = site.node.output.len() > 1 || site.int("training_mode", 0) != 0;
        layers::across(site, usize::from(!is_training)..)
    }),
    ("GroupNormalization InstanceNormalization LRN", |site| layers::across(site, 1..)),
    ("LayerNormalization RMSNormalization SimplifiedLayerNormalization", |site| {
        let scales = (1..site.inputs.len()).filter_map(|at| site.parameter(at));
        scales.for_each(|scale| _ = site.broadcast(site.data(0).unwrap_or_default(), scale));
        layers::from_axis(site, site.int("axis", -1))
    }),
    ("Softmax LogSoftmax Hardmax", |site| match site.opset {
        ..13 => layers::from_axis(site, site.int("axis", 1)),
        _ => layers::along(site, site.int("axis", -1)),
    }),
    ("LpNormalization", |site| layers::along(site, site.int("axis", -1))),
    ("CumSum", |site| layers::along(site, site.sizes(1)?.first()?.number()?)),
    ("Trilu", |site| layers::from_axis(site, -2)),
    (
        "ArgMax ArgMin ReduceL1 ReduceL2 ReduceLogSum ReduceLogSumExp ReduceMax ReduceMean ReduceMin ReduceProd \
         ReduceSum ReduceSumSquare",
        layers::reduce,
    ),
    ("MeanVarianceNormalization", |site| match site.axes(usize::MAX, site.data(0)?.len())? {
        axes if axes.is_empty() => layers::across(site, ..),
        axes => axes.into_iter().map(|axis| layers::across(site, axis..=axis)).last()?,
    }),
    ("STFT", |site| layers::fused(site, &[0], &[4])),
    ("Col2Im", |site| layers::fused(site, &[0], &[2 + site.fact(1)?.content.as_ref()?.values.len()])),
    ("AffineGrid", |site| {
        let (batch, [size, _, sides @ ..]) = (site.data(0)?.first()?, site.sizes(1)?) else { return None };
        let rest = sides.iter().cloned().map(Axis::from).chain([Axis::fixed(sides.len() as i64)]);
        Some(vec![std::iter::once(site.in_step(batch, &size.clone().into())).chain(rest).collect()])
    }),
    ("RotaryEmbedding", |site| {
        let by_row: &[usize] = if site.has(3) { &[0, 3] } else { &[0, 1, 2] };
        layers::fused(site, by_row, &[]).and(layers::across(site, 1..))
    }),
    ("Attention", |site| {
        let batch = site.data(0)?.first()?;
        if let Some([own, _, _, _]) = site.parameter(3) {
            site.stretched(batch, own);
            site.across(&site.data(3)?[1..]);
        }
        layers::fused(site, &[0, 1, 2], &[site.data(0)?.len()])
    }),
    ("TopK", layers::top_k),
    ("Conv ConvInteger ConvTranspose", |site| layers::window(site, Some(1))),
    ("QLinearConv", |site| layers::window(site, Some(3))),
    ("AveragePool LpPool MaxPool", |site| layers::window(site, None)),
    ("GlobalAveragePool GlobalLpPool GlobalMaxPool", layers::global_pool),
    ("DeformConv", layers::deform_conv),
    ("GridSample", layers::grid_sample),
    ("RoiAlign", layers::roi_align),
    ("GRU LSTM RNN", layers::recurrent),
    ("MatMul MatMulInteger", |site| layers::matmul(site, 1)),
    ("QLinearMatMul", |site| layers::matmul(site, 3)),
    ("Gemm", layers::gemm),
    ("Einsum", layers::einsum),
    ("Reshape", reshape::reshape),
    ("Flatten", reshape::flatten),
    ("Squeeze", reshape::squeeze),
    ("Unsqueeze", reshape::unsqueeze),
    ("Transpose", moves::transpose),
    ("Concat", moves::concat),
    ("Split", moves::split),
    ("Slice", moves::slice),
    ("Pad", moves::pad),
    ("Gather", moves::gather),
    ("GatherElements", moves::gather_elements),
    ("GatherND", moves::gather_nd),
    ("Scatter ScatterElements", moves::scatter_elements),
    ("ScatterND", moves::scatter_nd),
    ("ConstantOfShape", moves::fill),
    ("Expand", moves::expand),
    ("Tile", moves::tile),
    ("Range", moves::range),
    ("OneHot", moves::one_hot),
    ("Resize Upsample", moves::resize),
    ("DepthToSpace SpaceToDepth", moves::shuffle_pixels),
    ("Shape", |site| Some(vec![vec![Axis::fixed(super::contents::shape(site)?.len() as i64)]])),
    ("Size", |_| Some(vec![Vec::new()])),
    ("NonMaxSuppression", |site| Some(vec![vec![site.count(), Axis::fixed(3)]])),
    ("NonZero", |site| Some(vec![vec![Axis::fixed(site.parameter(0)?.len().max(1) as i64), site.count()]])),
    ("Compress Unique", |site| {
        let Some(_) = site.node.get("axis") else { return Some(vec![vec![site.count()]]) };
        let shape = site.parameter(0)?;
        Some(vec![moves::replaced(shape, site.axis(0, shape.len())?, site.count())])
    }),
];

/// What ORT's optimisers and quantisers write.
const MICROSOFT: &[(&str, Rule)] = &[
    ("Gelu QuickGelu QLinearLeakyRelu QLinearSigmoid", pointwise),
    ("BiasGelu FastGelu", |site| layers::along(site, -1)),
    ("QuantizeLinear DequantizeLinear", layers::quantize),
    ("QLinearAdd QLinearMul", |site| layers::elementwise(site, [0, 3])),
    ("QLinearGlobalAveragePool", layers::global_pool),
    ("FusedConv", |site| layers::window(site, Some(1))),
    ("FusedGemm", layers::gemm),
    ("QGemm", |site| layers::fused(site, &[0], &[2]).filter(|_| site.int("transA", 0) == 0)),
    ("MatMulNBits", |site| {
        let shape = layers::along(site, -1)?.pop()?;
        Some(vec![moves::replaced(&shape, shape.len() - 1, Axis::fixed(site.int("N", 1)))])
    }),
    ("SkipLayerNormalization SkipSimplifiedLayerNormalization", |site| {
        layers::elementwise(site, [0, 1]).and(layers::along(site, -1))
    }),
    ("EmbedLayerNormalization", |site| layers::fused(site, &[0, 1, 7], &[3, 1, 3])),
    ("Attention", |site| layers::fused(site, &[0, 3], &[3]).filter(|_| has_one_mask_a_row(site, 3))),
];

/// Classical models, whose input is a row of features for each sample.
const CLASSICAL: &[(&str, Rule)] = &[
    ("Binarizer CategoryMapper LabelEncoder", pointwise),
    ("Imputer Normalizer Scaler", |site| layers::along(site, -1).filter(|shapes| shapes[0].len() == 2)),
    ("LinearClassifier SVMClassifier TreeEnsembleClassifier", |site| tabular(site, &[1, 2])),
    ("LinearRegressor SVMRegressor TreeEnsemble TreeEnsembleRegressor", |site| tabular(site, &[2])),
    ("OneHotEncoder", |site| Some(vec![[site.data(0)?, &[site.some_size(0)]].concat()])),
    ("ArrayFeatureExtractor", |site| match (site.parameter(0)?, site.parameter(1)?) {
        // It looks up a label for each index.
        ([_], _) => {
            let indices = site.data(1)?;
            site.across(site.data(0)?.iter().chain(indices.iter().skip(1)));
            Some(vec![vec![Axis::fixed(1), product(indices).into()]])
        }
        _ => tabular(site, &[2]),
    }),
];

fn tabular(site: &Site, ranks: &[usize]) -> Shapes {
    layers::fused(site, &[0], ranks).filter(|_| site.parameter(0).is_some_and(|shape| shape.len() == 2))
}

/// A flat mask may also hold all the rows' ends, and then all their starts.
fn has_one_mask_a_row(site: &Site, at: usize) -> bool {
    !site.has(at)
        || site.parameter(at).and_then(<[Axis]>::first) == site.parameter(0).and_then(<[Axis]>::first)
}

fn pointwise(site: &Site) -> Shapes {
    layers::across(site, 0..0)
}

static RULES: LazyLock<HashMap<(&str, &str), Rule>> = LazyLock::new(|| {
    let tables = [("", STANDARD), ("ai.onnx.ml", CLASSICAL), ("com.microsoft", MICROSOFT)].into_iter();
    let lines = tables.flat_map(|(domain, table)| table.iter().map(move |line| (domain, line)));
    lines
        .flat_map(|(domain, &(ops, rule))| ops.split_whitespace().map(move |op| ((domain, op), rule)))
        .collect()
});

pub fn apply(site: &Site) -> Shapes {
    let node = site.node;
    match declaration_of(node).or_else(|| ops::find(node.domain(), node.op_type())) {
        Some(declaration) => layers::ours(site, declaration),
        None => RULES.get(&node.callee())?(site),
    }
}
