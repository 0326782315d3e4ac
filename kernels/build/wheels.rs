//! Compiles kernels that load from driver 525 on, with the wheels in tools/requirements/cuda12.txt.
//!
//! PyPI has no nvcc 12, so its steps are taken here: NVRTC writes PTX, ptxas assembles that for each
//! architecture, and nvFatbin packs it all.

use std::ffi::{CString, c_char, c_int, c_void};
use std::path::{Path, PathBuf};
use std::process::Command;
use std::{fs, ptr};

use libloading::Library;

use crate::kernels::{Compiler, OLDEST, run};
use crate::nvcc::Nvcc;

/// nvcc includes the C library's headers unasked, and NVRTC has none. These are their constants.
const NVRTC_OPTIONS: [&str; 10] = [
    "--std=c++17",
    "-DINT_MAX=2147483647",
    "-DINT_MIN=(-INT_MAX - 1)",
    "-DUINT_MAX=4294967295u",
    "-DLLONG_MAX=9223372036854775807ll",
    "-DLLONG_MIN=(-LLONG_MAX - 1)",
    "-DFLT_MAX=3.402823466e38f",
    "-DFLT_MIN=1.175494351e-38f",
    "-DINFINITY=__int_as_float(0x7f800000)",
    "-DNAN=__int_as_float(0x7fc00000)",
];
/// Which kinds of compression a driver reads depends on its age.
const FATBIN_OPTIONS: [&str; 2] = ["-64", "-compress=false"];
/// Its GPUs came with CUDA 13, so nvcc assembles their code, and no older driver will pick that.
const AFTER_CUDA_12: u32 = 110;

type Handle = *mut c_void;
type Text = *const c_char;

/// Calls a function that returns a status, with arguments of the stated types.
macro_rules! status {
    ($library:expr, $function:ident($($argument:expr => $type:ty),*)) => {
        $library
            .get::<unsafe extern "C" fn($($type),*) -> c_int>(stringify!($function))
            .expect("the library has the function")($($argument),*)
    };
}

macro_rules! call {
    ($library:expr, $function:ident $arguments:tt) => {
        assert_eq!(status!($library, $function $arguments), 0, "{} failed", stringify!($function))
    };
}

pub struct Wheels {
    folder: PathBuf,
    nvrtc: Library,
    nvfatbin: Library,
    /// NVRTC looks for this by name, and so finds it only if it is loaded already.
    _builtins: Library,
    nvcc: Option<Nvcc>,
}

impl Wheels {
    /// `folder` is where pip put them.
    pub fn open(folder: PathBuf, nvcc: Option<Nvcc>) -> Self {
        let load = |wheel: &str, name: &str| {
            let libraries = folder.join("nvidia").join(wheel).join("lib");
            let file = names_in(&libraries).into_iter().find(|file| file.starts_with(name));
            let path = libraries.join(file.as_deref().unwrap_or(name));
            // SAFETY: NVIDIA's libraries are fit to load.
            unsafe { Library::new(&path) }.unwrap_or_else(|error| panic!("{}: {error}", path.display()))
        };
        Self {
            _builtins: load("cuda_nvrtc", "libnvrtc-builtins.so"),
            nvrtc: load("cuda_nvrtc", "libnvrtc.so"),
            nvfatbin: load("nvfatbin", "libnvfatbin.so"),
            folder,
            nvcc,
        }
    }

    /// Ends with a NUL. A warning fails the build.
    fn translate(&self, source: &Path) -> Vec<u8> {
        let code = c_text(fs::read(source).expect("a readable kernel"));
        let name = c_text(source.display().to_string());
        let own = [format!("--gpu-architecture=compute_{OLDEST}"), "--include-path=kernels".to_owned()];
        let options = [&own.map(c_text)[..], &NVRTC_OPTIONS.map(c_text)].concat();
        let options: Vec<_> = options.iter().map(|option| option.as_ptr()).collect();
        let (nvrtc, mut program, mut len) = (&self.nvrtc, ptr::null_mut(), 0);
        // SAFETY: the types are those in nvrtc.h, and each buffer is as long as NVRTC asked for.
        unsafe {
            call!(nvrtc, nvrtcCreateProgram(
                &mut program => *mut Handle, code.as_ptr() => Text, name.as_ptr() => Text,
                0 => c_int, ptr::null() => *const Text, ptr::null() => *const Text
            ));
            let status = status!(nvrtc, nvrtcCompileProgram(
                program => Handle, options.len() as c_int => c_int, options.as_ptr() => *const Text
            ));
            call!(nvrtc, nvrtcGetProgramLogSize(program => Handle, &mut len => *mut usize));
            let mut log = vec![0; len];
            call!(nvrtc, nvrtcGetProgramLog(program => Handle, log.as_mut_ptr() => *mut u8));
            assert!(status == 0 && len <= 1, "{}", String::from_utf8_lossy(&log));
            call!(nvrtc, nvrtcGetPTXSize(program => Handle, &mut len => *mut usize));
            let mut ptx = vec![0; len];
            call!(nvrtc, nvrtcGetPTX(program => Handle, ptx.as_mut_ptr() => *mut u8));
            call!(nvrtc, nvrtcDestroyProgram(&mut program => *mut Handle));
            ptx
        }
    }

