//! mmdeploy's RoI extractor picks out each level's RoIs, pools them, and scatters the results into zeros.
//!
//! The nodes are matched backwards from the last. Those that work out each RoI's level stay.

use std::collections::HashSet;

use super::integers::{constant_ints, evaluate, int_attribute, is_scalar, listed_ints, single_number};
use super::producers::{before, before_transpose, made_by};
use super::shapes::Shapes;
use super::standard_ops::is_adoptable;
use super::{Context, Editor};
use crate::graph::onnx::Node;
use crate::graph::size::Size;
use crate::graph::stand_ins::{accepted, roi_align, stand_in};
use crate::ops::Attributes;
use crate::tensor::DType;

/// More than the op takes. A malformed graph may have a cycle.
const MOST_LEVELS: usize = 16;
/// Several times the nodes that lie between the RoIs and their levels.
const MOST_STEPS: usize = 100;

const ELEMENTWISE: [&str; 9] = ["Add", "Sub", "Mul", "Div", "Sqrt", "Log", "Floor", "Clip", "Cast"];

/// A model converted to f16 has these casts round each RoiAlign. Our op computes in f32 without them.
const WIDENING: [DType; 2] = [DType::F16, DType::F32];
const NARROWING: [DType; 2] = [DType::F32, DType::F16];

/// The three tensors that have a row for each RoI.
#[derive(Clone, Copy, PartialEq)]
struct Rows<'a> {
    rois: &'a str,
    levels: &'a str,
    zeros: &'a str,
}

/// One level's nodes, which end in a ScatterND.
struct Level<'a> {
    number: i64,
    /// With the earlier levels' results in place of the zeros.
    rows: Rows<'a>,
    map: &'a str,
    scale: f32,
    /// Has the attributes of the fused op, but for the scales.
    pooling: Node,
    /// Holds the sizes that the Reshape gives each RoI's result.
    result_sizes: &'a str,
}

pub fn fuse(editor: &mut Editor, index: usize, known: &Context) -> Option<()> {
    let last = editor.node(index).filter(|node| node.output.len() == 1 && editor.opset >= 11)?;
    let (mut scattered, padding) = match last.is("Slice") {
        true => (last.input.first()?.as_str(), Some(rows_dropped(editor, last)?)),
        false => (last.output[0].as_str(), None),
    };
    let mut levels = Vec::new();
    while made_by(editor, scattered, "ScatterND").is_some() && levels.len() < MOST_LEVELS {
        levels.insert(0, Level::ending_in(editor, known, scattered)?);
        scattered = levels[0].rows.zeros;
    }
    let first = levels.first()?;
    let Rows { rois, levels: routes, zeros } = match padding {
        Some(padding) => first.rows.without(editor, padding)?,
        None => first.rows,
    };

    let source = counted_by_zeros(editor, zeros)?;
    let highest = made_by(editor, before(editor, routes, "Cast")?, "Clip")?.input.get(2)?;
    let (output, columns) = (&last.output[0], columns_of(editor, source, rois)?);
    let fits = single_number(editor, highest)? == (levels.len() - 1) as f64
        && are_columns(editor, source, columns.iter().copied().chain([routes]))
        && is_adoptable(known, output)
        && levels.iter().zip(0..).all(|(level, number)| {
            (level.number, level.rows.rois, level.rows.levels) == (number, first.rows.rois, first.rows.levels)
                && level.pooling.attribute == first.pooling.attribute
                && known.types.get(level.map).dtype == known.types.get(output).dtype
        });
    fits.then_some(())?;
    let shapes = known.shapes.get_or_init(|| Shapes::infer(editor));
    let [_, sizes @ ..] = shapes.of::<4>(zeros)?;
    let side = |name| int_attribute(&first.pooling, name, 0).map(Size::fixed);
    // The Gathers before a standard RoiAlign would pass over spare columns, which our op refuses.
    let width =
        shapes.of::<2>(first.rows.rois).map_or(Some(columns.len() as i64), |[_, width]| width.number());
    let fits = width? == 5 + int_attribute(&first.pooling, "rotated", 0)?
        && sizes[1..] == [side("output_height")?, side("output_width")?]
        && levels.iter().all(|level| shapes.content(level.result_sizes) == Some(sizes));
    fits.then_some(())?;

    let inputs: Vec<_> = [rois, routes].into_iter().chain(levels.iter().map(|level| level.map)).collect();
    let scales: Vec<_> = levels.iter().map(|level| level.scale).collect();
    let fused =
        Node { attribute: first.pooling.attribute.clone(), ..stand_in(last, "RoutedRoiAlign", &inputs) };
    editor.put(index, accepted(fused.with_floats("spatial_scales", &scales))?);
    Some(())
}

