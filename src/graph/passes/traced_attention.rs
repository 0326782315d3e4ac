//! Traced on a CPU, mmcv's multi-scale deformable attention is a grid sampler for each level, amid reshapes.
//!
//! The nodes are matched backwards from the last. Each Reshape must provably give the shape that mmcv asks for.

use super::integers::{evaluate, int_attribute, is_scalar, listed_ints, single_number};
use super::producers::{before, before_transpose, made_by};
use super::shapes::Shapes;
use super::standard_ops::{is_adoptable, linear_sampler};
use super::{Context, Editor};
use crate::graph::onnx::Node;
use crate::graph::size::Size;
use crate::graph::stand_ins::{accepted, stand_in};

/// Swaps the queries and the heads.
const HEADS_FIRST: &[i64] = &[0, 2, 1, 3, 4];
const CHANNELS_FIRST: &[i64] = &[0, 2, 1];

/// The names of the values in one attention.
struct Chain<'a> {
    /// [images, queries, heads, levels, points]
    weights: &'a str,
    /// [images * heads, 1, queries, levels * points]
    flat_weights: &'a str,
    /// [images * heads, channels, queries, levels * points]
    samples: &'a str,
    /// [images, heads * channels, queries]
    sums: &'a str,
    levels: Vec<Level<'a>>,
}

struct Level<'a> {
    /// [images, pixels, heads, channels]
    value: &'a str,
    /// This level's pixels of the value, and the Split or Slice that gives them.
    part: &'a str,
    cut: &'a Node,
    /// [images, pixels, heads * channels]
    flat_part: &'a str,
    /// [images * heads, channels, height, width], and the tensor that holds those sizes.
    map: &'a str,
    map_sizes: &'a str,
    /// [images, queries, heads, levels, points, 2]
    locations: &'a str,
    /// [images * heads, queries, points, 2]
    grid: &'a str,
}

pub fn fuse(editor: &mut Editor, index: usize, known: &Context) -> Option<()> {
    let last = editor.node(index).filter(|node| node.output.len() == 1)?;
    let chain = Chain::ending_in(editor, &last.output[0])?;
    let Level { value, locations, .. } = *chain.levels.first()?;
    (is_adoptable(known, value) && chain.cuts_in_order(editor)).then_some(())?;
    chain.check_shapes(known.shapes.get_or_init(|| Shapes::infer(editor)))?;

    let sizes: Vec<_> = chain.levels.iter().map(|level| level.map_sizes).collect();
    let fused = stand_in(last, "TracedDeformableAttention", &[value, locations, chain.weights]);
    let mut fused = accepted(fused.with_int("levels", sizes.len() as i64))?;
    let all_sizes = Node::of("", "Concat", &sizes, &[]).with_int("axis", 0);
    fused.input.push(editor.insert(index, all_sizes));
    editor.put(index, fused);
    Some(())
}

impl<'a> Chain<'a> {
    fn ending_in(editor: &'a Editor, output: &str) -> Option<Self> {
        let sums = before_transpose(editor, output, CHANNELS_FIRST).filter(|_| editor.opset >= 11)?;
        let sum = made_by(editor, before(editor, sums, "Reshape")?, "ReduceSum")?;
        matches!(listed_ints(editor, sum, "axes", 1)?[..], [-1 | 3]).then_some(())?;
        let [samples, flat_weights] = &made_by(editor, &sum.input[0], "Mul")?.input[..] else { return None };
        let weights = before_transpose(editor, before(editor, flat_weights, "Reshape")?, HEADS_FIRST)?;
        let stack = made_by(editor, before(editor, samples, "Reshape")?, "Concat")?;
        matches!(int_attribute(stack, "axis", 0)?, -2 | 3).then_some(())?;
        let levels = stack.input.iter().enumerate().map(|(number, layer)| Level::of(editor, layer, number));
        let levels: Vec<_> = levels.collect::<Option<_>>()?;
        let is_one =
            levels.iter().all(|own| own.value == levels[0].value && own.locations == levels[0].locations);
        is_one.then_some(Self { weights, flat_weights, samples, sums, levels })
    }

