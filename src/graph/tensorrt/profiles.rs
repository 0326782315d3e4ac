//! With explicit profiles, the provider wants one for each dynamic input of each engine.
//! Users know only the model's inputs, so the rest are worked out from those.

use std::collections::{BTreeSet, HashMap, HashSet};

use super::profile_text::{Profiles, Range, SEPARATORS};
use crate::graph::guards::CLASSICAL;
use crate::graph::nodes::for_each_body;
use crate::graph::onnx::{Model, Node, ValueInfo};
use crate::graph::order::{reads, running_order, writes};
use crate::graph::rows::{Sizes, follow_sizes};
use crate::graph::{DOMAIN, types};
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
pub fn carry_across_cuts(model: &mut Model, given: &Profiles) -> Result<Option<Carried>> {
    check_ranks(model, given)?;
    if !model.graph.node.iter().any(is_cut) {
        return Ok(None);
    }
    make_names_writable(model)?;
    let (always, types) = (follow_sizes(model, &HashMap::new()), types::infer(model, &mut |_, _| {}));
    let follow = |profile: usize, point: usize| {
        let shapes = given.0.iter().map(|(name, ranges)| (&**name, &ranges[profile][point][..]));
        follow_sizes(model, &shapes.collect())
    };
    let runs: Vec<_> =
        (0..given.count()).map(|profile| [0, 1, 2].map(|point| follow(profile, point))).collect();
    let ranges = |name: &str, read: fn(&Sizes) -> Option<Vec<i64>>| {
        let range = |points: &[HashMap<&str, Sizes>; 3]| {
            let [least, usual, most] = points.each_ref().map(|sizes| read(sizes.get(name)?));
            Some([least?, usual?, most?])
        };
        runs.iter().map(range).collect::<Option<Vec<_>>>()
    };

    let inputs: HashSet<_> = model.graph.input.iter().map(ValueInfo::name).collect();
    let names_inner_values = given.0.keys().any(|name| !inputs.contains(&**name));
    let mut carried =
        Carried { profiles: given.clone(), gap: None, names_inner_values, has_varying_shape_tensor: false };
    let crossing = likely_to_cross(model);
    for name in engine_reads(model).into_iter().filter(|name| !given.0.contains_key(*name)) {
        let (found, is_needed) = match always.get(name) {
            Some(Sizes { dims, .. }) if !dims.contains(&None) => {
                let is_integer = matches!(types.get(name).dtype, Some(DType::I32 | DType::I64));
                let may_be_shape = is_integer && dims.len() <= 1 && !dims.contains(&Some(0));
                let Some(found) = may_be_shape.then(|| ranges(name, |sizes| sizes.content.clone())).flatten()
                else {
                    continue;
                };
                let crosses = crossing.contains(name);
                carried.has_varying_shape_tensor |=
                    crosses && found.iter().any(|[_, usual, most]| usual != most);
                (Some(found), crosses)
            }
            _ => (ranges(name, |sizes| sizes.dims.iter().map(|size| Some((*size)? as i64)).collect()), true),
        };
        match found.filter(|found| found.iter().all(is_valid) && !name.contains(SEPARATORS)) {
            Some(found) => _ = carried.profiles.0.insert(name.to_owned(), found),
            None if is_needed => _ = carried.gap.get_or_insert_with(|| name.to_owned()),
            None => {}
        }
    }
    Ok(Some(carried))
}

/// The provider reads a size for each dynamic axis, however short the list.
fn check_ranks(model: &Model, given: &Profiles) -> Result<()> {
    let always = follow_sizes(model, &HashMap::new());
    for (name, ranges) in &given.0 {
        let Some(Sizes { dims, .. }) = always.get(&**name).filter(|own| own.dims.contains(&None)) else {
            continue;
        };
        let fits = ranges.iter().flatten().all(|shape| shape.len() == dims.len());
        ensure!(fits, "each of the trt_profile shapes of '{name}' must have {} sizes", dims.len());
    }
    Ok(())
}

fn is_cut(node: &Node) -> bool {
    [DOMAIN, CLASSICAL].contains(&node.domain())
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
fn engine_reads(model: &Model) -> Vec<&str> {
    let nodes = &model.graph.node;
    let constants = nodes.iter().filter(|node| node.is("Constant")).flat_map(writes);
    let mut seen: HashSet<_> =
        constants.chain(model.graph.initializer.iter().map(|own| own.name())).collect();
    let taken = running_order(nodes).into_iter().map(|index| &nodes[index]).filter(|node| !is_cut(node));
    taken.flat_map(reads).filter(|name| seen.insert(name)).collect()
}

/// The values with one of our nodes between their writer and a reader. ORT keeps the nodes' order, except that it
/// takes each Shape and Size as early as it can.
fn likely_to_cross(model: &Model) -> BTreeSet<&str> {
    let (nodes, mut parts, mut crossing, mut cuts) = (&model.graph.node, HashMap::new(), BTreeSet::new(), 0);
    for node in running_order(nodes).into_iter().map(|index| &nodes[index]) {
        cuts += usize::from(is_cut(node));
        let part_of = |name: &str| parts.get(name).copied().unwrap_or(0);
        let is_early = node.is("Shape") || node.is("Size");
        let part = node.input.first().filter(|_| is_early).map_or(cuts, |input| part_of(input));
        crossing.extend(reads(node).into_iter().filter(|name| !is_cut(node) && part_of(name) < part));
        parts.extend(writes(node).map(|name| (name, part)));
    }
    crossing
}

/// PyTorch names values such as `onnx::Conv_7`. Functions must have been written out.
fn make_names_writable(model: &mut Model) -> Result<()> {
    let (nodes, outputs) = (&model.graph.node, &model.graph.output);
    let outputs: HashSet<_> = outputs.iter().map(ValueInfo::name).collect();
    let unwritable =
        nodes.iter().flat_map(writes).filter(|name| name.contains(SEPARATORS) && !outputs.contains(name));
    let pair = |(at, name): (usize, &str)| {
        (name.to_owned(), format!("{}/rustops_{at}", name.replace(SEPARATORS, "_")))
    };
    let renamed: HashMap<_, _> = unwritable.enumerate().map(pair).collect();
    for_each_body(model, &mut |graph| {
        let described = graph.input.iter_mut().chain(&mut graph.output).chain(&mut graph.value_info);
        let ports = graph.node.iter_mut().flat_map(|node| node.input.iter_mut().chain(&mut node.output));
        let constants = graph.initializer.iter_mut().flat_map(|tensor| &mut tensor.name);
        for name in described.flat_map(|info| &mut info.name).chain(ports).chain(constants) {
            if let Some(new) = renamed.get(name) {
                name.clone_from(new);
            }
        }
        Ok(())
    })
}
