//! Moves the layers between convolutions to maps whose channels come last, where their inputs are such maps.

use super::activations::{Activation, is_activated};
use super::channels_last::{MOVED_AXES, constant_twin, finish_moved, make_twin, twin};
use super::folding::affine_terms;
use super::gpu_convolutions::COMBINE;
use super::slices;
use crate::graph::facts::{Kind, kind_of};
use crate::graph::{Graph, Id, Node, Patch};
use crate::ops::channels_last::MOST_PARTS;
use crate::tensor::{DType, HostTensor};

pub const RESIZE: &str = "ChannelsLastResize";

pub fn follow(patch: &Patch, is_for_cpu: bool) -> Option<()> {
    let node = patch.node;
    node.inputs.iter().find_map(|&input| twin(patch, input))?;
    let gives_maps = node.outputs.iter().all(|&output| {
        patch[output].dtype == Some(DType::F32) || (!is_for_cpu && patch[output].is_f32_or_f16())
    });
    if is_for_cpu && gives_maps && node.is_among("Split Slice") && slices::cut(patch).is_some() {
        return Some(());
    }
    let moved = match (node.op.as_str(), kind_of(node)) {
        ("Shape", _) => return patch.finish(shape(patch)?),
        _ if !gives_maps || (node.outputs.len() != 1 && !node.is("Split")) => None,
        (_, Kind::Unary) => unary(patch, is_for_cpu),
        ("Add", _) if is_for_cpu && let Some(sum) = resized_sum(patch) => Some(sum),
        (_, Kind::Elementwise) => binary(patch),
        ("BatchNormalization", _) => normalization(patch),
        ("Concat", _) => concat(patch, is_for_cpu),
        ("Split", _) => Some(on_twin(patch)?.with("axis", moved(node.int("axis", 0)?)?)),
        ("Slice", _) => with_moved_axes(patch, 3),
        ("MaxPool" | "AveragePool", _) => pool(patch, is_for_cpu),
        ("GlobalAveragePool", _) => Some(Node::ours("ChannelsLastMean", &[first_twin(patch)?])),
        ("ReduceMean" | "ReduceMax" | "ReduceSum", _) => reduction(patch),
        ("Pad", _) if is_for_cpu => pad(patch),
        ("Resize", _) => first_twin(patch).and_then(|twin| own_resize(patch, node, RESIZE, twin)),
        _ => None,
    };
    finish_moved(
        patch,
        patch.expect(moved, "it has no form with the channels last, so its input is transposed")?,
    )
}

/// Those of our ops that a map may reach in either layout.
pub fn follow_ours(patch: &Patch) -> Option<()> {
    patch.node.is_ours(COMBINE).then_some(())?;
    finish_moved(patch, on_twin(patch)?)
}

fn moved(axis: i64) -> Option<i64> {
    (-4..4).contains(&axis).then(|| MOVED_AXES[axis.rem_euclid(4) as usize])
}

fn first_twin(patch: &Patch) -> Option<Id> {
    twin(patch, patch.node.input(0)?)
}

/// The same op on its first input's twin.
fn on_twin(patch: &Patch) -> Option<Node> {
    let mut node = patch.node.clone();
    node.inputs[0] = first_twin(patch)?;
    Some(node)
}

/// The node that gives the twin of a value that has one reader.
fn moved_source(graph: &Graph, value: Id) -> Option<&Node> {
    graph.sole_source(value).and(graph.sole_source(twin(graph, value)?))
}

/// An Add of an enlarged map, as in a feature pyramid.
fn resized_sum(patch: &Patch) -> Option<Node> {
    patch.node.inputs.iter().find_map(|&input| {
        let resize = moved_source(patch, input).filter(|node| node.is_ours(RESIZE))?;
        let mut sum = Node { op: "ChannelsLastResizedSum".to_owned(), ..resize.clone() };
        sum.inputs.insert(1, twin(patch, patch.node.other_input(input)?)?);
        Some(sum)
    })
}

fn unary(patch: &Patch, is_for_cpu: bool) -> Option<Node> {
    let source = moved_source(patch, patch.node.input(0)?);
    let combined = source.filter(|node| node.is_ours(COMBINE) && !is_activated(node));
    let activated = combined.and_then(|node| {
        Some(Activation::ending_in(patch, patch.node, is_for_cpu)?.folded_into(node.clone()))
    });
    activated.or_else(|| on_twin(patch))
}

fn binary(patch: &Patch) -> Option<Node> {
    let (node, [first, second]) = (patch.node, patch.node.inputs[..].try_into().ok()?);
    let operand = |value: Id| {
        twin(patch, value)
            .or_else(|| patch.spend(patch.constant(value)?.len()).and(constant_twin(patch, value, 0)))
    };
    let operands @ [left, right] = [operand(first)?, operand(second)?];
    // ORT runs x * Sigmoid(x) as one op, and is quick with constants.
    let is_gated =
        patch.before(left, "Sigmoid") == Some(right) || patch.before(right, "Sigmoid") == Some(left);
    Some(
        match twin(patch, first).and(twin(patch, second)).is_some() && node.is_among("Add Mul") && !is_gated {
            true => Node::ours(COMBINE, &operands).with("multiplies", node.is("Mul")),
            false => Node { inputs: operands.into(), ..node.clone() },
        },
    )
}

