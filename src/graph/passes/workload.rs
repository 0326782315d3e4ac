//! Estimates where a graph's multiplications lie, without knowing its input's size.

use std::collections::HashMap;

use super::Editor;
use crate::graph::onnx::Node;
use crate::ops::Attributes;

/// The share of the standard convolutions' multiplications that the `chosen` ones do.
pub fn share_of(editor: &Editor, chosen: impl Fn(&Node) -> bool) -> f64 {
    // Each value's pixels, as a fraction of the graph's input's.
    let mut areas: HashMap<&str, f64> = HashMap::new();
    let (mut part, mut total) = (0.0, 0.0);
    for node in editor.nodes() {
        let inherited =
            node.input.iter().filter_map(|input| areas.get(input.as_str()).copied()).reduce(f64::max);
        let strides =
            Attributes(&|name| node.get(name)).sizes("strides", 1).ok().flatten().unwrap_or_default();
        let stride: f64 = strides.iter().map(|&stride| stride as f64).product();
        let area = match node.op_type() {
            "Conv" | "MaxPool" | "AveragePool" => Some(inherited.unwrap_or(1.0) / stride),
            "ConvTranspose" => inherited.map(|area| area * stride),
            // The scale is seldom a constant, and is nearly always 2.
            "Resize" | "Upsample" => inherited.map(|area| (4.0 * area).min(1.0)),
            "GlobalAveragePool" | "GlobalMaxPool" => Some(0.0),
            "Shape" => None,
            _ => inherited,
        };
        let Some(area) = area else { continue };
        areas.extend(node.output.iter().map(|output| (output.as_str(), area)));
        if let Some(weight) =
            node.input.get(1).filter(|_| node.is("Conv")).and_then(|name| editor.constant_tensor(name))
        {
            let multiplications = area * weight.dims.iter().map(|&size| size as f64).product::<f64>();
            total += multiplications;
            part += if chosen(node) { multiplications } else { 0.0 };
        }
    }
    if total > 0.0 { part / total } else { 0.0 }
}
