//! What ORT's TensorRT provider needs of a graph.
//!
//! It cuts the graph at each node that TensorRT lacks, ours among them, and builds an engine for each part.
//! Every value that crosses a cut is then an engine's input.

mod deform_conv;
mod names;
mod profile_text;
mod profiles;

pub(super) use deform_conv::use_standard_deform_conv;
pub(super) use names::{name_dimensions, name_nodes};
pub use profile_text::{PROFILE_KEYS, Profiles};
pub use profiles::{Carried, carry_across_cuts};
