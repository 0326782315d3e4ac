//! The compiled kernels that build.rs embeds, loaded onto a GPU as they are first used.

use std::collections::HashMap;
use std::collections::hash_map::Entry;

use cudarc::driver::sys;
use parking_lot::Mutex;

use super::driver::{Handle, get};
use crate::error::c_text;
use crate::{Error, Result};

/// Code that nvcc compiled. The driver reads its header as 64-bit words.
#[repr(C, align(8))]
pub struct Fatbin<Bytes: ?Sized>(pub Bytes);

/// The stem of each file in kernels/, and its code.
static FATBINS: &[(&str, &Fatbin<[u8]>)] = include!(concat!(env!("OUT_DIR"), "/fatbins.rs"));

/// Whether this build had nvcc, or is an op library's, which brings its own kernels.
pub fn has_kernels() -> bool {
    !FATBINS.is_empty() || !cfg!(feature = "server")
}

/// A kernel to launch. A name alone means one in kernels/, whose file's stem it starts with.
#[derive(Clone, Copy)]
pub struct Kernel {
    pub(super) name: &'static str,
    code: Option<&'static Fatbin<[u8]>>,
}

impl Kernel {
    /// One that another crate compiled. Its name must differ from those of that library's other kernels.
    pub const fn new(name: &'static str, code: &'static Fatbin<[u8]>) -> Self {
        Self { name, code: Some(code) }
    }
}

impl From<&'static str> for Kernel {
    fn from(name: &'static str) -> Self {
        Self { name, code: None }
    }
}

#[derive(Default)]
pub(super) struct Modules(Mutex<Loaded>);

#[derive(Default)]
struct Loaded {
    /// By the address of their code.
    modules: HashMap<usize, Handle<sys::CUmod_st>>,
    functions: HashMap<&'static str, Handle<sys::CUfunc_st>>,
}

impl Modules {
    /// The device must be current.
    pub fn function(&self, Kernel { name, code }: Kernel) -> Result<sys::CUfunction> {
        let Loaded { modules, functions } = &mut *self.0.lock();
        if let Some(function) = functions.get(name) {
            return Ok(function.0);
        }
        let files = FATBINS.iter().filter(|(stem, _)| name.starts_with(stem));
        let Some(fatbin) = code.or_else(|| Some(files.max_by_key(|(stem, _)| stem.len())?.1)) else {
            return Err(Error::internal("its name starts with that of no file in kernels/"));
        };
        let key = fatbin.0.as_ptr().addr();
        if let Entry::Vacant(slot) = modules.entry(key) {
            // SAFETY: nvcc made the image, which lives for ever.
            let module = unsafe { get!(cuModuleLoadData(fatbin.0.as_ptr().cast())) };
            let advice = "the driver may be older than the CUDA release that rustops was built with";
            let module = module.map_err(|error| Error::unavailable(format!("{error}; {advice}")))?;
            slot.insert(Handle(module));
        }
        // SAFETY: modules are never unloaded.
        let function = unsafe { get!(cuModuleGetFunction(modules[&key].0, c_text(name).as_ptr())) }?;
        functions.insert(name, Handle(function));
        Ok(function)
    }
}
