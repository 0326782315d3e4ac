//! Times the convolutions on each instruction set that this machine has, on one thread.

use std::time::Instant;

use rustops::cpu::simd::supported_levels;
use rustops::cpu::{Cpu, SerialHost};
use rustops::ops::standalone::Case;
use rustops::ops::{private_registry, registry};
use rustops::tensor::HostTensor;

fn main() -> rustops::Result<()> {
    let rng = &mut fastrand::Rng::with_seed(0);
    let mut random = |shape: &[usize]| HostTensor::random(shape, -2.0..2.0, rng);
    let (image, bias) = (random(&[1, 256, 46, 80]), random(&[256]));
    let deformable = Case::default().int("padding", 1).input(image).input(random(&[1, 18, 46, 80]));
    let deformable = deformable.input(random(&[1, 9, 46, 80])).input(random(&[256, 256, 3, 3]));
    let mut plain = |kernel: usize, precision: &str| {
        let case = Case::default().ints("pads", &[kernel as i64 / 2; 4]).text("precision", precision);
        case.input(random(&[1, 46, 80, 256])).input(random(&[256, kernel, kernel, 256])).input(bias.clone())
    };
    let plain = [(3, "exact"), (1, "exact"), (1, "fast")]
        .map(|(kernel, precision)| ("ChannelsLastConv", plain(kernel, precision)));
    let cases = Vec::from_iter([("MMCVModulatedDeformConv2d", deformable)].into_iter().chain(plain));

    println!("\n256 x 46 x 80, 1 thread, ms\n");
    println!("| | deformable 3x3 | plain 3x3 | plain 1x1 | 1x1 in int16 |\n|---|---:|---:|---:|---:|");
    for level in supported_levels() {
        let cpu = Cpu { host: &SerialHost, level, threads: 1 };
        print!("| {} |", format!("{level:?}").split('(').next().unwrap_or_default());
        for (name, case) in &cases {
            let declaration =
                registry().chain(private_registry()).find(|op| op.name == *name).expect("our op");
            let mut op = case.build(declaration)?;
            case.prepare_cpu(&mut *op, cpu)?;
            let mut best = f64::INFINITY;
            for _ in 0..10 {
                let start = Instant::now();
                case.run_cpu(declaration, &*op, cpu)?;
                best = best.min(start.elapsed().as_secs_f64());
            }
            print!(" {:.1} |", best * 1e3);
        }
        println!();
    }
    Ok(())
}
