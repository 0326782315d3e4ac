//! The element types that values are certain to have, in every branch, loop body and local function.

use std::collections::HashMap;
use std::sync::LazyLock;

use super::declaration_of;
use super::guards::CLASSICAL;
use super::nodes::FunctionName;
use super::onnx::{Function, Graph, Model, Node, Tensor, ValueInfo};
use super::order::running_order;
use super::values::to_host;
use crate::ops::{Attribute, PortType};
use crate::tensor::DType;

/// How a standard op's first output gets its type. A sequence or an optional has that of its elements.
#[derive(Clone, Copy)]
enum Rule {
    /// The inputs and the output all have one type.
    AnyInput,
    Input(usize),
    /// Its inputs from this one on all have the output's type.
    InputsFrom(usize),
    Always(DType),
}

const RULES: &[(Rule, &str)] = &[
    (
        Rule::AnyInput,
        "Add BitShift BitwiseAnd BitwiseOr BitwiseXor Clip Concat Conv ConvTranspose DeformConv Div Einsum Gemm \
         MatMul Max Mean Min Mod Mul PRelu Range SequenceConstruct Sub Sum",
    ),
    (
        Rule::Input(0),
        "Abs AveragePool BatchNormalization BitwiseNot Ceil CenterCropPad Col2Im Compress ConcatFromSequence Cos \
         CumSum DepthToSpace Dropout Elu Erf Exp Expand Flatten Floor Gather GatherElements GatherND Gelu \
         GlobalAveragePool GridSample HardSigmoid HardSwish Identity InstanceNormalization LayerNormalization \
         LeakyRelu Log MaxPool Neg Optional OptionalGetElement Pad Pow ReduceL1 ReduceL2 ReduceLogSum \
         ReduceLogSumExp ReduceMax ReduceMean ReduceMin ReduceProd ReduceSum ReduceSumSquare Relu Reshape Resize \
         ReverseSequence RoiAlign Round Scatter ScatterElements ScatterND SequenceAt SequenceErase Shrink Sigmoid \
         Sign Sin Slice Softmax SpaceToDepth Split SplitToSequence Sqrt Squeeze Tanh Tile TopK Transpose Trilu \
         Unique Unsqueeze Upsample",
    ),
    (
        Rule::Input(0),
        "Acos Acosh Asin Asinh Atan Atanh Celu Cosh GlobalLpPool GlobalMaxPool GroupNormalization GRU Hardmax \
         LogSoftmax LpNormalization LpPool LRN LSTM MaxRoiPool MaxUnpool MeanVarianceNormalization Mish \
         Reciprocal RNN Selu Sinh Softplus Softsign Tan ThresholdedRelu",
    ),
    (Rule::Always(DType::Bool), "And Equal Greater GreaterOrEqual IsInf IsNaN Less LessOrEqual Not Or Xor"),
    (Rule::Input(1), "CastLike DequantizeLinear SequenceInsert"),
    (Rule::Input(2), "OneHot QuantizeLinear"),
    (Rule::InputsFrom(1), "Where"),
    (Rule::Always(DType::I64), "ArgMax ArgMin NonMaxSuppression NonZero SequenceLength Shape Size"),
    (Rule::Always(DType::I32), "ConvInteger MatMulInteger"),
    (Rule::Always(DType::U8), "DynamicQuantizeLinear"),
];

static RULE_OF: LazyLock<HashMap<&str, Rule>> = LazyLock::new(|| {
    RULES.iter().flat_map(|&(rule, ops)| ops.split_whitespace().map(move |op| (op, rule))).collect()
});

/// Larger constants are not read.
const LARGEST_READ: i64 = 256;
/// Up to here, a cast to f32 and back keeps a whole number.
const LARGEST_EXACT: f64 = (1 << 24) as f64;

#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub struct Known {
    pub dtype: Option<DType>,
    /// A constant whose every element is at least 1.
    pub is_positive: bool,
}

impl Known {
    fn typed(dtype: Option<DType>) -> Self {
        Self { dtype, is_positive: false }
    }

