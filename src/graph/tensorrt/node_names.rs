//! The provider tells nodes apart by name when it looks for cycles. Two cuts without one look like a cycle,
//! and the engine between them is dropped.

use std::collections::HashSet;

use crate::Result;
use crate::graph::nodes::{for_each_body, label};
use crate::graph::onnx::Model;

/// Names each nameless node after its first output, as our messages do.
pub fn name_nodes(model: &mut Model) -> Result<()> {
    for_each_body(model, &mut |graph| {
        let mut taken: HashSet<_> = graph.node.iter().map(|node| node.name().to_owned()).collect();
        for node in graph.node.iter_mut().filter(|node| node.name().is_empty()) {
            let mut name = label(node).to_owned();
            while !taken.insert(name.clone()) {
                name.push('_');
            }
            node.name = Some(name);
        }
        Ok(())
    })
}
