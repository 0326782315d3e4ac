//! Moves standard nodes to our kernels, in the modes where the two agree.

use super::Context;
use super::folding::{DEFORM_V2, FUSED_DEFORM};
use crate::graph::{Graph, Id, Node, Patch, Target};
use crate::tensor::DType;

pub const OTHER_MODE: &str = "our kernel lacks this mode, or these sizes";

/// Whether a value is certain to have a type in which we take ops over. On the CPU, ORT computes f16 ops in
/// f32, and would only have to convert round ours.
pub fn require_adoptable(patch: &Patch, context: &Context, value: Id) -> Option<()> {
    match context.target {
        Target::Cpu => patch.require(patch[value].dtype == Some(DType::F32), "it is not certain to be f32"),
        _ => patch.require(patch[value].is_f32_or_f16(), "it is not certain to be f32 or f16"),
    }
}

pub fn deform_conv(patch: &Patch, context: &Context) -> Option<()> {
    let node = Some(patch.node).filter(|node| node.is("DeformConv") && patch.opset() >= 19)?;
    let (image, weight, offset) = (node.input(0)?, node.input(1)?, node.input(2)?);
    let dims = patch.expect(patch.constant(weight), "its weight is not a constant")?.dims();
    require_adoptable(patch, context, weight)?;
    let kernel = patch.expect(dims.get(2..)?.try_into().ok(), "it does not have two dimensions")?;
    let [top, left, bottom, right] = node.array("pads", [0; 4])?;
    patch.require([top, left] == [bottom, right], "its padding differs between the ends of an axis")?;
    (node.array::<2>("kernel_shape", kernel)? == kernel).then_some(())?;
    let mut ours = match node.input(4) {
        Some(mask) => Node::ours(DEFORM_V2, &[image, offset, mask, weight]),
        None => Node::ours(FUSED_DEFORM, &[image, offset, offset, weight]).with("mask", "none"),
    };
    ours.inputs.extend(node.input(3));
    patch.finish(patch.expect(with_deform_attributes(ours, node, [top, left]), OTHER_MODE)?)
}

/// Gives one of our deformable convolutions the other attributes of a standard one.
pub fn with_deform_attributes(ours: Node, standard: &Node, padding: [i64; 2]) -> Option<Node> {
    ours.with("padding", padding)
        .with("stride", standard.array("strides", [1; 2])?)
        .with("dilation", standard.array("dilations", [1; 2])?)
        .with("groups", standard.array("group", [1])?)
        .with("deform_groups", standard.array("offset_group", [1])?)
        .accepted()
        .filter(|_| standard.outputs.len() == 1)
}

pub fn grid_sample(patch: &Patch, context: &Context) -> Option<()> {
    patch.node.is("GridSample").then_some(())?;
    let ours = patch.expect(own_sampler(patch, patch.node), OTHER_MODE)?;
    ours.inputs.iter().try_for_each(|&input| require_adoptable(patch, context, input))?;
    patch.finish(ours)
}

/// A linear GridSample as our op. In the other modes ORT pads and breaks ties in its own way.
pub fn own_sampler(graph: &Graph, node: &Node) -> Option<Node> {
    let linear = if graph.opset() >= 20 { "linear" } else { "bilinear" };
    let fits =
        node.is("GridSample") && graph.opset() >= 16 && (node.inputs.len(), node.outputs.len()) == (2, 1);
    (fits && node.text("mode", linear)? == linear).then_some(())?;
    let padding = node.text("padding_mode", "zeros")?;
    let padding = ["zeros", "border", "reflection"].iter().position(|&name| name == padding)?;
    let ours = Node::ours("grid_sampler", &node.inputs).with("padding_mode", padding as i64);
    ours.with("align_corners", node.int("align_corners", 0)?).accepted()
}

pub fn roi_align(patch: &Patch, context: &Context) -> Option<()> {
    patch.node.is("RoiAlign").then_some(())?;
    let ours = patch.expect(own_roi_align(patch, patch.node), OTHER_MODE)?;
    ours.inputs[..2].iter().find_map(|&input| require_adoptable(patch, context, input))?;
    patch.finish(ours)
}

/// ORT's "max" takes the largest weighted corner, and ours the largest sample, so only "avg" has a form of ours.
pub fn own_roi_align(graph: &Graph, node: &Node) -> Option<Node> {
    let fits =
        node.is("RoiAlign") && graph.opset() >= 10 && (node.inputs.len(), node.outputs.len()) == (3, 1);
    (fits && !node.inputs.contains(&Id::ABSENT) && node.text("mode", "avg")? == "avg").then_some(())?;
    let default = if graph.opset() >= 16 { "half_pixel" } else { "output_half_pixel" };
    let is_aligned = match node.text("coordinate_transformation_mode", default)?.as_str() {
        "output_half_pixel" => false,
        "half_pixel" if graph.opset() >= 16 => true,
        _ => return None,
    };
    let mut ours = Node::ours("StandardRoiAlign", &node.inputs)
        .with("aligned", is_aligned)
        .with("spatial_scale", node.float("spatial_scale", 1.0)?);
    for (name, least) in [("output_height", 1), ("output_width", 1), ("sampling_ratio", 0)] {
        ours = ours.with(name, node.int(name, least).filter(|&size| size >= least)?);
    }
    ours.accepted()
}

/// The standard op takes only f32, so there is no type to check.
pub fn nms(patch: &Patch, _: &Context) -> Option<()> {
    let node = Some(patch.node).filter(|node| node.is("NonMaxSuppression") && patch.opset() >= 10)?;
    node.input(0).and(node.input(1)).filter(|_| node.inputs.len() <= 5 && node.outputs.len() == 1)?;
    let ours =
        Node::ours("StandardNMS", &node.inputs).with("center_point_box", node.int("center_point_box", 0)?);
    patch.finish(ours.accepted()?)
}
