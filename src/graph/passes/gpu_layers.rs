//! Moves the layers between convolutions to maps whose channels come last, where their inputs are such maps.

use super::Editor;
use super::channels_last::{MOVED_AXES, Twins, is_float, ours, with_attributes};
use super::folding::{affine_terms, floats, with_activation};
use super::gpu_convolutions::COMBINE;
use super::integers::{int_attribute, listed_ints};
use crate::graph::onnx::Node;
use crate::graph::stand_ins::{accepted, sized_list};
use crate::graph::types::Scope;
use crate::graph::values::count_elements;
use crate::ops::Attributes;
use crate::ops::channels_last::MOST_PARTS;
use crate::tensor::{DType, HostTensor};

/// They work on each element of their first input. Any other input is a scalar.
const UNARY: &str = "Abs Clip Elu Erf Exp Gelu HardSigmoid HardSwish Identity LeakyRelu Mish Neg Relu Sigmoid Softplus Sqrt Tanh";
const BINARY: &str = "Add Div Max Min Mul PRelu Pow Sub";

struct Layer<'a> {
    editor: &'a mut Editor,
    twins: &'a mut Twins,
    index: usize,
    node: Node,
}

pub fn follow(editor: &mut Editor, index: usize, twins: &mut Twins, types: &Scope) -> Option<()> {
    let node =
        editor.node(index).filter(|node| node.is_standard() && !node.output.contains(&String::new()))?;
    (node.output.len() == 1 || node.is("Split")).then_some(())?;
    node.input.iter().find_map(|input| twins.of(input))?;
    let mut layer = Layer { node: node.clone(), editor, twins, index };
    let is_among = |ops: &str| ops.split(' ').any(|op| layer.node.is(op));
    let moved = match layer.node.op_type() {
        _ if is_among(UNARY) => layer.unary(),
        _ if is_among(BINARY) => layer.binary(),
        "Cast" if is_float(DType::from_onnx(int_attribute(&layer.node, "to", 0)? as i32)) => layer.unary(),
        "BatchNormalization" => layer.normalization(types.input(&layer.node, 0).dtype?),
        "Concat" => layer.concat(),
        "Split" => Some(layer.on_twin()?.with_int("axis", layer.moved_axis(0)?)),
        "Slice" => layer.with_moved_axes(3),
        "MaxPool" | "AveragePool" => layer.pool(),
        "GlobalAveragePool" => Some(ours("ChannelsLastMean", &[layer.twin()?])),
        "ReduceMean" | "ReduceMax" | "ReduceSum" => layer.reduction(),
        "Resize" => layer.resize(),
        "Shape" => return layer.shape(),
        _ => None,
    }?;
    twins.replace(editor, index, moved)
}

fn moved(axis: i64) -> Option<i64> {
    (-4..4).contains(&axis).then(|| MOVED_AXES[axis.rem_euclid(4) as usize])
}

