//! Raising a model's opset, for a standard op that is newer than the model.
//!
//! From opset 11 to 20, only the ops named here changed their form or their meaning.

use crate::graph::{Graph, Id, Node, Patch};

const OLDEST: i64 = 9;
const CHANGED_BY_11: &str = "Clip Pad Resize Scatter Slice TopK Upsample";
const AXES_BECAME_INPUT_IN_18: &str = "ReduceL1 ReduceL2 ReduceLogSum ReduceLogSumExp ReduceMax ReduceMean ReduceMin ReduceProd ReduceSumSquare";

/// Why the graph's opset cannot be raised, if it cannot.
pub fn obstacle(graph: &Graph) -> Option<String> {
    let from = graph.opset();
    if from < OLDEST {
        return Some(format!("opset {from} is too old to raise"));
    }
    let is_stuck = |node: &&Node| {
        from < 11 && node.is_among(CHANGED_BY_11)
            || from < 13
                && node
                    .text("coordinate_transformation_mode", "")
                    .is_some_and(|own| own == "tf_half_pixel_for_nn")
            || from < 14 && node.is("BatchNormalization") && node.outputs.len() > 1
    };
    Some(format!("{} cannot be raised from opset {from}", graph.describe(graph.all_nodes().find(is_stuck)?)))
}

pub fn raise(graph: &mut Graph, to: i64) {
    if to > graph.opset() {
        graph.sweep_all(|patch| patch.finish(raised(patch, to)?));
        graph.set_opset(to);
    }
}

fn raised(patch: &Patch, to: i64) -> Option<Node> {
    let changed = |version, ops| patch.opset() < version && version <= to && patch.node.is_among(ops);
    let mut node = patch.node.clone();
    let list_to_input = |mut node: Node, name| {
        node.inputs
            .extend(Some(node.ints(name)).filter(|list| !list.is_empty()).map(|list| patch.list(&list)));
        node.without(name)
    };
    Some(match () {
        () if changed(13, "Squeeze Unsqueeze ReduceSum") || changed(18, AXES_BECAME_INPUT_IN_18) => {
            list_to_input(node, "axes")
        }
        () if changed(13, "Split") || changed(18, "Split") => match list_to_input(node, "split") {
            even if even.input(1).is_none() && to >= 18 => {
                even.with("num_outputs", patch.node.outputs.len() as i64)
            }
            node => node,
        },
        () if changed(13, "Resize") => {
            // Beside sizes, the scales had to be an empty tensor. Now they must be absent.
            node.inputs[2] = node.input(3).and(Some(Id::ABSENT))?;
            node
        }
        // The ratio has no effect outside training.
        () if changed(12, "Dropout") => node.without("ratio"),
        () if changed(16, "RoiAlign") => node.with("coordinate_transformation_mode", "output_half_pixel"),
        () if changed(20, "GridSample") => {
            node.with("mode", patch.node.text("mode", "bilinear")?.trim_start_matches("bi"))
        }
        () if changed(20, "DFT") => {
            node.inputs.resize(2, Id::ABSENT);
            node.inputs.push(patch.scalar(node.int("axis", 1)?));
            node.without("axis")
        }
        () if changed(13, "Softmax LogSoftmax Hardmax") => {
            // They used to treat every axis from `axis` on as one.
            let (input, axis) = (node.input(0)?, node.int("axis", 1).filter(|&axis| axis != -1)?);
            let rows = patch.add(Node::standard("Flatten", &[input]).with("axis", axis));
            let result = patch.add(Node::standard(&node.op, &[rows]).with("axis", -1));
            Node::standard("Reshape", &[result, patch.op("Shape", &[input])]).with("allowzero", 1)
        }
        () => return None,
    })
}
