//! What a pass is, and what it may know.

use std::cell::OnceCell;

use super::Editor;
use super::shapes::Shapes;
use crate::graph::types::Scope;

/// What will run the standard ops of a graph.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Target {
    Cpu,
    Cuda,
    TensorRt,
}

/// Passes keep the type and shape of every value, so this stays true while they run.
pub struct Context<'a> {
    pub target: Target,
    pub types: Scope<'a, 'a>,
    pub shapes: OnceCell<Shapes>,
}

pub struct Pass {
    pub description: &'static str,
    pub targets: &'static [Target],
    /// Changes the node at an index, or returns `None` having changed nothing.
    pub apply: fn(&mut Editor, usize, &Context) -> Option<()>,
}
