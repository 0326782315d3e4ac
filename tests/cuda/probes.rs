//! Launches the kernels of probes.cu.

use std::sync::Once;

use rustops::cuda::{Gpu, Stream};

use crate::common::simulator::{root, simulator};

/// A stream on a simulated GPU that has the probes.
pub fn stream_on(device: usize) -> Stream {
    static ADDED: Once = Once::new();
    ADDED.call_once(|| simulator().add_kernels(root().join("tests/cuda/probes.cu")));
    Stream::new(device).unwrap()
}

pub fn gpu(stream: &Stream) -> Gpu<'_> {
    // SAFETY: the result borrows the stream.
    unsafe { Gpu::new(stream.raw(), "node 'probe'") }.unwrap()
}

#[track_caller]
pub fn assert_fails<T>(result: rustops::Result<T>, part: &str) {
    let Err(error) = result else { panic!("expected an error with '{part}'") };
    assert!(error.message.contains(part), "{error}");
}
