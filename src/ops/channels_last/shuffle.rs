//! ShuffleNet's shuffle, which deals a map's channels out from its groups in turn.

use super::declare_for_cpu;
use super::join::{Join, PARTS};
use crate::cpu::Cpu;
use crate::cpu::rows::{Rows, RowsMut};
use crate::cpu::transpose::transpose_block;
use crate::ops::{Call, Declaration, Dim, Op, Shapes};
use crate::{Result, ensure};

/// It reads what a ChannelsLastConcat would make.
pub const SHUFFLE: Declaration = declare_for_cpu("ChannelsLastShuffle", &PARTS, |attributes| {
    Ok(Box::new(Shuffle { join: Join::parse(attributes)?, groups: attributes.size("groups", 1, None)? }))
});

/// Those that are joined at once, and then shuffled while they are in the L1 cache.
const STAGED_PIXELS: usize = 16;

struct Shuffle {
    join: Join,
    groups: usize,
}

impl Op for Shuffle {
    fn output_shapes(&self, inputs: &Shapes) -> Vec<Option<Vec<Dim>>> {
        self.join.output_shapes(inputs)
    }

    fn run_cpu(&self, call: &Call<Cpu>) -> Result<()> {
        let (cpu, maps, groups) = (&call.device, self.join.maps(call)?, self.groups);
        let channels = maps.shape[3];
        ensure!(channels % groups == 0, "{channels} channels do not make {groups} groups");
        maps.read(call, |source| {
            call.fill_floats(0, None, |output| {
                RowsMut::dense(output, channels).for_each_band(cpu, 1, |pixels, mut band| {
                    let mut staged = cpu.scratch(&[STAGED_PIXELS.min(pixels.len()), channels])?;
                    for first in pixels.clone().step_by(STAGED_PIXELS) {
                        let own = first..pixels.end.min(first + STAGED_PIXELS);
                        source.copy_to(
                            cpu.level,
                            own.clone(),
                            0..channels,
                            &mut RowsMut::dense(&mut staged, channels),
                        );
                        for (pixel, joined) in own.zip(staged.chunks(channels)) {
                            let target = &mut RowsMut::dense(band.row(pixel - pixels.start), groups);
                            transpose_block(cpu.level, Rows::dense(joined, channels / groups), target);
                        }
                    }
                    Ok(())
                })
            })
        })
    }
}
