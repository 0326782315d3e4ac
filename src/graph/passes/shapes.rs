//! The shapes that values have in every run that succeeds and in which no tensor is empty.
//!
//! Only the inputs' declarations are believed, since ORT enforces no others.

use std::collections::HashMap;

use super::Editor;
use super::integers::{constant_ints, evaluate, int_attribute, is_scalar, listed_ints};
use crate::graph::Extent;
use crate::graph::onnx::Node;
use crate::graph::size::{Size, Unknown};

/// Longer shapes are not followed.
const MAX_RANK: usize = 8;

#[derive(Default)]
pub struct Shapes {
    shapes: HashMap<String, Vec<Size>>,
    /// The last axes of values whose rank is unknown.
    tails: HashMap<String, Vec<Size>>,
    /// The elements of integer scalars and vectors.
    contents: HashMap<String, Vec<Size>>,
}

impl Shapes {
    pub fn infer(editor: &Editor) -> Self {
        let (mut known, ranks) = (Self::default(), ranks_that_readers_need(editor));
        for input in editor.inputs() {
            let size = |(axis, extent)| match extent {
                Extent::Fixed(size) => Size::fixed(size as i64),
                _ => Size::axis(input.name(), axis),
            };
            let dims = input.dims().filter(|dims| dims.len() <= MAX_RANK);
            let shape = dims.map(|dims| dims.into_iter().enumerate().map(size).collect());
            known.shapes.extend(shape.map(|shape| (input.name().to_owned(), shape)));
        }
        let is_short = |sizes: &Vec<Size>| sizes.len() <= MAX_RANK;
        for node in editor.indices().filter_map(|index| editor.node(index)) {
            node.input.iter().for_each(|input| known.note_constant(editor, input));
            for (position, output) in node.output.iter().enumerate() {
                let content = known.content_of(editor, node).filter(is_short);
                known.contents.extend(content.map(|content| (output.clone(), content)));
                if let Some((tail, is_whole)) = known.broadcast(node, output) {
                    let is_whole = is_whole || ranks.get(output.as_str()) == Some(&tail.len());
                    if is_whole { &mut known.shapes } else { &mut known.tails }.insert(output.clone(), tail);
                } else if let Some(shape) = known.shape_of(editor, node, position).filter(is_short) {
                    known.shapes.insert(output.clone(), shape);
                }
            }
        }
        known
    }

    pub fn of<const RANK: usize>(&self, value: &str) -> Option<&[Size; RANK]> {
        self.shapes.get(value)?[..].try_into().ok()
    }

    pub fn begins_with(&self, value: &str, sizes: &[&Size]) -> bool {
        self.shapes.get(value).is_some_and(|shape| shape.iter().take(sizes.len()).eq(sizes.iter().copied()))
    }

    pub fn content(&self, value: &str) -> Option<&[Size]> {
        Some(self.contents.get(value)?)
    }

    fn note_constant(&mut self, editor: &Editor, value: &str) {
        let Some(tensor) = editor.constant_tensor(value).filter(|t| t.dims.len() <= MAX_RANK) else { return };
        let fixed = |numbers: &[i64]| numbers.iter().copied().map(Size::fixed).collect();
        self.shapes.insert(value.to_owned(), fixed(&tensor.dims));
        let content = constant_ints(editor, value).filter(|numbers| numbers.len() <= MAX_RANK);
        self.contents.extend(content.map(|numbers| (value.to_owned(), fixed(&numbers))));
    }

