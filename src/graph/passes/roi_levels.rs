//! mmdeploy's RoI extractor picks out each level's RoIs, pools them, and scatters the results into zeros.
//!
//! The nodes are matched backwards from the last. Those that work out each RoI's level stay.

use std::collections::HashSet;

use super::Context;
use super::adoptions::{own_roi_align, require_adoptable};
use crate::graph::facts::{Kind, Size, kind_of};
use crate::graph::{Graph, Id, Node, Patch};
use crate::tensor::DType;

/// More than the op takes.
const MOST_LEVELS: usize = 16;
/// Several times the nodes that lie between the RoIs and their levels.
const MOST_STEPS: usize = 100;

/// A model converted to f16 has these casts round each RoiAlign. Our op computes in f32 without them.
const WIDENING: [DType; 2] = [DType::F16, DType::F32];
const NARROWING: [DType; 2] = [DType::F32, DType::F16];

/// The three tensors that have a row for each RoI.
#[derive(Clone, Copy, PartialEq)]
struct Rows {
    rois: Id,
    levels: Id,
    zeros: Id,
}

/// One level's nodes, which end in a ScatterND.
struct Level {
    number: i64,
    /// With the earlier levels' results in place of the zeros.
    rows: Rows,
    map: Id,
    scale: f32,
    /// Has the attributes of the fused op, but for the scales.
    pooling: Node,
    /// Holds the sizes that the Reshape gives each RoI's result.
    result_sizes: Id,
}

pub fn fuse(patch: &Patch, context: &Context) -> Option<()> {
    let last = Some(patch.node).filter(|node| node.is_among("Slice ScatterND") && patch.opset() >= 11)?;
    let [output] = last.outputs[..] else { return None };
    let (mut scattered, padding) = match last.is("Slice") {
        true => (last.input(0)?, Some(rows_dropped(patch, last)?)),
        false => (output, None),
    };
    let mut levels = Vec::new();
    while patch.made_by(scattered, "ScatterND").is_some() && levels.len() < MOST_LEVELS {
        levels.insert(0, Level::ending_in(patch, scattered)?);
        scattered = levels[0].rows.zeros;
    }
    let first = levels.first()?;
    let rows = padding.map_or(Some(first.rows), |padding| first.rows.without(patch, padding))?;
    // Until the last level, the extractor is not over.
    let highest = patch.made_by(patch.before(rows.levels, "Cast")?, "Clip")?.input(2)?;
    (patch.int(highest)? == levels.len() as i64 - 1).then_some(())?;
    require_adoptable(patch, context, output)?;
    patch.expect(check(patch, rows, &levels, output), "its levels or its shapes differ from mmdeploy's")?;

    let inputs: Vec<_> =
        [rows.rois, rows.levels].into_iter().chain(levels.iter().map(|level| level.map)).collect();
    let fused =
        Node { attributes: first.pooling.attributes.clone(), ..Node::ours("RoutedRoiAlign", &inputs) };
    patch.finish(
        fused.with("spatial_scales", Vec::from_iter(levels.iter().map(|level| level.scale))).accepted()?,
    )
}

fn check(graph: &Graph, rows: Rows, levels: &[Level], output: Id) -> Option<()> {
    let (first, source) = (&levels[0], counted_by_zeros(graph, rows.zeros)?);
    let (columns, [_, sizes @ ..]) = (columns_of(graph, source, rows.rois)?, graph[rows.zeros].sizes::<4>()?);
    let side = |name| first.pooling.int(name, 0).map(Size::fixed);
    // The Gathers before a standard RoiAlign would pass over spare columns, which our op refuses.
    let width =
        graph[first.rows.rois].sizes().map_or(Some(columns.len() as i64), |[_, width]| width.number());
    let fits = width? == 5 + first.pooling.int("rotated", 0)?
        && are_columns(graph, source, columns.into_iter().chain([rows.levels]).collect())
        && sizes[1..] == [&side("output_height")?, &side("output_width")?]
        && levels.iter().zip(0..).all(|(level, number)| {
            (level.number, level.rows.rois, level.rows.levels) == (number, first.rows.rois, first.rows.levels)
                && level.pooling.attributes == first.pooling.attributes
                && graph[level.map].dtype == graph[output].dtype
                && graph.elements(level.result_sizes).is_some_and(|own| own.iter().eq(sizes))
        });
    fits.then_some(())
}

