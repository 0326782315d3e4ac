//! Traced on a CPU, mmcv's multi-scale deformable attention is a grid sampler for each level, amid reshapes.
//!
//! The nodes are matched backwards from the last. Each Reshape must provably give the shape that mmcv asks for.

use super::Context;
use super::adoptions::{own_sampler, require_adoptable};
use crate::graph::facts::Size;
use crate::graph::{Graph, Id, Node, Patch};

/// Swaps the queries and the heads.
const HEADS_FIRST: &[i64] = &[0, 2, 1, 3, 4];
const CHANNELS_FIRST: &[i64] = &[0, 2, 1];

/// The values in one attention.
struct Chain<'a> {
    /// [images, queries, heads, levels, points]
    weights: Id,
    /// [images * heads, 1, queries, levels * points]
    flat_weights: Id,
    /// [images * heads, channels, queries, levels * points]
    samples: Id,
    /// [images, heads * channels, queries]
    sums: Id,
    levels: Vec<Level<'a>>,
}

struct Level<'a> {
    /// [images, pixels, heads, channels]
    value: Id,
    /// This level's pixels of the value, and the Split or Slice that gives them.
    part: Id,
    cut: &'a Node,
    /// [images, pixels, heads * channels]
    flat_part: Id,
    /// [images * heads, channels, height, width], and the tensor that holds those sizes.
    map: Id,
    map_sizes: Id,
    /// [images, queries, heads, levels, points, 2]
    locations: Id,
    /// [images * heads, queries, points, 2]
    grid: Id,
}

pub fn fuse(patch: &Patch, context: &Context) -> Option<()> {
    let [output] = patch.node.outputs[..] else { return None };
    let chain = Chain::ending_in(patch, output)?;
    let Level { value, locations, .. } = *chain.levels.first()?;
    require_adoptable(patch, context, value)?;
    patch.require(chain.cuts_in_order(patch), "its levels do not lie end to end")?;
    patch.expect(chain.check_shapes(patch), "its shapes are not certain to be mmcv's")?;

    let sizes: Vec<_> = chain.levels.iter().map(|level| level.map_sizes).collect();
    let all_sizes = patch.add(Node::standard("Concat", &sizes).with("axis", 0));
    let fused = Node::ours("TracedDeformableAttention", &[value, locations, chain.weights, all_sizes]);
    patch.finish(fused.with("levels", sizes.len() as i64).accepted()?)
}

impl<'a> Chain<'a> {
    fn ending_in(graph: &'a Graph, output: Id) -> Option<Self> {
        let sums = graph.before_transpose(output, CHANNELS_FIRST).filter(|_| graph.opset() >= 11)?;
        let sum = graph.made_by(graph.before(sums, "Reshape")?, "ReduceSum")?;
        matches!(graph.listed(sum, "axes", 1)?[..], [-1 | 3]).then_some(())?;
        let [samples, flat_weights] = graph.operands(sum.inputs[0], "Mul")?;
        let weights = graph.before_transpose(graph.before(flat_weights, "Reshape")?, HEADS_FIRST)?;
        let stack = graph.made_by(graph.before(samples, "Reshape")?, "Concat")?;
        matches!(stack.int("axis", 0)?, -2 | 3).then_some(())?;
        let levels = stack.inputs.iter().zip(0..).map(|(&layer, number)| Level::of(graph, layer, number));
        let levels: Vec<_> = levels.collect::<Option<_>>()?;
        let is_one =
            levels.iter().all(|own| own.value == levels[0].value && own.locations == levels[0].locations);
        is_one.then_some(Self { weights, flat_weights, samples, sums, levels })
    }

    /// Whether the levels lie end to end from the value's first pixel on.
    fn cuts_in_order(&self, graph: &Graph) -> bool {
        let first = self.levels[0].cut;
        if first.is("Split") {
            return first.int("axis", 0) == Some(1)
                && first.outputs.iter().eq(self.levels.iter().map(|own| &own.part));
        }
        let is_slice = |cut: &Node| {
            cut.is("Slice")
                && cut.inputs.len() >= 4
                && cut.inputs[3..].iter().all(|&one| graph.int(one) == Some(1))
        };
        let is_same =
            |end, start| end == start || graph.int(end).is_some_and(|end| graph.int(start) == Some(end));
        self.levels.iter().all(|level| is_slice(level.cut))
            && graph.int(first.inputs[1]) == Some(0)
            && self.levels.windows(2).all(|pair| is_same(pair[0].cut.inputs[2], pair[1].cut.inputs[1]))
    }

