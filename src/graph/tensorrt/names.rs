//! The names without which the provider refuses an engine, or drops it.

use std::collections::{HashMap, HashSet};

use crate::graph::facts::{Inference, Premise};
use crate::graph::{Declared, Extent, Graph, Node};

/// An engine's input needs a rank, and a size or a name for each dimension. TensorRT chooses the cuts, so this
/// describes every value of the main graph whose type and rank are known.
///
/// ORT and TensorRT both take equal names for equal sizes, and exporters' names are often wrong. So each
/// dimension gets a name of its own. Only the inputs keep theirs.
pub fn name_dimensions(graph: &mut Graph) {
    let given = HashMap::new();
    let facts = Inference::run(graph, Premise::Declared(&given));
    let computed =
        graph.nodes().filter(|node| !node.is("Constant")).flat_map(Node::writes).filter_map(|value| {
            let extent = |size: Option<usize>| size.map_or(Extent::Unknown, Extent::Fixed);
            Some((value, facts[value].dtype?, facts[value].numbers()?.into_iter().map(extent).collect()))
        });
    let inputs = graph.inputs().iter().map(|&input| (input, graph.declared(input)));
    let inputs =
        inputs.filter_map(|(input, declared)| Some((input, declared.dtype?, declared.dims.clone()?)));
    let (described, mut count): (Vec<(_, _, Vec<_>)>, _) = (computed.chain(inputs).collect(), 0);
    for (value, dtype, mut dims) in described {
        for extent in dims.iter_mut().filter(|extent| **extent == Extent::Unknown) {
            count += 1;
            // The prefix is ONNX's own for a name that says nothing.
            *extent = Extent::Named(format!("unk__rustops_{count}"));
        }
        graph.declare(value, Declared { dtype: Some(dtype), dims: Some(dims) });
    }
}

/// The provider tells nodes apart by name when it looks for cycles, and two cuts without one look like a cycle.
/// So each nameless node is named after its first output, as in our messages.
pub fn name_nodes(graph: &mut Graph) {
    let mut taken: HashSet<_> = graph.all_nodes().map(|node| node.name.clone()).collect();
    graph.sweep_all(|patch| {
        let mut name = patch.node.name.is_empty().then(|| patch.label(patch.node).to_owned())?;
        while !taken.insert(name.clone()) {
            name.push('_');
        }
        patch.finish(Node { name, ..patch.node.clone() })
    });
}