/// How many rows a Slice takes off the front, if it does nothing else.
fn rows_dropped(graph: &Graph, slice: &Node) -> Option<i64> {
    let number = |at: usize, default| slice.input(at).map_or(default, |input| graph.int(input));
    ((number(2, None)?, number(3, Some(0))?, number(4, Some(1))?) == (i64::MAX, 0, 1)).then_some(())?;
    number(1, None)
}

impl Rows {
    /// mmdeploy puts rows in front of all three, so that no level is left with none.
    fn without(self, graph: &Graph, padding: i64) -> Option<Self> {
        let [rois, levels, zeros] = [self.rois, self.levels, self.zeros].map(|value| {
            let (&own, front) = joined(graph, value, &[0])?.split_last()?;
            let rows = front.iter().try_fold(0i64, |sum, &part| sum.checked_add(graph[part].size(0)?));
            (rows? == padding).then_some(own)
        });
        Some(Self { rois: rois?, levels: levels?, zeros: zeros? })
    }
}

impl Level {
    fn ending_in(graph: &Graph, output: Id) -> Option<Self> {
        let [zeros, places, updates] = graph.operands(output, "ScatterND")?;
        (graph.producer(output)?.text("reduction", "none")? == "none").then_some(())?;
        let chosen = before_axis(graph, places, "Unsqueeze")?;
        let found = graph.before_transpose(before_axis(graph, chosen, "Squeeze")?, &[1, 0])?;
        let [levels, number] = graph.operands(graph.before(found, "NonZero")?, "Equal")?;
        let [pooled, sizes] = graph.operands(updates, "Reshape")?;
        let &[count, result_sizes] = joined(graph, sizes, &[0])? else { return None };
        (graph.is_scalar(number) && measured(graph, count)? == chosen).then_some(())?;

        let node = graph.producer(before_cast(graph, pooled, NARROWING))?;
        let own = |rotated: i64| node.clone().with("rotated", rotated).with("always_widens", 0);
        let (pooling, own_rois) = match node.inputs[..] {
            [_, rois] if node.is_ours("MMCVRoiAlign") => (own(0), rois),
            [_, rois] if node.is_ours("MMCVRoIAlignRotated") => (own(1), rois),
            _ => standard_pooling(graph, node)?,
        };
        let (rois, _) =
            gathered(graph, before_cast(graph, own_rois, WIDENING), 0).filter(|own| own.1 == chosen)?;
        Some(Self {
            number: graph.int(number)?,
            rows: Rows { rois, levels, zeros },
            map: before_cast(graph, node.inputs[0], WIDENING),
            scale: scale_of(&pooling)?,
            pooling: pooling.with("spatial_scale", 1.0),
            result_sizes,
        })
    }
}

/// A standard RoiAlign's attributes as ours, and the RoIs whose columns it is given.
fn standard_pooling(graph: &Graph, node: &Node) -> Option<(Node, Id)> {
    let mut ours = own_roi_align(graph, node)?;
    let mut boxes = before_cast(graph, node.inputs[1], WIDENING);
    // Before opset 16 the op has no half-pixel shift, so mmdeploy adds one. The product is exact only for a
    // scale that is a power of 2, and then both ways round alike.
    if let Some([unshifted, shift]) = graph.operands(boxes, "Add") {
        let scale = f64::from(scale_of(&ours)?);
        (graph.real(shift)? * scale == -0.5 && scale > 0.0 && ours.int("aligned", 0)? == 0).then_some(())?;
        (ours, boxes) = (ours.with("aligned", 1).with("always_widens", 1), unshifted);
    }
    let (rois, corners) = gathered(graph, boxes, 1)?;
    let (same, image) =
        gathered(graph, before_axis(graph, graph.before(node.inputs[2], "Cast")?, "Squeeze")?, 1)?;
    let fits = same == rois
        && graph[node.inputs[2]].dtype == Some(DType::I64)
        && graph.ints(corners)? == [1, 2, 3, 4]
        && graph.ints(image)? == [0];
    fits.then_some((ours, rois))
}

