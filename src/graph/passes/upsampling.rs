//! A pointwise convolution and a Resize commute, so the channels of an enlarged map can be mixed while it is small.

use super::Context;
use super::convolutions::{CONV, require_wide_vectors};
use super::layers::RESIZE;
use super::tails::resize_as;
use crate::graph::{Graph, Id, Node, Patch};
use crate::tensor::{DType, HostTensor};

/// With fewer, the multiplications that are saved cost less than adding the maps does.
const LEAST_CHANNELS: usize = 16;

/// One input of the Concat that a convolution reads.
struct Part<'a> {
    map: Id,
    channels: std::ops::Range<usize>,
    /// What enlarges it, if that is to follow the convolution.
    resize: Option<&'a Node>,
}

/// Cuts a convolution of joined maps, as in SegFormer's head and YOLO's neck, into a sum of convolutions.
pub fn convolve_first(patch: &Patch, context: &Context) -> Option<()> {
    let node = Some(patch.node).filter(|node| node.is("Conv") && node.outputs.len() == 1)?;
    let stored = patch.constant(node.input(1)?).filter(|stored| stored.dtype() == Some(DType::F32))?;
    let [outputs @ 1..=usize::MAX, channels, 1, 1] = stored.shape()? else { return None };
    let is_plain = node.int("group", 1)? == 1
        && node.array("strides", [1; 2])? == [1; 2]
        && node.array("pads", [0; 4])? == [0; 4];
    let concat = patch.made_by(node.input(0)?, "Concat").filter(|_| is_plain)?;
    matches!(concat.int("axis", 0)?, 1 | -3).then_some(())?;
    let parts = parts(patch, &concat.inputs, outputs)?;
    let (small, large): (Vec<_>, Vec<_>) = parts.iter().partition(|part| part.resize.is_some());
    (!small.is_empty() && parts.last()?.channels.end == channels).then_some(())?;
    require_wide_vectors(patch, context)?;
    patch.spend(stored.len())?;
    let weight = stored.to_host()?;
    let convolution = |input: Id, parts: &[&Part]| {
        let rows = weight.values::<f32>().chunks(channels);
        let own: Vec<_> =
            rows.flat_map(|row| parts.iter().flat_map(|part| &row[part.channels.clone()])).copied().collect();
        let weight = HostTensor::new(&[outputs, own.len() / outputs, 1, 1], &own);
        Node::standard("Conv", &[input, patch.stored(weight.into())])
    };
    let mut terms = Vec::new();
    for (part, resize) in small.into_iter().filter_map(|part| Some((part, part.resize?))) {
        let mut resize = Node { name: String::new(), ..resize.clone() };
        resize.inputs[0] = patch.add(convolution(part.map, &[part]));
        if let Some(sizes) = resize.input(3) {
            let keeping = |at: &[i64]| patch.op("Gather", &[sizes, patch.list(at)]);
            let sizes = [keeping(&[0]), patch.list(&[outputs as i64]), keeping(&[2, 3])];
            resize.inputs[3] = patch.add(Node::standard("Concat", &sizes).with("axis", 0));
        }
        terms.push(patch.add(resize));
    }
    let enlarged = terms.into_iter().reduce(|sum, term| patch.op("Add", &[term, sum]))?;
    let joined = match large.iter().map(|part| part.map).collect::<Vec<_>>()[..] {
        [only] => only,
        ref maps => patch.add(Node::standard("Concat", maps).with("axis", 1)),
    };
    let bias = node.input(2).unwrap_or_else(|| patch.tensor(&HostTensor::filled(DType::F32, &[outputs], 0)));
    let inputs = [convolution(joined, &large).inputs, vec![bias, enlarged]].concat();
    // An Add would broadcast maps that the Concat refuses.
    patch.finish(Node::ours(CONV, &inputs).with("joins", true))
}

/// At least one stays large, for the bias and what follows the convolution.
fn parts<'a>(graph: &'a Graph, maps: &[Id], outputs: usize) -> Option<Vec<Part<'a>>> {
    let mut parts = Vec::<Part>::new();
    for &map in maps {
        let count = usize::try_from(graph[map].size(1)?).ok().filter(|&count| count > 0)?;
        let start = parts.last().map_or(0, |part| part.channels.end);
        let mut part = Part { map, channels: start..start.checked_add(count)?, resize: None };
        let resize = graph.producer(map).filter(|node| resize_as(graph, node, RESIZE).is_some());
        if let Some((resize, source)) = resize.map(|resize| (resize, resize.inputs[0])) {
            // Where sizes are not certain, a Resize before a Concat is taken to enlarge.
            let area = |map: Id| graph[map].size(2)?.checked_mul(graph[map].size(3)?);
            let scale = resize.input(2).and_then(|scales| graph.elements(scales)?.last()?.real());
            let shrinks = area(source).zip(area(map)).is_some_and(|(from, to)| to < from);
            if graph[source].sizes::<4>() == graph[map].sizes::<4>() && resize.input(3).is_some() {
                part.map = source;
            } else if !shrinks
                && scale.is_none_or(|scale| scale > 1.0)
                && count >= LEAST_CHANNELS.max(outputs / 2)
            {
                (part.map, part.resize) = (source, Some(resize));
            }
        }
        parts.push(part);
    }
    if parts.iter().all(|part| part.resize.is_some()) {
        (parts[0].map, parts[0].resize) = (maps[0], None);
    }
    Some(parts)
}
