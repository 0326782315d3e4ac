//! One inference says what is certain of each value: its type, its symbolic shape, its elements, and what a batch
//! has to do with it. `table` has all that is known of each op.

mod addresses;
mod contents;
mod control_flow;
mod fact;
mod infer;
mod layers;
mod moves;
mod reshape;
mod site;
mod size;
mod table;

pub use fact::{Axis, Fact, Layout, Origin};
pub use infer::{Inference, Premise};
pub(super) use infer::{extend, refresh};
pub use size::Size;
pub use table::{Kind, kind_of};
