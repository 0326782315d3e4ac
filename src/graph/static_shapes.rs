//! Whether a graph's output shapes follow from its input shapes alone.
//!
//! Then the shapes that one request gave are those of the next like it. The names of a file's dimensions cannot
//! tell this: exporters write whatever the user typed.

use super::facts::{Kind, kind_of};
use super::{Graph, Node};

/// `false` also when in doubt.
pub fn has_static_output_shapes(graph: &Graph) -> bool {
    first_varying(graph).is_none()
}

/// Why the GPU's work in one run cannot stand for that of every run on the same shapes, if it cannot.
pub fn replay_obstacle(graph: &Graph) -> Option<String> {
    if let Some(node) = first_varying(graph) {
        return Some(format!("the work of {} may depend on the data", graph.describe(node)));
    }
    if let Some(node) = graph.nodes().find(|node| node.is("Dropout") && node.input(2).is_some()) {
        return Some(format!("{} may draw random numbers", graph.describe(node)));
    }
    // ORT makes such an output on the host, and copies it outside the stream.
    let &output = graph.outputs().iter().find(|&&output| !graph[output].is_from_request)?;
    Some(format!("output '{}' depends on no input's values", graph.name(output)))
}

fn first_varying(graph: &Graph) -> Option<&Node> {
    graph.nodes().find(|node| match kind_of(node) {
        Kind::SizedFrom(first) => node.inputs.iter().skip(first).any(|&input| graph[input].is_from_request),
        kind => kind == Kind::Varying,
    })
}
