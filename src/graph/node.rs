//! One node of a [`Graph`](super::Graph), and its attributes.

use super::format::{Constant, Verbatim};
use super::{BodyId, Id};
use crate::Result;
use crate::ops::{self, Attributes, Declaration};

/// Where our nodes move to.
pub const DOMAIN: &str = "rustops";
/// The domain of ONNX's classical models, for which neither CUDA nor TensorRT has kernels.
pub const CLASSICAL: &str = "ai.onnx.ml";

#[derive(Clone, Debug, PartialEq)]
pub enum Attribute {
    Int(i64),
    Ints(Vec<i64>),
    Float(f32),
    Floats(Vec<f32>),
    Text(String),
    Tensor(Constant),
    /// Any other kind, with the branches or the loop body that it holds.
    Other(Verbatim, Vec<BodyId>),
}

macro_rules! attribute_from {
    ($($(const $len:ident,)? $source:ty => $kind:ident;)*) => {$(
        impl<$(const $len: usize)?> From<$source> for Attribute {
            fn from(value: $source) -> Self {
                Self::$kind(value.into())
            }
        }
    )*};
}

attribute_from! {
    i64 => Int;
    bool => Int;
    &[i64] => Ints;
    Vec<i64> => Ints;
    const LEN, [i64; LEN] => Ints;
    f32 => Float;
    Vec<f32> => Floats;
    &str => Text;
}

impl Attribute {
    /// As ops read it.
    pub fn for_ops(&self) -> Option<ops::Attribute> {
        Some(match self {
            Self::Int(value) => ops::Attribute::Ints(vec![*value]),
            Self::Ints(values) => ops::Attribute::Ints(values.clone()),
            Self::Float(value) => ops::Attribute::Floats(vec![*value]),
            Self::Floats(values) => ops::Attribute::Floats(values.clone()),
            Self::Text(text) => ops::Attribute::Text(text.clone()),
            Self::Tensor(tensor) => tensor.to_host()?.into(),
            Self::Other(..) => return None,
        })
    }
}

#[derive(Clone, Debug, Default)]
pub struct Node {
    pub name: String,
    /// Empty for a standard op.
    pub domain: String,
    pub op: String,
    pub inputs: Vec<Id>,
    pub outputs: Vec<Id>,
    pub attributes: Vec<(String, Attribute)>,
    pub rest: Verbatim,
}

impl Node {
    /// It gets its outputs from the [`Patch`](super::Patch) that it goes into.
    pub fn new(domain: &str, op: &str, inputs: &[Id]) -> Self {
        Self { domain: domain.to_owned(), op: op.to_owned(), inputs: inputs.to_vec(), ..Self::default() }
    }

    pub fn standard(op: &str, inputs: &[Id]) -> Self {
        Self::new("", op, inputs)
    }

    pub fn ours(op: &str, inputs: &[Id]) -> Self {
        Self::new(DOMAIN, op, inputs)
    }

    pub fn with(mut self, name: &str, value: impl Into<Attribute>) -> Self {
        self = self.without(name);
        self.attributes.push((name.to_owned(), value.into()));
        self
    }

    pub fn without(mut self, name: &str) -> Self {
        self.attributes.retain(|(own, _)| own != name);
        self
    }

    /// With those attributes of `source` that have one of the `names`.
    pub fn with_those_of(mut self, source: &Node, names: &[&str]) -> Self {
        self.attributes
            .extend(source.attributes.iter().filter(|(name, _)| names.contains(&&**name)).cloned());
        self
    }

    pub fn is_standard(&self) -> bool {
        self.domain.is_empty()
    }

    /// Whether this is the standard op of that name.
    pub fn is(&self, op: &str) -> bool {
        self.is_standard() && self.op == op
    }

    /// Whether this is one of the standard ops that `ops` lists, with spaces between them.
    pub fn is_among(&self, ops: &str) -> bool {
        self.is_standard() && ops.split_whitespace().any(|op| op == self.op)
    }

    /// Whether this is our op of that name, once it has been claimed.
    pub fn is_ours(&self, op: &str) -> bool {
        self.domain == DOMAIN && self.op == op
    }

    /// The op of ours that the node means, whether or not it has been claimed.
    pub fn declaration(&self) -> Option<&'static Declaration> {
        match self.domain == DOMAIN {
            true => ops::registry().chain(ops::private_registry()).find(|op| op.name == self.op),
            false => None,
        }
        .or_else(|| ops::find(&self.domain, &self.op))
    }

    /// The node, if it is ours and its attributes are within our limits.
    pub fn accepted(self) -> Option<Self> {
        self.parse(self.declaration()?.build).is_ok().then_some(self)
    }

    /// `None` for one that is left out.
    pub fn input(&self, at: usize) -> Option<Id> {
        self.inputs.get(at).copied().filter(|&input| input != Id::ABSENT)
    }

    /// The outputs that are not left out.
    pub fn writes(&self) -> impl Iterator<Item = Id> {
        self.outputs.iter().copied().filter(|&output| output != Id::ABSENT)
    }

    /// Its branches, or its loop body.
    pub fn bodies(&self) -> impl Iterator<Item = BodyId> {
        self.attributes.iter().flat_map(|(_, attribute)| match attribute {
            Attribute::Other(_, bodies) => bodies.iter().copied(),
            _ => [].iter().copied(),
        })
    }

    pub fn attribute(&self, name: &str) -> Option<&Attribute> {
        self.attributes.iter().find_map(|(own, attribute)| (own == name).then_some(attribute))
    }

    pub fn has(&self, attribute: &str) -> bool {
        self.attribute(attribute).is_some()
    }

    /// Reads attributes as ops do.
    pub fn parse<T>(&self, read: impl FnOnce(&Attributes) -> Result<T>) -> Result<T> {
        read(&Attributes(&|name| self.attribute(name)?.for_ops()))
    }

    /// Here and below, `None` means an attribute of the wrong kind.
    pub fn int(&self, name: &str, default: i64) -> Option<i64> {
        self.parse(|attributes| attributes.int(name, Some(default))).ok()
    }

    pub fn float(&self, name: &str, default: f32) -> Option<f32> {
        self.parse(|attributes| attributes.float(name, Some(default))).ok()
    }

    pub fn text(&self, name: &str, default: &str) -> Option<String> {
        self.parse(|attributes| attributes.text(name, Some(default))).ok()
    }

    /// Empty if there is no such list.
    pub fn ints(&self, name: &str) -> Vec<i64> {
        self.parse(|attributes| attributes.ints(name)).ok().flatten().unwrap_or_default()
    }

    /// A list that must be as long as its default.
    pub fn array<const LEN: usize>(&self, name: &str, default: [i64; LEN]) -> Option<[i64; LEN]> {
        if self.has(name) { self.ints(name).try_into().ok() } else { Some(default) }
    }
}
