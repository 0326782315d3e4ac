//! PointPillars' scatter of pillars onto a bird's-eye view: each pillar claims its cell, and each cell then
//! copies its pillar.

use half::f16;

use crate::cpu::lists::ScratchList;
use crate::cpu::{Cpu, Scratch, SharedSlice};
use crate::cuda::{Fault, Floats, Gpu, Grid, Ints, Pointer, twin};
use crate::ops::standalone::Case;
use crate::ops::{Attributes, Call, Declaration, Dim, Op, Port, Shapes};
use crate::tensor::{DType, Element, HostTensor};
use crate::{Result, bail, ensure};

const FEATURES: usize = 0;
const COORDS: usize = 1;
const COUNTS: usize = 2;

/// Cells that one task writes, in every channel. Long runs of zeros are the quickest to write.
const TASK_CELLS: usize = 1 << 15;
/// ScatterBEV's parameters, of which the last is the count.
const PARAMS: usize = 5;

pub const PILLAR_SCATTER: Declaration = Declaration {
    inputs: &[Port::main("features"), Port::any("coords"), Port::any("counts")],
    outputs: &[Port::main("output")],
    cuda_example: Some(|rng| {
        let coords: Vec<_> = (0..2 * 9 * 4).map(|_| rng.i32(0..4)).collect();
        let case = Case::default().ints("dense_shape", &[4, 5]).input(HostTensor::random(
            &[2, 9, 11],
            -1.0..1.0,
            rng,
        ));
        case.input(HostTensor::new(&[2, 9, 4], &coords)).input(HostTensor::new(&[2], &[7i32, 9]))
    }),
    ..Declaration::new("PPScatterPlugin", |attributes| Scatter::build(attributes, false))
};

pub const SCATTER_BEV: Declaration = Declaration {
    name: "ScatterBEV",
    inputs: &[Port::main("features"), Port::any("coords"), Port::any("params")],
    build: |attributes| Scatter::build(attributes, true),
    cuda_example: Some(|rng| {
        let case =
            Case::default().ints("dense_shape", &[4, 5]).input(HostTensor::random(&[9, 11], -1.0..1.0, rng));
        let params = HostTensor::new(&[1, 1, 1, PARAMS], &[0.0, 0.0, 0.0, 0.0, f32::from_bits(7)]);
        case.input(HostTensor::random(&[1, 1, 9, 4], 0.0..3.9, rng)).input(params)
    }),
    ..PILLAR_SCATTER
};

twin! {
    "scatter.cu": Pillars;
    struct Pillars {
        features: Floats,
        output: Floats,
        coords: Ints,
        counts: Ints,
        float_coords: Floats,
        params: Floats,
        bad_count: Fault,
        bad_cell: Fault,
        owners: Pointer<i32>,
        images: i32,
        pillars: i32,
        channels: i32,
        height: i32,
        width: i32,
    }
}

struct Scatter {
    /// (height, width)
    map: [usize; 2],
    /// ScatterBEV's form: one image, and floats for coordinates and count.
    has_params: bool,
}

/// A call's sizes, checked against each other.
#[derive(Clone, Copy)]
struct Sizes {
    images: usize,
    /// Of each image, padding included.
    pillars: usize,
    channels: usize,
}

fn bad_count(image: usize, pillars: usize) -> String {
    format!("the count of image {image} must be a whole number from 0 to its {pillars} pillars")
}

fn bad_cell(pillar: usize, [height, width]: [usize; 2]) -> String {
    format!("the coordinates of pillar {pillar} are outside the map of {height} x {width}")
}

impl Scatter {
    fn build(attributes: &Attributes, has_params: bool) -> Result<Box<dyn Op>> {
        /// KITTI's grid, which is compiled into ScatterBEV.
        const KITTI: [usize; 2] = [496, 432];
        Ok(Box::new(Self {
            map: attributes.pair("dense_shape", 1, has_params.then_some(KITTI))?,
            has_params,
        }))
    }

    fn sizes<Device>(&self, call: &Call<Device>) -> Result<Sizes> {
        let shape = call.input(FEATURES)?.shape();
        let (images, pillars, channels) = match (shape, self.has_params) {
            (&[pillars, channels], _) => (1, pillars, channels),
            (&[images, pillars, channels], false) => (images, pillars, channels),
            (&[first, second, channels], true) => (1, first * second, channels),
            _ => bail!("{} must have 2 or 3 axes", call.describe(FEATURES)),
        };
        if self.has_params {
            call.expect_shape(COORDS, &[1, 1, pillars, 4], FEATURES)?;
            ensure!(
                call.input(COUNTS)?.len() == PARAMS,
                "{} must hold {PARAMS} values",
                call.describe(COUNTS)
            );
        } else {
            call.expect_shape(COORDS, &[&shape[..shape.len() - 1], &[4]].concat(), FEATURES)?;
            call.expect_shape(COUNTS, &[images], FEATURES)?;
        }
        Ok(Sizes { images, pillars, channels })
    }

    /// For each cell of each image, the last pillar that names it, or -1.
    fn owners<'a>(&self, call: &Call<'a, Cpu<'a>>, sizes: Sizes) -> Result<Scratch<'a, i32>> {
        if !self.has_params {
            let (coords, counts) = (call.ints(COORDS)?, call.ints(COUNTS)?);
            return self.claim(&call.device, sizes, |index| coords[index], |image| counts[image]);
        }
        let (coords, count) = (call.floats(COORDS)?, call.floats(COUNTS)?[PARAMS - 1]);
        // NVIDIA's program stores an integer's bits in the float. No whole number has such bits but 0.
        let count = match count.to_bits() {
            bits if bits as usize <= sizes.pillars => bits.into(),
            _ if count.fract() == 0.0 => count as i64,
            _ => -1,
        };
        let whole = |index: usize| if coords[index] > -1.0 { coords[index] as i64 } else { -1 };
        self.claim(&call.device, sizes, whole, |_| count)
    }

