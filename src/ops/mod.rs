//! The ops: a module for each family, and the types that declare them.

mod attributes;
mod call;
mod constants;
mod cuda_call;
mod declaration;
mod limits;
mod names;
mod self_check;
mod shape;
pub mod standalone;
mod window;

pub use attributes::{Attribute, Attributes, NO_TF32};
pub use call::{Call, Outputs, Tensor};
pub(crate) use constants::PreparedOp;
pub use constants::{Constants, Device};
pub use declaration::{Declaration, FLOATS, Op, OutputSizes, Port, PortType};
pub use limits::MAX_ELEMENTS;
pub use self_check::self_check;
pub use shape::{Dim, Shapes};
pub use standalone::Uploaded;

cfg_if::cfg_if! {
    if #[cfg(feature = "server")] {
        mod attention;
        mod bev_pool;
        pub mod channels_last;
        mod deform_attention;
        mod deform_conv;
        mod grid_sample;
        mod indexing;
        mod inverse;
        mod lstm;
        mod nms;
        mod normalize;
        pub mod parameters;
        mod pooling;
        mod resample;
        mod resizing;
        mod roi_align;
        mod scan;
        mod slices;
        mod tails;
        mod weight;
        mod scatter;

        mod registry;
        pub use registry::{find, private_registry, registry};
    }
}
