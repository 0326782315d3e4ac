//! Holds an op's CUDA kernel to its CPU kernel, before a model relies on it.

use std::collections::BTreeSet;

use parking_lot::Mutex;

use super::Declaration;
use super::standalone::Case;
use crate::cpu::{Cpu, SerialHost};
use crate::cuda::Stream;
use crate::tensor::{DType, HostTensor};
use crate::{Error, Result};

/// Runs the op's example, from two seeds, on `device` and on the CPU, in f32 and f16, and fails if they differ.
/// A pass is remembered. A failure is not, since its cause may be a passing lack of memory.
pub fn self_check(declaration: &Declaration, device: usize) -> Result<()> {
    static PASSED: Mutex<BTreeSet<(&str, usize)>> = Mutex::new(BTreeSet::new());
    let Some(example) = declaration.cuda_example else { return Ok(()) };
    let mut passed = PASSED.lock();
    if passed.contains(&(declaration.name, device)) {
        return Ok(());
    }
    let stream = Stream::new(device)?;
    let cases = [0, 1].map(|seed| example(&mut fastrand::Rng::with_seed(seed)));
    let halves = declaration.types.contains(&DType::F16).then(|| cases.each_ref().map(Case::to_half));
    for case in cases.iter().chain(halves.iter().flatten()) {
        compare(declaration, case, &stream).map_err(|error| {
            Error::unavailable(format!("{} failed its self-check on GPU {device}: {error}", declaration.name))
        })?;
    }
    passed.insert((declaration.name, device));
    Ok(())
}

fn compare(declaration: &Declaration, case: &Case, stream: &Stream) -> Result<()> {
    let op = case.build(declaration)?;
    let on_cpu = case.run_cpu(declaration, &*op, Cpu::new(&SerialHost))?;
    let on_gpu = case.run_cuda(declaration, &*op, stream)?;
    let shapes = |outputs: &[HostTensor]| outputs.iter().map(|output| output.shape().to_vec()).collect();
    let (cpu_shapes, gpu_shapes): (Vec<_>, Vec<_>) = (shapes(&on_cpu), shapes(&on_gpu));
    if cpu_shapes != gpu_shapes {
        return Err(Error::internal(format!("it gave shapes {gpu_shapes:?}, and the CPU {cpu_shapes:?}")));
    }
    for ((cpu, gpu), port) in on_cpu.iter().zip(&on_gpu).zip(declaration.outputs) {
        // Wide enough for another order of summing, and far too narrow for a wrong index.
        let tolerance = match cpu.dtype() {
            DType::F32 => 1e-3,
            DType::F16 => 1e-2,
            _ => 0.0,
        };
        for (index, (want, got)) in cpu.to_f64().into_iter().zip(gpu.to_f64()).enumerate() {
            let is_close = want.is_finite() && (got - want).abs() <= tolerance * want.abs().max(1.0);
            if !(is_close || got == want || got.is_nan() && want.is_nan()) {
                let (name, dtype) = (port.name, cpu.dtype());
                return Err(Error::internal(format!(
                    "{dtype} {name}[{index}] is {got}, and {want} on the CPU"
                )));
            }
        }
    }
    Ok(())
}
