//! A node as a rule sees it. An input that the rule does not ask for must be the same for every batch.

use std::cell::{Cell, RefCell};

use super::fact::{Axis, Fact, Origin, position};
use super::size::{Dependence, Size, Unknown};
use crate::graph::{Graph, Node, NodeId};
use crate::tensor::DType;

/// The shapes of a node's first outputs.
pub type Shapes = Option<Vec<Vec<Axis>>>;

#[derive(Clone, Copy, PartialEq, Eq)]
enum Role {
    Parameter,
    /// The rule accounts for each of its axes.
    Data,
    /// The rule makes the outputs' sizes from its elements.
    Sizes,
    /// The rule also accounts for the rows' numbers in it.
    Trusted,
    Ignored,
}

pub struct Site<'a> {
    pub node: &'a Node,
    pub graph: &'a Graph,
    /// Tells this node's unknowns from others'.
    pub id: NodeId,
    /// `None` for one that is left out.
    pub inputs: Vec<Option<&'a Fact>>,
    roles: RefCell<Vec<Role>>,
    mixes: Cell<bool>,
    /// A size for each row that the rule took to be a whole number.
    pub assumed_whole: Cell<Option<Size>>,
}

impl<'a> Site<'a> {
    pub fn new(graph: &'a Graph, id: NodeId, node: &'a Node, inputs: Vec<Option<&'a Fact>>) -> Self {
        let roles = RefCell::new(vec![Role::Parameter; inputs.len()]);
        Self { node, graph, id, inputs, roles, mixes: Cell::new(false), assumed_whole: Cell::new(None) }
    }

