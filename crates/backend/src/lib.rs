//! `libtriton_rustops.so`: the entry points that Triton looks up.
#![expect(clippy::missing_safety_doc, reason = "Triton's backend API is the contract of them all")]

use rustops::backend;
use rustops::triton::sys::TRITONBACKEND_Request;
use rustops::triton::{Attributes, Backend, Instance, Model, Request, Status, status_of};

#[unsafe(no_mangle)]
pub extern "C" fn TRITONBACKEND_Initialize(backend: Backend) -> Status {
    status_of(|| backend::initialize(backend))
}

#[unsafe(no_mangle)]
pub extern "C" fn TRITONBACKEND_GetBackendAttribute(_: Backend, attributes: Attributes) -> Status {
    status_of(|| backend::describe(&attributes))
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn TRITONBACKEND_Finalize(backend: Backend) -> Status {
    // SAFETY: Triton has finalised every model.
    status_of(|| unsafe { backend::finalize(backend) })
}

#[unsafe(no_mangle)]
pub extern "C" fn TRITONBACKEND_ModelInitialize(model: Model) -> Status {
    status_of(|| backend::initialize_model(model))
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn TRITONBACKEND_ModelFinalize(model: Model) -> Status {
    // SAFETY: Triton has finalised every instance.
    status_of(|| unsafe { backend::finalize_model(model) })
}

#[unsafe(no_mangle)]
pub extern "C" fn TRITONBACKEND_ModelInstanceInitialize(instance: Instance) -> Status {
    status_of(|| backend::initialize_instance(instance))
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn TRITONBACKEND_ModelInstanceFinalize(instance: Instance) -> Status {
    // SAFETY: the instance has stopped executing.
    status_of(|| unsafe { backend::finalize_instance(instance) })
}

/// Always succeeds, since an error would make Triton answer the requests a second time.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn TRITONBACKEND_ModelInstanceExecute(
    instance: Instance,
    requests: *const *mut TRITONBACKEND_Request,
    count: u32,
) -> Status {
    // SAFETY: Triton hands over `count` requests, and never executes one instance twice at once.
    unsafe {
        let requests = (0..count as usize).map(|index| Request::adopt(instance, *requests.add(index)));
        backend::execute(instance, requests.collect());
    }
    std::ptr::null_mut()
}
