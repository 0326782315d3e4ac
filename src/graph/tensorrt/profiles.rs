//! With explicit profiles, the provider wants one for each dynamic input of each engine.
//! Users know only the model's inputs, so the rest are worked out from those.

use std::collections::{HashMap, HashSet};

use super::profile_text::{Profiles, Range, SEPARATORS};
use crate::graph::facts::{Fact, Inference, Premise, Size};
use crate::graph::node::CLASSICAL;
use crate::graph::{DOMAIN, Graph, Id, Node};
use crate::tensor::DType;
use crate::{Result, ensure};

pub struct Carried {
    /// The user's, and all that follow from them.
    pub profiles: Profiles,
    /// A value that may cross a cut, and has no range.
    pub gap: Option<String>,
    /// Whether the user also gave a range for a value inside the graph.
    pub names_inner_values: bool,
    /// Whether a value that describes a shape may cross a cut, with a usual size below its largest.
    pub has_varying_shape_tensor: bool,
}

/// `None` if no node is known to cut the graph. More entries than its one engine has inputs would keep ORT
/// from reusing that engine from its cache.
pub fn carry_across_cuts(graph: &mut Graph, given: &Profiles) -> Result<Option<Carried>> {
    let has_cuts = graph.nodes().any(is_cut);
    if has_cuts {
        make_names_writable(graph);
    }
    let named = graph.named_values().filter_map(|(name, value)| Some((value, given.0.get(name)?)));
    let (named, nothing): (HashMap<_, _>, _) = (named.collect(), HashMap::new());
    let always = Inference::run(graph, Premise::Declared(&nothing));
    for (&value, ranges) in &named {
        // The provider reads a size for each dynamic axis, however short the list.
        let Some(dims) = always[value].numbers().filter(|dims| dims.contains(&None)) else { continue };
        let fits = ranges.iter().flatten().all(|shape| shape.len() == dims.len());
        ensure!(
            fits,
            "each of the trt_profile shapes of '{}' must have {} sizes",
            graph.name(value),
            dims.len()
        );
    }
    if !has_cuts {
        return Ok(None);
    }
    let shapes_at = |profile: usize, point: usize| {
        named.iter().map(|(&value, own)| (value, &own[profile][point][..])).collect()
    };
    let shapes: Vec<_> =
        (0..given.count()).map(|profile| [0, 1, 2].map(|point| shapes_at(profile, point))).collect();
    let infer = |shapes| Inference::run(graph, Premise::Declared(shapes));
    let runs: Vec<_> = shapes.iter().map(|points| points.each_ref().map(infer)).collect();
    let ranges = |value: Id, read: fn(&Fact) -> Option<Vec<i64>>| {
        let range = |points: &[Inference; 3]| {
            let [least, usual, most] = points.each_ref().map(|facts| read(&facts[value]));
            Some([least?, usual?, most?])
        };
        runs.iter().map(range).collect::<Option<Vec<_>>>()
    };

    let names_inner_values =
        graph.inputs().iter().filter(|input| named.contains_key(input)).count() < given.0.len();
    let mut carried =
        Carried { profiles: given.clone(), gap: None, names_inner_values, has_varying_shape_tensor: false };
    let crossing = likely_to_cross(graph);
    for value in engine_reads(graph).into_iter().filter(|value| !named.contains_key(value)) {
        let (found, is_needed) = match always[value].numbers() {
            Some(dims) if !dims.contains(&None) => {
                let is_integer = matches!(always[value].dtype, Some(DType::I32 | DType::I64));
                let may_be_shape = is_integer && dims.len() <= 1 && !dims.contains(&Some(0));
                let elements = |fact: &Fact| fact.content.as_ref()?.iter().map(Size::number).collect();
                let Some(found) = may_be_shape.then(|| ranges(value, elements)).flatten() else { continue };
                let crosses = crossing.contains(&value);
                carried.has_varying_shape_tensor |=
                    crosses && found.iter().any(|[_, usual, most]| usual != most);
                (Some(found), crosses)
            }
            _ => (
                ranges(value, |fact| fact.numbers()?.into_iter().map(|size| Some(size? as i64)).collect()),
                true,
            ),
        };
        let name = graph.name(value);
        match found.filter(|found| found.iter().all(is_valid) && !name.contains(SEPARATORS)) {
            Some(found) => _ = carried.profiles.0.insert(name.to_owned(), found),
            None if is_needed => _ = carried.gap.get_or_insert_with(|| name.to_owned()),
            None => {}
        }
    }
    Ok(Some(carried))
}

fn is_cut(node: &Node) -> bool {
    [DOMAIN, CLASSICAL].contains(&&*node.domain)
}

/// TensorRT wants each number in order, and the provider reads it as an int.
fn is_valid([least, usual, most]: &Range) -> bool {
    let fits = |number: &i64| i32::try_from(*number).is_ok();
    let is_ordered = |(least, (usual, most))| fits(least) && least <= usual && usual <= most && fits(most);
    least.len() == usual.len()
        && usual.len() == most.len()
        && least.iter().zip(usual.iter().zip(most)).all(is_ordered)
}

/// The values, other than constants, that nodes which TensorRT may take read. They come in running order.
fn engine_reads(graph: &Graph) -> Vec<Id> {
    let (mut seen, taken) = (HashSet::new(), graph.nodes().filter(|node| !is_cut(node)));
    let is_stored = |value: Id| graph.constant(value).is_some() && graph.original(value) == value;
    taken
        .flat_map(|node| graph.reads(node))
        .filter(|&value| !is_stored(value) && seen.insert(value))
        .collect()
}

/// The values with one of our nodes between their writer and a reader. ORT keeps the nodes' order, except that it
/// takes each Shape and Size as early as it can.
fn likely_to_cross(graph: &Graph) -> HashSet<Id> {
    let (mut parts, mut crossing, mut cuts) = (HashMap::new(), HashSet::new(), 0);
    for node in graph.nodes() {
        cuts += usize::from(is_cut(node));
        let part_of = |value: Id| parts.get(&value).copied().unwrap_or(0);
        let part = node.input(0).filter(|_| node.is_among("Shape Size")).map_or(cuts, part_of);
        crossing
            .extend(graph.reads(node).into_iter().filter(|&value| !is_cut(node) && part_of(value) < part));
        parts.extend(node.writes().map(|value| (value, part)));
    }
    crossing
}

/// PyTorch names values such as `onnx::Conv_7`.
fn make_names_writable(graph: &mut Graph) {
    let outputs: HashSet<_> = graph.outputs().iter().copied().collect();
    let inner = graph.nodes().flat_map(Node::writes).filter(|value| !outputs.contains(value));
    for value in Vec::from_iter(inner.filter(|&value| graph.name(value).contains(SEPARATORS))) {
        graph.rename(value, &graph.name(value).replace(SEPARATORS, "_"));
    }
}