    fn constant(tensor: &Tensor) -> Self {
        let len = tensor.dims.iter().try_fold(1i64, |len, &size| len.checked_mul(size));
        let values = len.filter(|&len| len <= LARGEST_READ).and_then(|_| to_host(tensor));
        let is_positive = values.is_some_and(|values| are_positive(values.to_f64()));
        Self { dtype: DType::from_onnx(tensor.data_type()), is_positive }
    }
}

fn are_positive(values: impl IntoIterator<Item = f64>) -> bool {
    values.into_iter().all(|value| (1.0..=LARGEST_EXACT).contains(&value))
}

/// The values of one body, and of those around it.
#[derive(Default)]
pub struct Scope<'a, 'outer> {
    values: HashMap<&'a str, Known>,
    outer: Option<&'outer Scope<'a, 'outer>>,
}

impl Scope<'_, '_> {
    pub fn get(&self, value: &str) -> Known {
        self.values.get(value).copied().or_else(|| Some(self.outer?.get(value))).unwrap_or_default()
    }

    pub fn is_f32(&self, value: &str) -> bool {
        self.get(value).dtype == Some(DType::F32)
    }

    pub fn input(&self, node: &Node, at: usize) -> Known {
        node.input.get(at).filter(|name| !name.is_empty()).map(|name| self.get(name)).unwrap_or_default()
    }
}

/// Returns the main graph's values. `visit` sees each node once its outputs are known, and in a function at each call.
pub fn infer<'a>(model: &'a Model, visit: &mut dyn FnMut(&'a Node, &Scope)) -> Scope<'a, 'a> {
    let functions = model.functions.iter().map(|f| ((f.full_name(), f.overload()), f)).collect();
    let mut inference = Inference { functions, ir_version: model.ir_version(), visit };
    inference.graph(&model.graph, &[], None)
}

struct Inference<'a, 'v> {
    functions: HashMap<(FunctionName<'a>, &'a str), &'a Function>,
    ir_version: i64,
    visit: &'v mut dyn FnMut(&'a Node, &Scope),
}

impl<'a> Inference<'a, '_> {
    /// `given` has the types of the graph's inputs, which a loop body need not declare.
    fn graph<'outer>(
        &mut self,
        graph: &'a Graph,
        given: &[Option<DType>],
        outer: Option<&'outer Scope<'a, 'outer>>,
    ) -> Scope<'a, 'outer> {
        // ORT refuses a file whose declared types are wrong.
        let declared = graph.value_info.iter().chain(&graph.output).filter(|info| info.dtype().is_some());
        let mut values: HashMap<_, _> =
            declared.map(|info| (info.name(), Known::typed(info.dtype()))).collect();
        values.extend(graph.initializer.iter().map(|tensor| (tensor.name(), Known::constant(tensor))));
        for (at, input) in graph.input.iter().enumerate() {
            let known = values.entry(input.name()).or_default();
            known.dtype = input.dtype().or(given.get(at).copied().flatten()).or(known.dtype);
            // From version 4 on, a request may override an initializer that is also an input.
            known.is_positive &= self.ir_version < 4 && outer.is_none();
        }
        self.nodes(&graph.node, Scope { values, outer })
    }

    fn nodes<'outer>(&mut self, nodes: &'a [Node], mut scope: Scope<'a, 'outer>) -> Scope<'a, 'outer> {
        // ORT takes nodes in any order.
        for node in running_order(nodes).into_iter().map(|index| &nodes[index]) {
            let outputs = self.outputs(node, &scope).into_iter().chain(std::iter::repeat(Known::default()));
            for (name, known) in node.output.iter().zip(outputs).filter(|(name, _)| !name.is_empty()) {
                let own = scope.values.entry(name).or_default();
                *own = Known { dtype: own.dtype.or(known.dtype), ..known };
            }
            (self.visit)(node, &scope);
        }
        scope
    }

    fn outputs(&mut self, node: &'a Node, scope: &Scope<'a, '_>) -> Vec<Known> {
        let input = |at: usize| scope.input(node, at);
        if let Some(&function) = self.functions.get(&(node.callee(), node.overload())) {
            let values =
                function.input.iter().enumerate().map(|(at, name)| (name.as_str(), input(at))).collect();
            let inner = self.nodes(&function.node, Scope { values, outer: None });
            return function.output.iter().map(|name| inner.get(name)).collect();
        }
        if let Some(op) = declaration_of(node) {
            let main = op.main_input().and_then(|at| input(at).dtype);
            let dtype = |port| if let PortType::Fixed(own) = port { Some(own) } else { main };
            return op.outputs.iter().map(|port| Known::typed(dtype(port.dtype))).collect();
        }
        if node.subgraphs().next().is_some() {
            return self.control_flow(node, scope).into_iter().map(Known::typed).collect();
        }
        if node.callee() == (CLASSICAL, "ArrayFeatureExtractor") {
            return vec![Known::typed(input(0).dtype)];
        }
        if !node.is_standard() {
            return Vec::new();
        }
        let first = first_output(node, scope);
        let later = match node.op_type() {
            "Split" | "GRU" | "LSTM" | "RNN" => first.dtype,
            "MaxPool" | "TopK" | "Unique" => Some(DType::I64),
            _ => None,
        };
        std::iter::once(first).chain(node.output.iter().skip(1).map(|_| Known::typed(later))).collect()
    }

    fn control_flow(&mut self, node: &'a Node, scope: &Scope<'a, '_>) -> Vec<Option<DType>> {
        let is_in_step = node.is("Loop") || node.is("Scan") || node.is("SequenceMap");
        let mut given: Vec<_> = (0..node.input.len()).map(|at| scope.input(node, at).dtype).collect();
        given.truncate(if is_in_step { given.len() } else { 0 });
        if let Some(count) = given.first_mut().filter(|_| node.is("Loop")) {
            *count = Some(DType::I64);
        }
        let mut types = vec![None; node.output.len()];
        for graph in node.subgraphs() {
            let inner = self.graph(graph, &given, Some(scope));
            // A loop body first gives its condition.
            let results = graph.output.iter().skip(node.is("Loop").into()).map(ValueInfo::name);
            for (dtype, result) in types.iter_mut().zip(results).filter(|_| is_in_step || node.is("If")) {
                *dtype = dtype.or(inner.get(result).dtype);
            }
        }
        types
    }
}

