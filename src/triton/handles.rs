//! The backend, model and instance that Triton lends to each entry point.
//!
//! Each handle is exactly Triton's pointer, so that entry points take it as their argument.
//! No other code can make one, which is why every method takes the pointer to be live.

use std::ffi::{CStr, CString, OsStr, c_char, c_void};
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;
use std::ptr;

use serde_json::Value;

use super::status::{check, get, text};
use super::sys::*;
use crate::error::c_text;
use crate::{Error, Result, ensure};

const CONFIG_VERSION: u32 = 1;

#[derive(Clone, Copy)]
#[repr(transparent)]
pub struct Backend(*mut TRITONBACKEND_Backend);

#[derive(Clone, Copy)]
#[repr(transparent)]
pub struct Model(*mut TRITONBACKEND_Model);

#[derive(Clone, Copy)]
#[repr(transparent)]
pub struct Instance(pub(super) *mut TRITONBACKEND_ModelInstance);

#[repr(transparent)]
pub struct Attributes(*mut TRITONBACKEND_BackendAttribute);

/// A handle that keeps a boxed value of ours between entry points.
pub trait Stateful: Copy {
    fn raw_state(self) -> Result<*mut c_void>;
    fn set_raw_state(self, state: *mut c_void) -> Result<()>;

    fn keep<T: Send>(self, state: T) -> Result<()> {
        self.set_raw_state(Box::into_raw(Box::new(state)).cast())
    }

    /// Points to what [`keep`](Self::keep) was given, until [`discard`](Self::discard).
    fn state<T>(self) -> Result<ptr::NonNull<T>> {
        ptr::NonNull::new(self.raw_state()?.cast()).ok_or_else(|| Error::internal("not initialised"))
    }

    /// Drops the state. There is none if the initialiser failed.
    ///
    /// # Safety
    /// Any state is a `T` that is no longer in use.
    unsafe fn discard<T>(self) -> Result<()> {
        if let Ok(state) = self.state::<T>() {
            self.set_raw_state(ptr::null_mut())?;
            // SAFETY: `keep` boxed it.
            drop(unsafe { Box::from_raw(state.as_ptr()) });
        }
        Ok(())
    }
}

macro_rules! stateful {
    ($handle:ty, $get:ident, $set:ident) => {
        impl Stateful for $handle {
            fn raw_state(self) -> Result<*mut c_void> {
                // SAFETY: the handle is live.
                unsafe { get!($get(self.0)) }
            }

            #[expect(clippy::not_unsafe_ptr_arg_deref, reason = "Triton only stores the pointer")]
            fn set_raw_state(self, state: *mut c_void) -> Result<()> {
                // SAFETY: the handle is live.
                unsafe { check($set(self.0, state)) }
            }
        }
    };
}

stateful!(Backend, TRITONBACKEND_BackendState, TRITONBACKEND_BackendSetState);
stateful!(Model, TRITONBACKEND_ModelState, TRITONBACKEND_ModelSetState);
stateful!(Instance, TRITONBACKEND_ModelInstanceState, TRITONBACKEND_ModelInstanceSetState);

impl Backend {
    pub fn check_api_version() -> Result<()> {
        let mut major = 0;
        // SAFETY: both pointers are to locals.
        let minor = unsafe { get!(TRITONBACKEND_ApiVersion(&mut major))? };
        let (our_major, our_minor) = (TRITONBACKEND_API_VERSION_MAJOR, TRITONBACKEND_API_VERSION_MINOR);
        ensure!(
            major == our_major && minor >= our_minor,
            "this Triton has backend API {major}.{minor}; rustops needs {our_major}.{our_minor} or a later minor"
        );
        Ok(())
    }

    /// The folder that holds our library.
    pub fn folder(self) -> Result<PathBuf> {
        // SAFETY: the handle is live.
        unsafe { Ok(path(get!(TRITONBACKEND_BackendArtifacts(self.0, &mut 0))?)) }
    }

    pub fn config(self) -> Result<Value> {
        // SAFETY: the handle is live, and keeps the message.
        unsafe { to_json(get!(TRITONBACKEND_BackendConfig(self.0))?) }
    }
}

impl Attributes {
    /// For a model with no `instance_group`: the first of these that the host can serve.
    pub fn prefer_instances(&self, on_gpu: bool, count: u64) -> Result<()> {
        let kind = match on_gpu {
            true => TRITONSERVER_instancegroupkind_enum_TRITONSERVER_INSTANCEGROUPKIND_GPU,
            false => TRITONSERVER_instancegroupkind_enum_TRITONSERVER_INSTANCEGROUPKIND_CPU,
        };
        // SAFETY: the handle is live, and the list of devices is empty.
        unsafe {
            check(TRITONBACKEND_BackendAttributeAddPreferredInstanceGroup(
                self.0,
                kind,
                count,
                ptr::null(),
                0,
            ))
        }
    }

    pub fn load_instances_in_parallel(&self) -> Result<()> {
        // SAFETY: the handle is live.
        unsafe { check(TRITONBACKEND_BackendAttributeSetParallelModelInstanceLoading(self.0, true)) }
    }
}

