//! Writes custom ops as standard ONNX, where they have an exact standard form.

mod forms;
mod upgrade;

use std::collections::BTreeMap;

use super::nodes::qualified;
use super::{Graph, Patch};
use crate::ops::Declaration;
use crate::{Result, bail, ensure};

/// The number of nodes, by op and by the reason that they were left.
pub type Counts = BTreeMap<(String, Option<String>), usize>;

/// Rewrites the nodes of each op that `is_wanted`, and raises the opset as far as that needs.
/// Our nodes must not have been claimed.
pub fn to_standard(graph: &mut Graph, is_wanted: &dyn Fn(&Declaration) -> bool) -> Result<Counts> {
    ensure!(graph.opset() > 0, "the model imports no opset of the standard ops");
    let obstacle = upgrade::obstacle(graph);
    // For a node of ours: the opset that its standard form needs, or why it has none.
    let convert = |patch: &Patch| {
        let op = patch.node.declaration().filter(|op| is_wanted(op))?;
        Some(forms::write(patch, op).and_then(|needed| {
            match obstacle.as_ref().filter(|_| needed > patch.opset()) {
                Some(obstacle) => bail!("it needs opset {needed}, and {obstacle}"),
                None => Ok(needed),
            }
        }))
    };
    let needs = graph.all_nodes().filter_map(|node| convert(&Patch::trial(graph, node))?.ok());
    let opset = needs.fold(graph.opset(), i64::max);
    upgrade::raise(graph, opset);
    let mut counts = Counts::new();
    graph.sweep_all(|patch| {
        let reason = convert(patch)?.err().map(|error| error.message);
        *counts.entry((qualified(&patch.node.domain, &patch.node.op), reason.clone())).or_default() += 1;
        reason.is_none().then_some(())
    });
    Ok(counts)
}
