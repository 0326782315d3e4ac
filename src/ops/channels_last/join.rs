//! Concat along the channels, of whole maps or of slices of them.

use std::ops::Range;

use super::convolution::Source;
use super::{INPUT, Output, declare, dims_of, is_wide, with_maps};
use crate::cpu::Cpu;
use crate::cuda::{Gpu, Pointer, twin};
use crate::ops::slices::{Slices, rows_of};
use crate::ops::standalone::Case;
use crate::ops::window::CpuOnly;
use crate::ops::{Attributes, Call, Declaration, Dim, Op, Port, Shapes};
use crate::{Result, ensure};

/// As in kernels/channels_last.cu.
pub const MOST_PARTS: usize = 8;

pub const PARTS: [Port; MOST_PARTS] = {
    let mut parts = [Port::main("part").optional(); MOST_PARTS];
    parts[0] = Port::main("part");
    parts
};

pub const JOIN: Declaration = declare(
    "ChannelsLastConcat",
    &PARTS,
    |attributes| Ok(Box::new(Join::parse(attributes)?)),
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

/// Inputs that are read as their concatenation.
pub struct Maps {
    pub shape: [usize; 4],
    /// The number of each input, and the channels that are read of it.
    parts: Vec<(usize, Range<usize>)>,
}

impl Maps {
    pub fn new<Device>(
        call: &Call<Device>,
        inputs: impl Iterator<Item = usize>,
        slices: &Slices,
    ) -> Result<Self> {
        let [images, height, width, _] = call.dims(INPUT)?;
        let (own, mut parts) = ([images, height, width], Vec::new());
        for (slice, input) in inputs.enumerate() {
            let [pixels @ .., _] = call.dims::<4>(input)?;
            ensure!(
                pixels == own,
                "maps of {own:?} and {pixels:?} images, rows and columns cannot be joined"
            );
            parts.push((input, slices.channels(slice, call, input)?));
        }
        Ok(Self { shape: [images, height, width, parts.iter().map(|(_, own)| own.len()).sum()], parts })
    }

    pub fn read<'a>(&self, call: &Call<'a, Cpu<'a>>, read: impl FnOnce(Source) -> Result<()>) -> Result<()> {
        let values: Vec<_> =
            self.parts.iter().map(|&(input, _)| call.floats(input)).collect::<Result<_>>()?;
        let mut parts = Vec::new();
        for ((input, channels), values) in self.parts.iter().zip(&values) {
            parts.push(rows_of(values, call.input(*input)?.shape(), channels.clone()));
        }
        read(Source { parts: &parts, images: self.shape[0], size: [self.shape[1], self.shape[2]] })
    }
}

pub struct Join {
    slices: Slices,
    cpu_only: CpuOnly,
}

impl Join {
    pub fn parse(attributes: &Attributes) -> Result<Self> {
        Ok(Self {
            slices: Slices::parse(attributes, MOST_PARTS)?,
            cpu_only: CpuOnly::among(attributes, &["slices"]),
        })
    }

    pub fn maps<Device>(&self, call: &Call<Device>) -> Result<Maps> {
        let last = (0..MOST_PARTS).rfind(|&part| call.optional(part).is_some());
        Maps::new(call, 0..=last.unwrap_or(0), &self.slices)
    }
}

impl Op for Join {
    fn output_shapes(&self, inputs: &Shapes) -> Vec<Option<Vec<Dim>>> {
        let [images, height, width, _] = dims_of(inputs, INPUT);
        let add = |sum: usize, part| sum.checked_add(self.slices.dim(part, inputs.dim(part, 3)).size()?);
        vec![Some(vec![
            images,
            height,
            width,
            Dim::Fixed(0).map(|none| (0..inputs.0.len()).try_fold(none, add)),
        ])]
    }

    fn run_cpu(&self, call: &Call<Cpu>) -> Result<()> {
        let join = |source: Source| call.fill_floats(0, None, |output| source.join(&call.device, output));
        self.maps(call)?.read(call, join)
    }

    fn run_cuda(&self, call: &Call<Gpu>) -> Result<()> {
        self.cpu_only.refuse()?;
        let Maps { shape, parts: maps } = self.maps(call)?;
        let (mut parts, mut starts, mut reads_wide) =
            ([Pointer::default(); MOST_PARTS], [0; MOST_PARTS + 1], true);
        let values = call.output_floats(0, None)?;
        for (part, channels) in maps.into_iter().map(|(part, channels)| (part, channels.len())) {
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
