//! PSANet's mask: spreads each pixel's window of attention over the whole map.

use half::f16;

use crate::cpu::Cpu;
use crate::cuda::{Floats, Gpu, Grid, twin};
use crate::ops::standalone::Case;
use crate::ops::{Attributes, Call, Declaration, Dim, Op, Port, Shapes};
use crate::tensor::{DType, Element, HostTensor};
use crate::{Result, bail, ensure};

pub const PSA_MASK: Declaration = Declaration {
    inputs: &[Port::main("input")],
    outputs: &[Port::main("output")],
    cuda_example: Some(|rng| {
        let case = Case::default().int("psa_type", (rng.get_seed() % 2) as i64).ints("mask_size", &[3, 4]);
        case.input(HostTensor::random(&[2, 12, 4, 5], -1.0..1.0, rng))
    }),
    ..Declaration::new("MMCVPSAMask", PsaMask::build)
};

twin! {
    "scatter.cu": PsaMask;
    struct Parameters {
        input: Floats,
        output: Floats,
        count: i32,
        map: [i32; 2],
        window: [i32; 2],
        distributes: bool,
    }
}

struct PsaMask {
    /// (height, width)
    window: [usize; 2],
    /// Whether an output plane belongs to the pixel whose window it shows, and not to the pixel seen.
    distributes: bool,
}

impl PsaMask {
    fn build(attributes: &Attributes) -> Result<Box<dyn Op>> {
        let distributes = attributes.choice("psa_type", &["collect", "distribute"], None)? == 1;
        Ok(Box::new(Self { window: attributes.pair("mask_size", 1, None)?, distributes }))
    }

    fn shape<Device>(&self, call: &Call<Device>) -> Result<[usize; 4]> {
        let (shape, [height, width]) = (call.dims::<4>(0)?, self.window);
        ensure!(
            shape[1] == height * width,
            "{} must have a channel for each of {height} x {width} places",
            call.describe(0)
        );
        Ok(shape)
    }

    /// A task writes the planes of one row of pixels.
    fn spread<T: Element + Send + Sync>(&self, call: &Call<Cpu>) -> Result<()> {
        let ([_, places, height, width], cpu) = (self.shape(call)?, &call.device);
        let input: &[T] = bytemuck::cast_slice(call.input(0)?.bytes(cpu));
        let (area, [half_height, half_width]) = (height * width, self.window.map(|side| (side - 1) / 2));
        // The window's columns that reach the map from some pixel.
        let columns = (half_width + 1).saturating_sub(width)..self.window[1].min(half_width + width);
        let (left, right) =
            (half_width.saturating_sub(columns.start), columns.end.saturating_sub(half_width + 1));
        let (before, after) = if self.distributes { (left, right) } else { (right, left) };
        cpu.for_each_chunk(call.output::<T>(0, None)?, width * area, |task, planes| {
            let (image, plane_y) = (&input[task / height * places * area..], task % height);
            let mut near = cpu.scratch::<T>(&[columns.len(), width])?;
            bytemuck::fill_zeroes(planes);
            for y in 0..height {
                let (own_y, seen_y) = if self.distributes { (plane_y, y) } else { (y, plane_y) };
                let Some(row) = (seen_y + half_height).checked_sub(own_y).filter(|&row| row < self.window[0])
                else {
                    continue;
                };
                // Each column lies on another page, so what is read of it is fetched in one go.
                for (index, near) in near.chunks_exact_mut(width).enumerate() {
                    let used = left.saturating_sub(index)..width.min(width + left - index);
                    let start = (row * self.window[1] + columns.start + index) * area + own_y * width;
                    near[used.clone()].copy_from_slice(&image[start..][used]);
                }
                for (plane_x, plane) in planes.chunks_mut(area).enumerate() {
                    let xs = plane_x.saturating_sub(before)..width.min(plane_x + after + 1);
                    let (own_x, seen_x) =
                        if self.distributes { (plane_x, xs.start) } else { (xs.start, plane_x) };
                    let step = if self.distributes { width as isize } else { 1 - width as isize };
                    let (near, mut at) = (&*near, (seen_x + left - own_x) * width + own_x);
                    for value in &mut plane[y * width..][xs] {
                        (*value, at) = (near[at], at.wrapping_add_signed(step));
                    }
                }
            }
            Ok(())
        })
    }
}

impl Op for PsaMask {
    fn output_shapes(&self, inputs: &Shapes) -> Vec<Option<Vec<Dim>>> {
        let (height, width) = (inputs.dim(0, 2), inputs.dim(0, 3));
        vec![Some(vec![inputs.dim(0, 0), height.times(width), height, width])]
    }

    fn batched_inputs(&self, _: &Shapes) -> &'static [usize] {
        &[0]
    }

    fn run_cpu(&self, call: &Call<Cpu>) -> Result<()> {
        match call.input(0)?.dtype() {
            DType::F32 => self.spread::<f32>(call),
            DType::F16 => self.spread::<f16>(call),
            other => bail!("input: expected f32 or f16, not {other}"),
        }
    }

    fn run_cuda(&self, call: &Call<Gpu>) -> Result<()> {
        let [images, _, height, width] = self.shape(call)?;
        let count = images * (height * width).pow(2);
        let parameters = Parameters {
            input: call.floats(0)?,
            output: call.output_floats(0, None)?,
            count: count as i32,
            map: [height as i32, width as i32],
            window: self.window.map(|side| side as i32),
            distributes: self.distributes,
        };
        // SAFETY: `count` is the size of the output, and the kernel reads only places of the window.
        unsafe { call.device.launch("scatter_psa_mask", Grid::over(count), &parameters) }
    }
}
