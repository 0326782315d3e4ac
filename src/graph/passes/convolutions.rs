//! Moves standard convolutions to our kernels.

use fearless_simd::Level;

use super::Context;
use super::folding::is_deformable;
use super::workload::share_of;
use crate::cpu::simd::lanes;
use crate::graph::{Graph, Node, Patch};
use crate::tensor::{DType, HostTensor};

pub const IRREGULAR: &str = "it needs two dimensions, a constant weight and no auto_pad";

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
    fn choose(graph: &Graph) -> Self {
        // ORT blocks only 2-D convolutions.
        let is_2d = |node: &&Node| {
            node.input(1).and_then(|own| graph.constant(own)).is_none_or(|own| own.dims().len() == 4)
        };
        let mut convolutions = graph.nodes().filter(|node| node.is("Conv")).filter(is_2d);
        if !is_level_with_ort(Level::new()) {
            Self::None
        } else if convolutions.any(|node| cpu_weight_shape(graph, node).is_none()) {
            Self::VeryWideOnly
        } else if graph.nodes().any(is_deformable)
            || share_of(graph, |node| suits_winograd(graph, node, WIDE)) >= LEAST_SHARE
        {
            Self::All
        } else {
            Self::None
        }
    }
}

const NO_GAIN: &str = "in this graph, on this CPU, ONNX Runtime's is as fast";

pub fn adopt(patch: &Patch, context: &Context) -> Option<()> {
    let scope = *context.cpu_scope.get_or_init(|| Scope::choose(patch));
    let node = Some(patch.node).filter(|node| node.is("Conv"))?;
    patch.expect(weight_shape(patch, node), IRREGULAR)?;
    let [outputs, ..] = patch.expect(cpu_weight_shape(patch, node), "it has groups, or is not f32")?;
    patch.require(
        scope == Scope::All || (scope == Scope::VeryWideOnly && suits_winograd(patch, node, VERY_WIDE)),
        NO_GAIN,
    )?;
    finish_with_bias(
        patch,
        Node::ours(CONV, &node.inputs).with_those_of(node, &["strides", "pads", "dilations"]),
        outputs,
    )
}

pub fn adopt_transposed(patch: &Patch, context: &Context) -> Option<()> {
    let node = Some(patch.node).filter(|node| node.is("ConvTranspose"))?;
    patch.require(context.cpu_scope.get() != Some(&Scope::None), NO_GAIN)?;
    let outputs = doubled_channels(patch, patch.expect(cpu_weight_shape(patch, node), IRREGULAR)?)?;
    finish_with_bias(patch, Node::ours(UP_CONV, &node.inputs), outputs)
}

/// Whether it is a convolution of ours that is not deformable.
pub fn is_plain(node: &Node) -> bool {
    node.is_ours(CONV) || node.is_ours(UP_CONV)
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
    node.parse(|own| own.ints(attribute)).is_ok_and(|values| values.iter().flatten().all(|&own| own == value))
}

/// The output channels of a ConvTranspose whose 2x2 kernel and stride make four pointwise convolutions.
pub fn doubled_channels(patch: &Patch, [_, outputs, kernel @ ..]: [usize; 4]) -> Option<usize> {
    let node = patch.node;
    let is_plain = kernel == [2, 2]
        && node.has("strides")
        && !node.has("output_shape")
        && [("strides", 2), ("dilations", 1), ("pads", 0), ("output_padding", 0), ("group", 1)]
            .iter()
            .all(|&(name, value)| is_all(node, name, value));
    patch.require(is_plain, "it needs a 2x2 kernel, stride 2, one group and no padding").map(|()| outputs)
}

/// The weight's shape, if the convolution is one that our CPU kernels can run.
fn cpu_weight_shape(graph: &Graph, node: &Node) -> Option<[usize; 4]> {
    weight_shape(graph, node)
        .filter(|_| graph[node.inputs[1]].dtype == Some(DType::F32) && is_all(node, "group", 1))
}

/// The shape of a sound, constant weight, if the convolution has two axes and padding of its own.
pub fn weight_shape(graph: &Graph, node: &Node) -> Option<[usize; 4]> {
    let shape: [usize; 4] = graph.constant(node.input(0).and(node.input(1))?)?.shape()?;
    let kernel = [shape[2], shape[3]].map(|side| side as i64);
    let is_supported = !shape.contains(&0)
        && (node.outputs.len() == 1 && node.inputs.len() <= 3)
        && node.text("auto_pad", "NOTSET")? == "NOTSET"
        && node.array("kernel_shape", kernel)? == kernel;
    is_supported.then_some(shape)
}

fn suits_winograd(graph: &Graph, node: &Node, channels: usize) -> bool {
    let is_wide = matches!(cpu_weight_shape(graph, node), Some([outputs, inputs, 3, 3]) if outputs.min(inputs) >= channels);
    is_wide && is_all(node, "strides", 1) && is_all(node, "dilations", 1)
}

/// Our convolutions always have one.
pub fn finish_with_bias(patch: &Patch, mut ours: Node, outputs: usize) -> Option<()> {
    if let [_, weight] = ours.inputs[..] {
        patch.spend(outputs)?;
        ours.inputs.push(patch.tensor(&HostTensor::filled(patch[weight].dtype?, &[outputs], 0)));
    }
    patch.finish(ours)
}

/// Comes last, since the other passes read weights as ONNX lays them out.
pub fn pack(patch: &Patch, _: &Context) -> Option<()> {
    let mut node = is_plain(patch.node).then(|| patch.node.clone())?;
    let (weight, op) = (node.inputs[1], node.declaration()?);
    let make =
        || {
            let plain = patch.floats(weight, usize::MAX)?;
            Some(patch.tensor(
                &patch.node.parse(|own| op.packed_constants(own, &[None, Some(&plain)])).ok()?.pop()?.1,
            ))
        };
    node.inputs[1] = patch.shared((weight, op.name, 0), make)?;
    patch.finish(node)
}
