//! Runs a session on memory that the caller owns.
//!
//! `ort`'s own binding copies borrowed inputs and needs `&mut` on the session, so this uses the C API.

use std::ffi::CStr;
use std::sync::Arc;

use ort::{AsPointer, sys};

use super::api::{Owned, call, get, host_memory};
use super::replay::Replays;
use super::{Session, Value};
use crate::error::c_text;
use crate::memory::{Place, Region};
use crate::tensor::DType;
use crate::{Error, Result};

/// Where a run puts an output.
pub enum Destination<'a> {
    /// New memory, on the host or on the session's GPU.
    Anywhere(Place),
    /// A value of exactly the output's shape.
    Into(&'a Value),
}

/// Ends a runner's run from another thread, before its next node.
pub struct Stopper(Arc<Owned<sys::OrtRunOptions>>);

impl Stopper {
    /// Every run fails until [`resume`](Self::resume).
    pub fn stop(&self) {
        // SAFETY: the options are live, and ORT lets this flag change during a run.
        let _ = unsafe { call!(RunOptionsSetTerminate(self.0.get())) };
    }

    pub fn resume(&self) {
        // SAFETY: as above.
        let _ = unsafe { call!(RunOptionsUnsetTerminate(self.0.get())) };
    }
}

/// One thread's way into a session.
pub struct Runner {
    binding: Owned<sys::OrtIoBinding>,
    options: Arc<Owned<sys::OrtRunOptions>>,
    host: Owned<sys::OrtMemoryInfo>,
    gpu: Option<Owned<sys::OrtMemoryInfo>>,
    pub(super) replays: Option<Replays>,
    // Dropped last.
    session: Arc<Session>,
}

impl Runner {
    pub fn new(session: Arc<Session>) -> Result<Self> {
        let api = ort::api();
        // SAFETY: each new object is ours.
        unsafe {
            let binding =
                Owned::new(get!(CreateIoBinding(session.inner.ptr().cast_mut()))?, api.ReleaseIoBinding)?;
            let entries = session.options.run_entries.iter().map(|(key, value)| (&**key, &**value));
            let options = run_options(entries)?.into();
            let mut gpu = None;
            if let Place::Gpu(device) = session.options.place() {
                let (arena, default) =
                    (sys::OrtAllocatorType::OrtArenaAllocator, sys::OrtMemType::OrtMemTypeDefault);
                let memory = get!(CreateMemoryInfo(c"Cuda".as_ptr(), arena, device as i32, default))?;
                gpu = Some(Owned::new(memory, api.ReleaseMemoryInfo)?);
            }
            let replays = session.options.cuda_graphs.then(Replays::default);
            Ok(Self { binding, options, host: host_memory()?, gpu, replays, session })
        }
    }

    pub fn session(&self) -> &Session {
        &self.session
    }

    pub fn stopper(&self) -> Stopper {
        Stopper(self.options.clone())
    }

    fn memory(&self, place: Place) -> Result<&Owned<sys::OrtMemoryInfo>> {
        match &self.gpu {
            _ if place == Place::Host => Ok(&self.host),
            Some(gpu) if place == self.session.options.place() => Ok(gpu),
            _ => Err(Error::internal(format!("the session cannot use memory on {place:?}"))),
        }
    }

    /// A numeric tensor over `region`, which lies on the host or on the session's GPU.
    ///
    /// # Safety
    /// The region is aligned to the element, and stays valid until the runs that use the value have finished.
    pub unsafe fn borrow(&self, dtype: DType, shape: Vec<usize>, region: Region) -> Result<Value> {
        // SAFETY: as the caller promises.
        unsafe { Value::borrow(self.memory(region.place)?, dtype, shape, region) }
    }

    /// Returns the outputs in the order asked for.
    pub fn run(&mut self, inputs: &[(&CStr, Value)], outputs: &[(&CStr, Destination)]) -> Result<Vec<Value>> {
        let Some(gpu) = &self.session.options.gpu else { return self.run_on_host(inputs, outputs) };
        if gpu.stream.is_capturable() {
            // With no node on the GPU, ORT copies inputs on the default stream, which does not wait for this
            // one.
            gpu.stream.synchronize()?;
        }
        let shapes = self.replays.as_mut().map(|replays| replays.before_plain_run(inputs, outputs));
        let results = self.run_on_gpu(&self.options, inputs, outputs)?;
        if let Some((replays, shapes)) = self.replays.as_mut().zip(shapes) {
            replays.after_plain_run(shapes);
        }
        Ok(results)
    }

