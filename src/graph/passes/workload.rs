//! Estimates where a graph's multiplications lie, without knowing its input's size.

use std::collections::HashMap;

use crate::graph::{Graph, Node};

/// The share of the standard convolutions' multiplications that the `chosen` ones do.
pub fn share_of(graph: &Graph, chosen: impl Fn(&Node) -> bool) -> f64 {
    // Each value's pixels, as a fraction of the graph's input's.
    let mut areas = HashMap::new();
    let (mut part, mut total) = (0.0, 0.0);
    for node in graph.nodes() {
        let inherited = node.inputs.iter().filter_map(|input| areas.get(input).copied()).reduce(f64::max);
        let stride: f64 = node.ints("strides").iter().map(|&stride| stride.max(1) as f64).product();
        let area = match node.op.as_str() {
            "Conv" | "MaxPool" | "AveragePool" => Some(inherited.unwrap_or(1.0) / stride),
            "ConvTranspose" => inherited.map(|area| area * stride),
            // The scale is seldom a constant, and is nearly always 2.
            "Resize" | "Upsample" => inherited.map(|area| (4.0 * area).min(1.0)),
            "GlobalAveragePool" | "GlobalMaxPool" => Some(0.0),
            "Shape" => None,
            _ => inherited,
        };
        let Some(area) = area else { continue };
        areas.extend(node.writes().map(|output| (output, area)));
        if let Some(weight) = node.input(1).filter(|_| node.is("Conv")).and_then(|own| graph.constant(own)) {
            total += area * weight.len() as f64;
            part += if chosen(node) { area * weight.len() as f64 } else { 0.0 };
        }
    }
    if total > 0.0 { part / total } else { 0.0 }
}