    fn content_of(&self, editor: &Editor, node: &Node) -> Option<Vec<Size>> {
        let input = |at: usize| self.content(node.input.get(at)?);
        let first = node.input.first().filter(|_| node.is_standard())?;
        match node.op_type() {
            "Shape" if node.attribute.is_empty() => self.shapes.get(first).cloned(),
            "Gather" if is_scalar(editor, node.input.get(1)?) => {
                let index = input(1)?.first()?.number()?;
                if let Some(content) = input(0) {
                    return Some(vec![content[from_start(index, content.len())?].clone()]);
                }
                let shape =
                    editor.producer(first).filter(|node| node.is("Shape") && node.attribute.is_empty())?;
                Some(vec![Size::axis(shape.input.first()?, index.try_into().ok()?)])
            }
            "Mul" => match (input(0)?, input(1)?) {
                ([left], [right]) => Some(vec![Size::product([left, right])?]),
                _ => None,
            },
            // What is unsqueezed twice is no vector.
            "Unsqueeze"
                if self.of::<0>(first).is_some() && listed_ints(editor, node, "axes", 1)?.len() == 1 =>
            {
                Some(input(0)?.to_vec())
            }
            "Slice" => {
                let content = input(0)?;
                Some(content[constant_range(editor, node, content.len() as i64)?].to_vec())
            }
            // One input is a vector, so all are, and one that comes from Unsqueeze has one element.
            "Concat" if node.input.iter().any(|part| self.contents.contains_key(part)) => {
                let part = |part: &String| {
                    let is_single = editor.producer(part).is_some_and(|node| node.is("Unsqueeze"));
                    let unknown = is_single.then(|| vec![Unknown::Content(part.as_str().into()).into()]);
                    self.contents.get(part).cloned().or(unknown)
                };
                Some(node.input.iter().map(part).collect::<Option<Vec<_>>>()?.concat())
            }
            _ => None,
        }
    }

    /// The last axes of an arithmetic op's output, and whether they are all that it has.
    fn broadcast(&self, node: &Node, output: &str) -> Option<(Vec<Size>, bool)> {
        let [left, right] = &node.input[..] else { return None };
        ["Add", "Sub", "Mul", "Div"].iter().any(|op| node.is(op)).then_some(())?;
        let one = Size::fixed(1);
        let operands = [left, right].map(|value| match self.shapes.get(value) {
            Some(shape) => (&shape[..], Some(&one)),
            None => (self.tails.get(value).map_or(&[][..], Vec::as_slice), None),
        });
        let size = |back: usize| {
            let sizes = operands.map(|(tail, beyond)| tail.iter().rev().nth(back).or(beyond));
            let stretched = sizes.into_iter().flatten().find(|size| size.number().is_some_and(|n| n != 1));
            match (sizes, stretched) {
                (_, Some(size)) => size.clone(),
                ([Some(left), Some(right)], _) if left == right || *right == one => left.clone(),
                ([Some(left), Some(right)], _) if *left == one => right.clone(),
                _ => Unknown::AxisFromEnd(output.into(), back).into(),
            }
        };
        let rank = operands[0].0.len().max(operands[1].0.len());
        let is_whole = operands.iter().all(|(_, beyond)| beyond.is_some());
        (rank <= MAX_RANK).then(|| ((0..rank).rev().map(size).collect(), is_whole))
    }

