//! Checks and times one 3x3 deformable convolution on a GPU, for `make gpu-check`.
//!
//! Takes the channels, height and width, and prints the milliseconds of each precision as JSON.

#[path = "../tests/common/mod.rs"]
mod common;

use std::time::{Duration, Instant};

use rustops::cpu::{Cpu, SerialHost};
use rustops::cuda::Stream;
use rustops::ops::standalone::Case;
use rustops::ops::{Uploaded, find};
use rustops::tensor::HostTensor;
use rustops::{Result, ensure};

/// Runs between waits, so that a wait's own cost does not count. As in tools/gpu_check/op_timings.py.
const BURST: u32 = 20;
const PATIENCE: Duration = Duration::from_millis(300);

fn main() -> Result<()> {
    let sizes: Vec<usize> = std::env::args().skip(1).map(|size| size.parse().expect("a size")).collect();
    let case = layer(sizes.try_into().expect("channels, height and width"));
    let (half, stream) = (case.to_half(), common::stream());
    let mut times = serde_json::Map::new();
    for (precision, case, tolerance) in [("f32", &case, 1e-4), ("tf32", &case, 1e-2), ("f16", &half, 1e-2)] {
        let declaration = find("mmdeploy", "MMCVModulatedDeformConv2d").expect("a registered op");
        let mut op = case.build(declaration)?;
        let uploaded = Uploaded::new(case, declaration, &stream)?;
        uploaded.prepare(&mut *op)?;
        let best = best_time(&stream, || uploaded.queue(&*op, precision == "tf32"))?;
        times.insert(precision.into(), (best.as_secs_f64() * 1e3).into());

        let on_cpu = case.run_cpu(declaration, &*op, Cpu::new(&SerialHost))?[0].to_f64();
        let mut errors =
            uploaded.download()?[0].to_f64().into_iter().zip(on_cpu).map(|(got, want)| got - want);
        ensure!(errors.all(|error| error.abs() < tolerance), "{precision} differs from the CPU's result");
    }
    println!("{}", serde_json::Value::from(times));
    Ok(())
}

fn layer([channels, height, width]: [usize; 3]) -> Case {
    let rng = &mut fastrand::Rng::with_seed(0);
    let scale = (9.0 * channels as f32).sqrt().recip();
    Case::default()
        .int("padding", 1)
        .input(HostTensor::random(&[1, channels, height, width], -1.0..1.0, rng))
        .input(HostTensor::random(&[1, 18, height, width], -3.0..3.0, rng))
        .input(HostTensor::random(&[1, 9, height, width], 0.0..1.0, rng))
        .input(HostTensor::random(&[channels, channels, 3, 3], -scale..scale, rng))
        .input(HostTensor::random(&[channels], -1.0..1.0, rng))
}

fn best_time(stream: &Stream, queue: impl Fn() -> Result<()>) -> Result<Duration> {
    // The first run loads the kernels and cuBLAS.
    queue().and(stream.synchronize())?;
    let (begun, mut best) = (Instant::now(), Duration::MAX);
    while begun.elapsed() < PATIENCE {
        let start = Instant::now();
        (0..BURST).try_for_each(|_| queue()).and(stream.synchronize())?;
        best = best.min(start.elapsed() / BURST);
    }
    Ok(best)
}
