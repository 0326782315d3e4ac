//! Builds and starts the simulator: the kernels compiled for the host, behind stand-ins for libcuda and libcublas.

use std::ffi::{OsStr, c_char};
use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::LazyLock;

use cudarc::driver::sys;
use libloading::Library;
use rustops::cuda::Stream;
use rustops::error::c_text;

/// Set to a GPU's number to run kernels on it, as `make gpu-check` does. That skips tests named `on_the_simulator_*`.
pub const REAL_GPU: &str = "RUSTOPS_TEST_GPU";

/// Names a folder whose .cu files replace those of the same name in kernels/.
const REPLACEMENTS: &str = "RUSTOPS_TEST_KERNELS";

/// Two simulated GPUs, which `rustops::cuda` finds in place of the real driver.
pub struct Simulator {
    driver: Library,
    _cublas: Library,
    _cudnn: Library,
}

/// What one thread has asked of the driver.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[repr(C)]
pub struct Activity {
    pub copies: usize,
    pub copied_bytes: usize,
    pub stream_waits: usize,
    /// Freeing a `Buffer` is one.
    pub device_waits: usize,
    /// Of a `Buffer`. Workspace does not count.
    pub allocations: usize,
    pub launches: usize,
}

/// Starts the simulator, once. This must come before the process first uses `rustops::cuda`.
pub fn simulator() -> &'static Simulator {
    static SIMULATOR: LazyLock<Simulator> = LazyLock::new(Simulator::start);
    &SIMULATOR
}

impl Simulator {
    fn start() -> Self {
        assert!(std::env::var_os(REAL_GPU).is_none(), "the simulator would hide the GPU that was asked for");
        let own = |name| root().join("tests/simulator").join(name);
        let driver =
            compile(&["driver.cpp", "blocks.cpp", "memory.cpp"].map(own), &["-Wl,-soname,libcuda.so"]);
        let cublas = compile(&[own("cublas.cpp")], &["-Wl,-soname,libcublas.so"]);
        let cudnn = compile(&[own("cudnn.cpp")], &["-Wl,-soname,libcudnn.so", "-O3"]);
        // SAFETY: these are our own libraries. Once one is loaded, a search for its soname finds it.
        let simulator = unsafe {
            let global =
                libloading::os::unix::Library::open(Some(&driver), libc::RTLD_NOW | libc::RTLD_GLOBAL);
            Self {
                driver: global.unwrap().into(),
                _cublas: Library::new(&cublas).unwrap(),
                _cudnn: Library::new(&cudnn).unwrap(),
            }
        };
        let replacements = std::env::var_os(REPLACEMENTS).map(|folder| files(folder.as_ref(), "cu"));
        // The first module that has a kernel's name wins.
        for source in replacements.into_iter().flatten().chain(files(&root().join("kernels"), "cu")) {
            simulator.add_kernels(source);
        }
        simulator
    }

    pub fn add_kernels(&self, source: PathBuf) {
        let module = c_text(compile(&[source], &["--kernels"]).to_str().unwrap());
        // SAFETY: this is the function's type in driver.cpp.
        let is_added = unsafe {
            let add = self.driver.get::<unsafe extern "C" fn(*const c_char) -> bool>("simulator_add_module");
            add.unwrap()(module.as_ptr())
        };
        assert!(is_added, "{module:?} does not load");
    }

    /// What the calling thread has asked for since it last called this.
    pub fn take_activity(&self) -> Activity {
        // SAFETY: this is the function's type in driver.cpp.
        unsafe { self.driver.get::<extern "C" fn() -> Activity>("simulator_take_activity") }.unwrap()()
    }

    /// Pinned host memory, with arbitrary contents. It is never freed.
    pub fn pinned(&self, stream: &Stream, bytes: usize) -> &'static mut [u8] {
        stream.make_current().unwrap();
        let mut start = std::ptr::null_mut();
        // SAFETY: the memory is new, and large enough.
        unsafe {
            sys::cuMemHostAlloc(&mut start, bytes.max(1), sys::CU_MEMHOSTALLOC_PORTABLE).result().unwrap();
            std::slice::from_raw_parts_mut(start.cast(), bytes)
        }
    }
}

/// Runs a test with `right` changed to `wrong` in a file of kernels/, asserts that it fails, and returns its output.
#[track_caller]
pub fn plant_bug(test: &mut Command, file: &str, right: &str, wrong: &str) -> String {
    let source = fs::read_to_string(root().join("kernels").join(file)).unwrap();
    assert!(source.contains(right), "{file} no longer has '{right}'");
    let folder = tempfile::tempdir().unwrap();
    fs::write(folder.path().join(file), source.replace(right, wrong)).unwrap();
    let run = test.env(REPLACEMENTS, folder.path()).env("PROPTEST_MAX_SHRINK_ITERS", "0").output().unwrap();
    assert!(!run.status.success(), "'{wrong}' went unnoticed");
    String::from_utf8_lossy(&run.stdout).into_owned()
}

pub fn root() -> &'static Path {
    env!("CARGO_MANIFEST_DIR").as_ref()
}

fn files(folder: &Path, extension: &str) -> Vec<PathBuf> {
    let paths = fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().path());
    let mut paths: Vec<_> = paths.filter(|path| path.extension() == Some(OsStr::new(extension))).collect();
    paths.sort();
    paths
}

/// Returns a shared library, which is built only once.
fn compile(sources: &[PathBuf], flags: &[&str]) -> PathBuf {
    let run =
        Command::new(root().join("tests/simulator/compile")).args(flags).args(sources).output().unwrap();
    assert!(run.status.success(), "{}", String::from_utf8_lossy(&run.stderr));
    String::from_utf8(run.stdout).unwrap().trim_end().into()
}