    fn shape_of(&self, editor: &Editor, node: &Node, position: usize) -> Option<Vec<Size>> {
        let (first, output) = (node.input.first()?, &node.output[position]);
        if node.is("Gather") && self.contents.contains_key(output) {
            return Some(Vec::new());
        }
        if node.is("Reshape") {
            return self.reshaped(first, node.input.get(1)?, output);
        }
        if node.is("ConstantOfShape") {
            return Some(self.content(first)?.to_vec());
        }
        if node.is("GridSample") || node.is_ours("grid_sampler") {
            let (input, grid) = (self.of::<4>(first)?, self.of::<4>(node.input.get(1)?)?);
            return Some([&input[..2], &grid[1..3]].concat());
        }
        let mut shape = self.shapes.get(first).filter(|_| node.is_standard())?.clone();
        let rank = shape.len();
        let axis = || from_start(int_attribute(node, "axis", 0)?, rank);
        let only_axis = |at, rank| match listed_ints(editor, node, "axes", at)?[..] {
            [axis] => from_start(axis, rank),
            _ => None,
        };
        match node.op_type() {
            "Transpose" => {
                let order = listed_ints(editor, node, "perm", 1)?;
                return order.into_iter().map(|axis| Some(shape[from_start(axis, rank)?].clone())).collect();
            }
            "Gather" if is_scalar(editor, node.input.get(1)?) => _ = shape.remove(axis()?),
            "ScatterND" => {}
            "Unsqueeze" => shape.insert(only_axis(1, rank + 1)?, Size::fixed(1)),
            "Split" => {
                let (axis, sizes) = (axis()?, listed_ints(editor, node, "split", 1));
                let size = sizes.and_then(|sizes| sizes.get(position).copied());
                shape[axis] = size.map_or(Size::axis(output, axis), Size::fixed);
            }
            "Slice" => {
                let axis = only_axis(3, rank)?;
                let range = shape[axis].number().and_then(|len| constant_range(editor, node, len));
                shape[axis] = range.map_or(Size::axis(output, axis), |range| Size::fixed(range.len() as i64));
            }
            "Concat" => {
                let axis = axis()?;
                let add = |sum: i64, part| sum.checked_add(self.shapes.get(part)?.get(axis)?.number()?);
                shape[axis] =
                    node.input.iter().try_fold(0, add).map_or(Size::axis(output, axis), Size::fixed);
            }
            _ => return None,
        }
        Some(shape)
    }

    fn reshaped(&self, input: &str, sizes: &str, output: &str) -> Option<Vec<Size>> {
        let (old, mut shape) = (self.shapes.get(input), self.content(sizes)?.to_vec());
        for (axis, size) in shape.iter_mut().enumerate().filter(|(_, size)| size.number() == Some(0)) {
            *size = old.map_or(Some(Size::axis(input, axis)), |old| old.get(axis).cloned())?;
        }
        // What a tensor holds may turn out to be 0 or -1.
        for (axis, size) in shape.iter_mut().enumerate().filter(|(_, size)| size.has_content()) {
            *size = Size::axis(output, axis);
        }
        if let Some(axis) = shape.iter().position(|size| size.number() == Some(-1)) {
            shape[axis] = Size::fixed(1);
            let rest = old.and_then(|old| Size::product(old)?.over(&Size::product(&shape)?));
            shape[axis] = rest.unwrap_or(Size::axis(output, axis));
        }
        Some(shape)
    }
}

/// A Transpose fixes its input's rank, and so that of some values before it.
fn ranks_that_readers_need(editor: &Editor) -> HashMap<&str, usize> {
    let mut ranks = HashMap::new();
    for node in editor.indices().rev().filter_map(|index| editor.node(index)) {
        let own = node.output.first().and_then(|output| ranks.get(output.as_str())).copied();
        let (input, rank) = match &node.input[..] {
            [input] if node.is("Transpose") => (input, listed_ints(editor, node, "perm", 1).map(|p| p.len())),
            [input, index] if node.is("Gather") && is_scalar(editor, index) => {
                (input, own.map(|own| own + 1))
            }
            [input, scalar] | [scalar, input]
                if (node.is("Mul") || node.is("Sub")) && is_scalar(editor, scalar) =>
            {
                (input, own)
            }
            _ => continue,
        };
        ranks.extend(rank.map(|rank| (input.as_str(), rank)));
    }
    ranks
}

fn from_start(index: i64, len: usize) -> Option<usize> {
    usize::try_from(if index < 0 { index + len as i64 } else { index }).ok().filter(|&index| index < len)
}

/// What a Slice along one axis of length `len` keeps.
fn constant_range(editor: &Editor, node: &Node, len: i64) -> Option<std::ops::Range<usize>> {
    let only = |at: usize| evaluate(editor, node.input.get(at)?);
    (len >= 0 && (node.input.len() < 5 || only(4)? == 1)).then_some(())?;
    let [start, end] =
        [only(1)?, only(2)?].map(|at| if at < 0 { at + len } else { at }.clamp(0, len) as usize);
    Some(start..end.max(start))
}
