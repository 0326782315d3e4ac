//! On the CPU a layer can read ranges of several maps' channels, so that a Split or a Concat needs no copy.
//!
//! Each still becomes a node that makes its map. It goes once every reader has looked past it.

use super::channels_last::{finish_with_twins, twin};
use crate::graph::{Graph, Id, Node, Patch};
use crate::ops::channels_last::MOST_PARTS;

pub const JOIN: &str = "ChannelsLastConcat";

/// Some neighbouring channels of a map whose channels come last.
#[derive(Clone, Copy)]
pub struct Part {
    pub map: Id,
    pub start: i64,
    pub count: i64,
}

impl Part {
    pub fn as_attribute(parts: &[Self]) -> Vec<i64> {
        parts.iter().flat_map(|part| [part.start, part.count]).collect()
    }
}

/// What a map is cut or joined from.
pub fn parts_of(graph: &Graph, map: Id) -> Option<Vec<Part>> {
    let node = graph.producer(map).filter(|node| node.is_ours(JOIN) && node.has("slices"))?;
    let ranges = node.ints("slices");
    Some(
        node.inputs
            .iter()
            .zip(ranges.as_chunks().0)
            .map(|(&map, &[start, count])| Part { map, start, count })
            .collect(),
    )
}

pub fn joining(parts: &[Part]) -> Node {
    let maps: Vec<_> = parts.iter().map(|part| part.map).collect();
    Node::ours(JOIN, &maps).with("slices", Part::as_attribute(parts))
}

/// A Concat along the channels. `maps` are its inputs' twins.
pub fn concat(patch: &Patch, maps: &[Id]) -> Option<Node> {
    let mut parts = Vec::<Part>::new();
    for (&map, &original) in maps.iter().zip(&patch.node.inputs) {
        let whole = Part { map, start: 0, count: patch[original].size(1).filter(|&count| count > 0)? };
        for part in parts_of(patch, map).unwrap_or(vec![whole]) {
            match parts.last_mut() {
                Some(last) if last.map == part.map && last.start + last.count == part.start => {
                    last.count += part.count
                }
                _ => parts.push(part),
            }
        }
    }
    (parts.len() <= MOST_PARTS).then(|| joining(&parts))
}

/// A Split or a Slice along the channels.
pub fn cut(patch: &Patch) -> Option<()> {
    let map = twin(patch, patch.node.input(0)?)?;
    let parts = patch.node.outputs.iter().map(|&output| {
        let (_, range) = channels(patch, patch.node, output)?;
        Some(Part { map, start: range.start, count: range.end - range.start })
    });
    let parts: Vec<_> = parts.collect::<Option<_>>()?;
    finish_with_twins(patch, parts.iter().map(|&part| patch.add(joining(&[part]))).collect())
}

/// The map that a Slice or a Split cuts its output `value` from, and which of its channels that holds.
pub fn channels(graph: &Graph, node: &Node, value: Id) -> Option<(Id, std::ops::Range<i64>)> {
    let (source, count) = (node.input(0)?, graph[value].size(1)?);
    let number = |at| graph.int(node.input(at)?);
    let start = if node.is("Slice") {
        number(1).filter(|_| number(3) == Some(1) && (node.inputs.len() == 4 || number(4) == Some(1)))?
    } else {
        let mut earlier = node.outputs.iter().take_while(|&&output| output != value);
        (node.is("Split") && node.int("axis", 0)? == 1).then_some(())?;
        earlier.try_fold(0i64, |sum, &part| sum.checked_add(graph[part].size(1)?))?
    };
    let range = start..start.checked_add(count)?;
    (start >= 0 && count > 0 && range.end <= graph[source].sizes::<4>()?[1].number()?)
        .then_some((source, range))
}
