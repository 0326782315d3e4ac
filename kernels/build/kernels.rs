//! Turns each file in kernels/ into a fatbin, whichever the compiler.

use std::hash::{DefaultHasher, Hash, Hasher};
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::Mutex;
use std::{env, fs, thread};

/// Code for one of these also runs on its later minor versions.
const ARCHITECTURES: [u32; 6] = [75, 80, 90, 100, 110, 120];
const DEBUG_ARCHITECTURES: [u32; 1] = [80];
/// That of the PTX, which serves any GPU that no machine code covers.
pub const OLDEST: u32 = ARCHITECTURES[0];
/// No kernel may spill registers on one of these.
const NO_SPILLS: [u32; 2] = [80, 90];

pub trait Compiler: Sync {
    /// Changes whenever the same source might give other code.
    fn identity(&self) -> String;

    /// Whether kernels are tuned for this very release. Another's spills are only warned of.
    fn is_pinned(&self) -> bool;

    fn knows(&self, architecture: u32) -> bool;

    /// Writes a fatbin with machine code for `architectures`, and PTX. Returns ptxas' report on resources.
    fn compile(&self, source: &Path, architectures: &[u32], fatbin: &Path) -> String;
}

/// Returns a table entry, in Rust, for each source.
pub fn compile_all(compiler: &dyn Compiler, out: &Path) -> Vec<String> {
    let is_debug = env::var("PROFILE").is_ok_and(|profile| profile == "debug");
    let mut architectures = if is_debug { DEBUG_ARCHITECTURES.to_vec() } else { ARCHITECTURES.to_vec() };
    architectures.retain(|&architecture| compiler.knows(architecture));

    // Each is named after all that it is made from, so that only what changed is compiled again.
    let read = |file: &PathBuf| fs::read(file).expect("a readable kernel");
    let mut shared = DefaultHasher::new();
    (compiler.identity(), &architectures).hash(&mut shared);
    files("cuh").iter().for_each(|header| read(header).hash(&mut shared));
    let (mut entries, mut missing) = (Vec::new(), Vec::new());
    for source in files("cu") {
        let mut hasher = shared.clone();
        read(&source).hash(&mut hasher);
        let family = source.file_stem().expect("a file name").display().to_string();
        let fatbin = out.join(format!("{family}-{:x}.fatbin", hasher.finish()));
        entries.push(format!("({family:?}, &Fatbin(*include_bytes!({fatbin:?}))),"));
        missing.extend((!fatbin.exists()).then_some((source, fatbin)));
    }

    // The longest are taken first, so that no job is left alone with one at the end.
    missing.sort_by_cached_key(|(source, _)| read(source).len());
    let missing = Mutex::new(missing);
    let next = || missing.lock().expect("taking one cannot panic").pop();
    let jobs = env::var("NUM_JOBS").ok().and_then(|jobs| jobs.parse().ok()).unwrap_or(1);
    thread::scope(|scope| {
        for _ in 0..jobs {
            scope.spawn(|| {
                while let Some((source, fatbin)) = next() {
                    let unchecked = fatbin.with_extension("unchecked");
                    check_spills(
                        &compiler.compile(&source, &architectures, &unchecked),
                        compiler.is_pinned(),
                    );
                    fs::rename(unchecked, fatbin).expect("OUT_DIR is writable");
                }
            });
        }
    });
    entries
}

/// All that a tool printed. Its failure is the build's.
pub fn run(command: &mut Command) -> String {
    let run = command.output();
    let run = run.unwrap_or_else(|error| panic!("cannot run {}: {error}", command.get_program().display()));
    let report = String::from_utf8_lossy(&[run.stdout, run.stderr].concat()).into_owned();
    assert!(run.status.success(), "{report}");
    report
}

fn files(extension: &str) -> Vec<PathBuf> {
    let paths = fs::read_dir("kernels").expect("kernels/ exists").flatten().map(|entry| entry.path());
    let mut paths: Vec<_> =
        paths.filter(|path| path.extension().is_some_and(|own| own == extension)).collect();
    paths.sort();
    paths
}

fn check_spills(report: &str, is_fatal: bool) {
    for kernel in report.split("Compiling entry function").skip(1) {
        let is_held = NO_SPILLS.iter().any(|number| kernel.contains(&format!("for 'sm_{number}'")));
        if is_held && !kernel.contains(" 0 bytes spill stores, 0 bytes spill loads") {
            assert!(!is_fatal, "a kernel spills registers:{kernel}");
            println!(
                "cargo::warning=a kernel spills registers:{}",
                kernel.lines().next().unwrap_or_default()
            );
        }
    }
}
