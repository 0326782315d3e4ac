//! Launches kernels/deform_attention.cu.

use super::{Attention, LOCATIONS, SHAPES, STARTS, Sizes, VALUE, WEIGHTS, bad_level};
use crate::Result;
use crate::cuda::{Fault, Floats, Gpu, Grid, Ints, View, twin};
use crate::ops::Call;
use crate::ops::standalone::Case;
use crate::tensor::HostTensor;

/// Bytes in the widest load.
const WIDE: usize = 16;

twin! {
    "deform_attention.cu": Sums;
    pub struct Sums {
        value: Floats,
        locations: Floats,
        weights: Floats,
        output: Floats,
        pixels: i32,
        heads: i32,
        channels: i32,
        queries: i32,
        points: i32,
        elements: i32,
        is_wide: bool,
    }
}

twin! {
    "deform_attention.cu": Attention;
    struct Levels {
        sums: Sums,
        shapes: Ints,
        starts: Ints,
        bad_level: Fault,
        levels: i32,
    }
}

impl Sums {
    /// Allocates the output. `inputs` numbers the value, the locations and the weights.
    pub fn new(call: &Call<Gpu>, sizes: Sizes, inputs: [usize; 3]) -> Result<(Self, Grid)> {
        let Sizes { pixels, heads, channels, queries, points } = sizes;
        let (value, output) = (call.floats(inputs[0])?, call.output_floats(0, None)?);
        let elements = call.input(inputs[0])?.shape()[0] * queries * heads * channels;
        let bytes = [channels * value.element_size(), value.address().addr(), output.address().addr()];
        let is_wide = bytes.iter().all(|bytes| bytes % WIDE == 0);
        let sums = Self {
            value,
            locations: call.floats(inputs[1])?,
            weights: call.floats(inputs[2])?,
            output,
            pixels: pixels as i32,
            heads: heads as i32,
            channels: channels as i32,
            queries: queries as i32,
            points: points as i32,
            elements: elements as i32,
            is_wide,
        };
        Ok((sums, Grid::over(if is_wide { elements * value.element_size() / WIDE } else { elements })))
    }
}

pub fn example(rng: &mut fastrand::Rng) -> Case {
    Case::default()
        .input(HostTensor::random(&[2, 41, 3, 16], -1.0..1.0, rng))
        .input(HostTensor::new(&[2, 2], &[5i64, 7, 2, 3]))
        .input(HostTensor::new(&[2], &[0i64, 35]))
        .input(HostTensor::random(&[2, 5, 3, 2, 4, 2], -0.2..1.2, rng))
        .input(HostTensor::random(&[2, 5, 3, 2, 4], 0.0..0.5, rng))
}

pub fn attend(call: &Call<Gpu>) -> Result<()> {
    let (sizes, levels) = Attention::sizes(call)?;
    let (sums, grid) = Sums::new(call, sizes, [VALUE, LOCATIONS, WEIGHTS])?;
    let levels = Levels {
        sums,
        shapes: call.ints(SHAPES)?,
        starts: call.ints(STARTS)?,
        bad_level: call.device.fault(move |level| bad_level(level as usize, sizes.pixels))?,
        levels: levels as i32,
    };
    // SAFETY: `sizes` checked the shapes, and the kernel checks each level and coordinate.
    unsafe { call.device.launch("deform_attention_levels", grid, &levels) }
}
