//! Execution providers. One that cannot start is an error, never a quiet run on the CPU.

mod tensorrt;

use std::ffi::{CString, c_char};

use ort::sys::OrtSessionOptions;

use super::api::{Owned, call, get};
use super::{Gpu, ProviderOptions, Runtime, SessionOptions};
use crate::error::c_text;
use crate::{Error, Result};

/// Appends the providers that `options` ask for, in order of priority. `content` is all of the model's bytes.
///
/// # Safety
/// `session` is live, and the stream outlives the session built from it.
pub unsafe fn append(
    runtime: &Runtime,
    session: *mut OrtSessionOptions,
    options: &SessionOptions,
    content: &[&[u8]],
) -> Result<()> {
    let failed = |provider: &'static str| {
        move |error| {
            let library = runtime.library.display();
            Error::unavailable(format!("the {provider} provider of {library} cannot start: {error}"))
        }
    };
    // SAFETY: as the caller promises.
    unsafe {
        if let Some(gpu) = &options.gpu {
            if let Some(tensorrt) = &gpu.tensorrt {
                tensorrt::append(runtime, session, gpu, tensorrt, content).map_err(failed("TensorRT"))?;
            }
            append_cuda(session, gpu).map_err(failed("CUDA"))?;
            if options.cuda_graphs {
                super::runner::replace_host_copies(session)?;
            }
        }
        if options.openvino {
            let entries = Entries::of(&[("device_type".to_owned(), "CPU".to_owned())].into());
            let (keys, values, len) = entries.raw();
            call!(SessionOptionsAppendExecutionProvider_OpenVINO_V2(session, keys, values, len))
                .map_err(failed("OpenVINO"))?;
        }
    }
    Ok(())
}

unsafe fn append_cuda(session: *mut OrtSessionOptions, gpu: &Gpu) -> Result<()> {
    let entries = Entries::of(&on_device(&gpu.cuda, gpu));
    let (keys, values, len) = entries.raw();
    // SAFETY: ORT copies the options. The stream comes last, since an update resets every other field.
    unsafe {
        let raw = Owned::new(get!(CreateCUDAProviderOptions())?, ort::api().ReleaseCUDAProviderOptions)?;
        call!(UpdateCUDAProviderOptions(raw.get(), keys, values, len))?;
        call!(UpdateCUDAProviderOptionsWithValue(
            raw.get(),
            c"user_compute_stream".as_ptr(),
            gpu.stream.raw()
        ))?;
        call!(SessionOptionsAppendExecutionProvider_CUDA_V2(session, raw.get()))
    }
}

fn on_device(options: &ProviderOptions, gpu: &Gpu) -> ProviderOptions {
    let mut options = options.clone();
    options.insert("device_id".to_owned(), gpu.stream.device().to_string());
    options
}

/// Options as two C arrays.
struct Entries {
    _text: [Vec<CString>; 2],
    pointers: [Vec<*const c_char>; 2],
}

impl Entries {
    fn of(options: &ProviderOptions) -> Self {
        let text: [Vec<_>; 2] =
            options.iter().map(|(key, value)| (c_text(key), c_text(value))).unzip().into();
        let pointers = text.each_ref().map(|list| list.iter().map(|text| text.as_ptr()).collect());
        Self { _text: text, pointers }
    }

    fn raw(&self) -> (*const *const c_char, *const *const c_char, usize) {
        (self.pointers[0].as_ptr(), self.pointers[1].as_ptr(), self.pointers[0].len())
    }
}
