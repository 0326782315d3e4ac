//! The one way to change nodes: a patch writes those that take the place of one.

use std::cell::{Cell, RefCell};
use std::collections::HashMap;
use std::ops::Deref;

use super::facts::{self, Fact, Layout};
use super::model::{Source, Value};
use super::{BodyId, DOMAIN, Declared, Graph, Id, Node, NodeId};
use crate::tensor::{DType, Element, HostTensor};

/// Names something that is made from a value, so that all who need it share one.
pub type Recipe = (Id, &'static str, usize);

#[derive(Default)]
struct Edit {
    nodes: Vec<Node>,
    values: Vec<Value>,
    channels_last: Vec<Id>,
    declared: Vec<(Id, Declared)>,
    shared: Vec<(Recipe, Id)>,
}

/// The graph is not touched until the patch is finished, so a pass may give up at any point.
///
/// The new nodes must give the old one's outputs, with their types and shapes.
pub struct Patch<'a> {
    graph: &'a Graph,
    /// The one to replace.
    pub node: &'a Node,
    body: BodyId,
    shared: Option<&'a HashMap<Recipe, Id>>,
    edit: RefCell<Edit>,
    obstacle: Cell<Option<&'static str>>,
}

impl Deref for Patch<'_> {
    type Target = Graph;

    fn deref(&self) -> &Graph {
        self.graph
    }
}

impl<'a> Patch<'a> {
    /// One that is never applied, to learn what a pass would do.
    pub fn trial(graph: &'a Graph, node: &'a Node) -> Self {
        let (body, shared, edit, obstacle) = Default::default();
        Self { graph, node, body, shared, edit, obstacle }
    }

    /// Gives up unless the condition holds. `obstacle` tells the user why.
    pub fn require(&self, condition: bool, obstacle: &'static str) -> Option<()> {
        self.expect(condition.then_some(()), obstacle)
    }

    /// The same for something that must be there.
    pub fn expect<T>(&self, wanted: Option<T>, obstacle: &'static str) -> Option<T> {
        self.obstacle.set(wanted.is_none().then(|| self.obstacle.get().unwrap_or(obstacle)));
        wanted
    }

    pub fn obstacle(&self) -> Option<&'static str> {
        self.obstacle.get()
    }

    /// Asks leave to write this many f32 weights. Each reader of a shared weight could otherwise get its own copy.
    pub fn spend(&self, floats: usize) -> Option<()> {
        let left = self.weight_allowance.get().checked_sub((floats as u64).saturating_mul(4));
        self.expect(left, "the passes have written as many new weights as they may")
            .map(|left| self.weight_allowance.set(left))
    }

    fn new_value(&self, kind: &str, source: Source) -> Id {
        let values = &mut self.edit.borrow_mut().values;
        let id = Id(self.graph.values.len() + values.len());
        let name = format!("{}{kind}_{}", self.name_prefix, id.0);
        values.push(Value { name, body: self.body, source, ..Value::default() });
        id
    }

    /// A value for a node that will be [`push`](Self::push)ed.
    pub fn output_for(&self, op: &str) -> Id {
        self.new_value(op, Source::Nothing)
    }

    /// Adds a node that has its outputs.
    pub fn push(&self, node: Node) {
        self.edit.borrow_mut().nodes.push(node);
    }

    /// Adds a node, and returns the one output that it gives it.
    pub fn add(&self, node: Node) -> Id {
        let output = self.output_for(&node.op);
        self.push(Node { outputs: vec![output], ..node });
        output
    }

    /// Adds the node that takes over the old one's outputs, and its name unless it has one.
    pub fn finish(&self, mut node: Node) -> Option<()> {
        if node.name.is_empty() {
            node.name.clone_from(&self.node.name);
        }
        self.push(Node { outputs: self.node.outputs.clone(), ..node });
        Some(())
    }

    /// Adds a standard op that has no attributes.
    pub fn op(&self, op: &str, inputs: &[Id]) -> Id {
        self.add(Node::standard(op, inputs))
    }

    pub fn cast(&self, value: Id, dtype: DType) -> Id {
        self.add(Node::standard("Cast", &[value]).with("to", dtype as i64))
    }

    /// A scalar.
    pub fn size_along(&self, value: Id, axis: i64) -> Id {
        self.op("Gather", &[self.op("Shape", &[value]), self.scalar(axis)])
    }

    pub fn tensor(&self, tensor: &HostTensor) -> Id {
        self.new_value("constant", Source::Constant(tensor.into()))
    }

    pub fn scalar<T: Element>(&self, value: T) -> Id {
        self.tensor(&HostTensor::new(&[], &[value]))
    }

    pub fn list(&self, values: &[i64]) -> Id {
        self.tensor(&HostTensor::new(&[values.len()], values))
    }

    /// What an earlier patch of this sweep made by the same recipe, or else what `make` adds.
    pub fn shared(&self, (value, how, size): Recipe, make: impl FnOnce() -> Option<Id>) -> Option<Id> {
        let recipe = (self.original(value), how, size);
        let earlier = self.shared.and_then(|shared| shared.get(&recipe).copied());
        let earlier = earlier.filter(|&made| !matches!(self.value(made).source, Source::Nothing));
        let own = self.edit.borrow().shared.iter().find_map(|&(own, made)| (own == recipe).then_some(made));
        earlier.or(own).or_else(|| make().inspect(|&made| self.edit.borrow_mut().shared.push((recipe, made))))
    }

    /// Notes that a new value is a map with its channels last.
    pub fn lay_out_channels_last(&self, value: Id) {
        self.edit.borrow_mut().channels_last.push(value);
    }

    pub fn redeclare(&self, value: Id, declared: Declared) {
        self.edit.borrow_mut().declared.push((value, declared));
    }
}

