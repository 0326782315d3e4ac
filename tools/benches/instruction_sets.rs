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
    let deformable = Case::default().int("padding", 1).input(image.clone()).input(random(&[1, 18, 46, 80]));
    let deformable = deformable.input(random(&[1, 9, 46, 80])).input(random(&[256, 256, 3, 3]));
    let mut plain = |kernel: usize| {
        let weight = random(&[256, 256, kernel, kernel]);
        Case::default()
            .ints("pads", &[kernel as i64 / 2; 4])
            .input(image.clone())
            .input(weight)
            .input(bias.clone())
    };
    let cases =
        [("MMCVModulatedDeformConv2d", deformable), ("PackedConv", plain(3)), ("PackedConv", plain(1))];

    println!(
        "\n256 x 46 x 80, 1 thread, ms\n\n| | deformable 3x3 | plain 3x3 | plain 1x1 |\n|---|---:|---:|---:|"
    );
    for level in supported_levels() {
        let cpu = Cpu { host: &SerialHost, level, threads: 1 };
        print!("| {} |", format!("{level:?}").split('(').next().unwrap_or_default());
        for (name, case) in &cases {
            let declaration =
                registry().chain(private_registry()).find(|op| op.name == *name).expect("our op");
            let case = case.clone().packed(declaration)?;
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