    /// Returns ptxas' report.
    fn assemble(&self, ptx: &Path, architecture: u32, cubin: &Path) -> String {
        let (mut command, options) = match &self.nvcc {
            Some(nvcc) if architecture == AFTER_CUDA_12 => {
                (nvcc.command(), ["--cubin", "--Werror=all-warnings"])
            }
            _ => (
                Command::new(self.folder.join("nvidia/cuda_nvcc/bin/ptxas")),
                ["--verbose", "--warning-as-error"],
            ),
        };
        run(command.args(options).arg(format!("-arch=sm_{architecture}")).arg(ptx).arg("-o").arg(cubin))
    }

    fn pack(&self, ptx: &[u8], cubins: &[(u32, Vec<u8>)]) -> Vec<u8> {
        let options = FATBIN_OPTIONS.map(c_text);
        let options = options.each_ref().map(|option| option.as_ptr());
        let (nvfatbin, mut fatbin, mut len) = (&self.nvfatbin, ptr::null_mut(), 0);
        let (unnamed, oldest) = (c"".as_ptr(), c_text(OLDEST.to_string()));
        // SAFETY: the types are those in nvFatbin.h, and the buffer is as long as nvFatbin asked for.
        unsafe {
            call!(nvfatbin, nvFatbinCreate(
                &mut fatbin => *mut Handle, options.as_ptr() => *const Text, options.len() => usize
            ));
            for (architecture, cubin) in cubins {
                let architecture = c_text(architecture.to_string());
                call!(nvfatbin, nvFatbinAddCubin(
                    fatbin => Handle, cubin.as_ptr() => *const u8, cubin.len() => usize,
                    architecture.as_ptr() => Text, unnamed => Text
                ));
            }
            call!(nvfatbin, nvFatbinAddPTX(
                fatbin => Handle, ptx.as_ptr() => *const u8, ptx.len() => usize,
                oldest.as_ptr() => Text, unnamed => Text, unnamed => Text
            ));
            call!(nvfatbin, nvFatbinSize(fatbin => Handle, &mut len => *mut usize));
            let mut bytes = vec![0; len];
            call!(nvfatbin, nvFatbinGet(fatbin => Handle, bytes.as_mut_ptr() => *mut u8));
            call!(nvfatbin, nvFatbinDestroy(&mut fatbin => *mut Handle));
            bytes
        }
    }
}

impl Compiler for Wheels {
    fn identity(&self) -> String {
        // pip's records are named after the wheels' versions.
        let (wheels, nvcc) = (names_in(&self.folder), self.nvcc.as_ref().map(Nvcc::identity));
        format!("{NVRTC_OPTIONS:?} {FATBIN_OPTIONS:?} {wheels:?} {nvcc:?}")
    }

    fn is_pinned(&self) -> bool {
        true
    }

    fn knows(&self, architecture: u32) -> bool {
        architecture != AFTER_CUDA_12 || self.nvcc.as_ref().is_some_and(|nvcc| nvcc.knows(architecture))
    }

    fn compile(&self, source: &Path, architectures: &[u32], fatbin: &Path) -> String {
        let [ptx_file, cubin_file] = ["ptx", "cubin"].map(|extension| fatbin.with_extension(extension));
        let ptx = self.translate(source);
        fs::write(&ptx_file, &ptx[..ptx.len() - 1]).expect("OUT_DIR is writable");
        let (mut report, mut cubins) = (String::new(), Vec::new());
        for &architecture in architectures {
            report += &self.assemble(&ptx_file, architecture, &cubin_file);
            cubins.push((architecture, fs::read(&cubin_file).expect("ptxas wrote it")));
        }
        fs::write(fatbin, self.pack(&ptx, &cubins)).expect("OUT_DIR is writable");
        report
    }
}

fn names_in(folder: &Path) -> Vec<String> {
    let entries = fs::read_dir(folder).unwrap_or_else(|error| panic!("{}: {error}", folder.display()));
    let mut names: Vec<_> = entries.flatten().map(|entry| entry.file_name().display().to_string()).collect();
    names.sort();
    names
}

fn c_text(text: impl Into<Vec<u8>>) -> CString {
    CString::new(text).expect("text without a NUL")
}
