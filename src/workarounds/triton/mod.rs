//! Faults in Triton's core.

pub mod configs;
mod early_unload;
mod unload_after_load;
mod warm_up;

pub use early_unload::ModelKeeper;
pub use unload_after_load::wait_for_instance_thread;
pub use warm_up::WarmUpRequests;

/// Whether a Triton of this major and minor version needs the shield of `rustops serve`.
pub fn has_fragile_front_ends(version: [u32; 2]) -> bool {
    // Release 26.01 bounded decompression. The other faults were mended before it.
    version < [2, 65]
}
