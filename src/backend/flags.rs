//! The server's `--backend-config=rustops,key=value` flags.

use std::collections::BTreeMap;
use std::num::NonZeroU32;
use std::path::{Path, PathBuf};

use serde::Deserialize;

use crate::cpu::matmul::Precision;
use crate::memory::host;
use crate::runtime::Pools;
use crate::settings::Settings;
use crate::{Error, Result};

const LIBRARY_NAMES: [&str; 2] = ["libonnxruntime.so", "libonnxruntime.so.1"];

#[derive(Clone)]
pub struct Flags {
    /// Where to look for ORT, in order.
    pub libraries: Vec<PathBuf>,
    pub pools: Pools,
    /// Whether all models, or none, use the shared pools. Unset: those that give no thread count do.
    pub shares_threads: Option<bool>,
    /// For the models that name none.
    pub precision: Precision,
    pub default_max_batch_size: u32,
    pub tracks_gpu_memory: bool,
    /// The bytes that CPU sessions may hold together.
    pub memory_limit: usize,
    /// Where `rustops serve` marks the requests that nobody waits for.
    pub tickets: Option<PathBuf>,
}

impl Flags {
    pub fn parse(config: &serde_json::Value, own_folder: &Path) -> Result<Self> {
        let entries =
            Option::<BTreeMap<String, String>>::deserialize(&config["cmdline"]).map_err(Error::internal)?;
        let mut settings = Settings::new("backend flag", entries.iter().flatten());

        // A second copy of ORT beside the stock backend's would collide with it.
        let stock_folder =
            settings.text("backend-directory").map(|folder| Path::new(folder).join("onnxruntime"));
        let folders = stock_folder.as_deref().into_iter().chain([own_folder]);
        let libraries = match settings.text("onnxruntime-library") {
            Some(path) => vec![path.into()],
            None => folders.flat_map(|folder| LIBRARY_NAMES.map(|name| folder.join(name))).collect(),
        };
        let flags = Self {
            libraries,
            tickets: settings.text("tickets").map(Into::into),
            pools: Pools {
                intra: settings.threads("intra_op_thread_count")?.unwrap_or(Pools::default().intra),
                inter: settings.threads("inter_op_thread_count")?.unwrap_or(Pools::default().inter),
            },
            shares_threads: settings.flag("enable-global-threadpool")?,
            precision: settings.precision()?.unwrap_or_default(),
            default_max_batch_size: settings.number("default-max-batch-size")?.unwrap_or(4),
            tracks_gpu_memory: settings.flag("triton-backend-memory-tracker")?.unwrap_or(false),
            memory_limit: match settings.number::<NonZeroU32>("memory-limit-mib")? {
                Some(mebibytes) => (mebibytes.get() as usize) << 20,
                // The rest is for requests, responses and Triton itself.
                None => host::total()? / 4 * 3,
            },
        };
        // Triton passes its own settings along with ours.
        for key in ["auto-complete-config", "min-compute-capability"] {
            settings.text(key);
        }
        settings.warn_of_unknown("--backend-config");
        Ok(flags)
    }
}
