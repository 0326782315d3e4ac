//! Bird's-eye-view pooling on the CPU: each cell of the output finds its interval, and sums it.

use std::ops::Range;

use bytemuck::Pod;
use fearless_simd::dispatch;

use super::{
    DEPTH, FEAT, LENGTHS, RANKS_BEV, RANKS_DEPTH, RANKS_FEAT, STARTS, Sizes, bad_interval, bad_rank,
    overlapping, shared_cell,
};
use crate::cpu::lists::ScratchList;
use crate::cpu::pixels::{Terms, sum_pixels, with_slack};
use crate::cpu::{Cpu, SharedSlice};
use crate::ops::Call;
use crate::tensor::DType;
use crate::{Error, Result, ensure};

/// Cells that one task sums. Few, because those near the cameras hold most of the points.
const TASK_CELLS: usize = 256;

const RANKS: [usize; 3] = [RANKS_DEPTH, RANKS_FEAT, RANKS_BEV];

pub fn pool(call: &Call<Cpu>, sizes: Sizes, output: &mut [f32]) -> Result<()> {
    if output.is_empty() {
        return Ok(());
    }
    // Widening the usual int32 ranks would take as long as pooling them.
    if let [Some(depth), Some(feat), Some(bev)] =
        RANKS.map(|input| call.optional(input).filter(|ranks| ranks.dtype() == DType::I32))
    {
        let ranks =
            [depth, feat, bev].map(|ranks| bytemuck::cast_slice::<u8, i32>(ranks.bytes(&call.device)));
        return pool_by(call, sizes, ranks, output);
    }
    let [depth, feat, bev] = RANKS.map(|input| call.ints(input));
    pool_by::<i64>(call, sizes, [&depth?, &feat?, &bev?], output)
}

fn pool_by<T: Pod + Into<i64> + Sync>(
    call: &Call<Cpu>,
    sizes: Sizes,
    ranks: [&[T]; 3],
    output: &mut [f32],
) -> Result<()> {
    let (cpu, [depth_ranks, feat_ranks, bev_ranks]) = (&call.device, ranks);
    let mut cells = cpu.scratch::<[u32; 2]>(&[sizes.cells])?;
    cells.fill([0; 2]);
    let mut total = 0;
    for (interval, (&start, &length)) in call.ints(STARTS)?.iter().zip(&*call.ints(LENGTHS)?).enumerate() {
        if length == 0 {
            continue;
        }
        ensure!(
            start >= 0 && length > 0 && length <= sizes.points as i64 - start,
            "{}",
            bad_interval(interval, sizes.points)
        );
        total += length as usize;
        ensure!(total <= sizes.points, "{}", overlapping(sizes.points));
        let (start, cell) = (start as usize, bev_ranks[start as usize].into() as usize);
        ensure!(cell < sizes.cells, "{}", bad_rank(call.name(RANKS_BEV), start, sizes.cells));
        ensure!(cells[cell] == [0; 2], "{}", shared_cell(cell));
        cells[cell] = [start as u32, start as u32 + length as u32];
    }

    let (depth, feat) = (call.floats(DEPTH)?, call.floats(FEAT)?);
    let longer = with_slack(cpu, &feat, sizes.channels)?;
    let (depth, feat) = (&*depth, longer.as_deref().unwrap_or(&feat));
    let names = [RANKS_DEPTH, RANKS_FEAT].map(|input| call.name(input));
    let sum_cell = |[start, end]: [u32; 2], output: &mut [f32]| {
        let points = start as usize..end as usize;
        check_ranks(names[0], depth_ranks, points.clone(), sizes.depths)?;
        check_ranks(names[1], feat_ranks, points.clone(), sizes.pixels)?;
        let interval =
            Interval { depth, depth_ranks: &depth_ranks[points.clone()], feat_ranks: &feat_ranks[points] };
        dispatch!(cpu.level, simd => sum_pixels(simd, feat, sizes.pixels, &interval, output));
        Ok(())
    };
    if sizes.has_channels_first {
        return write_planes(cpu, sizes.channels, &cells, sum_cell, output);
    }
    cpu.for_each_chunk(output, TASK_CELLS * sizes.channels, |task, output| {
        let mut own = cells[task * TASK_CELLS..].iter().zip(output.chunks_exact_mut(sizes.channels));
        own.try_for_each(|(&cell, output)| sum_cell(cell, output))
    })
}

/// Writes an output whose channels come first. Most cells of a volume are empty, so only the others are summed.
fn write_planes(
    cpu: &Cpu,
    channels: usize,
    cells: &[[u32; 2]],
    sum_cell: impl Fn([u32; 2], &mut [f32]) -> Result<()> + Sync,
    output: &mut [f32],
) -> Result<()> {
    /// Long runs of zeros are the quickest to write.
    const RUN: usize = 1 << 14;
    let output = SharedSlice::new(output);
    cpu.for_each(cells.len().div_ceil(RUN), |task| {
        let own = &cells[task * RUN..cells.len().min((task + 1) * RUN)];
        let mut filled = ScratchList::new(cpu, &[own.len()])?;
        filled.extend((0..own.len()).filter(|&cell| own[cell] != [0; 2]));
        let mut sums = cpu.scratch(&[filled.len(), channels])?;
        filled
            .iter()
            .zip(sums.chunks_mut(channels))
            .try_for_each(|(&cell, sums)| sum_cell(own[cell], sums))?;
        for channel in 0..channels {
            let start = channel * cells.len() + task * RUN;
            // SAFETY: no other task has these cells.
            let run = unsafe { output.part(start..start + own.len()) };
            run.fill(0.0);
            filled.iter().zip(sums.chunks(channels)).for_each(|(&cell, sums)| run[cell] = sums[channel]);
        }
        Ok(())
    })
}

fn check_ranks<T: Pod + Into<i64>>(
    name: &str,
    ranks: &[T],
    mut points: Range<usize>,
    count: usize,
) -> Result<()> {
    let bad = points.find(|&point| ranks[point].into() as usize >= count);
    bad.map_or(Ok(()), |point| Err(Error::invalid(bad_rank(name, point, count))))
}

struct Interval<'a, T> {
    depth: &'a [f32],
    depth_ranks: &'a [T],
    feat_ranks: &'a [T],
}

impl<T: Pod + Into<i64>> Terms<1> for Interval<'_, T> {
    #[inline(always)]
    fn groups(&self) -> usize {
        self.feat_ranks.len()
    }

    #[inline(always)]
    fn group(&self, index: usize) -> [(i32, f32); 1] {
        [(self.feat_ranks[index].into() as i32, self.depth[self.depth_ranks[index].into() as usize])]
    }
}
