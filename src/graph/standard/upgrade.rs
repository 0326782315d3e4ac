//! Raising a model's opset, for a standard op that is newer than the model.
//!
//! From opset 11 to 20, only the ops named here changed their form or their meaning.

use std::collections::HashSet;

use crate::Result;
use crate::graph::nodes::{all_nodes, for_each_body, label};
use crate::graph::onnx::{Model, Node, Opset};
use crate::ops::{Attribute, Attributes};

use super::builder::{Builder, op};

const OLDEST: i64 = 9;
const CHANGED_BY_11: &str = "Clip Pad Resize Scatter Slice TopK Upsample";
const AXES_BECAME_INPUT_IN_18: &str = "ReduceL1 ReduceL2 ReduceLogSum ReduceLogSumExp ReduceMax ReduceMean ReduceMin ReduceProd ReduceSumSquare";

fn is_among(node: &Node, ops: &str) -> bool {
    ops.split(' ').any(|op| node.is(op))
}

/// Why the model cannot be raised from opset `from`, if it cannot.
pub fn obstacle(model: &Model, from: i64) -> Option<String> {
    if from < OLDEST {
        return Some(format!("opset {from} is too old to raise"));
    }
    let is_stuck = |node: &&Node| {
        let is_referred =
            |name| node.attribute.iter().any(|own| own.name() == name && own.has_ref_attr_name());
        let mode = node.get("coordinate_transformation_mode");
        from < 11 && is_among(node, CHANGED_BY_11)
            || from < 13 && mode == Some(Attribute::Text("tf_half_pixel_for_nn".to_owned()))
            || from < 14 && node.is("BatchNormalization") && node.output.len() > 1
            || node.is_standard() && ["axes", "axis", "split", "mode"].into_iter().any(is_referred)
    };
    let node = all_nodes(model).into_iter().find(is_stuck)?;
    Some(format!("{} node '{}' cannot be raised from opset {from}", node.op_type(), label(node)))
}

pub fn raise(model: &mut Model, [from, to]: [i64; 2], taken: &mut HashSet<String>) -> Result<()> {
    for_each_body(model, &mut |graph| {
        for node in std::mem::take(&mut graph.node) {
            let mut builder = Builder::new(&node, taken);
            raise_node(node, &|version| from < version && version <= to, &mut builder)?;
            graph.node.extend(builder.nodes);
        }
        Ok(())
    })?;
    let functions = model.functions.iter_mut().map(|function| &mut function.opset_import);
    for imports in functions.chain([&mut model.opset_import]) {
        imports.retain(|opset| !opset.is_standard());
        imports.insert(0, Opset { domain: Some(String::new()), version: Some(to), ..Opset::default() });
    }
    let ir_version = match to {
        ..=14 => 7,
        15..=18 => 8,
        _ => 9,
    };
    if model.ir_version() < 4 {
        // Such files list each weight as an input, which would now mean that a caller may replace it.
        let graph = model.graph.mut_or_insert_default();
        let weights: HashSet<_> = graph.initializer.iter().map(|tensor| tensor.name()).collect();
        graph.input.retain(|input| !weights.contains(input.name()));
    }
    model.set_ir_version(model.ir_version().max(ir_version));
    Ok(())
}

fn raise_node(mut node: Node, passes: &dyn Fn(i64) -> bool, builder: &mut Builder) -> Result<()> {
    let original = node.clone();
    let attributes = Attributes(&|name| original.get(name));
    let changed = |version, ops| passes(version) && is_among(&original, ops);
    let mut move_to_input = |node: &mut Node, name: &str, values: Option<Vec<i64>>| {
        node.attribute.retain(|attribute| attribute.name() != name);
        node.input.extend(values.map(|values| builder.ints(&values)));
    };
    if changed(13, "Squeeze Unsqueeze ReduceSum") || changed(18, AXES_BECAME_INPUT_IN_18) {
        move_to_input(&mut node, "axes", attributes.ints("axes")?.filter(|axes| !axes.is_empty()));
    }
    if changed(13, "Split") {
        move_to_input(&mut node, "split", attributes.ints("split")?);
    }
    if changed(13, "Resize") && node.input.get(3).is_some_and(|sizes| !sizes.is_empty()) {
        // Beside sizes, the scales had to be an empty tensor. Now they must be absent.
        node.input[2].clear();
    }
    if changed(12, "Dropout") {
        // The ratio has no effect outside training.
        move_to_input(&mut node, "ratio", None);
    }
    if changed(18, "Split") && node.input.get(1).is_none_or(String::is_empty) {
        node.input.truncate(1);
        node = node.with_int("num_outputs", original.output.len() as i64);
    }
    if changed(16, "RoiAlign") {
        node = node.with_text("coordinate_transformation_mode", "output_half_pixel");
    }
    if changed(20, "GridSample") {
        node = node.with_text("mode", attributes.text("mode", Some("bilinear"))?.trim_start_matches("bi"));
    }
    if changed(20, "DFT") {
        node.attribute.retain(|attribute| attribute.name() != "axis");
        node.input.resize(2, String::new());
        node.input.push(builder.constant(&[], &[attributes.int("axis", Some(1))?]));
    }
    if changed(13, "Softmax LogSoftmax Hardmax")
        && let (axis, [input]) = (attributes.int("axis", Some(1))?, &node.input[..])
        && axis != -1
    {
        // They used to treat every axis from `axis` on as one.
        let shape = builder.add(op("Shape", &[input]));
        let rows = builder.add(op("Flatten", &[input]).with_int("axis", axis));
        let result = builder.add(op(node.op_type(), &[&rows]).with_int("axis", -1));
        builder.finish(&node, op("Reshape", &[&result, &shape]).with_int("allowzero", 1));
        return Ok(());
    }
    builder.nodes.push(node);
    Ok(())
}
