//! The one way to run a model, for requests, warm-up samples and the command alike.

mod binding;
mod replay;

use std::ffi::CStr;
use std::sync::Arc;

use self::binding::{Binding, RunOptions, run_options};
use self::replay::Replays;
pub(super) use self::replay::{log_refusal, obstacle, replace_host_copies};
use super::api::call;
use super::transfer::{Copier, Staging};
use super::{Budget, Session, SessionOptions, Value};
use crate::Result;
use crate::error::c_text;
use crate::memory::{Place, Region};
use crate::tensor::{DType, HostTensor, element_count};

/// Where a run puts an output.
pub enum Destination<'a> {
    /// New memory, on the host or on the session's GPU.
    Anywhere(Place),
    /// A [borrowed](Runner::borrow) value of exactly the output's shape.
    Into(&'a Value),
}

/// Ends runners' runs from another thread, before their next nodes.
pub struct Stopper(Vec<Arc<RunOptions>>);

impl Stopper {
    /// Every run fails until [`resume`](Self::resume).
    pub fn stop(&self) {
        // SAFETY: the options are live, and ORT lets this flag change during a run.
        self.0.iter().for_each(|options| _ = unsafe { call!(RunOptionsSetTerminate(options.get())) });
    }

    pub fn resume(&self) {
        // SAFETY: as above.
        self.0.iter().for_each(|options| _ = unsafe { call!(RunOptionsUnsetTerminate(options.get())) });
    }
}

impl FromIterator<Self> for Stopper {
    fn from_iter<I: IntoIterator<Item = Self>>(stoppers: I) -> Self {
        Self(stoppers.into_iter().flat_map(|stopper| stopper.0).collect())
    }
}

/// One thread's way into a session, with the memory that it reuses from batch to batch.
///
/// A batch is an [`input`](Self::input) for each tensor, a [`run`](Self::run), copies of the outputs, a
/// [`wait`](Self::wait) and a [`trim`](Self::trim). [`infer`](Self::infer) does it all, for host tensors.
pub struct Runner {
    copier: Copier,
    /// One for each input's slot.
    staging: Vec<Staging>,
    replays: Option<Replays>,
    options: Arc<RunOptions>,
    // Dropped last, with the session.
    binding: Binding,
}

impl Runner {
    pub fn new(session: Arc<Session>) -> Result<Self> {
        let SessionOptions { run_entries, gpu, pinning, cuda_graphs, .. } = &session.options;
        Ok(Self {
            copier: Copier::new(gpu.as_ref().map(|gpu| gpu.stream.clone()), *pinning),
            staging: Vec::new(),
            replays: cuda_graphs.then(Replays::default),
            options: run_options(run_entries.iter().map(|(key, value)| (&**key, &**value)))?.into(),
            binding: Binding::new(session)?,
        })
    }

    pub fn session(&self) -> &Session {
        self.binding.session()
    }

    /// Where the session keeps its tensors.
    pub fn place(&self) -> Place {
        self.session().options.place()
    }

    pub fn stopper(&self) -> Stopper {
        Stopper(vec![self.options.clone()])
    }

    /// Its copies are in order with the runs.
    pub fn copier(&mut self) -> &mut Copier {
        &mut self.copier
    }

    /// A numeric tensor over `region`, which lies on the host or on the session's GPU.
    ///
    /// # Safety
    /// The region is aligned to the element, and writable if it becomes a [`Destination`]. It stays valid
    /// while the value lives, or any output of a run that used it, and until that run has been waited for.
    pub unsafe fn borrow(&self, dtype: DType, shape: Vec<usize>, region: Region) -> Result<Value> {
        // SAFETY: as the caller promises.
        unsafe { self.binding.borrow(dtype, shape, region) }
    }

    /// The pieces, end to end, as a numeric tensor where the session wants it. A copy lies in `slot`'s
    /// buffer.
    ///
    /// # Safety
    /// The pieces stay valid as for [`borrow`](Self::borrow). Once the slot is used again or trimmed, or the
    /// runner is dropped, nothing uses the value or the outputs that it led to.
    pub unsafe fn input(
        &mut self,
        slot: usize,
        dtype: DType,
        shape: Vec<usize>,
        pieces: impl Iterator<Item = Region> + Clone,
    ) -> Result<Value> {
        // A graph reads its inputs at the same address each time.
        let copies = self.replays();
        let (place, staging) = (self.place(), slot_of(&mut self.staging, slot));
        // SAFETY: as the caller promises.
        unsafe {
            let region = match copies {
                true => self.copier.stage(pieces, place, staging),
                false => self.copier.gather(pieces, place, dtype.size(), staging),
            };
            self.borrow(dtype, shape, region?)
        }
    }