fn scale_of(pooling: &Node) -> Option<f32> {
    pooling.parse(|attributes| attributes.float("spatial_scale", None)).ok()
}

/// Goes back through a Cast between these types, if there is one.
fn before_cast(graph: &Graph, value: Id, types: [DType; 2]) -> Id {
    let converts = |&from: &Id| [from, value].map(|own| graph[own].dtype) == types.map(Some);
    graph.before(value, "Cast").filter(converts).unwrap_or(value)
}

/// The tensor that has as many rows as these zeros.
fn counted_by_zeros(graph: &Graph, zeros: Id) -> Option<Id> {
    let fill =
        graph.made_by(zeros, "ConstantOfShape").filter(|fill| fill.float("value", 0.0) == Some(0.0))?;
    let count = graph.before(*joined(graph, fill.inputs[0], &[0])?.first()?, "Unsqueeze")?;
    let (shape, axis) = gathered(graph, count, 0)?;
    measured(graph, shape).filter(|_| graph.int(axis) == Some(0))
}

/// The vectors that `rois` is stacked from, as it is when rescaled. There are none if it is `source`.
fn columns_of(graph: &Graph, source: Id, rois: Id) -> Option<Vec<Id>> {
    let parts = if rois == source { &[] } else { joined(graph, rois, &[1, -1])? };
    parts.iter().map(|&part| before_axis(graph, part, "Unsqueeze")).collect()
}

/// Whether each value is worked out, element by element, from columns of `source`.
fn are_columns(graph: &Graph, source: Id, mut pending: Vec<Id>) -> bool {
    let mut seen = HashSet::new();
    while let Some(value) = pending.pop() {
        let is_picked =
            gathered(graph, value, 1).is_some_and(|(from, at)| from == source && graph.is_scalar(at));
        if is_picked || !seen.insert(value) {
            continue;
        }
        let node =
            graph.producer(value).filter(|node| matches!(kind_of(node), Kind::Unary | Kind::Elementwise));
        let (inputs, count) = (node.iter().flat_map(|node| &node.inputs), pending.len());
        pending.extend(inputs.filter(|&&input| !graph.is_scalar(input)));
        if pending.len() == count || seen.len() > MOST_STEPS {
            return false;
        }
    }
    true
}

/// The parts of a Concat along one of `axes`.
fn joined<'a>(graph: &'a Graph, value: Id, axes: &[i64]) -> Option<&'a [Id]> {
    let node = graph.made_by(value, "Concat")?;
    axes.contains(&node.int("axis", 0)?).then_some(&node.inputs)
}

/// A Gather's data and indices.
fn gathered(graph: &Graph, value: Id, axis: i64) -> Option<(Id, Id)> {
    let [data, indices] = graph.operands(value, "Gather")?;
    (graph.producer(value)?.int("axis", 0)? == axis).then_some((data, indices))
}

/// The tensor whose whole shape this is.
fn measured(graph: &Graph, shape: Id) -> Option<Id> {
    graph.made_by(shape, "Shape").filter(|node| node.attributes.is_empty())?.input(0)
}

/// Goes back through a Squeeze or an Unsqueeze between a vector and a column.
fn before_axis(graph: &Graph, value: Id, op: &str) -> Option<Id> {
    let node = graph.made_by(value, op)?;
    matches!(graph.listed(node, "axes", 1)?[..], [1 | -1]).then_some(node.inputs[0])
}
