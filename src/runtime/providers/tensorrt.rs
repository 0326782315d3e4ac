//! The TensorRT provider, and its caches.

use std::path::Path;

use libloading::os::unix::{Library, RTLD_LAZY};
use ort::sys::OrtSessionOptions;
use sha2::{Digest, Sha256};

use super::{Entries, on_device};
use crate::cuda::device_info;
use crate::runtime::api::{Owned, call, get};
use crate::runtime::{Gpu, ProviderOptions, Runtime, STANDARD_DEFORM_CONV};
use crate::{Error, Result};

/// # Safety
/// As for [`super::append`].
pub unsafe fn append(
    runtime: &Runtime,
    session: *mut OrtSessionOptions,
    gpu: &Gpu,
    options: &ProviderOptions,
    content: &[&[u8]],
) -> Result<()> {
    // SAFETY: ORT copies the options. The stream comes last, since an update resets every other field.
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
        options.remove(STANDARD_DEFORM_CONV);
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

/// ORT names a cached engine after the graph's structure alone, so it would load one with another model's
/// weights, or fail on one from another TensorRT. Each combination gets a folder of its own instead.
fn separate_caches(
    options: &mut ProviderOptions,
    runtime: &Runtime,
    gpu: &Gpu,
    content: &[&[u8]],
) -> Result<()> {
    // As in ORT, the timing cache goes where the engines do, unless it has a path of its own.
    let engines = options.get("trt_engine_cache_path").cloned().unwrap_or_default();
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
        let path = options.entry(format!("trt_{cache}_cache_path")).or_insert_with(|| engines.clone());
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