fn normalization(patch: &Patch) -> Option<Node> {
    let (twin, channels) = (first_twin(patch)?, patch.constant(patch.node.input(1)?)?.len());
    // A shift rounded to f16 could lose all that a large mean leaves of a value.
    (patch[patch.node.inputs[0]].dtype == Some(DType::F32)).then_some(())?;
    let terms = affine_terms(patch, patch.node, Id::ABSENT, channels, false)?;
    patch.spend(2 * channels)?;
    let (scales, shifts): (Vec<_>, Vec<_>) =
        terms.iter().map(|&(scale, shift)| (scale as f32, shift as f32)).unzip();
    let [scales, shifts] =
        [scales, shifts].map(|terms| patch.tensor(&HostTensor::new(&[1, 1, 1, channels], &terms)));
    Some(Node::ours(COMBINE, &[twin, scales, shifts]).with("multiplies", 1))
}

fn concat(patch: &Patch, is_for_cpu: bool) -> Option<Node> {
    let (axis, inputs) = (moved(patch.node.int("axis", i64::MAX)?)?, &patch.node.inputs);
    let ready = inputs.iter().filter_map(|&input| twin(patch, input)).count();
    (2 * ready >= inputs.len() && !inputs.contains(&Id::ABSENT)).then_some(())?;
    let parts: Vec<_> = inputs.iter().map(|&input| make_twin(patch, input)).collect::<Option<_>>()?;
    Some(match axis {
        3 if is_for_cpu && let Some(joined) = slices::concat(patch, &parts) => joined,
        3 if parts.len() <= MOST_PARTS => Node::ours(slices::JOIN, &parts),
        _ => Node::standard("Concat", &parts).with("axis", axis),
    })
}

fn moved_axes(patch: &Patch, at: usize) -> Option<Vec<i64>> {
    patch.listed(patch.node, "axes", at).filter(|axes| !axes.is_empty())?.into_iter().map(moved).collect()
}

/// The same op with other axes, which are an attribute in early opsets and the input `at` in later ones.
fn with_moved_axes(patch: &Patch, at: usize) -> Option<Node> {
    let (axes, mut node) = (moved_axes(patch, at)?, on_twin(patch)?);
    let Some(input) = node.inputs.get_mut(at) else { return Some(node.with("axes", axes)) };
    // Slice wants its lists in one type.
    let dtype = patch[*input].dtype?;
    *input = if dtype == DType::I64 { patch.list(&axes) } else { patch.cast(patch.list(&axes), dtype) };
    Some(node)
}

fn pad(patch: &Patch) -> Option<Node> {
    let (pads, mut node) = (patch.ints(patch.node.input(1)?)?, on_twin(patch)?);
    (pads.len() == 8 && node.input(3).is_none()).then_some(())?;
    node.inputs[1] = patch.list(&[0, 2, 3, 1, 4, 6, 7, 5].map(|at| pads[at]));
    Some(node)
}

fn reduction(patch: &Patch) -> Option<Node> {
    match moved_axes(patch, 1).filter(|_| patch.node.int("keepdims", 1) == Some(1))?[..] {
        [1, 2] | [2, 1] if patch.node.is("ReduceMean") => {
            Some(Node::ours("ChannelsLastMean", &[first_twin(patch)?]))
        }
        [3] => with_moved_axes(patch, 1),
        _ => None,
    }
}

fn pool(patch: &Patch, is_for_cpu: bool) -> Option<Node> {
    let node = patch.node;
    let is_plain = (node.int("ceil_mode", 0)? == 0 || (is_for_cpu && node.is("MaxPool")))
        && node.array("dilations", [1; 2])? == [1; 2]
        && node.has("kernel_shape")
        && node.text("auto_pad", "NOTSET")? == "NOTSET";
    Node::ours("ChannelsLastPool", &[first_twin(patch).filter(|_| is_plain)?])
        .with_those_of(node, &["kernel_shape", "strides", "pads", "count_include_pad"])
        .with_those_of(node, if is_for_cpu { &["ceil_mode"] } else { &[] })
        .with("averages", node.is("AveragePool"))
        .accepted()
}

/// A standard Resize as `op`, which is one of ours that take its attributes, and reads `input`.
pub fn own_resize(graph: &Graph, node: &Node, op: &str, input: Id) -> Option<Node> {
    let is_plain = graph.opset() >= 11
        && !node.has("axes")
        && (node.int("antialias", 0)?, node.int("exclude_outside", 0)?) == (0, 0)
        && node.text("keep_aspect_ratio_policy", "stretch")? == "stretch";
    let resize = is_plain.then(|| Node::ours(op, &[input]))?;
    let mut resize = resize.with_those_of(node, &["mode", "coordinate_transformation_mode", "nearest_mode"]);
    let scales = node.input(2).map_or(Some(&[][..]), |scales| graph.elements(scales))?;
    let scales: Vec<_> = scales.iter().map(|scale| Some(scale.real()? as f32)).collect::<Option<_>>()?;
    match (&scales[..], node.input(3)) {
        ([], Some(sizes)) => resize.inputs.push(sizes),
        (&[1.0, 1.0, height, width], None) => resize = resize.with("scales", vec![height, width]),
        _ => return None,
    }
    resize.accepted()
}

/// Reads the twin's shape, so that no map is transposed only to be measured.
fn shape(patch: &Patch) -> Option<Node> {
    let bound = |name, default| {
        patch.node.int(name, default).map(|at| if at < 0 { at + 4 } else { at }.clamp(0, 4) as usize)
    };
    let axes = MOVED_AXES.get(bound("start", 0)?..bound("end", 4)?)?;
    Some(Node::standard("Gather", &[patch.op("Shape", &[first_twin(patch)?]), patch.list(axes)]))
}