impl Model {
    pub fn backend(self) -> Result<Backend> {
        // SAFETY: the handle is live, and its backend outlives it.
        unsafe { get!(TRITONBACKEND_ModelBackend(self.0)).map(Backend) }
    }

    pub fn version(self) -> Result<u64> {
        // SAFETY: the handle is live.
        unsafe { get!(TRITONBACKEND_ModelVersion(self.0)) }
    }

    /// The folder that holds config.pbtxt and the versions.
    pub fn folder(self) -> Result<PathBuf> {
        // SAFETY: the handle is live.
        unsafe { Ok(path(get!(TRITONBACKEND_ModelRepository(self.0, &mut 0))?)) }
    }

    pub fn may_auto_complete(self) -> Result<bool> {
        // SAFETY: the handle is live.
        unsafe { get!(TRITONBACKEND_ModelAutoCompleteConfig(self.0)) }
    }

    pub fn config(self) -> Result<Value> {
        // SAFETY: the handle is live, and this message is ours to delete.
        unsafe {
            let message = get!(TRITONBACKEND_ModelConfig(self.0, CONFIG_VERSION))?;
            let config = to_json(message);
            check(TRITONSERVER_MessageDelete(message)).and(config)
        }
    }

    pub fn set_config(self, config: &Value) -> Result<()> {
        let (json, mut message) = (config.to_string(), ptr::null_mut());
        // SAFETY: the handle is live. The message copies the text, and stays ours.
        unsafe {
            check(TRITONSERVER_MessageNewFromSerializedJson(&mut message, json.as_ptr().cast(), json.len()))?;
            let result = check(TRITONBACKEND_ModelSetConfig(self.0, CONFIG_VERSION, message));
            check(TRITONSERVER_MessageDelete(message)).and(result)
        }
    }
}

impl Instance {
    pub fn model(self) -> Result<Model> {
        // SAFETY: the handle is live, and its model outlives it.
        unsafe { get!(TRITONBACKEND_ModelInstanceModel(self.0)).map(Model) }
    }

    pub fn name(self) -> Result<String> {
        // SAFETY: the handle is live.
        unsafe { Ok(text(get!(TRITONBACKEND_ModelInstanceName(self.0))?)) }
    }

    /// The device of a KIND_GPU instance. Every other kind runs on the CPU.
    pub fn gpu(self) -> Result<Option<usize>> {
        // SAFETY: the handle is live.
        let (kind, device) = unsafe {
            (
                get!(TRITONBACKEND_ModelInstanceKind(self.0))?,
                get!(TRITONBACKEND_ModelInstanceDeviceId(self.0))?,
            )
        };
        let is_gpu = kind == TRITONSERVER_instancegroupkind_enum_TRITONSERVER_INSTANCEGROUPKIND_GPU;
        Ok(is_gpu.then_some(device as usize))
    }

    /// The name under which requests may hold copies of their inputs for this instance.
    pub fn host_policy(self) -> Result<CString> {
        // SAFETY: the handle is live, and keeps the message.
        let policy = unsafe { to_json(get!(TRITONBACKEND_ModelInstanceHostPolicy(self.0))?)? };
        Ok(c_text(policy.as_object().and_then(|policy| policy.keys().next()).map_or("", String::as_str)))
    }

    pub fn report_gpu_memory(self, device: usize, bytes: usize) -> Result<()> {
        let gpu = TRITONSERVER_memorytype_enum_TRITONSERVER_MEMORY_GPU;
        // SAFETY: the handle is live, and Triton copies what the attributes say.
        unsafe {
            let mut usage = get!(TRITONSERVER_BufferAttributesNew())?;
            let statuses = [
                TRITONSERVER_BufferAttributesSetMemoryType(usage, gpu),
                TRITONSERVER_BufferAttributesSetMemoryTypeId(usage, device as i64),
                TRITONSERVER_BufferAttributesSetByteSize(usage, bytes),
                TRITONBACKEND_ModelInstanceReportMemoryUsage(self.0, &mut usage, 1),
                TRITONSERVER_BufferAttributesDelete(usage),
            ];
            statuses.map(|status| check(status)).into_iter().collect()
        }
    }
}

/// # Safety
/// `pointer` is a C string.
unsafe fn path(pointer: *const c_char) -> PathBuf {
    // SAFETY: as the caller promises.
    OsStr::from_bytes(unsafe { CStr::from_ptr(pointer) }.to_bytes()).into()
}

/// # Safety
/// `message` is live.
unsafe fn to_json(message: *mut TRITONSERVER_Message) -> Result<Value> {
    let mut start = ptr::null();
    // SAFETY: the text lives as long as the message.
    let json = unsafe {
        let len = get!(TRITONSERVER_MessageSerializeToJson(message, &mut start))?;
        std::slice::from_raw_parts(start.cast::<u8>(), len)
    };
    serde_json::from_slice(json).map_err(Error::internal)
}
