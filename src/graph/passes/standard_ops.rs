//! Moves standard DeformConv, GridSample and RoiAlign nodes to our kernels, in the modes where the two agree.

use super::Editor;
use super::folding::{DEFORM_V2, FUSED_DEFORM};
use crate::graph::onnx::Node;
use crate::graph::stand_ins::{accepted, roi_align, sized_list, stand_in, with_deform_attributes};
use crate::graph::types::Scope;
use crate::ops::Attributes;
use crate::tensor::DType;

pub fn adopt_deform_conv(editor: &mut Editor, index: usize) -> Option<()> {
    let node = editor.node(index).filter(|node| node.is("DeformConv") && editor.opset >= 19)?;
    let input = |at: usize| node.input.get(at).map(String::as_str).filter(|name| !name.is_empty());
    let (image, weight, offset) = (input(0)?, input(1)?, input(2)?);
    let tensor = editor.constant_tensor(weight).filter(|tensor| tensor.data_type() == DType::F32 as i32)?;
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

pub fn adopt_grid_sample(editor: &mut Editor, index: usize, types: &Scope) -> Option<()> {
    let ours = linear_sampler(editor, editor.node(index)?)?;
    ours.input.iter().all(|input| types.is_f32(input)).then(|| editor.put(index, ours))
}

pub fn adopt_roi_align(editor: &mut Editor, index: usize, types: &Scope) -> Option<()> {
    let node =
        editor.node(index).filter(|node| node.input.iter().take(2).any(|input| types.is_f32(input)))?;
    editor.replace(index, roi_align(node, editor.opset, true)?);
    Some(())
}
