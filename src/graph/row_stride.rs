//! Finds graphs that pick from a flattened batch with a fixed number of rows for each image.
//!
//! mmdeploy's DETR heads write `row + image * max_per_img`, although an image has `num_queries` rows. Every
//! image but the first then gets another image's boxes. The graph does not show whether such a number is right.

use std::collections::{HashMap, HashSet};

use super::onnx::{Graph, Node};

const ONLY_REARRANGES: [&str; 6] = ["Cast", "Expand", "Flatten", "Identity", "Reshape", "Unsqueeze"];

/// The first Gather whose indices are `Range * constant + something`.
pub fn gather_with_fixed_stride(graph: &Graph) -> Option<&Node> {
    let outputs =
        graph.node.iter().flat_map(|node| node.output.iter().map(move |name| (name.as_str(), node)));
    let producers: HashMap<_, _> = outputs.collect();
    let source = |value: &String| {
        let step = |node: &&Node| producers.get(node.input.first()?.as_str()).copied();
        // Bounded, since a malformed graph may have a cycle.
        let mut chain = std::iter::successors(producers.get(value.as_str()).copied(), step).take(16);
        chain.find(|node| !ONLY_REARRANGES.iter().any(|op| node.is(op)))
    };
    let comes_from =
        |value: &String, op: &str| source(value).filter(|node| node.is(op) && node.input.len() <= 3);
    let initializers: HashSet<_> = graph.initializer.iter().map(|tensor| tensor.name()).collect();
    let is_constant =
        |value: &String| comes_from(value, "Constant").is_some() || initializers.contains(value.as_str());
    let is_stride = |product: &Node| {
        product.input.iter().any(|factor| comes_from(factor, "Range").is_some())
            && product.input.iter().any(is_constant)
    };
    graph.node.iter().filter(|node| node.is("Gather")).find(|gather| {
        let sum = gather.input.get(1).and_then(|indices| comes_from(indices, "Add"));
        sum.is_some_and(|sum| sum.input.iter().filter_map(|term| comes_from(term, "Mul")).any(is_stride))
    })
}
