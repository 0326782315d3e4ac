//! ONNX Runtime (ORT): finding it, building sessions, running them, and showing it our ops.

mod adapter;
mod api;
pub mod export;

cfg_if::cfg_if! {
    if #[cfg(feature = "server")] {
        mod arena;
        mod budget;
        mod environment;
        mod missing_ops;
        mod options;
        pub mod parallel;
        mod prepared;
        mod providers;
        mod runner;
        mod session;
        pub mod shared_object;
        mod tensorrt_graph;
        mod transfer;
        mod value;
        mod weights;

        pub use arena::SHRINKAGE;
        pub use budget::Budget;
        pub use environment::{Pools, Runtime};
        pub use missing_ops::OpUse;
        pub use options::{Gpu, Optimization, ProviderOptions, SessionOptions};
        pub use runner::{Destination, Runner, Stopper};
        pub use session::Session;
        pub use tensorrt_graph::{STANDARD_DEFORM_CONV, extend_profiles};
        pub use transfer::{Copier, Pinning, Staging, is_usable};
        pub use value::Value;
    }
}
