//! Whether a graph's output shapes follow from its input shapes alone.
//!
//! Then the shapes that one request gave are those of the next like it. The names of a file's dimensions cannot
//! tell this: exporters write whatever the user typed.

use std::collections::HashSet;

use super::declaration_of;
use super::nodes::label;
use super::onnx::{Model, Node};
use crate::ops::{Attributes, Dim, Shapes};

/// Standard ops whose output shapes depend on no input's values.
const BY_SHAPES: &str = "Abs Add And ArgMax ArgMin Atan AveragePool BatchNormalization Cast CastLike Ceil Celu Clip \
    Concat Constant Conv ConvTranspose Cos CumSum DeformConv DepthToSpace DequantizeLinear Div Dropout Einsum Elu \
    Equal Erf Exp Flatten Floor Gather GatherElements GatherND Gelu Gemm GlobalAveragePool GlobalMaxPool Greater \
    GreaterOrEqual GridSample GroupNormalization HardSigmoid HardSwish Identity InstanceNormalization IsInf IsNaN \
    LRN LayerNormalization LeakyRelu Less LessOrEqual Log LogSoftmax MatMul Max MaxPool Mean Min Mish Mod Mul Neg \
    Not Or PRelu Pow QuantizeLinear Reciprocal Relu RoiAlign Round ScatterElements ScatterND Selu Shape Sigmoid \
    Sign Sin Size Softmax Softplus SpaceToDepth Sqrt Sub Sum Tanh Transpose Trilu Where Xor";

/// Standard ops whose inputs after the first describe the output's shape.
const BY_LATER_INPUTS: &str = "Expand Pad ReduceL1 ReduceL2 ReduceMax ReduceMean ReduceMin ReduceProd ReduceSum \
    Reshape Resize Slice Split Squeeze Tile TopK Unsqueeze Upsample";

/// Standard ops all of whose inputs describe the output's shape.
const BY_ALL_INPUTS: &str = "ConstantOfShape Range";

/// `false` also when in doubt. Our nodes must have been claimed.
pub fn has_static_output_shapes(model: &Model) -> bool {
    values_from_request(model).is_ok()
}

/// Why the GPU's work in one run cannot stand for that of every run on the same shapes, if it cannot.
pub fn replay_obstacle(model: &Model) -> Option<String> {
    let named = |node: &Node| format!("{} node '{}'", node.op_type(), label(node));
    let from_request = match values_from_request(model) {
        Ok(values) => values,
        Err(node) => return Some(format!("the work of {} may depend on the data", named(node))),
    };
    let may_train =
        |node: &&Node| node.is("Dropout") && node.input.get(2).is_some_and(|mode| !mode.is_empty());
    if let Some(node) = model.graph.node.iter().find(may_train) {
        return Some(format!("{} may draw random numbers", named(node)));
    }
    // ORT makes such an output on the host, and copies it outside the stream.
    let output = model.graph.output.iter().find(|output| !from_request.contains(output.name()))?;
    Some(format!("output '{}' depends on no input's values", output.name()))
}

/// The values that depend on those of the inputs, or else the first node whose output shapes may.
fn values_from_request(model: &Model) -> Result<HashSet<&str>, &Node> {
    let mut from_request: HashSet<_> = model.graph.input.iter().map(|input| input.name()).collect();
    if model.ir_version() < 4 {
        // Such files list every initializer as an input, and none can be overridden.
        model.graph.initializer.iter().for_each(|tensor| _ = from_request.remove(tensor.name()));
    }
    let mut defined: HashSet<_> = model.graph.initializer.iter().map(|tensor| tensor.name()).collect();
    defined.extend(from_request.iter().chain(&[""]));
    for node in &model.graph.node {
        let first = first_shaping_input(node).ok_or(node)?;
        let is_tainted = |input: &String| from_request.contains(input.as_str());
        let is_in_order = node.input.iter().all(|input| defined.contains(input.as_str()));
        if !is_in_order || node.input.iter().skip(first).any(is_tainted) {
            return Err(node);
        }
        let outputs = node.output.iter().map(String::as_str);
        if node.input.iter().take(inputs_read(node)).any(is_tainted) {
            from_request.extend(outputs.clone().filter(|name| !name.is_empty()));
        }
        defined.extend(outputs);
    }
    Ok(from_request)
}

/// How many of its first inputs the node reads the values of.
fn inputs_read(node: &Node) -> usize {
    match node {
        _ if node.is("Shape") || node.is("Size") => 0,
        _ if node.is("CastLike") => 1,
        _ => node.input.len(),
    }
}

/// The index from which the node's inputs' values shape its outputs, if that is known.
fn first_shaping_input(node: &Node) -> Option<usize> {
    if node.is_ours("ChannelsLastResize") {
        return Some(1);
    }
    if let Some(declaration) = declaration_of(node) {
        // An op leaves a size unknown, whatever it is told of its inputs, only if the data decides it.
        let op = (declaration.build)(&Attributes(&|name| node.get(name))).ok()?;
        let is_known =
            |dims: &Option<Vec<Dim>>| dims.as_ref().is_some_and(|dims| !dims.contains(&Dim::Unknown));
        // A dilated kernel fits only in a first input that is larger than it.
        let is_static = [64, 4096].into_iter().any(|first| {
            let dims = |input| Some(vec![Dim::Fixed(if input == 0 { first } else { 64 }); 6]);
            op.output_shapes(&Shapes((0..node.input.len()).map(dims).collect())).iter().all(is_known)
        });
        return is_static.then_some(usize::MAX);
    }
    let lists = [(BY_SHAPES, usize::MAX), (BY_LATER_INPUTS, 1), (BY_ALL_INPUTS, 0)];
    lists.into_iter().find(|(ops, _)| ops.split(' ').any(|op| node.is(op))).map(|(_, first)| first)
}
