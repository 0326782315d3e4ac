//! Execution providers. One that cannot start is an error, never a quiet run on the CPU.

use std::ffi::{CString, c_char};
use std::path::Path;

use libloading::os::unix::{Library, RTLD_LAZY};
use ort::sys::OrtSessionOptions;
use sha2::{Digest, Sha256};

use super::api::{Owned, call, get};
use super::{Gpu, ProviderOptions, Runtime, SessionOptions};
use crate::cuda::device_info;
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
                append_tensorrt(runtime, session, gpu, tensorrt, content).map_err(failed("TensorRT"))?;
            }
            append_cuda(session, gpu).map_err(failed("CUDA"))?;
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

unsafe fn append_tensorrt(
    runtime: &Runtime,
    session: *mut OrtSessionOptions,
    gpu: &Gpu,
    options: &ProviderOptions,
    content: &[&[u8]],
) -> Result<()> {
    // SAFETY: as in `append_cuda`.
    unsafe {
        let raw =
            Owned::new(get!(CreateTensorRTProviderOptions())?, ort::api().ReleaseTensorRTProviderOptions)?;
        let update = |options: &ProviderOptions| {
            let entries = Entries::of(options);
            let (keys, values, len) = entries.raw();
            call!(UpdateTensorRTProviderOptions(raw.get(), keys, values, len))
        };
        // The first update loads TensorRT, which can then be asked for its version.
        let mut options = on_device(options, gpu);
        update(&options)?;
        separate_caches(&mut options, runtime, gpu, content)?;
        update(&options)?;
        call!(UpdateTensorRTProviderOptionsWithValue(
            raw.get(),
            c"user_compute_stream".as_ptr(),
            gpu.stream.raw()
        ))?;
        call!(SessionOptionsAppendExecutionProvider_TensorRT_V2(session, raw.get()))
    }
}

fn on_device(options: &ProviderOptions, gpu: &Gpu) -> ProviderOptions {
    let mut options = options.clone();
    options.insert("device_id".to_owned(), gpu.stream.device().to_string());
    options
}

/// ORT names a cached engine after the graph's structure alone, so it would load one with another model's
/// weights, or fail on one from another TensorRT. Each combination gets a folder of its own instead.
fn separate_caches(
    options: &mut ProviderOptions,
    runtime: &Runtime,
    gpu: &Gpu,
    content: &[&[u8]],
) -> Result<()> {
    for (cache, holds_weights) in [("engine", true), ("timing", false)] {
        if options.get(&format!("trt_{cache}_cache_enable")).is_none_or(|enabled| enabled != "1") {
            continue;
        }
        let device = device_info(gpu.stream.device())?;
        let name = device.name.replace(|c: char| !c.is_ascii_alphanumeric(), "_");
        let mut folder = format!("{name}-trt{}-ort1.{}", tensorrt_version(runtime)?, runtime.minor_version);
        if holds_weights {
            let digest = content.iter().fold(Sha256::new(), Sha256::chain_update).finalize();
            folder += &format!("-{:.32x}", digest);
        }
        let path = options.entry(format!("trt_{cache}_cache_path")).or_default();
        let folder = Path::new(path).join(folder);
        std::fs::create_dir_all(&folder)
            .map_err(|error| Error::unavailable(format!("cannot create {}: {error}", folder.display())))?;
        *path = folder.display().to_string();
    }
    Ok(())
}

/// Asks the TensorRT that ORT's provider has loaded.
fn tensorrt_version(runtime: &Runtime) -> Result<String> {
    let provider = runtime.library.with_file_name("libonnxruntime_providers_tensorrt.so");
    let unknown =
        |_| Error::unavailable(format!("cannot learn TensorRT's version from {}", provider.display()));
    // SAFETY: nothing new is loaded, and TensorRT declares both functions so.
    unsafe {
        let library = Library::open(Some(&provider), RTLD_LAZY | libc::RTLD_NOLOAD).map_err(unknown)?;
        let number = |name: &str| library.get::<extern "C" fn() -> i32>(name).map(|function| function());
        let build = number("getInferLibBuildVersion").unwrap_or(0);
        Ok(format!("{}.{build}", number("getInferLibVersion").map_err(unknown)?))
    }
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
