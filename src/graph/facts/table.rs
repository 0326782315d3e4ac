//! All that is known of each op. One that is not here gives values of which nothing is certain.

use std::collections::HashMap;
use std::sync::LazyLock;

use super::fact::{Axis, product};
use super::site::{Shapes, Site};
use super::{layers, moves, reshape};
use crate::graph::node::CLASSICAL;
use crate::graph::{Attribute, Node};
use crate::ops::{OutputSizes, PortType};
use crate::tensor::DType::{self, Bool, F32, I32, I64, U8};
use Kind::*;
use Type::*;

/// What decides the shapes of an op's outputs.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Kind {
    /// Each element comes from the same one of the first input. Any other input is a scalar.
    Unary,
    /// Each element comes from the same one of every input, once they are broadcast.
    Elementwise,
    /// The inputs' shapes.
    Shaped,
    /// Those, and the elements of the inputs from this one on.
    SizedFrom(usize),
    /// The data may, or the op's work differs between runs in another way.
    Varying,
}

/// How the first output gets its type.
#[derive(Clone, Copy)]
enum Type {
    Input(usize),
    /// The inputs from this one on all have it.
    Common(usize),
    /// Every output has the first input's.
    Each,
    /// The first input's, and the later outputs are indices.
    Indexed,
    Always(DType),
    By(fn(&Site) -> Option<DType>),
    Open,
}

