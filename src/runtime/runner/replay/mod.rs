//! Runs on repeated shapes, as CUDA graphs.
//!
//! We capture ORT's run ourselves. Its `enable_cuda_graph` refuses any model that copies a computed size to
//! the GPU, never frees a graph, and in older releases leaves graphs reading pinned memory that other shapes
//! reuse.

mod host_copy;
mod shapes;

use std::ffi::CStr;

use tracing::{debug, warn};

pub use self::host_copy::replace_host_copies;
pub use self::shapes::Replays;
use self::shapes::{AfterFailure, Key, Replay};
use super::binding::run_options;
use super::{Destination, Runner};
use crate::Result;
use crate::cuda::Graph;
use crate::graph::Signature;
use crate::memory::Place;
use crate::runtime::{Runtime, SHRINKAGE, SessionOptions, Value};
use crate::tensor::DType;
use crate::workarounds::ort::survives_graph_capture;

/// Why the model gets no graphs, as far as its settings and its signature show.
pub fn obstacle(runtime: &Runtime, signature: &Signature, options: &SessionOptions) -> Option<String> {
    let gpu = options.gpu.as_ref()?;
    let mut tensors = signature.inputs.iter().chain(&signature.outputs);
    let shrinks = options.run_entries.iter().any(|(key, arenas)| key == SHRINKAGE && arenas.contains("gpu"));
    let has_own_graphs = gpu.cuda.get("enable_cuda_graph").is_some_and(|value| value != "0");
    let reasons = [
        (!survives_graph_capture(runtime.minor_version), "ONNX Runtime is older than 1.20"),
        (gpu.tensorrt.is_some(), "it uses TensorRT"),
        (tensors.any(|tensor| tensor.dtype == Some(DType::String)), "it has a tensor of strings"),
        (shrinks, "shrinking the GPU's arena would free their memory"),
        (has_own_graphs, "enable_cuda_graph is set"),
        (options.parallel, "execution_mode is 1"),
        (options.profile.is_some(), "it is being profiled"),
        (!options.op_libraries.is_empty(), "it loads an op library"),
    ];
    let reason = reasons.into_iter().find(|(holds, _)| *holds);
    reason.map(|(_, reason)| reason.to_owned())
}

pub fn log_refusal(options: &SessionOptions, reason: &str) {
    warn!("{}: runs without CUDA graphs, since {reason}", options.name);
}

impl Runner {
    /// Whether [`run_or_replay`](Self::run_or_replay) may use graphs. They need inputs that stay at one
    /// address.
    pub fn replays(&self) -> bool {
        self.replays.is_some()
    }

    /// As [`run`](Self::run), but a graph's work is only queued.
    ///
    /// # Safety
    /// No earlier run's outputs are used afterwards, and these are not used after the next run.
    pub unsafe fn run_or_replay(
        &mut self,
        inputs: &[(&CStr, Value)],
        outputs: &[(&CStr, Destination)],
    ) -> Result<Vec<Value>> {
        let is_on_gpu = || {
            inputs.iter().all(|(_, value)| value.region().place != Place::Host)
                && outputs.iter().all(|(_, to)| matches!(to, Destination::Anywhere(Place::Gpu(_))))
        };
        let Some(replays) = self.replays.as_mut().filter(|_| is_on_gpu()) else {
            return self.run(inputs, outputs);
        };
        let key = Key::of(inputs, outputs);
        if let Some(Replay { graph, outputs, .. }) = replays.find(&key, inputs) {
            let outputs = outputs.clone();
            self.copier.begin_run()?;
            // SAFETY: the arena frees nothing, and as the caller promises, none of it is in use but the
            // weights.
            unsafe {
                graph.launch()?;
                return outputs.into_iter().map(|(dtype, shape, at)| self.borrow(dtype, shape, at)).collect();
            }
        }
        let results = self.run(inputs, outputs)?;
        // Now, while each kernel has its plan for these shapes. The answer does not depend on the outcome.
        let has_work = results.iter().any(|value| value.region().len > 0);
        if has_work && self.replays.as_ref().is_some_and(|replays| replays.is_worth_capturing(&key)) {
            let captured = self.capture(inputs, outputs);
            self.note_capture(key, captured);
        }
        Ok(results)
    }

    fn capture(
        &mut self,
        inputs: &[(&CStr, Value)],
        outputs: &[(&CStr, Destination)],
    ) -> Result<Option<Replay>> {
        let Some(stream) = self.session().options.gpu.as_ref().map(|gpu| gpu.stream.clone()) else {
            return Ok(None);
        };
        // No `Stopper` has these options, so a capture is never cut short.
        let options = run_options([("disable_synchronize_execution_providers", "1")])?;
        // SAFETY: ORT frees the pinned memory that its kernels copy from only in a run that it waits for.
        let captured = unsafe { Graph::capture(&stream, || self.binding.run(&options, inputs, outputs)) }?;
        Ok(captured.map(|(graph, values)| Replay {
            graph,
            inputs: inputs.iter().map(|(_, value)| value.region()).collect(),
            outputs: values
                .into_iter()
                .map(|value| (value.dtype(), value.shape().to_vec(), value.region()))
                .collect(),
        }))
    }

    fn note_capture(&mut self, key: Key, captured: Result<Option<Replay>>) {
        let Some(mut replays) = self.replays.take() else { return };
        let options = &self.session().options;
        match captured {
            Ok(None) => {}
            Ok(Some(replay)) => {
                debug!("{}: captured a CUDA graph", options.name);
                replays.insert(key, replay);
            }
            Err(error) => match replays.note_failure(key) {
                AfterFailure::TryAgain => {}
                AfterFailure::NotTheseShapes => {
                    warn!("{}: runs some shapes without CUDA graphs: {error}", options.name)
                }
                AfterFailure::NotThisModel => {
                    return log_refusal(options, &format!("its runs cannot be captured: {error}"));
                }
            },
        }
        self.replays = Some(replays);
    }
}
