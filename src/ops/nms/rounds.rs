//! How many of a problem's candidates the whole GPU compares, before one block walks the rest.

use super::cuda::Contender;
use crate::Result;
use crate::cuda::{BLOCK, Gpu, Grid, Pointer, twin};

const WARP: usize = 32;

/// Candidates in a round: as many as a block can sort in shared memory. Their bit-mask takes 2 MiB.
const MOST_CAPACITY: usize = 4096;
/// With more, a block for each problem already takes much of the GPU, and makes fewer comparisons.
const MOST_PROBLEMS: usize = 32;
/// Below either of these, the walk ends about as soon as a round's two extra launches would.
const LEAST_KEPT: usize = 256;
const LEAST_WALKED: usize = 512;
/// Rounds are launched even if no candidate is left, so there are only as many as detectors tend to need.
const CANDIDATES_PER_PICK: usize = 8;
const MOST_ROUNDS: usize = 32;
/// About as many as the largest GPU runs at once.
const COMPARING_BLOCKS: usize = 1024;

type Progress = [u64; 3];
type Standing = [u32; 5];

twin! {
    "nms.cu": Rounds;
    #[derive(Clone, Copy, Default)]
    pub struct Rounds {
        progress: Pointer<Progress>,
        contenders: Pointer<Contender>,
        standings: Pointer<Standing>,
        rivals: Pointer<u32>,
        capacity: i32,
        blocks_per_problem: i32,
        pub is_first: bool,
        pub is_last: bool,
    }
}

impl Rounds {
    /// The workspace and the number of rounds, for problems that keep up to `kept` of `walked` candidates.
    pub fn plan(gpu: &Gpu, problems: usize, walked: usize, kept: usize) -> Result<(Self, usize)> {
        if !(1..=MOST_PROBLEMS).contains(&problems) || kept < LEAST_KEPT || walked < LEAST_WALKED {
            return Ok((Self::default(), 0));
        }
        let likely = walked.min(CANDIDATES_PER_PICK * kept);
        let capacity = likely.min(MOST_CAPACITY).next_multiple_of(WARP);
        // Only the last round is sure to be full.
        let count = 1 + likely.saturating_sub(capacity).div_ceil(capacity - capacity / 8);
        let (heats, earlier_heats) = (capacity / WARP, if count > 1 { kept.div_ceil(WARP) } else { 0 });
        let blocks = (heats * (earlier_heats + heats)).div_ceil(BLOCK / WARP);
        let rounds = Self {
            progress: gpu.workspace(&[problems])?,
            contenders: gpu.workspace(&[problems, capacity])?,
            standings: gpu.workspace(&[problems, capacity])?,
            rivals: gpu.workspace(&[problems, heats, capacity])?,
            capacity: capacity as i32,
            blocks_per_problem: blocks.min(COMPARING_BLOCKS / problems) as i32,
            ..Self::default()
        };
        Ok((rounds, count.min(MOST_ROUNDS)))
    }

    /// For the kernel that compares.
    pub fn grid(&self, problems: usize) -> Grid {
        Grid::blocks(problems * self.blocks_per_problem as usize)
    }
}