/// Some ops, and how to work out their outputs. The last says also whether the rows of a batch stay apart.
type Line = (&'static str, Kind, Type, fn(&Site) -> Shapes);

const STANDARD: &[Line] = &[
    (
        "Abs Acos Acosh Asin Asinh Atan Atanh BitwiseNot Ceil Celu Clip Cos Cosh Elu Erf Exp Floor Gelu HardSigmoid \
         HardSwish Identity LeakyRelu Log Mish Neg Reciprocal Relu Round Selu Shrink Sigmoid Sign Sin Sinh Softplus \
         Softsign Sqrt Swish Tan Tanh ThresholdedRelu",
        Unary,
        Input(0),
        pointwise,
    ),
    ("IsInf IsNaN Not", Unary, Always(Bool), pointwise),
    ("Cast", Unary, By(|site| site.named_type("to")), pointwise),
    ("Dropout", Shaped, Input(0), pointwise),
    ("RandomNormalLike RandomUniformLike RegexFullMatch", Varying, Open, pointwise),
    ("CastLike", Shaped, Input(1), |site| {
        site.ignore(1);
        pointwise(site)
    }),
    (
        "Add BitShift BitwiseAnd BitwiseOr BitwiseXor Div Max Mean Min Mod Mul PRelu Sub Sum",
        Elementwise,
        Common(0),
        broadcast,
    ),
    ("And Equal Greater GreaterOrEqual Less LessOrEqual Or Xor", Elementwise, Always(Bool), broadcast),
    ("Pow", Elementwise, Input(0), broadcast),
    ("Where", Elementwise, Common(1), broadcast),
    ("StringConcat", Varying, Open, broadcast),
    ("QuantizeLinear", Shaped, Input(2), layers::quantize),
    (
        "DequantizeLinear",
        Shaped,
        By(|site| site.named_type("output_dtype").or(site.dtype(1))),
        layers::quantize,
    ),
    ("DynamicQuantizeLinear", Varying, Always(U8), |site| {
        Some([layers::across(site, ..)?, vec![Vec::new(); 2]].concat())
    }),
    ("BatchNormalization", Shaped, Input(0), |site| {
        let is_training = site.node.outputs.len() > 1 || site.int("training_mode", 0) != 0;
        layers::across(site, usize::from(!is_training)..)
    }),
    ("GroupNormalization InstanceNormalization LRN", Shaped, Input(0), |site| layers::across(site, 1..)),
    ("LayerNormalization RMSNormalization SimplifiedLayerNormalization", Shaped, Input(0), |site| {
        let scales = (1..site.inputs.len()).filter_map(|at| site.parameter(at));
        scales.for_each(|scale| _ = site.broadcast(site.data(0).unwrap_or_default(), scale));
        layers::from_axis(site, site.int("axis", -1))
    }),
    ("Softmax LogSoftmax Hardmax", Shaped, Input(0), |site| match site.graph.opset() {
        ..13 => layers::from_axis(site, site.int("axis", 1)),
        _ => layers::along(site, site.int("axis", -1)),
    }),
    ("LpNormalization", Shaped, Input(0), |site| layers::along(site, site.int("axis", -1))),
    ("CumSum", Shaped, Input(0), |site| layers::along(site, site.sizes(1)?.first()?.number()?)),
    ("Trilu", Shaped, Input(0), |site| layers::from_axis(site, -2)),
    (
        "ReduceL1 ReduceL2 ReduceLogSum ReduceLogSumExp ReduceMax ReduceMean ReduceMin ReduceProd \
         ReduceSum ReduceSumSquare",
        SizedFrom(1),
        Input(0),
        layers::reduce,
    ),
    ("ArgMax ArgMin", Shaped, Always(I64), layers::reduce),
    ("MeanVarianceNormalization", Shaped, Input(0), |site| {
        match site.axes(usize::MAX, site.data(0)?.len())? {
            axes if axes.is_empty() => layers::across(site, ..),
            axes => axes.into_iter().map(|axis| layers::across(site, axis..=axis)).last()?,
        }
    }),
    ("STFT", Varying, Input(0), |site| layers::fused(site, &[0], &[4])),
    ("Col2Im", Varying, Input(0), |site| {
        layers::fused(site, &[0], &[2 + site.fact(1)?.content.as_ref()?.len()])
    }),
    ("AffineGrid", SizedFrom(1), Input(0), |site| {
        let (batch, [size, _, sides @ ..]) = (site.data(0)?.first()?, site.sizes(1)?) else { return None };
        let rest = sides.iter().cloned().map(Axis::from).chain([Axis::fixed(sides.len() as i64)]);
        Some(vec![std::iter::once(site.in_step(batch, &size.clone().into())).chain(rest).collect()])
    }),
    ("RotaryEmbedding", Shaped, Input(0), |site| {
        let by_row: &[usize] = if site.has(3) { &[0, 3] } else { &[0, 1, 2] };
        layers::fused(site, by_row, &[]).and(layers::across(site, 1..))
    }),
    ("Attention", Varying, Input(0), |site| {
        let batch = site.data(0)?.first()?;
        if let Some([own, _, _, _]) = site.parameter(3) {
            site.stretched(batch, own);
            site.across(&site.data(3)?[1..]);
        }
        layers::fused(site, &[0, 1, 2], &[site.data(0)?.len()])
    }),
    ("TopK", SizedFrom(1), Indexed, layers::top_k),
    ("Conv ConvTranspose", Shaped, Common(0), |site| layers::window(site, Some(1))),
    ("ConvInteger", Varying, Always(I32), |site| layers::window(site, Some(1))),
    ("QLinearConv", Varying, Open, |site| layers::window(site, Some(3))),
    ("AveragePool LpPool MaxPool", Shaped, Indexed, |site| layers::window(site, None)),
    ("GlobalAveragePool GlobalLpPool GlobalMaxPool", Shaped, Input(0), layers::global_pool),
    ("DeformConv", Shaped, Common(0), layers::deform_conv),
    ("GridSample", Shaped, Input(0), layers::grid_sample),
    ("RoiAlign", Shaped, Input(0), layers::roi_align),
    ("GRU LSTM RNN", Varying, Each, layers::recurrent),
    ("MatMul", Shaped, Common(0), |site| layers::matmul(site, 1)),
    ("MatMulInteger", Varying, Always(I32), |site| layers::matmul(site, 1)),
    ("QLinearMatMul", Varying, Open, |site| layers::matmul(site, 3)),
    ("Gemm", Shaped, Common(0), layers::gemm),
    ("Einsum", Shaped, Common(0), layers::einsum),
    ("Reshape", SizedFrom(1), Input(0), reshape::reshape),
    ("Flatten", Shaped, Input(0), reshape::flatten),
    ("Squeeze", SizedFrom(1), Input(0), reshape::squeeze),
    ("Unsqueeze", SizedFrom(1), Input(0), reshape::unsqueeze),
    ("Transpose", Shaped, Input(0), moves::transpose),
    ("Concat", Shaped, Common(0), moves::concat),
    ("Split", SizedFrom(1), Each, moves::split),
    ("Slice", SizedFrom(1), Input(0), moves::slice),
    ("Pad", SizedFrom(1), Input(0), moves::pad),
    ("Gather", Shaped, Input(0), moves::gather),
    ("GatherElements", Shaped, Input(0), moves::gather_elements),
    ("GatherND", Shaped, Input(0), moves::gather_nd),
    ("Scatter ScatterElements", Shaped, Input(0), moves::scatter_elements),
    ("ScatterND", Shaped, Input(0), moves::scatter_nd),
    ("ConstantOfShape", SizedFrom(0), By(filling_type), moves::fill),
    ("Expand", SizedFrom(1), Input(0), moves::expand),
    ("Tile", SizedFrom(1), Input(0), moves::tile),
    ("Range", SizedFrom(0), Common(0), moves::range),
    ("OneHot", Varying, Input(2), moves::one_hot),
    ("Resize Upsample", SizedFrom(1), Input(0), moves::resize),
    ("DepthToSpace SpaceToDepth", Shaped, Input(0), moves::shuffle_pixels),
    ("Shape", Shaped, Always(I64), |site| {
        Some(vec![vec![Axis::fixed(super::contents::shape(site)?.len() as i64)]])
    }),
    ("Size", Shaped, Always(I64), |_| Some(vec![Vec::new()])),
    ("NonMaxSuppression", Varying, Always(I64), |site| Some(vec![vec![site.count(), Axis::fixed(3)]])),
    ("NonZero", Varying, Always(I64), |site| {
        Some(vec![vec![Axis::fixed(site.parameter(0)?.len().max(1) as i64), site.count()]])
    }),
    ("Compress Unique", Varying, Indexed, |site| {
        let Some(_) = site.node.attribute("axis") else { return Some(vec![vec![site.count()]]) };
        let shape = site.parameter(0)?;
        Some(vec![moves::replaced(shape, site.axis(0, shape.len())?, site.count())])
    }),
    (
        "CenterCropPad ConcatFromSequence DFT MaxRoiPool MaxUnpool Optional OptionalGetElement ReverseSequence \
         SequenceAt SequenceConstruct SequenceErase SplitToSequence",
        Varying,
        Input(0),
        |_| None,
    ),
    ("SequenceInsert", Varying, Input(1), |_| None),
    ("SequenceLength", Varying, Always(I64), |_| None),
    ("EyeLike", Varying, By(|site| site.named_type("dtype").or(site.dtype(0))), |_| None),
    ("Multinomial SequenceEmpty", Varying, By(|site| site.named_type("dtype")), |_| None),
];

/// What ORT's optimisers and quantisers write.
const MICROSOFT: &[Line] = &[
    ("Gelu QuickGelu QLinearLeakyRelu QLinearSigmoid", Varying, Open, pointwise),
    ("BiasGelu FastGelu", Varying, Open, |site| layers::along(site, -1)),
    ("QuantizeLinear DequantizeLinear", Varying, Open, layers::quantize),
    ("QLinearAdd QLinearMul", Varying, Open, |site| layers::elementwise(site, [0, 3])),
    ("QLinearGlobalAveragePool", Varying, Open, layers::global_pool),
    ("FusedConv", Varying, Open, |site| layers::window(site, Some(1))),
    ("FusedGemm", Varying, Open, layers::gemm),
    ("QGemm", Varying, Open, |site| layers::fused(site, &[0], &[2]).filter(|_| site.int("transA", 0) == 0)),
    ("MatMulNBits", Varying, Open, |site| {
        let shape = layers::along(site, -1)?.pop()?;
        Some(vec![moves::replaced(&shape, shape.len() - 1, Axis::fixed(site.int("N", 1)))])
    }),
    ("SkipLayerNormalization SkipSimplifiedLayerNormalization", Varying, Open, |site| {
        layers::elementwise(site, [0, 1]).and(layers::along(site, -1))
    }),
    ("EmbedLayerNormalization", Varying, Open, |site| layers::fused(site, &[0, 1, 7], &[3, 1, 3])),
    ("Attention", Varying, Open, |site| {
        layers::fused(site, &[0, 3], &[3]).filter(|_| has_one_mask_a_row(site, 3))
    }),
];

/// Classical models, whose input is a row of features for each sample.
const TABULAR: &[Line] = &[
    ("Binarizer CategoryMapper LabelEncoder", Varying, Open, pointwise),
    ("Imputer Normalizer Scaler", Varying, Open, |site| {
        layers::along(site, -1).filter(|shapes| shapes[0].len() == 2)
    }),
    ("LinearClassifier SVMClassifier TreeEnsembleClassifier", Varying, Open, |site| tabular(site, &[1, 2])),
    ("LinearRegressor SVMRegressor TreeEnsemble TreeEnsembleRegressor", Varying, Open, |site| {
        tabular(site, &[2])
    }),
    ("OneHotEncoder", Varying, Open, |site| Some(vec![[site.data(0)?, &[site.some_size(0)]].concat()])),
    ("ArrayFeatureExtractor", Varying, Input(0), |site| match (site.parameter(0)?, site.parameter(1)?) {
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

fn broadcast(site: &Site) -> Shapes {
    layers::elementwise(site, 0..site.inputs.len())
}

fn filling_type(site: &Site) -> Option<DType> {
    if let Some(Attribute::Tensor(value)) = site.node.attribute("value") { value.dtype() } else { Some(F32) }
}

fn line_of(node: &Node) -> Option<&'static Line> {
    static LINES: LazyLock<HashMap<(&str, &str), &Line>> = LazyLock::new(|| {
        let tables = [("", STANDARD), (CLASSICAL, TABULAR), ("com.microsoft", MICROSOFT)].into_iter();
        let lines = tables.flat_map(|(domain, table)| table.iter().map(move |line| (domain, line)));
        lines
            .flat_map(|(domain, line)| line.0.split_whitespace().map(move |op| ((domain, op), line)))
            .collect()
    });
    LINES.get(&(&*node.domain, &*node.op)).copied()
}

pub fn kind_of(node: &Node) -> Kind {
    match node.declaration() {
        Some(declaration) => match declaration.output_sizes {
            OutputSizes::FromShapes => Shaped,
            OutputSizes::FromInputs(inputs) => SizedFrom(inputs.iter().copied().min().unwrap_or(usize::MAX)),
            OutputSizes::FromData => Varying,
        },
        None if node.is("Constant") => Shaped,
        None => line_of(node).map_or(Varying, |line| line.1),
    }
}

pub(super) fn shapes(site: &Site) -> Shapes {
    match site.node.declaration() {
        Some(declaration) => layers::ours(site, declaration),
        None => line_of(site.node)?.3(site),
    }
}

/// One for each output.
pub(super) fn types(site: &Site) -> Vec<Option<DType>> {
    let outputs = 0..site.node.outputs.len();
    if let Some(op) = site.node.declaration() {
        let main = op.main_input().and_then(|at| site.dtype(at));
        let dtype = |port| if let PortType::Fixed(own) = port { Some(own) } else { main };
        return outputs.map(|at| dtype(op.outputs.get(at)?.dtype)).collect();
    }
    let (first, later) = match line_of(site.node).map_or(Open, |line| line.2) {
        Input(at) => (site.dtype(at), None),
        Common(from) => ((from..site.inputs.len()).find_map(|at| site.dtype(at)), None),
        Each => (site.dtype(0), site.dtype(0)),
        Indexed => (site.dtype(0), Some(I64)),
        Always(dtype) => (Some(dtype), None),
        By(rule) => (rule(site), None),
        Open => (None, None),
    };
    outputs.map(|at| if at == 0 { first } else { later }).collect()
}
