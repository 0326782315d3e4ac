//! The compiled kernels that build.rs embeds, loaded onto a GPU as they are first used.

use std::collections::HashMap;

use cudarc::driver::sys;
use parking_lot::Mutex;

use super::driver::{Handle, get};
use crate::error::c_text;
use crate::{Error, Result};

/// The driver reads a fatbin's header as 64-bit words.
#[repr(C, align(8))]
struct Aligned<Bytes: ?Sized>(Bytes);

/// The stem of each file in kernels/, and its code.
static FATBINS: &[(&str, &Aligned<[u8]>)] = include!(concat!(env!("OUT_DIR"), "/fatbins.rs"));

/// Whether this build had nvcc.
pub fn has_kernels() -> bool {
    !FATBINS.is_empty()
}

#[derive(Default)]
pub(super) struct Modules(Mutex<Loaded>);

#[derive(Default)]
struct Loaded {
    modules: HashMap<&'static str, Handle<sys::CUmod_st>>,
    functions: HashMap<&'static str, Handle<sys::CUfunc_st>>,
}

impl Modules {
    /// A kernel's name starts with the stem of its file. The device must be current.
    pub fn function(&self, name: &'static str) -> Result<sys::CUfunction> {
        let Loaded { modules, functions } = &mut *self.0.lock();
        if let Some(function) = functions.get(name) {
            return Ok(function.0);
        }
        let files = FATBINS.iter().filter(|(stem, _)| name.starts_with(stem));
        let Some(&(stem, fatbin)) = files.max_by_key(|(stem, _)| stem.len()) else {
            return Err(Error::internal("its name starts with that of no file in kernels/"));
        };
        if !modules.contains_key(stem) {
            // SAFETY: nvcc made the image, which lives for ever.
            let module = unsafe { get!(cuModuleLoadData(fatbin.0.as_ptr().cast())) };
            let advice = "the driver may be older than the CUDA release that rustops was built with";
            let module = module.map_err(|error| Error::unavailable(format!("{error}; {advice}")))?;
            modules.insert(stem, Handle(module));
        }
        // SAFETY: modules are never unloaded.
        let function = unsafe { get!(cuModuleGetFunction(modules[stem].0, c_text(name).as_ptr())) }?;
        functions.insert(name, Handle(function));
        Ok(function)
    }
}