    fn claim<'a>(
        &self,
        cpu: &Cpu<'a>,
        Sizes { images, pillars, .. }: Sizes,
        coordinate: impl Fn(usize) -> i64,
        count: impl Fn(usize) -> i64,
    ) -> Result<Scratch<'a, i32>> {
        let [height, width] = self.map;
        let mut owners = cpu.scratch(&[images, height, width])?;
        owners.fill(-1);
        for (image, owners) in owners.chunks_mut(height * width).enumerate() {
            // Here and below, a negative number wraps round to one that is too large.
            let count = count(image) as usize;
            ensure!(count <= pillars, "{}", bad_count(image, pillars));
            for pillar in image * pillars..image * pillars + count {
                let [y, x] = [2, 3].map(|axis| coordinate(4 * pillar + axis) as usize);
                ensure!(y < height && x < width, "{}", bad_cell(pillar, self.map));
                owners[y * width + x] = pillar as i32;
            }
        }
        Ok(owners)
    }

    fn scatter<'a, T: Element + Send + Sync>(&self, call: &Call<'a, Cpu<'a>>, sizes: Sizes) -> Result<()> {
        let (cpu, cells, output) = (&call.device, self.map[0] * self.map[1], call.output::<T>(0, None)?);
        if output.is_empty() {
            return Ok(());
        }
        let features: &[T] = bytemuck::cast_slice(call.input(FEATURES)?.bytes(cpu));
        let (owners, output, runs) =
            (self.owners(call, sizes)?, SharedSlice::new(output), cells.div_ceil(TASK_CELLS));
        cpu.for_each(sizes.images * runs, |task| {
            let (image, first) = (task / runs, task % runs * TASK_CELLS);
            let owners = &owners[image * cells + first..][..TASK_CELLS.min(cells - first)];
            let mut claims = ScratchList::new(cpu, &[owners.len()])?;
            let claimed = owners.iter().enumerate().filter(|(_, owner)| **owner >= 0);
            claims.extend(claimed.map(|(cell, &owner)| (cell, owner as usize * sizes.channels)));
            for channel in 0..sizes.channels {
                let start = (image * sizes.channels + channel) * cells + first;
                // SAFETY: no other task has these cells of this image.
                let run = unsafe { output.part(start..start + owners.len()) };
                bytemuck::fill_zeroes(run);
                claims.iter().for_each(|&(cell, source)| run[cell] = features[source + channel]);
            }
            Ok(())
        })
    }
}

impl Op for Scatter {
    fn output_shapes(&self, inputs: &Shapes) -> Vec<Option<Vec<Dim>>> {
        let (images, channels) = match inputs.of(FEATURES) {
            Some(&[images, _, channels]) if !self.has_params => (images, channels),
            Some(&[.., channels]) => (Dim::Fixed(1), channels),
            _ => (Dim::Unknown, Dim::Unknown),
        };
        vec![Some(vec![images, channels, Dim::Fixed(self.map[0]), Dim::Fixed(self.map[1])])]
    }

    fn batched_inputs(&self, inputs: &Shapes) -> &'static [usize] {
        match inputs.of(FEATURES) {
            Some([_, _, _]) if !self.has_params => &[FEATURES, COORDS, COUNTS],
            _ => &[],
        }
    }

    fn run_cpu(&self, call: &Call<Cpu>) -> Result<()> {
        let sizes = self.sizes(call)?;
        match call.input(FEATURES)?.dtype() {
            DType::F32 => self.scatter::<f32>(call, sizes),
            DType::F16 => self.scatter::<f16>(call, sizes),
            other => bail!("features: expected f32 or f16, not {other}"),
        }
    }

    fn run_cuda(&self, call: &Call<Gpu>) -> Result<()> {
        let (gpu, Sizes { images, pillars, channels }) = (&call.device, self.sizes(call)?);
        let (features, output) = (call.floats(FEATURES)?, call.output_floats(0, None)?);
        let (map @ [height, width], cells) = (self.map, self.map[0] * self.map[1]);
        if images * channels == 0 {
            return Ok(());
        }
        let ints = |input| if self.has_params { Ok(Ints::default()) } else { call.ints(input) };
        let floats = |input| if self.has_params { call.floats(input) } else { Ok(Floats::default()) };
        let parameters = Pillars {
            features,
            output,
            coords: ints(COORDS)?,
            counts: ints(COUNTS)?,
            float_coords: floats(COORDS)?,
            params: floats(COUNTS)?,
            bad_count: gpu.fault(move |image| bad_count(image as usize, pillars))?,
            bad_cell: gpu.fault(move |pillar| bad_cell(pillar as usize, map))?,
            owners: gpu.workspace(&[images, cells])?,
            images: images as i32,
            pillars: pillars as i32,
            channels: channels as i32,
            height: height as i32,
            width: width as i32,
        };
        // SAFETY: `sizes` checked the shapes, and the first kernel checks each count and coordinate.
        unsafe {
            gpu.fill(parameters.owners, images * cells, 0xff)?;
            gpu.launch("scatter_claim_cells", Grid::over(images * pillars.max(1)), &parameters)?;
            gpu.launch("scatter_pillars", Grid::channel_runs([images, channels, cells]), &parameters)
        }
    }
}
