//! What passes did, and why they left what they could not take.

use std::collections::BTreeMap;

use serde::Serialize;

use crate::graph::{Graph, NodeId};

#[derive(Debug, Default)]
pub struct Report {
    pub rewrites: Vec<Rewrite>,
    pub declined: Vec<Declined>,
    /// Every convolution is ours, so ORT's blocked layout would only add conversions.
    pub keeps_layout: bool,
}

#[derive(Debug, PartialEq, Eq, Serialize)]
pub struct Rewrite {
    pub description: &'static str,
    /// The names of the nodes that it changed, or of their first outputs where they have none.
    pub nodes: Vec<String>,
}

/// Nodes that a pass is for, and that stay as they were.
#[derive(Debug, PartialEq, Eq, Serialize)]
pub struct Declined {
    pub description: &'static str,
    pub reason: &'static str,
    pub nodes: Vec<String>,
}

#[derive(Default)]
pub(super) struct Log {
    rewrites: Vec<Rewrite>,
    declined: BTreeMap<(&'static str, &'static str), Vec<NodeId>>,
}

impl Log {
    /// A pass with no description is not reported.
    pub fn add(
        &mut self,
        graph: &Graph,
        description: &'static str,
        id: NodeId,
        outcome: Result<(), &'static str>,
    ) {
        let Some(node) = graph.node(id).filter(|_| !description.is_empty()) else { return };
        match (outcome, self.rewrites.last_mut()) {
            (Err(reason), _) => self.declined.entry((description, reason)).or_default().push(id),
            (_, Some(last)) if last.description == description => {
                last.nodes.push(graph.label(node).to_owned())
            }
            _ => self.rewrites.push(Rewrite { description, nodes: vec![graph.label(node).to_owned()] }),
        }
    }

    /// Leaves out the nodes that one pass declined and another took.
    pub fn finish(self, graph: &Graph) -> Report {
        let declined = self.declined.into_iter().filter_map(|((description, reason), ids)| {
            let nodes: Vec<_> =
                ids.iter().filter_map(|&id| Some(graph.label(graph.node(id)?).to_owned())).collect();
            (!nodes.is_empty()).then_some(Declined { description, reason, nodes })
        });
        Report { rewrites: self.rewrites, declined: declined.collect(), keeps_layout: false }
    }
}