    pub fn fact(&self, at: usize) -> Option<&'a Fact> {
        *self.inputs.get(at)?
    }

    pub fn dtype(&self, at: usize) -> Option<DType> {
        self.fact(at)?.dtype
    }

    /// The type that an attribute names.
    pub fn named_type(&self, attribute: &str) -> Option<DType> {
        DType::from_onnx(self.int(attribute, 0).try_into().ok()?)
    }

    pub fn has(&self, at: usize) -> bool {
        self.fact(at).is_some()
    }

    fn take(&self, at: usize, role: Role) -> Option<&'a Fact> {
        *self.roles.borrow_mut().get_mut(at)? = role;
        self.fact(at)
    }

    /// The shape of an input that may hold rows.
    pub fn data(&self, at: usize) -> Option<&'a [Axis]> {
        self.take(at, Role::Data)?.shape.as_deref()
    }

    /// The shape of an input that must not hold rows.
    pub fn parameter(&self, at: usize) -> Option<&'a [Axis]> {
        self.fact(at)?.shape.as_deref()
    }

    /// The elements of an input that describes a shape.
    pub fn sizes(&self, at: usize) -> Option<&'a [Size]> {
        self.take(at, Role::Sizes)?.content.as_deref()
    }

    pub fn trust(&self, at: usize) {
        self.take(at, Role::Trusted);
    }

    pub fn ignore(&self, at: usize) {
        self.take(at, Role::Ignored);
    }

    /// A list that is an attribute in early opsets, and the input `at` in later ones. Empty if it is neither.
    pub fn list(&self, name: &str, at: usize) -> Option<Vec<Size>> {
        match self.has(at) {
            true => self.sizes(at).map(<[Size]>::to_vec),
            false => Some(self.ints(name).into_iter().map(Size::fixed).collect()),
        }
    }

    /// Such a list of axes.
    pub fn axes(&self, at: usize, rank: usize) -> Option<Vec<usize>> {
        self.list("axes", at)?.iter().map(|axis| position(axis.number()?, rank)).collect()
    }

    pub fn axis(&self, default: i64, rank: usize) -> Option<usize> {
        position(self.int("axis", default), rank)
    }

    pub fn ints(&self, name: &str) -> Vec<i64> {
        self.node.ints(name)
    }

    pub fn int(&self, name: &str, default: i64) -> i64 {
        self.ints(name).first().copied().unwrap_or(default)
    }

    pub fn text(&self, name: &str) -> String {
        self.node.text(name, "").unwrap_or_default()
    }

    pub fn mixes_if(&self, condition: bool) {
        self.mixes.set(self.mixes.get() || condition);
    }

    /// Notes that the node works across these axes, or treats their places differently.
    pub fn across<'b>(&self, axes: impl IntoIterator<Item = &'b Axis>) {
        self.mixes_if(axes.into_iter().any(|axis| axis.size.dependence() > Dependence::Nothing));
    }

    /// Two axes that the node requires to be of one size, and goes through in step.
    pub fn in_step(&self, left: &Axis, right: &Axis) -> Axis {
        if !(left.holds_batch() && right.holds_batch() && left.laps == right.laps) {
            self.across([left, right]);
        }
        let is_exact = |axis: &Axis| axis.size.per_row().unwrap_or(axis.size.clone()).number().is_some();
        if is_exact(right) && !is_exact(left) { right } else { left }.clone()
    }

    /// The same, except that either may have size 1.
    pub fn stretched(&self, left: &Axis, right: &Axis) -> Axis {
        match (&left.size, &right.size) {
            (one, _) if one.is_one() => right.clone(),
            (_, one) if one.is_one() => left.clone(),
            (first, second) => {
                let axis = self.in_step(left, right);
                if first == second || (left.holds_batch() && right.holds_batch()) {
                    return axis;
                }
                let open = || Size::derived("broadcast", [first.min(second), first.max(second)]);
                first.number().or(second.number()).map_or_else(open, Size::fixed).into()
            }
        }
    }

    pub fn broadcast(&self, left: &[Axis], right: &[Axis]) -> Vec<Axis> {
        let (long, short) = if left.len() < right.len() { (right, left) } else { (left, right) };
        let (own, common) = long.split_at(long.len() - short.len());
        let common = common.iter().zip(short).map(|(left, right)| self.stretched(left, right));
        own.iter().cloned().chain(common).collect()
    }

    /// A size that follows from the shapes of a row, in a way that is not worked out.
    pub fn some_size(&self, tag: usize) -> Axis {
        Size::derived((self.id, tag), []).into()
    }

    /// The number of things that the node finds in its inputs.
    pub fn count(&self) -> Axis {
        let is_shared = self.inputs.iter().flatten().all(|fact| fact.origin == Origin::Shared);
        if is_shared { self.some_size(0) } else { Size::from(Unknown::Count(self.id)).into() }
    }

    /// Once a rule has run: the origin of an output to which it gave `shape`. `None` if this node is to blame.
    pub fn origin(&self, shape: Option<&[Axis]>) -> Option<Origin> {
        let roles = self.roles.borrow();
        let inputs = self.inputs.iter().zip(roles.iter()).filter(|(_, role)| **role != Role::Ignored);
        let inputs = inputs.filter_map(|(fact, role)| Some((&(*fact)?.origin, *role)));
        if let Some((mixed, _)) = inputs.clone().find(|(origin, _)| matches!(origin, Origin::Mixed(_))) {
            return Some(mixed.clone());
        }
        if inputs.clone().all(|(origin, _)| *origin == Origin::Shared) {
            return Some(Origin::Shared);
        }
        let is_understood = inputs.into_iter().all(|input| {
            matches!(
                input,
                (Origin::Shared, _)
                    | (_, Role::Trusted)
                    | (Origin::Rows, Role::Data)
                    | (Origin::BatchSize, Role::Sizes)
            )
        });
        let mut varying = shape?.iter().filter(|axis| axis.size.dependence() > Dependence::Nothing);
        let has_batch = varying.next().is_some_and(Axis::holds_batch) && varying.next().is_none();
        (is_understood && has_batch && !self.mixes.get()).then_some(Origin::Rows)
    }
}
