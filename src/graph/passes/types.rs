//! Which values are certain to be f32.

use std::collections::HashSet;

use super::Editor;
use super::integers::int_attribute;
use crate::graph::declaration_of;
use crate::graph::onnx::Node;
use crate::ops::PortType;
use crate::tensor::DType;

/// Standard ops whose inputs and output all have one type.
const LIKE_ANY_INPUT: &str =
    "Add Clip Concat Conv ConvTranspose DeformConv Div Einsum Gemm MatMul Max Mean Min Mul PRelu Sub Sum";

/// Standard ops whose first output has the type of their first input.
const LIKE_FIRST_INPUT: &str = "Abs AveragePool BatchNormalization Cos DepthToSpace Dropout Elu Erf Exp Expand \
    Flatten Gather GatherElements GatherND Gelu GlobalAveragePool GridSample HardSigmoid HardSwish Identity \
    InstanceNormalization LayerNormalization LeakyRelu Log MaxPool Neg Pad Pow ReduceMax ReduceMean ReduceSum Relu \
    Reshape Resize RoiAlign ScatterElements ScatterND Sigmoid Sin Slice Softmax SpaceToDepth Split Sqrt Squeeze \
    Tanh Tile Transpose Unsqueeze Upsample";

pub struct Floats(HashSet<String>);

impl Floats {
    pub fn infer(editor: &Editor) -> Self {
        // ORT refuses a file whose declared types are wrong.
        let declared = editor.declared().filter(|info| info.dtype() == Some(DType::F32));
        let mut floats = Self(declared.map(|info| info.name().to_owned()).collect());
        for node in editor.nodes() {
            if floats.gives_floats(editor, node) {
                let count = if node.is("Split") { node.output.len() } else { 1 };
                floats.0.extend(node.output.iter().take(count).filter(|name| !name.is_empty()).cloned());
            }
        }
        floats
    }

    pub fn has(&self, editor: &Editor, value: &str) -> bool {
        self.0.contains(value)
            || editor.constant_tensor(value).is_some_and(|tensor| tensor.data_type() == DType::F32 as i32)
    }

    fn gives_floats(&self, editor: &Editor, node: &Node) -> bool {
        let input = |at: usize| node.input.get(at).is_some_and(|input| self.has(editor, input));
        let is_among = |ops: &str| ops.split_whitespace().any(|op| node.is(op));
        match declaration_of(node) {
            Some(op) => op.outputs[0].dtype == PortType::Main && op.main_input().is_some_and(input),
            None if node.is("Cast") => int_attribute(node, "to", 0) == Some(DType::F32 as i64),
            None if node.is("Where") => input(1) || input(2),
            None if is_among(LIKE_ANY_INPUT) => (0..node.input.len()).any(input),
            None => input(0) && is_among(LIKE_FIRST_INPUT),
        }
    }
}
