//! Which products stay exact in the fast precision.
//!
//! A deep transformer that never normalises its residual stream picks a few tokens in its early blocks, and grows them
//! fifty times over. Where two tokens nearly tie, that magnifies the rounding of every product before it.

use std::collections::{HashMap, HashSet};

use super::Context;
use super::linear::LINEAR;
use crate::cpu::matmul::Precision;
use crate::graph::{Graph, Id, Patch};

/// The LayerNorms that read one stream in eight blocks, with the one after them. Shorter streams round well.
const MOST_SHALLOW_READERS: usize = 17;
/// A longer one's first third is exact. With a quarter, ViT-B/16's error reaches 8e-4, and with a third 4e-4.
const EXACT_SHARE: usize = 3;

pub fn precision_of(patch: &Patch, context: &Context) -> Precision {
    let precision = context.settings.precision;
    let is_early = || {
        let early = context.early_values.get_or_init(|| early_values(patch));
        patch.node.writes().any(|output| early.contains(&output))
    };
    if precision == Precision::Fast && is_early() { Precision::Exact } else { precision }
}

/// Those that the first share of a deep stream is made from.
fn early_values(graph: &Graph) -> HashSet<Id> {
    let mut early = HashSet::new();
    for stream in streams(graph).filter(|stream| stream.len() > MOST_SHALLOW_READERS) {
        early.insert(stream[stream.len() / EXACT_SHARE]);
    }
    for node in graph.nodes().rev() {
        if node.writes().any(|output| early.contains(&output)) {
            early.extend(&node.inputs);
        }
    }
    early
}

/// For each running sum, those of its values that a LayerNorm reads, in order.
fn streams(graph: &Graph) -> impl Iterator<Item = Vec<Id>> {
    let (mut streams, mut stream_of) = (Vec::<Vec<Id>>::new(), HashMap::<Id, usize>::new());
    for node in graph.nodes() {
        if let Some(input) =
            node.input(0).filter(|_| node.is_ours("LayerNorm") || node.is("LayerNormalization"))
        {
            let stream = *stream_of.entry(input).or_insert_with(|| {
                streams.push(Vec::new());
                streams.len() - 1
            });
            streams[stream].push(input);
        }
        let addends = match &node.inputs[..] {
            [_, _, _, residual @ ..] if node.is_ours(LINEAR) => residual,
            both if node.is("Add") => both,
            _ => &[],
        };
        let continued = addends.iter().filter_map(|addend| stream_of.get(addend).copied());
        if let Some(stream) = continued.max_by_key(|&stream| streams[stream].len()) {
            stream_of.extend(node.writes().map(|sum| (sum, stream)));
        }
    }
    streams.into_iter()
}
