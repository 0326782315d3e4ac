//! Moves standard DeformConv, GridSample and RoiAlign nodes to our kernels, in the modes where the two agree.

use super::Editor;
use super::folding::{DEFORM_V2, FUSED_DEFORM};
use crate::graph::onnx::Node;
use crate::graph::types::Scope;
use crate::graph::{DOMAIN, declaration_of};
use crate::ops::Attributes;
use crate::tensor::{DType, HostTensor};

/// A node of ours that has the name and outputs of `node`.
pub fn stand_in(node: &Node, op: &str, inputs: &[&str]) -> Node {
    Node { name: node.name.clone(), output: node.output.clone(), ..Node::of(DOMAIN, op, inputs, &[]) }
}

/// The node, unless its attributes are beyond our limits.
fn accepted(node: Node) -> Option<Node> {
    let is_accepted = (declaration_of(&node)?.build)(&Attributes(&|name| node.get(name))).is_ok();
    (is_accepted && node.output.len() == 1).then_some(node)
}

pub fn adopt_deform_conv(editor: &mut Editor, index: usize) -> Option<()> {
    let node = editor.node(index).filter(|node| node.is("DeformConv") && editor.opset >= 19)?;
    let input = |at: usize| node.input.get(at).map(String::as_str).filter(|name| !name.is_empty());
    let (image, weight, offset) = (input(0)?, input(1)?, input(2)?);
    let tensor = editor.constant_tensor(weight).filter(|tensor| tensor.data_type() == DType::F32 as i32)?;
    let [_, _, height, width] = tensor.dims[..] else { return None };

    let attributes = Attributes(&|name| node.get(name));
    let list = |name, default: &[i64]| {
        Some(attributes.ints(name).ok()?.unwrap_or(default.to_vec()))
            .filter(|list| list.len() == default.len())
    };
    let pads = list("pads", &[0; 4])?;
    (pads[..2] == pads[2..] && list("kernel_shape", &[height, width])? == [height, width]).then_some(())?;
    let mut ours = match input(4) {
        Some(mask) => stand_in(node, DEFORM_V2, &[image, offset, mask, weight]),
        None => stand_in(node, FUSED_DEFORM, &[image, offset, offset, weight]).with_text("mask", "none"),
    };
    ours.input.extend(input(3).map(str::to_owned));
    let ours = ours
        .with_ints("padding", &pads[..2])
        .with_ints("stride", &list("strides", &[1; 2])?)
        .with_ints("dilation", &list("dilations", &[1; 2])?)
        .with_ints("groups", &list("group", &[1])?)
        .with_ints("deform_groups", &list("offset_group", &[1])?);
    editor.put(index, accepted(ours)?);
    Some(())
}

/// A linear GridSample as our op. In the other modes ORT pads and breaks ties in its own way.
pub fn linear_sampler(editor: &Editor, node: &Node) -> Option<Node> {
    let [image, grid] = &node.input[..] else { return None };
    let attributes = Attributes(&|name| node.get(name));
    let linear = if editor.opset >= 20 { "linear" } else { "bilinear" };
    (node.is("GridSample") && editor.opset >= 16 && attributes.text("mode", Some(linear)).ok()? == linear)
        .then_some(())?;
    let padding = attributes.text("padding_mode", Some("zeros")).ok()?;
    let padding = ["zeros", "border", "reflection"].iter().position(|&name| name == padding)?;
    let ours = stand_in(node, "grid_sampler", &[image, grid]).with_int("padding_mode", padding as i64);
    accepted(ours.with_int("align_corners", attributes.int("align_corners", Some(0)).ok()?))
}

pub fn adopt_grid_sample(editor: &mut Editor, index: usize, types: &Scope) -> Option<()> {
    let ours = linear_sampler(editor, editor.node(index)?)?;
    ours.input.iter().all(|input| types.is_f32(input)).then(|| editor.put(index, ours))
}

/// ORT's "max" takes the largest weighted corner, and ours the largest sample, so only "avg" moves.
pub fn adopt_roi_align(editor: &mut Editor, index: usize, types: &Scope) -> Option<()> {
    let node = editor.node(index).filter(|node| node.is("RoiAlign") && editor.opset >= 10)?.clone();
    let [features, boxes, images] = &node.input[..] else { return None };
    let attributes = Attributes(&|name| node.get(name));
    let is_f32 = types.is_f32(features) || types.is_f32(boxes);
    (is_f32 && !node.input.contains(&String::new()) && attributes.text("mode", Some("avg")).ok()? == "avg")
        .then_some(())?;
    let default = if editor.opset >= 16 { "half_pixel" } else { "output_half_pixel" };
    let aligned = match attributes.text("coordinate_transformation_mode", Some(default)).ok()?.as_str() {
        "output_half_pixel" => 0,
        "half_pixel" if editor.opset >= 16 => 1,
        _ => return None,
    };
    let mut ours = stand_in(&node, "MMCVRoiAlign", &[features])
        .with_int("aligned", aligned)
        .with_float("spatial_scale", attributes.float("spatial_scale", Some(1.0)).ok()?);
    for (name, least) in [("output_height", 1), ("output_width", 1), ("sampling_ratio", 0)] {
        ours = ours.with_int(name, attributes.size(name, least, Some(least)).ok()? as i64);
    }
    let mut ours = accepted(ours)?;

    // Our RoIs begin with their image's index.
    let images = editor.insert(index, Node::of("", "Cast", &[images], &[]).with_int("to", DType::F32 as i64));
    let column = editor.add_constant(&HostTensor::new(&[2], &[-1i64, 1]));
    let images = editor.insert(index, Node::of("", "Reshape", &[&images, &column], &[]));
    ours.input.push(editor.insert(index, Node::of("", "Concat", &[&images, boxes], &[]).with_int("axis", 1)));
    editor.put(index, ours);
    Some(())
}
