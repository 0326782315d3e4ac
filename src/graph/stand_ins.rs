//! Our ops in place of standard ones, so that what loads does not depend on which kernels ORT has.

use super::claim::import_missing_domains;
use super::fragment::Fragment;
use super::functions::inline;
use super::nodes::{all_nodes, for_each_body};
use super::onnx::{Model, Node};
use super::{DOMAIN, declaration_of};
use crate::Result;
use crate::ops::{self, Attributes};

/// This opset adds only bfloat16 to its predecessor's ops. ORT has no RoiAlign from here on.
const BFLOAT_OPSET: i64 = 22;

/// Whether ORT has no kernel for a standard op, on so many four-axis inputs, at an opset.
pub type Lacks<'a> = &'a dyn Fn(&str, usize, i64) -> bool;

/// Writes out the local functions that hold an op which we may run, since ORT infers no types through a custom op in
/// one. Returns whether there was one.
pub fn inline_where_needed(model: &mut Model) -> bool {
    inline(model, &|node| {
        ops::find(node.domain(), node.op_type()).is_some()
            || declaration_of(node).is_some()
            || node.is("DeformConv")
            || node.is("RoiAlign")
    })
}

/// Returns whether the model changed.
pub fn replace_lacking(model: &mut Model, lacks: Lacks) -> Result<bool> {
    let uses = |model: &Model, op| all_nodes(model).iter().any(|node| node.is(op));
    let mut changed = model.opset() == BFLOAT_OPSET && lacks("Conv", 2, BFLOAT_OPSET) && lower_opset(model);
    let opset = model.opset();
    let lacks_deform_conv = opset >= 19 && uses(model, "DeformConv") && lacks("DeformConv", 3, opset);
    let stand_in = |node: &Node| match node.is("DeformConv") {
        true => deform_conv(node).filter(|_| lacks_deform_conv),
        false => roi_align(node, opset).filter(|_| opset >= BFLOAT_OPSET).map(|ours| vec![ours]),
    };
    for_each_body(model, &mut |graph| {
        for node in std::mem::take(&mut graph.node) {
            let replacement = stand_in(&node);
            changed |= replacement.is_some();
            graph.node.extend(replacement.unwrap_or_else(|| vec![node]));
        }
        Ok(())
    })?;
    changed |= opset == BFLOAT_OPSET && uses(model, "RoiAlign") && lower_opset(model);
    Ok(import_missing_domains(model) || changed)
}

fn lower_opset(model: &mut Model) -> bool {
    let imports = model.functions.iter_mut().flat_map(|function| &mut function.opset_import);
    for opset in imports.chain(&mut model.opset_import).filter(|opset| opset.is_standard()) {
        opset.set_version(opset.version().min(BFLOAT_OPSET - 1));
    }
    true
}

/// A node of ours that has the name and outputs of `node`.
pub fn stand_in(node: &Node, op: &str, inputs: &[&str]) -> Node {
    Node { name: node.name.clone(), output: node.output.clone(), ..Node::of(DOMAIN, op, inputs, &[]) }
}

/// The node, unless its attributes are beyond our limits.
pub fn accepted(node: Node) -> Option<Node> {
    let is_accepted = (declaration_of(&node)?.build)(&Attributes(&|name| node.get(name))).is_ok();
    (is_accepted && node.output.len() == 1).then_some(node)
}

/// An attribute that must be as long as its default.
pub fn sized_list(node: &Node, name: &str, default: &[i64]) -> Option<Vec<i64>> {
    let list = Attributes(&|name| node.get(name)).ints(name).ok()?.unwrap_or(default.to_vec());
    (list.len() == default.len()).then_some(list)
}

/// Gives one of our deformable convolutions the other attributes of a standard one.
pub fn with_deform_attributes(ours: Node, standard: &Node, padding: &[i64]) -> Option<Node> {
    let ours = ours
        .with_ints("padding", padding)
        .with_ints("stride", &sized_list(standard, "strides", &[1; 2])?)
        .with_ints("dilation", &sized_list(standard, "dilations", &[1; 2])?)
        .with_ints("groups", &sized_list(standard, "group", &[1])?)
        .with_ints("deform_groups", &sized_list(standard, "offset_group", &[1])?);
    accepted(ours)
}

/// Any two-dimensional DeformConv, as ops that have a kernel for every device.
fn deform_conv(node: &Node) -> Option<Vec<Node>> {
    let input = |at: usize| node.input.get(at).map(String::as_str).filter(|name| !name.is_empty());
    let (mut image, weight, offset) = (input(0)?.to_owned(), input(1)?, input(2)?);
    let (mut fragment, mut pads) = (Fragment::replacing(node), sized_list(node, "pads", &[0; 4])?);
    sized_list(node, "kernel_shape", &[1; 2])?;
    if let [top, left, bottom, right] = pads[..]
        && [top, left] != [bottom, right]
    {
        let sizes = fragment.constant(&[8], &[0, 0, top, left, 0, 0, bottom, right]);
        (image, pads) = (fragment.add("Pad", &[&image, &sizes]), vec![0; 4]);
    }
    let (bias, mask) = (input(3), input(4));
    let inputs = [Some(&*image), Some(offset), mask, Some(weight), mask.and(bias)];
    let op = if mask.is_some() { "MMCVModulatedDeformConv2d" } else { "MMCVDeformConv2d" };
    let ours = stand_in(node, op, &inputs.into_iter().flatten().collect::<Vec<_>>());
    let ours = with_deform_attributes(ours, node, &pads[..2])?;
    let Some(bias) = bias.filter(|_| mask.is_none()) else { return Some(fragment.ending_in(ours)) };
    let (unbiased, bias) = (fragment.push(ours), fragment.reshape(bias, &[-1, 1, 1]));
    Some(fragment.ending_in(Node::of("", "Add", &[&unbiased, &bias], &[&node.output[0]])))
}

/// ORT's "max" takes the largest weighted corner, and ours the largest sample, so only "avg" has a stand-in.
pub fn roi_align(node: &Node, opset: i64) -> Option<Node> {
    let [features, boxes, images] = &node.input[..] else { return None };
    let attributes = Attributes(&|name| node.get(name));
    (node.is("RoiAlign") && opset >= 10 && !node.input.contains(&String::new())).then_some(())?;
    (attributes.text("mode", Some("avg")).ok()? == "avg").then_some(())?;
    let default = if opset >= 16 { "half_pixel" } else { "output_half_pixel" };
    let aligned = match attributes.text("coordinate_transformation_mode", Some(default)).ok()?.as_str() {
        "output_half_pixel" => 0,
        "half_pixel" if opset >= 16 => 1,
        _ => return None,
    };
    let mut ours = stand_in(node, "StandardRoiAlign", &[features, boxes, images])
        .with_int("aligned", aligned)
        .with_float("spatial_scale", attributes.float("spatial_scale", Some(1.0)).ok()?);
    for (name, least) in [("output_height", 1), ("output_width", 1), ("sampling_ratio", 0)] {
        ours = ours.with_int(name, attributes.size(name, least, Some(least)).ok()? as i64);
    }
    accepted(ours)
}
