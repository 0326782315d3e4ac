//! Moves standard nodes to our kernels, in the modes where the two agree.

use super::folding::{DEFORM_V2, FUSED_DEFORM};
use super::integers::int_attribute;
use super::{Context, Editor, Target};
use crate::graph::onnx::Node;
use crate::graph::stand_ins::{accepted, roi_align, sized_list, stand_in, with_deform_attributes};
use crate::ops::Attributes;
use crate::tensor::DType;

/// Whether a value is certain to have a type in which we take ops over. On the CPU, ORT computes f16 ops in
/// f32, and would only have to convert round ours.
pub fn is_adoptable(known: &Context, value: &str) -> bool {
    known.types.is_f32(value)
        || (known.target != Target::Cpu && known.types.get(value).dtype == Some(DType::F16))
}

pub fn adopt_deform_conv(editor: &mut Editor, index: usize, known: &Context) -> Option<()> {
    let node = editor.node(index).filter(|node| node.is("DeformConv") && editor.opset >= 19)?;
    let input = |at: usize| node.input.get(at).map(String::as_str).filter(|name| !name.is_empty());
    let (image, weight, offset) = (input(0)?, input(1)?, input(2)?);
    let tensor = editor.constant_tensor(weight).filter(|_| is_adoptable(known, weight))?;
    let [_, _, height, width] = tensor.dims[..] else { return None };
    let pads = sized_list(node, "pads", &[0; 4])?;
    (pads[..2] == pads[2..] && sized_list(node, "kernel_shape", &[height, width])? == [height, width])
        .then_some(())?;
    let mut ours = match input(4) {
        Some(mask) => stand_in(node, DEFORM_V2, &[image, offset, mask, weight]),
        None => stand_in(node, FUSED_DEFORM, &[image, offset, offset, weight]).with_text("mask", "none"),
    };
    ours.input.extend(input(3).map(str::to_owned));
    editor.put(index, with_deform_attributes(ours, node, &pads[..2])?);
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

pub fn adopt_grid_sample(editor: &mut Editor, index: usize, known: &Context) -> Option<()> {
    let ours = linear_sampler(editor, editor.node(index)?)?;
    ours.input.iter().all(|input| is_adoptable(known, input)).then(|| editor.put(index, ours))
}

/// The standard op takes only f32, so there is no type to check.
pub fn adopt_nms(editor: &mut Editor, index: usize) -> Option<()> {
    let node = editor.node(index).filter(|node| node.is("NonMaxSuppression") && editor.opset >= 10)?;
    let given = node.input.iter().rposition(|name| !name.is_empty())? + 1;
    let inputs: Vec<_> = node.input[..given].iter().map(String::as_str).collect();
    ((2..=5).contains(&given) && !inputs[..2].contains(&"")).then_some(())?;
    let coding = int_attribute(node, "center_point_box", 0)?;
    editor.put(index, accepted(stand_in(node, "StandardNMS", &inputs).with_int("center_point_box", coding))?);
    Some(())
}

pub fn adopt_roi_align(editor: &mut Editor, index: usize, known: &Context) -> Option<()> {
    let ours = roi_align(editor.node(index)?, editor.opset)?;
    ours.input[..2].iter().any(|input| is_adoptable(known, input)).then(|| editor.put(index, ours))
}
