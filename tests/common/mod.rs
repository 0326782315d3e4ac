//! Runs a case on every target, and compares outputs with a reference.
#![allow(dead_code, reason = "each test program uses its own part")]

#[path = "../simulator/mod.rs"]
pub mod simulator;

use std::process::Command;

use proptest::test_runner::{Config, RngSeed};
use rustops::Result;
use rustops::cpu::simd::supported_levels;
use rustops::cpu::{Cpu, SerialHost};
use rustops::cuda::{Stream, has_kernels};
use rustops::ops::standalone::Case;
use rustops::ops::{Declaration, find, private_registry, registry};
use rustops::tensor::{DType, HostTensor};

pub use simulator::simulator;

const CUDA: &str = "CUDA";

/// A new stream on the simulator, or on the real GPU that was asked for.
pub fn stream() -> Stream {
    let device = std::env::var(simulator::REAL_GPU).map(|device| device.parse().expect("a GPU's number"));
    if device.is_err() {
        simulator();
    }
    Stream::new(device.unwrap_or(0)).unwrap()
}

/// A command that runs a test of the caller's module in a process of its own. Inside that process, `None`.
pub fn rerun(test: &str) -> Option<Command> {
    const MARK: &str = "RUSTOPS_TEST_RERUN";
    let mut command = Command::new(std::env::current_exe().unwrap());
    let caller = std::thread::current();
    let (module, _) = caller.name().and_then(|name| name.rsplit_once("::")).expect("a test's thread");
    command.args([&format!("{module}::{test}"), "--exact"]).env(MARK, "1").env("RUST_BACKTRACE", "0");
    std::env::var_os(MARK).is_none().then_some(command)
}

/// The same `cases` on every run.
pub fn seeded(cases: u32) -> Config {
    Config { cases, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::default() }
}

pub fn declaration(op: &str) -> &'static Declaration {
    let by_own_name = || registry().chain(private_registry()).find(|own| own.name == op);
    find("mmdeploy", op).or_else(by_own_name).expect("a registered op")
}

/// Every way in which this machine can run the case: a label, and the outputs.
pub fn run_everywhere(op: &str, case: &Case) -> Vec<(String, Result<Vec<HostTensor>>)> {
    let declaration = declaration(op);
    let mut runs = Vec::new();
    for level in supported_levels() {
        // The second setting cuts the work finely, and treats every input as a constant.
        for (threads, prepared) in [(1, false), (16, true)] {
            let cpu = Cpu { host: &SerialHost, level, threads };
            let outputs = case.build(declaration).and_then(|mut built| {
                if prepared {
                    case.prepare_cpu(&mut *built, cpu)?;
                }
                case.run_cpu(declaration, &*built, cpu)
            });
            runs.push((format!("{op} on {level:?}, cut for {threads} threads"), outputs));
        }
    }
    if declaration.has_cuda() && has_kernels() {
        let outputs =
            case.build(declaration).and_then(|built| case.run_cuda(declaration, &*built, &stream()));
        runs.push((format!("{op} on {CUDA}"), outputs));
    }
    runs
}

/// A reference's output. NaN must be matched by NaN.
#[derive(Clone, Debug)]
pub struct Expected {
    pub shape: Vec<usize>,
    pub values: Vec<f64>,
}

impl From<&HostTensor> for Expected {
    fn from(tensor: &HostTensor) -> Self {
        Self { shape: tensor.shape().to_vec(), values: tensor.to_f64() }
    }
}

/// Asserts the outputs on every target. `tolerance` is absolute up to 1, and relative beyond.
/// An f16 output is also allowed its rounding.
#[track_caller]
pub fn assert_outputs(op: &str, case: &Case, expected: &[Expected], tolerance: f64) {
    assert_outputs_by_device(op, case, expected, [tolerance; 2]);
}

/// For an op whose CUDA kernel rounds more than its CPU kernel, as when it hands f16 factors to cuBLAS.
#[track_caller]
pub fn assert_outputs_by_device(op: &str, case: &Case, expected: &[Expected], [on_cpu, on_cuda]: [f64; 2]) {
    for (target, outputs) in run_everywhere(op, case) {
        let tolerance = if target.ends_with(CUDA) { on_cuda } else { on_cpu };
        assert_run(&target, outputs, expected, tolerance);
    }
}

/// For a case with attributes that only the CPU implements, which a GPU must refuse.
#[track_caller]
pub fn assert_outputs_on_cpu_only(op: &str, case: &Case, expected: &[Expected], tolerance: f64) {
    for (target, outputs) in run_everywhere(op, case) {
        if target.ends_with(CUDA) {
            assert!(outputs.is_err_and(|error| error.message.contains("only for the CPU")), "{target}");
        } else {
            assert_run(&target, outputs, expected, tolerance);
        }
    }
}

#[track_caller]
fn assert_run(target: &str, outputs: Result<Vec<HostTensor>>, expected: &[Expected], tolerance: f64) {
    let outputs = outputs.unwrap_or_else(|error| panic!("{target}: {error}"));
    assert_eq!(outputs.len(), expected.len(), "{target}: number of outputs");
    for (output, (actual, expected)) in outputs.iter().zip(expected).enumerate() {
        assert_eq!(actual.shape(), expected.shape, "{target}: shape of output {output}");
        let values = actual.to_f64();
        assert_eq!(values.len(), expected.values.len(), "{target}: length of output {output}");
        let allowed = match actual.dtype() {
            DType::F32 => tolerance,
            DType::F16 => tolerance + 2f64.powi(-11),
            _ => 0.0,
        };
        for (index, (got, &want)) in values.into_iter().zip(&expected.values).enumerate() {
            let is_close = want.is_finite() && (got - want).abs() <= allowed * want.abs().max(1.0);
            assert!(
                is_close || got == want || (got.is_nan() && want.is_nan()),
                "{target}: output {output}[{index}] is {got}, not {want}"
            );
        }
    }
}

/// Asserts that every target refuses the case, with all of `parts` in its message.
#[track_caller]
pub fn assert_refused(op: &str, case: &Case, parts: &[&str]) {
    for (target, outputs) in run_everywhere(op, case) {
        let Err(error) = outputs else { panic!("{target} accepted the case") };
        assert!(parts.iter().all(|part| error.message.contains(part)), "{target}: {error}");
    }
}

/// Replaces about one value in five with one that a careless kernel would index by.
pub fn make_wild(tensor: &mut HostTensor, rng: &mut fastrand::Rng) {
    const WILD: [f32; 8] = [f32::NAN, f32::INFINITY, f32::NEG_INFINITY, 1e30, -1e30, 3e9, -3e9, 70_000.0];
    for value in tensor.values_mut::<f32>() {
        if rng.u8(..5) == 0 {
            *value = WILD[rng.usize(..WILD.len())];
        }
    }
}

/// Bilinear interpolation of a row-major plane that is zero outside.
pub fn sample_with_zeros(plane: &[f64], [height, width]: [usize; 2], y: f64, x: f64) -> f64 {
    if !(y > -1.0 && y < height as f64 && x > -1.0 && x < width as f64) {
        return 0.0;
    }
    let mut sum = 0.0;
    for i in [y.floor(), y.floor() + 1.0] {
        for j in [x.floor(), x.floor() + 1.0] {
            if i >= 0.0 && i < height as f64 && j >= 0.0 && j < width as f64 {
                sum += (1.0 - (y - i).abs()) * (1.0 - (x - j).abs()) * plane[i as usize * width + j as usize];
            }
        }
    }
    sum
}