impl Layer<'_> {
    fn twin(&self) -> Option<String> {
        self.twins.of(self.node.input.first()?).cloned()
    }

    /// The same op on its first input's twin.
    fn on_twin(&self) -> Option<Node> {
        let mut node = Node { output: Vec::new(), ..self.node.clone() };
        node.input[0] = self.twin()?;
        Some(node)
    }

    fn moved_axis(&self, default: i64) -> Option<i64> {
        moved(int_attribute(&self.node, "axis", default)?)
    }

    /// The node, if our op takes its attributes.
    fn checked(&self, node: Node) -> Option<Node> {
        accepted(Node { output: self.node.output.clone(), ..node })
            .map(|node| Node { output: Vec::new(), ..node })
    }

    fn unary(&self) -> Option<Node> {
        let combined = self.editor.producer(&self.twin()?).filter(|node| {
            node.is_ours(COMBINE)
                && node.get("slope").is_none()
                && self.editor.sole_reader(&self.node.input[0]).is_some()
        });
        let activated = combined.and_then(|node| with_activation(self.editor, node.clone(), &self.node));
        activated.map(|node| Node { output: Vec::new(), ..node }).or_else(|| self.on_twin())
    }

    fn binary(&mut self) -> Option<Node> {
        let [first, second] = &self.node.input[..] else { return None };
        let mut operand = |value: &String| match self.twins.of(value) {
            Some(twin) => Some(twin.clone()),
            None => {
                self.editor.spend(count_elements(&self.editor.constant_tensor(value)?.dims)?)?;
                self.twins.constant(self.editor, value, 0)
            }
        };
        let operands = [operand(first)?, operand(second)?];
        // ORT runs x * Sigmoid(x) as one op, and is quick with constants.
        let is_gate = |gate: &String, value: &String| {
            self.editor.producer(gate).is_some_and(|node| node.is("Sigmoid") && node.input == [value.clone()])
        };
        let is_ours = [first, second].iter().all(|value| self.twins.of(value).is_some())
            && (self.node.is("Add") || self.node.is("Mul"))
            && !is_gate(&operands[0], &operands[1])
            && !is_gate(&operands[1], &operands[0]);
        Some(match is_ours {
            true => ours(COMBINE, &operands).with_int("multiplies", self.node.is("Mul").into()),
            false => Node { input: operands.into(), output: Vec::new(), ..self.node.clone() },
        })
    }

    fn normalization(&mut self, dtype: DType) -> Option<Node> {
        let channels = count_elements(&self.editor.constant_tensor(self.node.input.get(1)?)?.dims)?;
        self.editor.spend(2 * channels)?;
        // A shift rounded to f16 could lose all that a large mean leaves of a value.
        let terms = affine_terms(self.editor, &self.node, "", channels).filter(|_| dtype == DType::F32)?;
        let (scales, shifts): (Vec<_>, Vec<_>) =
            terms.iter().map(|&(scale, shift)| (scale as f32, shift as f32)).unzip();
        let twin = self.twin()?;
        let [scales, shifts] = [scales, shifts]
            .map(|terms| self.editor.add_constant(&HostTensor::new(&[1, 1, 1, channels], &terms)));
        Some(ours(COMBINE, &[twin, scales, shifts]).with_int("multiplies", 1))
    }

    fn concat(&mut self) -> Option<Node> {
        let (axis, inputs) = (self.moved_axis(i64::MAX)?, &self.node.input);
        let ready = inputs.iter().filter(|input| self.twins.of(input).is_some()).count();
        (2 * ready >= inputs.len() && !inputs.contains(&String::new())).then_some(())?;
        let parts: Vec<_> =
            inputs.iter().map(|input| self.twins.make(self.editor, self.index, input)).collect();
        Some(match axis {
            3 if parts.len() <= MOST_PARTS => ours("ChannelsLastConcat", &parts),
            _ => Node { input: parts, output: Vec::new(), ..self.node.clone() }.with_int("axis", axis),
        })
    }

    /// The same op with other axes, which are an attribute in early opsets and the input `at` in later ones.
    fn with_moved_axes(&mut self, at: usize) -> Option<Node> {
        let axes = listed_ints(self.editor, &self.node, "axes", at).filter(|axes| !axes.is_empty())?;
        let (axes, mut node) = (axes.into_iter().map(moved).collect::<Option<Vec<_>>>()?, self.on_twin()?);
        let Some(input) = node.input.get_mut(at) else { return Some(node.with_ints("axes", &axes)) };
        *input = self.editor.add_constant(&HostTensor::new(&[axes.len()], &axes));
        Some(node)
    }

    fn reduction(&mut self) -> Option<Node> {
        (int_attribute(&self.node, "keepdims", 1)? == 1).then_some(())?;
        let axes = listed_ints(self.editor, &self.node, "axes", 1)?;
        match axes.into_iter().map(moved).collect::<Option<Vec<_>>>()?[..] {
            [1, 2] | [2, 1] if self.node.is("ReduceMean") => Some(ours("ChannelsLastMean", &[self.twin()?])),
            [3] => self.with_moved_axes(1),
            _ => None,
        }
    }

    fn pool(&self) -> Option<Node> {
        let is_plain = int_attribute(&self.node, "ceil_mode", 0)? == 0
            && sized_list(&self.node, "dilations", &[1; 2])? == [1; 2]
            && self.node.get("kernel_shape").is_some()
            && Attributes(&|name| self.node.get(name)).text("auto_pad", Some("NOTSET")).ok()? == "NOTSET";
        let pool = ours("ChannelsLastPool", &[self.twin().filter(|_| is_plain)?]);
        let pool =
            with_attributes(pool, &self.node, &["kernel_shape", "strides", "pads", "count_include_pad"]);
        self.checked(pool.with_int("averages", self.node.is("AveragePool").into()))
    }

    fn resize(&self) -> Option<Node> {
        const KEPT: [&str; 3] = ["mode", "coordinate_transformation_mode", "nearest_mode"];
        let attributes = Attributes(&|name| self.node.get(name));
        let is_plain = self.editor.opset >= 11
            && self.node.get("axes").is_none()
            && attributes.int("antialias", Some(0)).ok()?
                + attributes.int("exclude_outside", Some(0)).ok()?
                == 0
            && attributes.text("keep_aspect_ratio_policy", Some("stretch")).ok()? == "stretch";
        let mut resize = with_attributes(
            ours("ChannelsLastResize", &[self.twin().filter(|_| is_plain)?]),
            &self.node,
            &KEPT,
        );
        let input = |at: usize| self.node.input.get(at).filter(|name| !name.is_empty());
        let scales = input(2).map_or(Some(Vec::new()), |scales| self.scales(scales))?;
        match (&scales[..], input(3)) {
            ([], Some(sizes)) => resize.input.push(sizes.clone()),
            (&[1.0, 1.0, height, width], None) => resize = resize.with_floats("scales", &[height, width]),
            _ => return None,
        }
        self.checked(resize)
    }

    /// Conversion to f16 leaves a Resize in f32, with a Cast before each of its inputs.
    fn scales(&self, value: &str) -> Option<Vec<f32>> {
        let cast = self.editor.producer(value).filter(|node| node.is("Cast"));
        let value = cast.and_then(|cast| cast.input.first()).map_or(value, String::as_str);
        let is_f32 = cast.is_none_or(|cast| int_attribute(cast, "to", 0) == Some(DType::F32 as i64));
        Some(floats(self.editor, value, 4).filter(|_| is_f32)?.values().to_vec())
    }

    /// Reads the twin's shape, so that no map is transposed only to be measured.
    fn shape(&mut self) -> Option<()> {
        let bound = |name, default| {
            int_attribute(&self.node, name, default)
                .map(|at| if at < 0 { at + 4 } else { at }.clamp(0, 4) as usize)
        };
        let axes = MOVED_AXES.get(bound("start", 0)?..bound("end", 4)?)?;
        let stored = Node::of("", "Shape", &[&self.twin()?], &[]);
        let inputs = [
            self.editor.insert(self.index, stored),
            self.editor.add_constant(&HostTensor::new(&[axes.len()], axes)),
        ];
        self.editor
            .put(self.index, Node::of("", "Gather", &[&inputs[0], &inputs[1]], &[&self.node.output[0]]));
        Some(())
    }
}