fn first_output(node: &Node, scope: &Scope) -> Known {
    let input = |at: usize| scope.input(node, at);
    let named_type = |attribute| match node.get(attribute)? {
        Attribute::Ints(codes) => DType::from_onnx((*codes.first()?).try_into().ok()?),
        _ => None,
    };
    let value = node.attribute.first().filter(|attribute| !attribute.has_ref_attr_name());
    let known = match (node.op_type(), value) {
        ("Constant", Some(value)) if matches!(value.name(), "value_int" | "value_ints") => {
            let numbers = value.ints.iter().chain(&value.i).map(|&number| number as f64);
            Known { dtype: Some(DType::I64), is_positive: are_positive(numbers) }
        }
        ("Constant" | "ConstantOfShape", Some(value)) if value.t.is_some() => Known::constant(&value.t),
        ("ConstantOfShape", None) if node.attribute.is_empty() => Known::typed(Some(DType::F32)),
        ("Constant", Some(value)) if matches!(value.name(), "value_float" | "value_floats") => {
            Known::typed(Some(DType::F32))
        }
        ("DequantizeLinear", _) if node.get("output_dtype").is_some() => {
            Known::typed(named_type("output_dtype"))
        }
        ("Identity" | "Expand" | "Reshape" | "Squeeze" | "Unsqueeze", _) => input(0),
        ("Cast", _) => {
            let dtype = named_type("to");
            let is_wide = matches!(dtype, Some(DType::I32 | DType::I64 | DType::F32 | DType::F64));
            Known { dtype, is_positive: is_wide && input(0).is_positive }
        }
        ("EyeLike", _) if node.attribute.iter().all(|own| own.name() != "dtype") => {
            Known::typed(input(0).dtype)
        }
        ("EyeLike" | "Multinomial" | "SequenceEmpty", _) => Known::typed(named_type("dtype")),
        _ => Known::default(),
    };
    let from = |first| (first..node.input.len()).find_map(|at| input(at).dtype);
    let by_rule = || match *RULE_OF.get(node.op_type())? {
        Rule::AnyInput => from(0),
        Rule::InputsFrom(first) => from(first),
        Rule::Input(at) => input(at).dtype,
        Rule::Always(dtype) => Some(dtype),
    };
    Known { dtype: known.dtype.or_else(by_rule), ..known }
}
