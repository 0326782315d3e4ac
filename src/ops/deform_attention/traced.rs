//! What a traced attention becomes. Its levels' sizes are on the host, so a GPU gets them as parameters.

use super::cuda::Sums;
use super::{OUTPUT, Sizes, cpu};
use crate::cpu::Cpu;
use crate::cuda::{Gpu, twin};
use crate::ops::standalone::Case;
use crate::ops::{Call, Declaration, Dim, Op, Port, Shapes};
use crate::tensor::{DType, HostTensor};
use crate::{Result, ensure};

/// `MOST_LEVELS` in kernels/deform_attention.cu.
const MOST_LEVELS: usize = 16;

/// The value, the locations and the weights.
const OPERANDS: [usize; 3] = [0, 1, 2];
/// The shape of each level's map, end to end: [images * heads, channels, height, width].
const MAP_SHAPES: usize = 3;

pub const TRACED: Declaration = Declaration {
    inputs: &[
        Port::main("value"),
        Port::any("sampling_locations"),
        Port::any("attention_weights"),
        Port::fixed("map_shapes", DType::I64),
    ],
    outputs: OUTPUT,
    host_inputs: &[MAP_SHAPES],
    cuda_example: Some(example),
    ..Declaration::private("TracedDeformableAttention", |attributes| {
        let levels = attributes.size("levels", 1, None)?;
        ensure!(levels <= MOST_LEVELS, "attribute 'levels' is {levels}, over the limit of {MOST_LEVELS}");
        Ok(Box::new(Traced { levels }))
    })
};

fn example(rng: &mut fastrand::Rng) -> Case {
    let mut case = super::cuda::example(rng).int("levels", 2);
    case.inputs.drain(super::SHAPES..=super::STARTS);
    case.input(HostTensor::new(&[8], &[6i64, 16, 5, 7, 6, 16, 2, 3]))
}

twin! {
    "deform_attention.cu": Traced::Level;
    struct Level {
        height: i32,
        width: i32,
        first: i32,
    }
}

twin! {
    "deform_attention.cu": Traced;
    struct Parameters {
        sums: Sums,
        table: [Level; MOST_LEVELS],
        levels: i32,
    }
}

struct Traced {
    levels: usize,
}

impl Traced {
    fn sizes<Device>(&self, call: &Call<Device>) -> Result<Sizes> {
        let (sizes, levels) = Sizes::of_levels(call, OPERANDS)?;
        ensure!(levels == self.levels, "{} does not have {} levels", call.describe(OPERANDS[1]), self.levels);
        call.expect_shape(MAP_SHAPES, &[4 * levels], OPERANDS[1])?;
        ensure!(call.input(MAP_SHAPES)?.dtype() == DType::I64, "{} must be i64", call.name(MAP_SHAPES));
        Ok(sizes)
    }
}

/// Each level's height, width and first pixel.
fn level_table(sizes: &Sizes, map_shapes: &[i64]) -> Result<[[i64; 3]; MOST_LEVELS]> {
    let (mut table, mut start) = ([[0; 3]; MOST_LEVELS], 0);
    for (number, &[_, _, height, width]) in map_shapes.as_chunks().0.iter().enumerate() {
        table[number] = [height, width, start];
        sizes.check_level(number, table[number])?;
        start += height * width;
    }
    Ok(table)
}

impl Op for Traced {
    fn output_shapes(&self, inputs: &Shapes) -> Vec<Option<Vec<Dim>>> {
        let [value, locations, _] = OPERANDS;
        let width = inputs.dim(value, 2).times(inputs.dim(value, 3));
        vec![Some(vec![inputs.dim(value, 0), inputs.dim(locations, 1), width])]
    }

    fn run_cpu(&self, call: &Call<Cpu>) -> Result<()> {
        let sizes = self.sizes(call)?;
        let table = level_table(&sizes, &call.ints(MAP_SHAPES)?)?;
        let anchor = |point| sizes.anchor(point, self.levels, |number| table[number]);
        cpu::attend(call, sizes, OPERANDS, None, anchor, |_| [0.0; 2])
    }

    fn run_cuda(&self, call: &Call<Gpu>) -> Result<()> {
        let sizes = self.sizes(call)?;
        let table = level_table(&sizes, call.host_input(MAP_SHAPES)?.values())?;
        // Only a map with no pixels can have a longer side.
        let table = table.map(|level| level.map(|size| size.min(i32::MAX.into()) as i32));
        let table = table.map(|[height, width, first]| Level { height, width, first });
        let (sums, grid) = Sums::new(call, sizes, OPERANDS)?;
        let parameters = Parameters { sums, table, levels: self.levels as i32 };
        // SAFETY: the shapes and the levels are checked, and the kernel checks each coordinate.
        unsafe { call.device.launch("deform_attention_traced", grid, &parameters) }
    }
}
