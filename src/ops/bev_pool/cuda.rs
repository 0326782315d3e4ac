//! Launches kernels/bev_pool.cu.

use super::{
    DEPTH, FEAT, LENGTHS, RANKS_BEV, RANKS_DEPTH, RANKS_FEAT, STARTS, Sizes, bad_interval, bad_rank,
    overlapping, shared_cell,
};
use crate::Result;
use crate::cuda::{Fault, Floats, Gpu, Grid, Ints, Pointer, twin};
use crate::ops::Call;
use crate::ops::standalone::Case;
use crate::tensor::HostTensor;

twin! {
    "bev_pool.cu": Ranks;
    struct Ranks {
        values: Ints,
        out_of_range: Fault,
        limit: i32,
    }
}

twin! {
    "bev_pool.cu": Pooling;
    struct Pooling {
        depth: Floats,
        feat: Floats,
        output: Floats,
        depth_ranks: Ranks,
        feat_ranks: Ranks,
        bev_ranks: Ranks,
        starts: Ints,
        lengths: Ints,
        bad_interval: Fault,
        shared_cell: Fault,
        overlapping: Fault,
        spans: Pointer<u64>,
        points: i32,
        intervals: i32,
        channels: i32,
        has_channels_first: bool,
    }
}

pub fn example(rng: &mut fastrand::Rng) -> Case {
    let case = Case::default()
        .int("out_height", 2)
        .int("out_width", 3)
        .input(HostTensor::random(&[2, 3, 2, 2], 0.0..1.0, rng))
        .input(HostTensor::random(&[2, 2, 2, 5], -1.0..1.0, rng));
    let lists: [&[i32]; 5] =
        [&[23, 4, 9, 0, 17, 2], &[7, 0, 1, 0, 5, 2], &[1, 1, 1, 2, 5, 5], &[0, 3, 4], &[3, 1, 2]];
    lists.into_iter().fold(case, |case, list| case.input(HostTensor::new(&[list.len()], list)))
}

pub fn pool(call: &Call<Gpu>, sizes: Sizes) -> Result<()> {
    let (gpu, Sizes { depths, pixels, channels, points, cells, has_channels_first }) = (&call.device, sizes);
    let (output, intervals) = (call.output_floats(0, None)?, call.input(STARTS)?.len());
    if channels == 0 {
        return Ok(());
    }
    let ranks = |input, limit: usize| -> Result<Ranks> {
        let name = call.name(input);
        let out_of_range = gpu.fault(move |point| bad_rank(name, point as usize, limit))?;
        Ok(Ranks { values: call.ints(input)?, out_of_range, limit: limit as i32 })
    };
    let pooling = Pooling {
        depth: call.floats(DEPTH)?,
        feat: call.floats(FEAT)?,
        output,
        depth_ranks: ranks(RANKS_DEPTH, depths)?,
        feat_ranks: ranks(RANKS_FEAT, pixels)?,
        bev_ranks: ranks(RANKS_BEV, cells)?,
        starts: call.ints(STARTS)?,
        lengths: call.ints(LENGTHS)?,
        bad_interval: gpu.fault(move |interval| bad_interval(interval as usize, points))?,
        shared_cell: gpu.fault(|cell| shared_cell(cell as usize))?,
        overlapping: gpu.fault(move |_| overlapping(points))?,
        spans: gpu.workspace(&[cells + 1])?,
        points: points as i32,
        intervals: intervals as i32,
        channels: channels as i32,
        has_channels_first,
    };
    // SAFETY: the lists have these lengths, and the kernels check each index in them.
    unsafe {
        gpu.fill(pooling.spans, cells + 1, 0)?;
        gpu.launch("bev_pool_claim", Grid::over(intervals), &pooling)?;
        gpu.launch("bev_pool_sum", Grid::over(cells * channels), &pooling)
    }
}
