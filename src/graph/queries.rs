//! What passes ask of a graph: values' facts, and steps backwards through a pattern.

use half::f16;
use half::slice::HalfFloatSliceExt;

use super::facts::Size;
use super::model::Source;
use super::{Attribute, Constant, Extent, Graph, Id, Node};
use crate::tensor::{DType, HostTensor};

/// A pass may look at a node once for each of its readers, so that must be quick.
const MOST_PORTS: usize = 64;
const MOST_ATTRIBUTE_BYTES: usize = 1024;
/// For the same reason, no chain of nodes is followed further than this.
pub const LONGEST_CHAIN: usize = 16;

impl Node {
    /// Whether it is small enough to be part of a pattern.
    pub fn is_matchable(&self) -> bool {
        let bytes = |(name, attribute): &(String, Attribute)| match attribute {
            Attribute::Ints(values) => name.len() + 2 * values.len(),
            Attribute::Floats(values) => name.len() + 4 * values.len(),
            Attribute::Text(text) => name.len() + text.len(),
            Attribute::Tensor(tensor) if !self.is("Constant") => tensor.len().saturating_mul(4),
            _ => name.len() + 8,
        };
        let mut attributes = self.attributes.iter().map(bytes);
        self.inputs.len() + self.outputs.len() <= MOST_PORTS
            && attributes.try_fold(MOST_ATTRIBUTE_BYTES, usize::checked_sub).is_some()
    }
}

impl Graph {
    pub fn is_read(&self, value: Id) -> bool {
        value != Id::ABSENT && self.value(value).readers > 0
    }

    /// `None` also for one that is too large to match.
    pub fn producer(&self, value: Id) -> Option<&Node> {
        let Source::Node(id) = self.value(value).source else { return None };
        self.node(id).filter(|node| node.is_matchable())
    }

    /// The producer of a value that has one reader, which may then take it in.
    pub fn sole_source(&self, value: Id) -> Option<&Node> {
        self.producer(value).filter(|node| node.outputs.len() == 1 && self.value(value).readers == 1)
    }

    /// The standard node of type `op` that gives a value. It has at least one input.
    pub fn made_by(&self, value: Id, op: &str) -> Option<&Node> {
        self.producer(value).filter(|node| node.is(op) && !node.inputs.is_empty())
    }

    /// That node's first input.
    pub fn before(&self, value: Id, op: &str) -> Option<Id> {
        Some(self.made_by(value, op)?.inputs[0])
    }

    /// That node's inputs, if it has so many.
    pub fn operands<const COUNT: usize>(&self, value: Id, op: &str) -> Option<[Id; COUNT]> {
        self.made_by(value, op)?.inputs[..].try_into().ok()
    }

    pub fn before_transpose(&self, value: Id, order: &[i64]) -> Option<Id> {
        self.made_by(value, "Transpose").filter(|node| node.ints("perm") == order)?.input(0)
    }

    /// Goes back through first inputs, for as long as the producer is among the standard `ops`.
    pub fn behind(&self, value: Id, ops: &str) -> Id {
        let step = |&value: &Id| self.producer(value).filter(|node| node.is_among(ops))?.input(0);
        std::iter::successors(Some(value), step).take(LONGEST_CHAIN).last().unwrap_or(value)
    }

    /// PyTorch gives equal initializers once, and the others through an Identity.
    pub fn original(&self, value: Id) -> Id {
        self.behind(value, "Identity")
    }

    /// A tensor that is the same in every run, and lies in the file.
    pub fn constant(&self, value: Id) -> Option<&Constant> {
        self[value].constant.as_ref()
    }

    /// An f32 or f16 constant of at most `most` elements, as f32.
    pub fn floats(&self, value: Id, most: usize) -> Option<HostTensor> {
        let tensor = self.constant(value).filter(|tensor| tensor.len() <= most)?.to_host()?;
        match tensor.dtype() {
            DType::F16 => Some(HostTensor::new(tensor.shape(), &tensor.values::<f16>().to_f32_vec())),
            dtype => (dtype == DType::F32).then_some(tensor),
        }
    }

    /// The elements of a small scalar or vector.
    pub fn elements(&self, value: Id) -> Option<&[Size]> {
        self[value].content.as_deref().filter(|_| self[value].rank() <= Some(1))
    }

    /// Those elements, if they are whole numbers that are the same in every run.
    pub fn ints(&self, value: Id) -> Option<Vec<i64>> {
        self.elements(value)?.iter().map(Size::number).collect()
    }

    /// The only one of them.
    pub fn int(&self, value: Id) -> Option<i64> {
        if let [only] = self.elements(value)? { only.number() } else { None }
    }

    /// The same, for one that may have a fraction.
    pub fn real(&self, value: Id) -> Option<f64> {
        if let [only] = self.elements(value)? { only.real() } else { None }
    }

    pub fn is_scalar(&self, value: Id) -> bool {
        self[value].rank() == Some(0)
    }

    /// A list that is an attribute in early opsets, and the input `at` in later ones. Empty if it is neither.
    pub fn listed(&self, node: &Node, name: &str, at: usize) -> Option<Vec<i64>> {
        node.input(at).map_or_else(|| Some(node.ints(name)), |input| self.ints(input))
    }

    /// A value's certain shape, with the names that the file gives the inputs' axes.
    pub fn extents(&self, value: Id) -> Option<Vec<Extent>> {
        let extent = |size: &Size| match (size.number().map(usize::try_from), size.input_axis()) {
            (Some(Ok(size)), _) => Some(Extent::Fixed(size)),
            (_, axis) => self.declared(axis?.0).dims.as_ref()?.get(axis?.1).cloned(),
        };
        Some(
            self[value]
                .shape
                .as_ref()?
                .iter()
                .map(|axis| extent(&axis.size).unwrap_or(Extent::Unknown))
                .collect(),
        )
    }

    /// The certain rank, or else the declared one.
    pub fn likely_rank(&self, value: Id) -> Option<usize> {
        self[value].rank().or(self.declared(value).dims.as_ref().map(Vec::len))
    }
}
