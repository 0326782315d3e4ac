//! The one ORT of this process, with its logger and thread pools.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use libloading::os::unix::{RTLD_GLOBAL, RTLD_LOCAL};
use ort::environment::{Environment, GlobalThreadPoolOptions};
use ort::logging::LogLevel;
use parking_lot::Mutex;
use tracing::{Level, debug, error, info, warn};

use super::export::{OrtApiBase, adopt};
use super::shared_object;
use crate::cpu::available_threads;
use crate::error::guard;
use crate::workarounds::ort::disable_telemetry;
use crate::{Error, Result, bail, ensure};

/// The sizes of the pools that sessions share, each counting the thread that calls.
#[derive(Clone, Copy, Debug)]
pub struct Pools {
    pub intra: usize,
    pub inter: usize,
}

impl Default for Pools {
    /// ORT's own default counts the host's cores, whatever the container may use.
    fn default() -> Self {
        Self { intra: available_threads(), inter: 1 }
    }
}

pub struct Runtime {
    pub library: PathBuf,
    /// 32 for ORT 1.32.
    pub minor_version: u32,
    pub(super) pools: Pools,
    pub(super) environment: Environment,
}

impl Runtime {
    /// Loads the first of `candidates` that exists. Later calls return that runtime, since it is never unloaded.
    ///
    /// A candidate that exists but does not load is an error: the next would be a second copy in the process.
    pub fn start(candidates: &[PathBuf], pools: Pools) -> Result<&'static Self> {
        static RUNTIME: Mutex<Option<&'static Runtime>> = Mutex::new(None);
        let mut runtime = RUNTIME.lock();
        if let Some(runtime) = *runtime {
            return Ok(runtime);
        }
        let tried = |count: usize| {
            let paths: Vec<_> = candidates[..count].iter().map(|path| path.display().to_string()).collect();
            format!("Tried: {}", paths.join(", "))
        };
        let Some(index) = candidates.iter().position(|path| path.exists()) else {
            return Err(Error::unavailable(format!(
                "ONNX Runtime was not found. {}",
                tried(candidates.len())
            )));
        };
        let loaded = Self::load(&candidates[index], pools);
        let loaded = loaded.map_err(|error| Error::unavailable(format!("{error}. {}", tried(index + 1))))?;
        Ok(runtime.insert(Box::leak(Box::new(loaded))))
    }

    fn load(path: &Path, pools: Pools) -> Result<Self> {
        let library = std::path::absolute(path).map_err(Error::invalid)?;
        // SAFETY: the variable is set already, but in a Triton that was started by hand. See the function.
        unsafe { disable_telemetry() };
        let handle = shared_object::open(&library, RTLD_LOCAL)?;
        // SAFETY: this is the function's signature in every release, and the library stays loaded.
        let minor_version = unsafe {
            let Ok(base) = handle.get::<extern "C" fn() -> &'static OrtApiBase>("OrtGetApiBase") else {
                bail!("{} is not ONNX Runtime: it has no OrtGetApiBase", library.display());
            };
            adopt(base())?
        };
        let shared = GlobalThreadPoolOptions::default().with_intra_threads(pools.intra)?;
        let shared = shared.with_inter_threads(pools.inter)?;
        let builder = ort::init().with_name("rustops").with_telemetry(false).with_logger(Arc::new(forward));
        let environment = builder.with_global_thread_pool(shared).build()?;
        environment.set_log_level(if tracing::enabled!(Level::TRACE) {
            LogLevel::Verbose
        } else {
            LogLevel::Warning
        });
        info!(
            "using ONNX Runtime 1.{minor_version} from {}, with {} shared threads",
            library.display(),
            pools.intra
        );
        Ok(Self { library, minor_version, pools, environment })
    }

    /// Loads a user's op library, to learn why ORT could not before asking it to.
    pub(super) fn open_op_library(&self, path: &Path) -> Result<()> {
        // Libraries often call OrtGetApiBase without linking ORT.
        shared_object::open(&self.library, RTLD_GLOBAL)?;
        let library = shared_object::open(path, RTLD_LOCAL)?;
        // SAFETY: the symbol is only looked up.
        let has_entry = unsafe { library.get::<*const ()>("RegisterCustomOps") }.is_ok();
        ensure!(
            has_entry,
            "{} does not export RegisterCustomOps. In C++, declare it extern \"C\"",
            path.display()
        );
        Ok(())
    }
}

fn forward(level: LogLevel, _category: &str, session: &str, _location: &str, message: &str) {
    let _ = guard(|| {
        match level {
            LogLevel::Verbose | LogLevel::Info => debug!("ONNX Runtime ({session}): {message}"),
            LogLevel::Warning => warn!("ONNX Runtime ({session}): {message}"),
            LogLevel::Error | LogLevel::Fatal => error!("ONNX Runtime ({session}): {message}"),
        }
        Ok(())
    });
}