    /// As [`input`](Self::input), for a tensor that need not outlive this call.
    ///
    /// # Safety
    /// The slot is used as for [`input`](Self::input).
    pub unsafe fn copied_input(&mut self, slot: usize, tensor: &HostTensor) -> Result<Value> {
        let (place, staging) = (self.place(), slot_of(&mut self.staging, slot));
        // SAFETY: as the caller promises, and the tensor is pageable.
        unsafe {
            let region = self.copier.stage([Region::of(tensor.bytes())].into_iter(), place, staging)?;
            self.borrow(tensor.dtype(), tensor.shape().to_vec(), region)
        }
    }

    /// As [`input`](Self::input), for a tensor that the caller goes on to fill.
    ///
    /// # Safety
    /// The slot is used as for [`input`](Self::input), and the value is filled before anything reads it.
    pub unsafe fn blank_input(&mut self, slot: usize, dtype: DType, shape: Vec<usize>) -> Result<Value> {
        let (place, staging) = (self.place(), slot_of(&mut self.staging, slot));
        let region = self.copier.reserve(element_count(&shape)? * dtype.size(), place, staging)?;
        // SAFETY: as the caller promises.
        unsafe { self.borrow(dtype, shape, region) }
    }

    /// The pieces, end to end, once they have arrived on the host.
    ///
    /// # Safety
    /// The pieces stay valid and unchanged for `'a`, and `slot` is not used or trimmed meanwhile.
    pub unsafe fn host_bytes<'a>(
        &mut self,
        slot: usize,
        pieces: impl Iterator<Item = Region> + Clone,
    ) -> Result<&'a [u8]> {
        // SAFETY: as the caller promises.
        unsafe { self.copier.read(pieces, slot_of(&mut self.staging, slot)) }
    }

    /// Hands over the slots' buffers, so that what lies in them outlasts the next inputs.
    pub fn take_staging(&mut self) -> Vec<Staging> {
        std::mem::take(&mut self.staging)
    }

    /// Returns the outputs in the order asked for. What a GPU's kernels find wrong shows at the next wait.
    pub fn run(&mut self, inputs: &[(&CStr, Value)], outputs: &[(&CStr, Destination)]) -> Result<Vec<Value>> {
        self.copier.begin_run()?;
        // With no node on the GPU, ORT copies inputs on the default stream, which does not wait for this one.
        if let Some(gpu) = self.session().options.gpu.as_ref().filter(|gpu| gpu.stream.is_capturable()) {
            gpu.stream.synchronize()?;
        }
        let shapes = self.replays.as_mut().map(|replays| replays.before_plain_run(inputs, outputs));
        let results = self.binding.run(&self.options, inputs, outputs);
        let results = results.map_err(|error| self.session().options.explain(error))?;
        if let Some((replays, shapes)) = self.replays.as_mut().zip(shapes) {
            replays.after_plain_run(shapes);
        }
        Ok(results)
    }

    /// Waits for the runs and copies that are queued.
    pub fn wait(&mut self) -> Result<()> {
        self.copier.wait()
    }

    /// For the end of a batch, when its values are gone: gives back the memory that is not worth keeping.
    pub fn trim(&mut self) {
        self.staging.iter_mut().for_each(Staging::trim);
        let SessionOptions { budget, shrinks_budget, .. } = self.session().options;
        if let Some(Err(error)) = budget.filter(|own| shrinks_budget || own.is_tight()).map(Budget::shrink) {
            tracing::error!("cannot shrink the arena: {error}");
        }
    }

    /// A whole batch, from numeric host tensors to every output of the graph.
    pub fn infer(&mut self, inputs: &[(&str, &HostTensor)]) -> Result<Vec<(String, HostTensor)>> {
        let names: Vec<_> = self.session().signature.outputs.iter().map(|own| own.name.clone()).collect();
        let output_names: Vec<_> = names.iter().map(|name| c_text(name)).collect();
        let input_names: Vec<_> = inputs.iter().map(|(name, _)| c_text(name)).collect();
        let wanted: Vec<_> =
            output_names.iter().map(|name| (&**name, Destination::Anywhere(Place::Host))).collect();
        let bind = |(slot, (_, tensor)): (usize, &(&str, &HostTensor))| {
            let pieces = [Region::of(tensor.bytes())].into_iter();
            // SAFETY: the run is waited for, and its values are gone, before this function ends.
            let value = unsafe { self.input(slot, tensor.dtype(), tensor.shape().to_vec(), pieces) }?;
            Ok((&*input_names[slot], value))
        };
        let bound: Result<Vec<_>> = inputs.iter().enumerate().map(bind).collect();
        let values = bound.and_then(|bound| self.run(&bound, &wanted));
        self.wait()?;
        let copy = |(name, value): (String, Value)| match value.to_host() {
            Ok(tensor) => Ok((name, tensor)),
            Err(error) => Err(error.within(format!("tensor '{name}'"))),
        };
        let tensors = names.into_iter().zip(values?).map(copy).collect();
        self.trim();
        tensors
    }
}

fn slot_of(staging: &mut Vec<Staging>, slot: usize) -> &mut Staging {
    staging.resize_with(staging.len().max(slot + 1), Staging::default);
    &mut staging[slot]
}