    /// Sizes that are not compared follow from the others, because a Reshape keeps the number of elements.
    fn check_shapes(&self, graph: &Graph) -> Option<()> {
        let [images, _, heads, value_channels] = graph[self.levels[0].value].sizes()?;
        let [_, queries, own_heads, levels, points, pair] = graph[self.levels[0].locations].sizes()?;
        let [_, channels, ..] = graph[self.levels[0].map].sizes::<4>()?;
        let (maps, width) = (&Size::product([images, heads])?, &Size::product([heads, channels])?);
        let all_points = &Size::product([levels, points])?;
        let begins = |value: Id, sizes: &[&Size]| {
            graph[value]
                .shape
                .iter()
                .flatten()
                .map(|axis| &axis.size)
                .take(sizes.len())
                .eq(sizes.iter().copied())
        };

        for level in &self.levels {
            let [_, pixels, ..] = graph[level.part].sizes::<4>()?;
            let [_, grid @ ..] = graph[level.grid].sizes::<4>()?;
            // Reshape gives other meanings to 0 and -1.
            let [_, _, sides @ ..]: &[Size; 4] = graph.elements(level.map_sizes)?.try_into().ok()?;
            let fits = (channels == value_channels || Size::product(sides)? == *pixels)
                && begins(level.flat_part, &[images, pixels])
                && begins(level.map, &[maps, channels])
                && sides.iter().all(|side| side.number().is_none_or(|side| side > 0))
                && grid == [queries, points, pair];
            fits.then_some(())?;
        }
        let [_, weight_queries, ..] = graph[self.weights].sizes::<5>()?;
        let fits = own_heads == heads
            && (levels.number(), pair.number()) == (Some(self.levels.len() as i64), Some(2))
            && begins(self.weights, &[images, weight_queries, heads, levels, points])
            && graph[self.flat_weights].sizes()? == [maps, &Size::fixed(1), queries, all_points]
            && graph[self.samples].sizes()? == [maps, channels, queries, all_points]
            && begins(self.sums, &[images, width, queries]);
        fits.then_some(())
    }
}

impl<'a> Level<'a> {
    fn of(graph: &'a Graph, layer: Id, number: i64) -> Option<Self> {
        let unsqueeze = graph.made_by(layer, "Unsqueeze")?;
        matches!(graph.listed(unsqueeze, "axes", 1)?[..], [-2 | 3]).then_some(())?;
        let sampler = graph.producer(unsqueeze.inputs[0])?;
        let ours = own_sampler(graph, sampler).unwrap_or_else(|| sampler.clone());
        let modes = ["interpolation_mode", "padding_mode", "align_corners"];
        (ours.is_ours("grid_sampler") && modes.iter().all(|mode| ours.int(mode, 0) == Some(0)))
            .then_some(())?;
        let [map, grid] = sampler.inputs[..] else { return None };

        let [planes, map_sizes] = graph.operands(map, "Reshape")?;
        let flat_part = graph.before_transpose(planes, CHANNELS_FIRST)?;
        let part = graph.before(flat_part, "Reshape")?;
        let cut = graph.producer(part)?;

        let own_grid = graph.before_transpose(graph.before(grid, "Reshape")?, HEADS_FIRST)?;
        let [grids, level] = graph.operands(own_grid, "Gather")?;
        (graph.producer(own_grid)?.int("axis", 0)? == 3
            && graph.is_scalar(level)
            && graph.int(level)? == number)
            .then_some(())?;
        let locations = before_scalar(graph, before_scalar(graph, grids, "Sub", 1)?, "Mul", 2)?;
        Some(Self { value: cut.input(0)?, part, cut, flat_part, map, map_sizes, locations, grid })
    }
}

fn before_scalar(graph: &Graph, value: Id, op: &str, scalar: i64) -> Option<Id> {
    let [input, constant] = graph.operands(value, op)?;
    (graph.is_scalar(constant) && graph.int(constant)? == scalar).then_some(input)
}
