//! Concat along the channels.

use super::{INPUT, Output, declare, dims_of, fill, is_wide, offset, strides, with_maps};
use crate::cpu::Cpu;
use crate::cuda::{Gpu, Pointer, twin};
use crate::ops::standalone::Case;
use crate::ops::{Call, Declaration, Dim, Op, Port, Shapes};
use crate::{Result, ensure};

/// As in kernels/channels_last.cu.
pub const MOST_PARTS: usize = 8;

const PARTS: [Port; MOST_PARTS] = {
    let mut parts = [Port::main("part").optional(); MOST_PARTS];
    parts[0] = Port::main("part");
    parts
};

pub const JOIN: Declaration = declare(
    "ChannelsLastConcat",
    &PARTS,
    |_| Ok(Box::new(Join)),
    |rng| with_maps(Case::default(), &[&[2, 3, 5, 8], &[2, 3, 5, 24], &[2, 3, 5, 16]], rng),
);

twin! {
    "channels_last.cu": Join;
    struct Parameters {
        output: Output,
        parts: [Pointer<u8>; MOST_PARTS],
        starts: [i32; MOST_PARTS + 1],
    }
}

struct Join;

/// The output's shape, and the channels of each part.
fn shapes<Device>(call: &Call<Device>) -> Result<([usize; 4], Vec<usize>)> {
    let [images, height, width, _] = call.dims(INPUT)?;
    let mut widths = Vec::new();
    for part in (0..MOST_PARTS).take_while(|&part| call.optional(part).is_some()) {
        let [pixels @ .., channels] = call.dims::<4>(part)?;
        let own = [images, height, width];
        ensure!(pixels == own, "maps of {own:?} and {pixels:?} images, rows and columns cannot be joined");
        widths.push(channels);
    }
    ensure!((widths.len()..MOST_PARTS).all(|part| call.optional(part).is_none()), "a part is missing");
    Ok(([images, height, width, widths.iter().sum()], widths))
}

impl Op for Join {
    fn output_shapes(&self, inputs: &Shapes) -> Vec<Option<Vec<Dim>>> {
        let [images, height, width, _] = dims_of(inputs, INPUT);
        let add = |sum: usize, part| sum.checked_add(inputs.dim(part, 3).size()?);
        vec![Some(vec![
            images,
            height,
            width,
            Dim::Fixed(0).map(|none| (0..inputs.0.len()).try_fold(none, add)),
        ])]
    }

    fn run_cpu(&self, call: &Call<Cpu>) -> Result<()> {
        let (shape, widths) = shapes(call)?;
        let parts: Vec<_> = (0..widths.len()).map(|part| call.floats(part)).collect::<Result<_>>()?;
        call.fill_floats(0, None, |output| {
            fill(output, shape, |mut place| {
                let mut part = 0;
                while place[3] >= widths[part] {
                    (place[3], part) = (place[3] - widths[part], part + 1);
                }
                parts[part][offset(place, strides([shape[0], shape[1], shape[2], widths[part]]))]
            })
        })
    }

    fn run_cuda(&self, call: &Call<Gpu>) -> Result<()> {
        let (shape, widths) = shapes(call)?;
        let (mut parts, mut starts, mut reads_wide) =
            ([Pointer::default(); MOST_PARTS], [0; MOST_PARTS + 1], true);
        let values = call.output_floats(0, None)?;
        for (part, &channels) in widths.iter().enumerate() {
            (parts[part], starts[part + 1]) = (call.pointer(part)?, starts[part] + channels as i32);
            reads_wide &= is_wide(call.floats(part)?, channels);
        }
        let output = Output::new(values, shape, reads_wide);
        // SAFETY: the parts' channels add up to the output's.
        unsafe {
            call.device.launch("channels_last_join", output.grid(), &Parameters { output, parts, starts })
        }
    }
}
