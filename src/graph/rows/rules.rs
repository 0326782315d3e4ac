//! Which rule serves which op. An op that has none is taken to mix the rows of a batch.

use std::collections::HashMap;
use std::sync::LazyLock;

use super::fact::Axis;
use super::site::{Shapes, Site};
use super::{layers, moves, reshape};
use crate::graph::declaration_of;
use crate::ops;

type Rule = fn(&Site) -> Shapes;

const STANDARD: &[(&str, Rule)] = &[
    (
        "Abs Acos Acosh Asin Asinh Atan Atanh BitwiseNot Cast Ceil Celu Clip Cos Cosh Dropout Elu Erf Exp Floor Gelu \
         HardSigmoid HardSwish Identity IsInf IsNaN LeakyRelu Log Mish Neg Not Reciprocal RegexFullMatch Relu Round \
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

/// A flat mask may also hold all the rows' ends, and then all their starts.
fn has_one_mask_a_row(site: &Site, at: usize) -> bool {
    !site.has(at)
        || site.parameter(at).and_then(<[Axis]>::first) == site.parameter(0).and_then(<[Axis]>::first)
}

fn pointwise(site: &Site) -> Shapes {
    layers::across(site, 0..0)
}

static RULES: LazyLock<HashMap<(&str, &str), Rule>> = LazyLock::new(|| {
    let tables = [("", STANDARD), ("com.microsoft", MICROSOFT)].into_iter();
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