/// How many rows a Slice takes off the front, if it does nothing else.
fn rows_dropped(editor: &Editor, slice: &Node) -> Option<i64> {
    let number = |at: usize, default| slice.input.get(at).map_or(default, |input| evaluate(editor, input));
    ((number(2, None)?, number(3, Some(0))?, number(4, Some(1))?) == (i64::MAX, 0, 1)).then_some(())?;
    number(1, None)
}

impl<'a> Rows<'a> {
    /// mmdeploy puts rows in front of all three, so that no level is left with none.
    fn without(self, editor: &'a Editor, padding: i64) -> Option<Self> {
        let after_padding = |value| {
            let (own, front) = joined(editor, value, &[0])?.split_last()?;
            let add = |sum: i64, part: &String| sum.checked_add(fixed_rows(editor, part)?);
            (front.iter().try_fold(0, add)? == padding).then_some(own.as_str())
        };
        Some(Self {
            rois: after_padding(self.rois)?,
            levels: after_padding(self.levels)?,
            zeros: after_padding(self.zeros)?,
        })
    }
}

impl<'a> Level<'a> {
    fn ending_in(editor: &'a Editor, known: &Context, output: &str) -> Option<Self> {
        let scatter = made_by(editor, output, "ScatterND")?;
        let [zeros, places, updates] = &scatter.input[..] else { return None };
        (Attributes(&|name| scatter.get(name)).text("reduction", Some("none")).ok()? == "none")
            .then_some(())?;
        let chosen = before_axis(editor, places, "Unsqueeze")?;
        let found = before_transpose(editor, before_axis(editor, chosen, "Squeeze")?, &[1, 0])?;
        let [levels, number] = &made_by(editor, before(editor, found, "NonZero")?, "Equal")?.input[..] else {
            return None;
        };
        let [pooled, sizes] = &made_by(editor, updates, "Reshape")?.input[..] else { return None };
        let [count, result_sizes] = joined(editor, sizes, &[0])? else { return None };
        (is_scalar(editor, number) && measured(editor, count)? == chosen).then_some(())?;

        let node = editor.producer(before_cast(editor, known, pooled, NARROWING))?;
        let own = |rotated| node.clone().with_int("rotated", rotated).with_int("always_widens", 0);
        let (pooling, own_rois) = match &node.input[..] {
            [_, rois] if node.is_ours("MMCVRoiAlign") => (own(0), rois.as_str()),
            [_, rois] if node.is_ours("MMCVRoIAlignRotated") => (own(1), rois.as_str()),
            _ => standard_pooling(editor, known, node)?,
        };
        let (rois, picked) = gathered(editor, before_cast(editor, known, own_rois, WIDENING), 0)?;
        (picked == chosen).then_some(())?;
        let scale = scale_of(&pooling)?;
        Some(Self {
            number: evaluate(editor, number)?,
            rows: Rows { rois, levels, zeros },
            map: before_cast(editor, known, &node.input[0], WIDENING),
            scale,
            pooling: pooling.with_float("spatial_scale", 1.0),
            result_sizes,
        })
    }
}

/// A standard RoiAlign's attributes as ours, and the RoIs whose columns it is given.
fn standard_pooling<'a>(editor: &'a Editor, known: &Context, node: &'a Node) -> Option<(Node, &'a str)> {
    let mut ours = roi_align(node, editor.opset)?;
    let mut boxes = before_cast(editor, known, &node.input[1], WIDENING);
    // Before opset 16 the op has no half-pixel shift, so mmdeploy adds one. The product is exact only for a
    // scale that is a power of 2, and then both ways round alike.
    if let Some([unshifted, shift]) = made_by(editor, boxes, "Add").map(|add| &add.input[..]) {
        let scale = f64::from(scale_of(&ours)?);
        let is_half_pixel = single_number(editor, shift)? * scale == -0.5 && scale > 0.0;
        (is_half_pixel && int_attribute(&ours, "aligned", 0)? == 0).then_some(())?;
        (ours, boxes) = (ours.with_int("aligned", 1).with_int("always_widens", 1), unshifted);
    }
    let cast = made_by(editor, &node.input[2], "Cast")?;
    let (rois, corners) = gathered(editor, boxes, 1)?;
    let (same, image) = gathered(editor, before_axis(editor, &cast.input[0], "Squeeze")?, 1)?;
    let fits = same == rois
        && int_attribute(cast, "to", 0)? == DType::I64 as i64
        && constant_ints(editor, corners)? == [1, 2, 3, 4]
        && constant_ints(editor, image)? == [0];
    fits.then_some((ours, rois))
}

