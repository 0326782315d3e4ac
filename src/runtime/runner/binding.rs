//! The calls that run a session on memory that the caller owns.
//!
//! `ort`'s own binding copies borrowed inputs and needs `&mut` on the session, so this uses the C API.

use std::ffi::CStr;
use std::sync::Arc;

use ort::{AsPointer, sys};

use super::Destination;
use crate::error::c_text;
use crate::memory::{Place, Region};
use crate::runtime::api::{Owned, call, get, host_memory};
use crate::runtime::{Session, Value};
use crate::tensor::DType;
use crate::{Error, Result};

pub type RunOptions = Owned<sys::OrtRunOptions>;

pub struct Binding {
    raw: Owned<sys::OrtIoBinding>,
    host: Owned<sys::OrtMemoryInfo>,
    gpu: Option<Owned<sys::OrtMemoryInfo>>,
    // Dropped last.
    session: Arc<Session>,
}

impl Binding {
    pub fn new(session: Arc<Session>) -> Result<Self> {
        let api = ort::api();
        // SAFETY: each new object is ours.
        unsafe {
            let raw =
                Owned::new(get!(CreateIoBinding(session.inner.ptr().cast_mut()))?, api.ReleaseIoBinding)?;
            let mut gpu = None;
            if let Place::Gpu(device) = session.options.place() {
                let (arena, default) =
                    (sys::OrtAllocatorType::OrtArenaAllocator, sys::OrtMemType::OrtMemTypeDefault);
                let memory = get!(CreateMemoryInfo(c"Cuda".as_ptr(), arena, device as i32, default))?;
                gpu = Some(Owned::new(memory, api.ReleaseMemoryInfo)?);
            }
            Ok(Self { raw, host: host_memory()?, gpu, session })
        }
    }

    pub fn session(&self) -> &Session {
        &self.session
    }

    fn memory(&self, place: Place) -> Result<&Owned<sys::OrtMemoryInfo>> {
        match &self.gpu {
            _ if place == Place::Host => Ok(&self.host),
            Some(gpu) if place == self.session.options.place() => Ok(gpu),
            _ => Err(Error::internal(format!("the session cannot use memory on {place:?}"))),
        }
    }

    /// # Safety
    /// As for [`Runner::borrow`](super::Runner::borrow).
    pub unsafe fn borrow(&self, dtype: DType, shape: Vec<usize>, region: Region) -> Result<Value> {
        // SAFETY: as the caller promises.
        unsafe { Value::borrow(self.memory(region.place)?, dtype, shape, region) }
    }

    /// Returns the outputs in the order asked for.
    pub fn run(
        &mut self,
        options: &RunOptions,
        inputs: &[(&CStr, Value)],
        outputs: &[(&CStr, Destination)],
    ) -> Result<Vec<Value>> {
        // The result would point into a value that ORT may free before it.
        if outputs.iter().any(|(_, to)| matches!(to, Destination::Into(value) if !value.is_borrowed())) {
            return Err(Error::internal("a run can write only into borrowed memory"));
        }
        if self.gpu.is_none() {
            return self.run_on_host(options, inputs, outputs);
        }
        // SAFETY: the binding is ours alone, and forgets the values before their borrow ends.
        unsafe {
            let results = self.run_bound(options, inputs, outputs);
            (ort::api().ClearBoundInputs)(self.raw.get());
            (ort::api().ClearBoundOutputs)(self.raw.get());
            results
        }
    }

    /// A binding is needed only to say which device an output goes to, and doubles the cost of a small run.
    fn run_on_host(
        &self,
        options: &RunOptions,
        inputs: &[(&CStr, Value)],
        outputs: &[(&CStr, Destination)],
    ) -> Result<Vec<Value>> {
        let input_names: Vec<_> = inputs.iter().map(|(name, _)| name.as_ptr()).collect();
        let values: Vec<_> = inputs.iter().map(|(_, value)| value.raw().cast_const()).collect();
        let output_names: Vec<_> = outputs.iter().map(|(name, _)| name.as_ptr()).collect();
        let given = |(_, destination): &(&CStr, Destination)| match destination {
            Destination::Anywhere(_) => std::ptr::null_mut(),
            Destination::Into(value) => value.raw(),
        };
        let mut results: Vec<_> = outputs.iter().map(given).collect();
        // SAFETY: ORT allows concurrent runs of a session. It fills in the null results, which are then ours.
        unsafe {
            call!(Run(
                self.session.inner.ptr().cast_mut(),
                options.get(),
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
                Destination::Into(value) => {
                    self.borrow(value.dtype(), value.shape().to_vec(), value.region())
                }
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
        options: &RunOptions,
        inputs: &[(&CStr, Value)],
        outputs: &[(&CStr, Destination)],
    ) -> Result<Vec<Value>> {
        let (binding, session) = (self.raw.get(), self.session.inner.ptr().cast_mut());
        // SAFETY: ORT allows concurrent runs of a session. The list of results, and each of them, is ours.
        unsafe {
            for (name, value) in inputs {
                call!(BindInput(binding, name.as_ptr(), value.raw()))?;
            }
            let mut places = Vec::with_capacity(outputs.len());
            for (name, destination) in outputs {
                places.push(match *destination {
                    Destination::Anywhere(place) => {
                        call!(BindOutputToDevice(binding, name.as_ptr(), self.memory(place)?.get()))?;
                        place
                    }
                    Destination::Into(value) => {
                        call!(BindOutput(binding, name.as_ptr(), value.raw()))?;
                        value.region().place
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

pub fn run_options<'a>(entries: impl IntoIterator<Item = (&'a str, &'a str)>) -> Result<RunOptions> {
    // SAFETY: the new object is ours, and ORT copies the strings.
    unsafe {
        let options = Owned::new(get!(CreateRunOptions())?, ort::api().ReleaseRunOptions)?;
        for (key, value) in entries {
            call!(AddRunConfigEntry(options.get(), c_text(key).as_ptr(), c_text(value).as_ptr()))?;
        }
        Ok(options)
    }
}
