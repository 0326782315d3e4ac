//! ONNX files: reading them, describing them, and rewriting them for ORT.

mod claim;
mod external;
mod file;
mod fragment;
mod functions;
mod guards;
mod limits;
pub mod nodes;
pub mod order;
mod passes;
mod row_stride;
mod rows;
mod signature;
mod size;
mod stand_ins;
mod standard;
mod static_shapes;
pub mod tensorrt;
mod types;
mod validate;
pub mod values;
mod wire;

pub use claim::{DOMAIN, claim, declaration_of};
pub use external::ExternalFile;
pub use file::{OnnxFile, parse};
pub use guards::add_guards;
pub use passes::{Optimized, Rewrite, Target, optimize, refuse_private_ops, repair};
pub use rows::Rows;
pub use schema::onnx;
pub use signature::{Extent, Signature, Value};
pub use stand_ins::{Lacks, inline_where_needed, replace_lacking};
pub use standard::to_standard;
pub use static_shapes::{has_static_output_shapes, replay_obstacle};
pub use validate::validate;

mod schema {
    #![allow(clippy::undocumented_unsafe_blocks)]
    include!(concat!(env!("OUT_DIR"), "/schema/mod.rs"));
}