fn scale_of(pooling: &Node) -> Option<f32> {
    Attributes(&|name| pooling.get(name)).float("spatial_scale", None).ok()
}

/// Goes back through a Cast between these types, if there is one.
fn before_cast<'a>(editor: &'a Editor, known: &Context, value: &'a str, types: [DType; 2]) -> &'a str {
    let converts = |from: &&str| [*from, value].map(|own| known.types.get(own).dtype) == types.map(Some);
    before(editor, value, "Cast").filter(converts).unwrap_or(value)
}

/// The tensor that has as many rows as these zeros.
fn counted_by_zeros<'a>(editor: &'a Editor, zeros: &str) -> Option<&'a str> {
    let fill = made_by(editor, zeros, "ConstantOfShape")?;
    let is_zero =
        fill.attribute.is_empty() || Attributes(&|name| fill.get(name)).float("value", None).ok()? == 0.0;
    let count = before(editor, joined(editor, &fill.input[0], &[0])?.first()?, "Unsqueeze")?;
    let (shape, axis) = gathered(editor, count, 0)?;
    measured(editor, shape).filter(|_| is_zero && evaluate(editor, axis) == Some(0))
}

/// The vectors that `rois` is stacked from, as it is when rescaled. There are none if it is `source`.
fn columns_of<'a>(editor: &'a Editor, source: &str, rois: &str) -> Option<Vec<&'a str>> {
    let parts = if rois == source { &[] } else { joined(editor, rois, &[1, -1])? };
    parts.iter().map(|part| before_axis(editor, part, "Unsqueeze")).collect()
}

/// Whether each value is worked out, element by element, from columns of `source`.
fn are_columns<'a>(editor: &'a Editor, source: &str, values: impl Iterator<Item = &'a str>) -> bool {
    let (mut pending, mut seen): (Vec<_>, _) = (values.collect(), HashSet::new());
    while let Some(value) = pending.pop() {
        let is_picked =
            gathered(editor, value, 1).is_some_and(|(from, at)| from == source && is_scalar(editor, at));
        if is_picked || !seen.insert(value) {
            continue;
        }
        let node = editor.producer(value).filter(|node| ELEMENTWISE.iter().any(|op| node.is(op)));
        let (inputs, count) = (node.iter().flat_map(|node| &node.input), pending.len());
        pending.extend(inputs.map(String::as_str).filter(|input| !is_scalar(editor, input)));
        if pending.len() == count || seen.len() > MOST_STEPS {
            return false;
        }
    }
    true
}

/// The first size of a constant, or of a tensor that is filled with one.
fn fixed_rows(editor: &Editor, value: &str) -> Option<i64> {
    let Some(sizes) = before(editor, value, "ConstantOfShape") else {
        return editor.constant_tensor(value)?.dims.first().copied();
    };
    let front = joined(editor, sizes, &[0]).map_or(sizes, |parts| &parts[0]);
    constant_ints(editor, front)?.first().copied()
}

/// The parts of a Concat along one of `axes`.
fn joined<'a>(editor: &'a Editor, value: &str, axes: &[i64]) -> Option<&'a [String]> {
    let node = made_by(editor, value, "Concat")?;
    axes.contains(&int_attribute(node, "axis", 0)?).then_some(&node.input)
}

/// A Gather's data and indices.
fn gathered<'a>(editor: &'a Editor, value: &str, axis: i64) -> Option<(&'a str, &'a str)> {
    let node = made_by(editor, value, "Gather")?;
    let [data, indices] = &node.input[..] else { return None };
    (int_attribute(node, "axis", 0)? == axis).then_some((data, indices))
}

/// The tensor whose whole shape this is.
fn measured<'a>(editor: &'a Editor, shape: &str) -> Option<&'a str> {
    Some(&made_by(editor, shape, "Shape").filter(|node| node.attribute.is_empty())?.input[0])
}

/// Goes back through a Squeeze or an Unsqueeze between a vector and a column.
fn before_axis<'a>(editor: &'a Editor, value: &str, op: &str) -> Option<&'a str> {
    let node = made_by(editor, value, op)?;
    matches!(listed_ints(editor, node, "axes", 1)?[..], [1 | -1]).then_some(&node.input[0])
}
