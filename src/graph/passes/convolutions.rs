//! Takes standard convolutions over. Each then takes in what follows it, and gets its final form when it is laid out.

use fearless_simd::Level;

use super::Context;
use super::folding::is_deformable;
use crate::cpu::matmul::Precision;
use crate::cpu::simd::lanes;
use crate::graph::{Graph, Id, Node, Patch, Target};
use crate::tensor::{DType, HostTensor};

/// No op has these names, which stand only until the layout. Their weights are still ONNX's.
pub const CONV: &str = "AdoptedConv";
pub const UP_CONV: &str = "AdoptedConvTranspose";

pub const LAST_CONV: &str = "ChannelsLastConv";
pub const WINDOW: [&str; 4] = ["strides", "pads", "dilations", "group"];

/// With fewer on both sides, nearly all of each vector along the channels would be empty.
const LEAST_CPU_CHANNELS: usize = 4;

pub fn adopt(patch: &Patch, context: &Context) -> Option<()> {
    let node = Some(patch.node).filter(|node| node.is_among("Conv ConvTranspose"))?;
    let shape = patch.expect(weight_shape(patch, node), "it needs two dimensions and a constant weight")?;
    let dtype = patch.expect(weight_type(patch, node.inputs[1]), "it is not f32 or f16")?;
    let pads = patch.expect(pads(node, shape), "its auto_pad depends on its input's size")?;
    if context.target == Target::Cpu {
        patch.require(dtype == DType::F32, "it is not f32")?;
        require_wide_vectors(patch, context)?;
        patch.require(shape[0].max(shape[1]) >= LEAST_CPU_CHANNELS, "it has too few channels to gain")?;
    } else {
        let is_convolution = |node: &&Node| node.is_among("Conv ConvTranspose") || is_deformable(node);
        let has_several = || patch.nodes().filter(is_convolution).nth(1).is_some();
        let has_several = *context.has_several_convolutions.get_or_init(has_several);
        patch.require(has_several, "one convolution alone would only gain a Transpose on each side")?;
        patch.require(pads[..2] == pads[2..], "its padding differs between the ends of an axis")?;
    }
    let (mut ours, outputs) = if node.is("Conv") {
        let pads = &pads[..if pads[..2] == pads[2..] { 2 } else { 4 }];
        let moved =
            Node::ours(LAST_CONV, &node.inputs).with_those_of(node, &WINDOW).with("pads", pads).accepted()?;
        (shape[0] as i64 % node.int("group", 1)? == 0).then_some(())?;
        (Node { op: CONV.to_owned(), ..moved }, shape[0])
    } else {
        let kernel = [shape[2], shape[3]].map(|side| side as i64);
        patch.require(
            pads == [0; 4] && tiles_its_output(node, kernel)?,
            "its strides are not its kernel, or it has groups or padding",
        )?;
        let is_for_gpu = kernel == [2, 2] && (dtype == DType::F16 || context.settings.has_tf32);
        patch.require(
            context.target == Target::Cpu || is_for_gpu,
            "it is not a 2x2 one that tensor cores would run",
        )?;
        (Node::ours(UP_CONV, &node.inputs), shape[1])
    };
    let is_sound = |bias| {
        patch.constant(bias).is_some_and(|own| own.shape() == Some([outputs]) && own.dtype() == Some(dtype))
    };
    patch.require(
        context.target == Target::Cpu || node.input(2).is_none_or(is_sound),
        "its bias is not a constant",
    )?;
    if node.input(2).is_none() {
        patch.spend(outputs)?;
        ours.inputs.push(patch.tensor(&HostTensor::filled(dtype, &[outputs], 0)));
    }
    patch.finish(ours)
}

/// Whether it is a convolution that [`adopt`] took.
pub fn is_adopted(node: &Node) -> bool {
    node.is_ours(CONV) || node.is_ours(UP_CONV)
}

/// ORT uses AVX-512 on Skylake, which our SIMD library leaves to AVX2. Only int16 makes up for that, and nothing has
/// been measured on other processors.
pub fn require_wide_vectors(patch: &Patch, context: &Context) -> Option<()> {
    #[cfg(target_arch = "x86_64")]
    let needed = if is_x86_feature_detected!("avx512f") && context.settings.precision == Precision::Exact {
        16
    } else {
        8
    };
    #[cfg(not(target_arch = "x86_64"))]
    let needed = if context.settings.precision == Precision::Exact { usize::MAX } else { 0 };
    patch.require(lanes(Level::new()) >= needed, "on this CPU, ONNX Runtime's vectors are wider than ours")
}

pub fn weight_type(graph: &Graph, weight: Id) -> Option<DType> {
    graph.constant(weight)?.shape::<4>().and(graph[weight].dtype).filter(|_| graph[weight].is_f32_or_f16())
}

fn weight_shape(graph: &Graph, node: &Node) -> Option<[usize; 4]> {
    let shape: [usize; 4] = graph.constant(node.input(0).and(node.input(1))?)?.shape()?;
    let kernel = [shape[2], shape[3]].map(|side| side as i64);
    let is_sound =
        node.outputs.len() == 1 && node.inputs.len() <= 3 && node.array("kernel_shape", kernel)? == kernel;
    (is_sound && !shape.contains(&0)).then_some(shape)
}

/// As ONNX lists them, if they are the same for every input.
fn pads(node: &Node, [_, _, kernel @ ..]: [usize; 4]) -> Option<[i64; 4]> {
    let (how, is_dense) = (node.text("auto_pad", "NOTSET")?, |name| node.array(name, [1; 2]) == Some([1; 2]));
    let [[top, bottom], [left, right]] = kernel.map(|side| [(side as i64 - 1) / 2, side as i64 / 2]);
    match how.as_str() {
        "NOTSET" => node.array("pads", [0; 4]),
        _ if node.has("pads") || !node.is("Conv") => None,
        "VALID" => Some([0; 4]),
        _ if !is_dense("strides") || !is_dense("dilations") => None,
        "SAME_UPPER" => Some([top, left, bottom, right]),
        "SAME_LOWER" => Some([bottom, right, top, left]),
        _ => None,
    }
}

/// Whether a ConvTranspose gives each pixel a block of its own, and so is a pointwise convolution.
fn tiles_its_output(node: &Node, kernel: [i64; 2]) -> Option<bool> {
    Some(
        node.array("strides", [1; 2])? == kernel
            && node.array("dilations", [1; 2])? == [1; 2]
            && node.array("output_padding", [0; 2])? == [0; 2]
            && node.int("group", 1)? == 1
            && !node.has("output_shape"),
    )
}

/// The weight of that pointwise convolution, with its channels last and its rows by line, column and channel.
pub fn spread_weight(patch: &Patch, weight: Id) -> Option<Id> {
    patch.shared((weight, "spread", 0), || {
        let stored = patch.constant(weight)?;
        let [channels, outputs, height, width] = stored.shape()?;
        let (block, rows) = (height * width, outputs * height * width);
        let by_place = stored.transposed([outputs, block], &[channels, rows])?;
        Some(patch.stored(by_place.transposed([channels, rows], &[rows, 1, 1, channels])?))
    })
}