    pub(super) fn run_on_gpu(
        &self,
        options: &Owned<sys::OrtRunOptions>,
        inputs: &[(&CStr, Value)],
        outputs: &[(&CStr, Destination)],
    ) -> Result<Vec<Value>> {
        let binding = self.binding.get();
        // SAFETY: the binding is ours alone, and forgets the values before their borrow ends.
        unsafe {
            let results = self.run_bound(options, inputs, outputs);
            (ort::api().ClearBoundInputs)(binding);
            (ort::api().ClearBoundOutputs)(binding);
            results
        }
    }

    /// A binding is needed only to say which device an output goes to, and doubles the cost of a small run.
    fn run_on_host(&self, inputs: &[(&CStr, Value)], outputs: &[(&CStr, Destination)]) -> Result<Vec<Value>> {
        let input_names: Vec<_> = inputs.iter().map(|(name, _)| name.as_ptr()).collect();
        let values: Vec<_> = inputs.iter().map(|(_, value)| value.raw.get().cast_const()).collect();
        let output_names: Vec<_> = outputs.iter().map(|(name, _)| name.as_ptr()).collect();
        let given = |(_, destination): &(&CStr, Destination)| match destination {
            Destination::Anywhere(_) => std::ptr::null_mut(),
            Destination::Into(value) => value.raw.get(),
        };
        let mut results: Vec<_> = outputs.iter().map(given).collect();
        // SAFETY: ORT allows concurrent runs of a session. It fills in the null results, which are then ours.
        unsafe {
            call!(Run(
                self.session.inner.ptr().cast_mut(),
                self.options.get(),
                input_names.as_ptr(),
                values.as_ptr(),
                inputs.len(),
                output_names.as_ptr(),
                outputs.len(),
                results.as_mut_ptr(),
            ))?;
            let own = |(raw, (_, destination)): (_, &(&CStr, Destination))| match destination {
                Destination::Anywhere(_) => {
                    Value::adopt(Owned::new(raw, ort::api().ReleaseValue)?, Place::Host)
                }
                Destination::Into(value) => self.borrow(value.dtype, value.shape.clone(), value.region),
            };
            // Each result finds an owner before any error is returned.
            let owned: Vec<_> = results.into_iter().zip(outputs).map(own).collect();
            owned.into_iter().collect()
        }
    }

    /// # Safety
    /// The binding must be cleared afterwards.
    unsafe fn run_bound(
        &self,
        options: &Owned<sys::OrtRunOptions>,
        inputs: &[(&CStr, Value)],
        outputs: &[(&CStr, Destination)],
    ) -> Result<Vec<Value>> {
        let (binding, session) = (self.binding.get(), self.session.inner.ptr().cast_mut());
        // SAFETY: ORT allows concurrent runs of a session. The list of results, and each of them, is ours.
        unsafe {
            for (name, value) in inputs {
                call!(BindInput(binding, name.as_ptr(), value.raw.get()))?;
            }
            let mut places = Vec::with_capacity(outputs.len());
            for (name, destination) in outputs {
                places.push(match *destination {
                    Destination::Anywhere(place) => {
                        call!(BindOutputToDevice(binding, name.as_ptr(), self.memory(place)?.get()))?;
                        place
                    }
                    Destination::Into(value) => {
                        call!(BindOutput(binding, name.as_ptr(), value.raw.get()))?;
                        value.region.place
                    }
                });
            }
            call!(RunWithBinding(session, options.get(), binding))?;

            let (allocator, mut list) = (get!(GetAllocatorWithDefaultOptions())?, std::ptr::null_mut());
            let count = get!(GetBoundOutputValues(binding, allocator, &mut list))?;
            let owned: Vec<_> =
                (0..count).map(|index| Owned::new(*list.add(index), ort::api().ReleaseValue)).collect();
            call!(AllocatorFree(allocator, list.cast()))?;
            owned.into_iter().zip(places).map(|(raw, place)| Value::adopt(raw?, place)).collect()
        }
    }
}

pub(super) fn run_options<'a>(
    entries: impl IntoIterator<Item = (&'a str, &'a str)>,
) -> Result<Owned<sys::OrtRunOptions>> {
    // SAFETY: the new object is ours, and ORT copies the strings.
    unsafe {
        let options = Owned::new(get!(CreateRunOptions())?, ort::api().ReleaseRunOptions)?;
        for (key, value) in entries {
            call!(AddRunConfigEntry(options.get(), c_text(key).as_ptr(), c_text(value).as_ptr()))?;
        }
        Ok(options)
    }
}
