//! A model's way to ORT: `format` reads it into one typed [`Graph`], `facts` says what is certain of each value,
//! and [`prepare`] runs the passes, each of which rewrites a node through a [`Patch`].

mod batching;
pub mod facts;
mod format;
mod model;
mod node;
mod passes;
mod patch;
mod prepare;
mod queries;
mod standard;
mod static_shapes;
pub mod tensorrt;

pub use batching::Rows;
pub use format::{
    Constant, Extent, ExternalFile, OnnxFile, Signature, Value, nodes, onnx, parse, validate, values,
};
pub use model::{BodyId, Declared, Graph, Id, NodeId};
pub use node::{Attribute, DOMAIN, Node};
pub use passes::{Declined, Report, Rewrite, Stage};
pub use patch::Patch;
pub use prepare::{Prepared, Settings, Target, open, prepare};
pub use standard::to_standard;
pub use static_shapes::{has_static_output_shapes, replay_obstacle};