    /// Whether the levels lie end to end from the value's first pixel on.
    fn cuts_in_order(&self, editor: &Editor) -> bool {
        let first = self.levels[0].cut;
        if first.is("Split") {
            return int_attribute(first, "axis", 0) == Some(1)
                && first.output.iter().map(String::as_str).eq(self.levels.iter().map(|level| level.part));
        }
        let number = |value: &String| evaluate(editor, value);
        let is_slice = |cut: &Node| {
            cut.is("Slice") && cut.input.len() >= 4 && cut.input[3..].iter().all(|one| number(one) == Some(1))
        };
        let is_same = |end, start| end == start || number(end).is_some_and(|end| number(start) == Some(end));
        self.levels.iter().all(|level| is_slice(level.cut))
            && number(&first.input[1]) == Some(0)
            && self.levels.windows(2).all(|pair| is_same(&pair[0].cut.input[2], &pair[1].cut.input[1]))
    }

    /// Sizes that are not compared follow from the others, because a Reshape keeps the number of elements.
    fn check_shapes(&self, shapes: &Shapes) -> Option<()> {
        let [images, _, heads, value_channels] = shapes.of(self.levels[0].value)?;
        let [_, queries, own_heads, levels, points, pair] = shapes.of(self.levels[0].locations)?;
        let [_, channels, ..] = shapes.of::<4>(self.levels[0].map)?;
        let (maps, width) = (&Size::product([images, heads])?, &Size::product([heads, channels])?);
        let all_points = &Size::product([levels, points])?;
        let is = |value, shape: &[&Size]| shapes.begins_with(value, shape);

        for level in &self.levels {
            let [_, pixels, ..] = shapes.of::<4>(level.part)?;
            let [_, grid @ ..] = shapes.of::<4>(level.grid)?;
            // Reshape gives other meanings to 0 and -1.
            let [_, _, sides @ ..]: &[Size; 4] = shapes.content(level.map_sizes)?.try_into().ok()?;
            let fits = (channels == value_channels || Size::product(sides)? == *pixels)
                && is(level.flat_part, &[images, pixels])
                && is(level.map, &[maps, channels])
                && sides.iter().all(|side| side.number().is_none_or(|side| side > 0))
                && grid.each_ref() == [queries, points, pair];
            fits.then_some(())?;
        }
        let [_, weight_queries, ..] = shapes.of::<5>(self.weights)?;
        let fits = own_heads == heads
            && (levels.number(), pair.number()) == (Some(self.levels.len() as i64), Some(2))
            && is(self.weights, &[images, weight_queries, heads, levels, points])
            && shapes.of(self.flat_weights)?.each_ref() == [maps, &Size::fixed(1), queries, all_points]
            && shapes.of(self.samples)?.each_ref() == [maps, channels, queries, all_points]
            && is(self.sums, &[images, width, queries]);
        fits.then_some(())
    }
}

impl<'a> Level<'a> {
    fn of(editor: &'a Editor, layer: &str, number: usize) -> Option<Self> {
        let unsqueeze = made_by(editor, layer, "Unsqueeze")?;
        matches!(listed_ints(editor, unsqueeze, "axes", 1)?[..], [-2 | 3]).then_some(())?;
        let sampler = editor.producer(&unsqueeze.input[0])?;
        let ours = linear_sampler(editor, sampler).unwrap_or_else(|| sampler.clone());
        let modes = ["interpolation_mode", "padding_mode", "align_corners"];
        (ours.is_ours("grid_sampler") && modes.iter().all(|mode| int_attribute(&ours, mode, 0) == Some(0)))
            .then_some(())?;
        let [map, grid] = &sampler.input[..] else { return None };

        let [planes, map_sizes] = &made_by(editor, map, "Reshape")?.input[..] else { return None };
        let flat_part = before_transpose(editor, planes, CHANNELS_FIRST)?;
        let part = before(editor, flat_part, "Reshape")?;
        let cut = editor.producer(part)?;

        let own_grid = before_transpose(editor, before(editor, grid, "Reshape")?, HEADS_FIRST)?;
        let pick =
            made_by(editor, own_grid, "Gather").filter(|pick| int_attribute(pick, "axis", 0) == Some(3))?;
        let [grids, level] = &pick.input[..] else { return None };
        (is_scalar(editor, level) && evaluate(editor, level)? == number as i64).then_some(())?;
        let locations = before_scalar(editor, before_scalar(editor, grids, "Sub", 1.0)?, "Mul", 2.0)?;
        Some(Self { value: cut.input.first()?, part, cut, flat_part, map, map_sizes, locations, grid })
    }
}

fn before_scalar<'a>(editor: &'a Editor, value: &str, op: &str, scalar: f64) -> Option<&'a str> {
    let [input, constant] = &made_by(editor, value, op)?.input[..] else { return None };
    (is_scalar(editor, constant) && single_number(editor, constant)? == scalar).then_some(input)
}
