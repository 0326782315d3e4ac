//! Moves standard convolutions to our kernels.

use std::collections::HashMap;

use fearless_simd::Level;

use super::Editor;
use super::workload::share_of;
use crate::cpu::simd::lanes;
use crate::graph::DOMAIN;
use crate::graph::declaration_of;
use crate::graph::onnx::Node;
use crate::graph::values::{is_whole, shape_of};
use crate::ops::Attributes;
use crate::tensor::{DType, HostTensor};

pub const CONV: &str = "PackedConv";
pub const UP_CONV: &str = "PackedUpConv";

/// The channels from which Winograd beats ORT's convolution...
const WIDE: usize = 32;
/// ...and from which it also pays for converting to and from ORT's blocked layout.
const VERY_WIDE: usize = 128;

/// Our other convolutions at best draw level with ORT's, so Winograd must have this much of the work.
/// ResNet-50 alone has 37%, and gains nothing.
const LEAST_SHARE: f64 = 0.45;

/// Which convolutions to take. ORT's lie in a blocked layout and ours do not, so mixing them costs.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Scope {
    None,
    VeryWideOnly,
    All,
}

impl Scope {
    pub fn choose(editor: &Editor, level: Level) -> Self {
        if !is_level_with_ort(level) {
            return Self::None;
        }
        let convolutions = || editor.nodes().filter(|node| node.is("Conv"));
        // ORT blocks only 2-D convolutions.
        let is_2d = |node: &&Node| {
            node.input.get(1).and_then(|name| editor.constant_tensor(name)).is_none_or(|w| w.dims.len() == 4)
        };
        let has_deformable = editor.nodes().any(super::folding::is_deformable);
        if convolutions().filter(is_2d).any(|node| cpu_weight_shape(editor, node).is_none()) {
            Self::VeryWideOnly
        } else if has_deformable || share_of(editor, |node| suits_winograd(editor, node, WIDE)) >= LEAST_SHARE
        {
            Self::All
        } else {
            Self::None
        }
    }

    pub fn adopt(self, editor: &mut Editor, index: usize) -> Option<()> {
        let node = editor.node(index).filter(|node| node.is("Conv"))?;
        let [outputs, ..] = cpu_weight_shape(editor, node)?;
        let is_wanted =
            self == Self::All || (self == Self::VeryWideOnly && suits_winograd(editor, node, VERY_WIDE));
        let mut node = is_wanted.then(|| node.clone())?;
        node.attribute.retain(|attribute| matches!(attribute.name(), "strides" | "pads" | "dilations"));
        replace(editor, index, node, CONV, outputs)
    }

    pub fn adopt_transposed(self, editor: &mut Editor, index: usize) -> Option<()> {
        let node = editor.node(index).filter(|node| node.is("ConvTranspose") && self != Self::None)?;
        let outputs = doubled_channels(node, cpu_weight_shape(editor, node)?)?;
        let node = Node { attribute: Vec::new(), ..node.clone() };
        replace(editor, index, node, UP_CONV, outputs)
    }
}

/// Whether our vectors are as wide as ORT's. It uses AVX-512 on Skylake, which our SIMD library leaves to AVX2.
fn is_level_with_ort(level: Level) -> bool {
    #[cfg(target_arch = "x86_64")]
    return lanes(level) == if is_x86_feature_detected!("avx512f") { 16 } else { 8 };
    // Nothing has been measured elsewhere.
    #[cfg(not(target_arch = "x86_64"))]
    return lanes(level) == 0;
}

fn is_all(node: &Node, attribute: &str, value: i64) -> bool {
    let values = Attributes(&|name| node.get(name)).ints(attribute);
    values.is_ok_and(|values| values.iter().flatten().all(|&own| own == value))
}

/// The output channels of a ConvTranspose whose 2x2 kernel and stride make four pointwise convolutions.
pub fn doubled_channels(node: &Node, weight: [usize; 4]) -> Option<usize> {
    let [_, outputs, 2, 2] = weight else { return None };
    let is_plain = node.get("strides").is_some()
        && node.get("output_shape").is_none()
        && [("strides", 2), ("dilations", 1), ("pads", 0), ("output_padding", 0), ("group", 1)]
            .iter()
            .all(|&(name, value)| is_all(node, name, value));
    is_plain.then_some(outputs)
}

/// The weight's shape, if the convolution is one that our CPU kernels can run.
fn cpu_weight_shape(editor: &Editor, node: &Node) -> Option<[usize; 4]> {
    let is_f32 = editor.constant_tensor(node.input.get(1)?)?.data_type() == DType::F32 as i32;
    weight_shape(editor, node).filter(|_| is_f32 && is_all(node, "group", 1))
}

/// The shape of a sound, constant weight, if the convolution has two axes and padding of its own.
pub fn weight_shape(editor: &Editor, node: &Node) -> Option<[usize; 4]> {
    let weight = editor.constant_tensor(node.input.get(1)?)?;
    let shape: [usize; 4] = shape_of(weight)?.try_into().ok()?;
    let attributes = Attributes(&|name| node.get(name));
    let kernel = attributes.sizes("kernel_shape", 1).ok()?;
    let is_supported = !shape.contains(&0)
        && is_whole(weight)
        && node.output.len() == 1
        && node.input.len() <= 3
        && !node.input[0].is_empty()
        && attributes.text("auto_pad", Some("NOTSET")).ok()? == "NOTSET"
        && kernel.is_none_or(|kernel| kernel == shape[2..]);
    is_supported.then_some(shape)
}

fn suits_winograd(editor: &Editor, node: &Node, channels: usize) -> bool {
    let is_wide = matches!(cpu_weight_shape(editor, node), Some([outputs, inputs, 3, 3]) if outputs.min(inputs) >= channels);
    is_wide && is_all(node, "strides", 1) && is_all(node, "dilations", 1)
}

/// Makes the node one of ours, with a bias.
pub fn replace(editor: &mut Editor, index: usize, mut node: Node, op: &str, outputs: usize) -> Option<()> {
    editor.spend(outputs)?;
    node.input.retain(|input| !input.is_empty());
    if node.input.len() == 2 {
        let dtype = DType::from_onnx(editor.constant_tensor(&node.input[1])?.data_type())?;
        node.input.push(editor.add_constant(&HostTensor::filled(dtype, &[outputs], 0)));
    }
    node.set_domain(DOMAIN.to_owned());
    node.set_op_type(op.to_owned());
    editor.put(index, node);
    Some(())
}

/// Comes last, since the other passes read weights as ONNX lays them out.
///
/// `packed` has the new name of each weight for plain and for transposed convolutions, so that it stays shared.
pub fn pack(editor: &mut Editor, index: usize, packed: &mut HashMap<(String, bool), String>) -> Option<()> {
    let mut node = editor.node(index).filter(|node| node.is_ours(CONV) || node.is_ours(UP_CONV))?.clone();
    let key = (editor.original(node.input.get(1)?).to_owned(), node.is_ours(UP_CONV));
    if !packed.contains_key(&key) {
        let weight = packed_weight(&node, &editor.floats(&node.input[1], usize::MAX)?)?;
        packed.insert(key.clone(), editor.add_constant(&weight));
    }
    node.input[1] = packed[&key].clone();
    editor.put(index, node);
    Some(())
}

fn packed_weight(node: &Node, weight: &HostTensor) -> Option<HostTensor> {
    let attributes = Attributes(&|name| node.get(name));
    Some(declaration_of(node)?.packed_constants(&attributes, &[None, Some(weight)]).ok()?.pop()?.1)
}