impl Graph {
    /// Offers each node of the `bodies`, in running order, to `rewrite`, and applies the patches that it finishes.
    /// `report` gets the node that stands there afterwards, and whether it is new or else why not.
    pub(super) fn sweep(
        &mut self,
        bodies: &[BodyId],
        mut rewrite: impl FnMut(&Patch) -> Option<()>,
        mut report: impl FnMut(&Self, NodeId, Result<(), &'static str>),
    ) {
        let mut shared = HashMap::new();
        for &body in bodies {
            let mut order = Vec::new();
            for id in self.bodies[body.0].nodes.clone() {
                let Some(node) = self.node(id) else { continue };
                let patch = Patch { body, shared: Some(&shared), ..Patch::trial(self, node) };
                if rewrite(&patch).is_none() {
                    patch.obstacle().into_iter().for_each(|obstacle| report(self, id, Err(obstacle)));
                    order.push(id);
                    continue;
                }
                let mut edit = patch.edit.into_inner();
                shared.extend(edit.shared.drain(..));
                let added = self.replace(id, edit);
                let is_named = |id: &&NodeId| self.node(**id).is_some_and(|node| !node.name.is_empty());
                added
                    .iter()
                    .rfind(is_named)
                    .or(added.last())
                    .into_iter()
                    .for_each(|&id| report(self, id, Ok(())));
                order.extend(added);
            }
            self.bodies[body.0].nodes = order;
        }
    }

    /// The same in every body, with no report.
    pub(super) fn sweep_all(&mut self, rewrite: impl FnMut(&Patch) -> Option<()>) {
        self.sweep(&self.bodies_from(BodyId::MAIN), rewrite, |_, _, _| {});
    }

    fn replace(&mut self, old: NodeId, edit: Edit) -> Vec<NodeId> {
        let (first_new, released) = (Id(self.values.len()), self.unlink(old));
        self.values.extend(edit.values);
        let added: Vec<_> = edit.nodes.into_iter().map(|node| self.link(node)).collect();
        edit.declared.into_iter().for_each(|(value, declared)| self.declare(value, declared));
        facts::extend(self, first_new, &added);
        edit.channels_last.iter().for_each(|value| self.facts[value.0].layout = Layout::ChannelsLast);
        self.release(released);
        self.is_changed = true;
        added
    }

    /// Returns the node's inputs, which still count it as a reader.
    fn unlink(&mut self, id: NodeId) -> Vec<Id> {
        let node = self.nodes[id.0].take().unwrap_or_default();
        node.writes().for_each(|output| self.values[output.0].source = Source::Nothing);
        node.inputs
    }

    /// Takes a reader from each value, and removes what that leaves unread, so that old weights do not pile up.
    /// A user's op stays, since it may do more than give its outputs.
    fn release(&mut self, mut values: Vec<Id>) {
        while let Some(id) = values.pop() {
            self.values[id.0].readers -= 1;
            let is_orphan = |node: &Node| {
                (node.is_standard() || node.domain == DOMAIN) && !node.writes().any(|own| self.is_read(own))
            };
            match self.values[id.0].source {
                _ if self.is_read(id) => continue,
                Source::Node(producer) if self.node(producer).is_some_and(is_orphan) => {
                    values.extend(self.unlink(producer))
                }
                Source::Constant(_) => self.values[id.0].source = Source::Nothing,
                _ => continue,
            }
            self.facts[id.0] = Fact::default();
        }
    }
}
