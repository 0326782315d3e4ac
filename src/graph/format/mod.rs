//! ONNX files. Nothing outside this module touches their protobuf messages.

mod external;
mod file;
pub(super) mod limits;
pub mod nodes;
mod read;
mod signature;
mod validate;
pub mod values;
mod wire;
mod write;

pub use external::ExternalFile;
pub use file::{OnnxFile, parse};
pub use schema::onnx;
pub use signature::{Extent, Signature, Value};
pub use validate::validate;
pub use values::Constant;

use super::Id;

mod schema {
    #![allow(clippy::undocumented_unsafe_blocks)]
    include!(concat!(env!("OUT_DIR"), "/schema/mod.rs"));
}

/// What a node or an attribute holds that we do not read. It is written back as it was.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Verbatim(Option<Box<onnx::Attribute>>, protobuf::SpecialFields);

/// The same for a model.
#[derive(Clone)]
pub(super) struct Frame(onnx::Model);

/// The same for a body, and the values that its declarations and its sparse tensors are of.
#[derive(Clone, Default)]
pub(super) struct BodyFrame {
    rest: onnx::Graph,
    described: Vec<Id>,
    sparse: Vec<Id>,
}
