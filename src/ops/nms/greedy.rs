//! Greedy suppression on the CPU.
//!
//! All classes of an image are walked together, from the best score down, and each candidate is compared only
//! with what its class has kept. So the walk ends as soon as the output is full.

use bytemuck::{Pod, Zeroable};
use fearless_simd::dispatch;
use fearless_simd::prelude::*;

use super::overlap::{Block, Coordinates, Gaussian, Kind, Outline, Overlap, Rotated, set_lane};
use super::ranking::{Ranking, Scores, score_of};
use super::{Rules, Threshold};
use crate::Result;
use crate::cpu::simd::MAX_LANES;
use crate::cpu::{Cpu, Scratch};

/// The boxes that have been kept: for each class, a chain of blocks.
pub struct Kept<'a, O> {
    overlap: O,
    /// An IoU above this suppresses.
    iou_limit: f32,
    blocks: Scratch<'a, Block>,
    next_block: Scratch<'a, u32>,
    used_blocks: u32,
    chains: Scratch<'a, Chain>,
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Chain {
    first: u32,
    last: u32,
    boxes: u32,
}

impl<'a, O: Overlap> Kept<'a, O> {
    pub fn new(cpu: &Cpu<'a>, overlap: O, iou: Threshold, classes: usize, capacity: usize) -> Result<Self> {
        let count = capacity / MAX_LANES + classes.min(capacity);
        let mut chains = cpu.scratch(&[classes])?;
        chains.fill(Chain::zeroed());
        let (blocks, next_block) = (cpu.scratch(&[count])?, cpu.scratch(&[count])?);
        Ok(Self { overlap, iou_limit: iou.exclusive_iou(), blocks, next_block, used_blocks: 0, chains })
    }

    /// The place, among those that the class has kept, of the first box that suppresses this one.
    #[inline(always)]
    pub fn first_rival<S: Simd>(&self, simd: S, class: usize, outline: &Outline) -> Option<usize> {
        let Chain { first, boxes, .. } = self.chains[class];
        if self.iou_limit < 0.0 {
            return (boxes > 0).then_some(0);
        }
        let (blocks, next_block, mut block) = (&*self.blocks, &*self.next_block, first as usize);
        for start in (0..boxes as usize).step_by(MAX_LANES) {
            for lane in (0..MAX_LANES).step_by(S::f32s::LEN) {
                if let Some(iou) = self.overlap.iou(simd, outline, &blocks[block], lane) {
                    let rivals = iou.simd_gt(self.iou_limit).to_bitmask();
                    if rivals != 0 {
                        return Some(start + lane + rivals.trailing_zeros() as usize);
                    }
                }
            }
            block = next_block[block] as usize;
        }
        None
    }

    /// Keeps each candidate that has no rival, until `picks` is full, and returns how many that was.
    #[inline(always)]
    fn admit<S: Simd>(&mut self, simd: S, candidates: &[(Pick, Outline)], picks: &mut [Pick]) -> usize {
        let (mut count, last_chain) = (0, self.chains.len() - 1);
        for (pick, outline) in candidates {
            // If there is only one chain, all classes share it.
            let chain = last_chain.min(pick.class as usize);
            if count < picks.len() && self.first_rival(simd, chain, outline).is_none() {
                self.push(chain, outline);
                picks[count] = *pick;
                count += 1;
            }
        }
        count
    }

    #[inline(always)]
    pub fn push(&mut self, class: usize, outline: &Outline) {
        let chain = &mut self.chains[class];
        let lane = chain.boxes as usize % MAX_LANES;
        if lane == 0 {
            let block = self.used_blocks;
            self.used_blocks += 1;
            // The lanes that are not in use overlap nothing.
            self.blocks[block as usize].fill([f32::NAN; MAX_LANES]);
            if chain.boxes == 0 {
                chain.first = block;
            } else {
                self.next_block[chain.last as usize] = block;
            }
            chain.last = block;
        }
        chain.boxes += 1;
        set_lane(&mut self.blocks[chain.last as usize], lane, outline);
    }
}

/// A candidate that survived.
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
pub struct Pick {
    pub index: u32,
    pub class: u32,
    pub score: f32,
}

impl Kind {
    /// [`suppress`], with this kind's overlap.
    pub fn suppress(
        self,
        cpu: &Cpu,
        rules: &Rules,
        scores: Scores,
        locate: impl Fn(usize, usize) -> Coordinates,
        picks: &mut [Pick],
    ) -> Result<usize> {
        match self {
            Self::Upright(overlap) => suppress(cpu, overlap, rules, scores, locate, picks),
            Self::Rotated => suppress(cpu, Rotated, rules, scores, locate, picks),
            Self::Gaussian => suppress(cpu, Gaussian, rules, scores, locate, picks),
        }
    }
}

/// Suppresses within one image. `locate` gives a box from its index and class.
///
/// Fills `picks` from the best down until it is full or the candidates run out, and returns how many there are.
pub fn suppress<O: Overlap>(
    cpu: &Cpu,
    overlap: O,
    rules: &Rules,
    scores: Scores,
    locate: impl Fn(usize, usize) -> Coordinates,
    picks: &mut [Pick],
) -> Result<usize> {
    /// Detectors put a handful of candidates on each object, so a first batch of the most usually fills the output.
    /// It is smaller where reading the scores again would cost less than sorting too many.
    const CANDIDATES_PER_PICK: [usize; 2] = [2, 8];
    const READS_PER_SORTED: usize = 32;
    const GROWTH: usize = 4;
    /// Boxes are fetched ahead of their comparisons, so that the waits for memory overlap.
    const STAGED: usize = 32;
    if picks.is_empty() {
        return Ok(0);
    }
    let mut ranking = Ranking::new(*cpu, scores, rules.score);
    let groups = if rules.is_class_agnostic { 1 } else { scores.classes };
    let mut kept = Kept::new(cpu, overlap, rules.iou, groups, picks.len())?;
    let mut seen = cpu.scratch::<u32>(&[scores.classes])?;
    seen.fill(0);
    let mut allowed = rules.most_walked(scores.classes);
    let [least, most] = CANDIDATES_PER_PICK.map(|candidates| candidates * picks.len());
    let (mut batch, mut count) = ((scores.values.len() / READS_PER_SORTED).clamp(least, most), 0);
    let mut staged = [(Pick::zeroed(), Outline::default()); STAGED];
    while count < picks.len() {
        let keys = ranking.next(batch.min(allowed))?;
        if keys.is_empty() {
            break;
        }
        for keys in keys.chunks(STAGED) {
            let mut len = 0;
            for &key in keys {
                let (index, class) = scores.locate(key);
                let outline = overlap.outline(locate(index as usize, class as usize));
                staged[len] = (Pick { index, class, score: score_of(key) }, outline);
                seen[class as usize] += 1;
                len += usize::from(seen[class as usize] as usize <= rules.per_class);
            }
            count += dispatch!(cpu.level, simd => kept.admit(simd, &staged[..len], &mut picks[count..]));
            if count == picks.len() {
                break;
            }
        }
        allowed -= keys.len();
        batch *= GROWTH;
    }
    Ok(count)
}

/// A list of up to `capacity` items from each of several independent tasks.
pub struct Lists<'a, T> {
    items: Scratch<'a, T>,
    lens: Scratch<'a, usize>,
    capacity: usize,
}

impl<'a, T: Pod + Send> Lists<'a, T> {
    /// Runs the tasks in parallel. Each returns how many items it wrote, and may use the threads it is given.
    pub fn collect(
        cpu: &Cpu<'a>,
        [tasks, capacity]: [usize; 2],
        task: impl Fn(&Cpu, usize, &mut [T]) -> Result<usize> + Sync,
    ) -> Result<Self> {
        let (mut items, mut lens) = (cpu.scratch(&[tasks, capacity])?, cpu.scratch(&[tasks])?);
        lens.fill(0);
        // Parallel loops do not nest.
        let inner = Cpu { threads: if tasks == 1 { cpu.threads } else { 1 }, ..*cpu };
        let shared = parking_lot::Mutex::new(&mut *lens);
        let run = |index, items: &mut [T]| task(&inner, index, items).map(|len| shared.lock()[index] = len);
        match cpu.threads {
            1 => items
                .chunks_mut(capacity.max(1))
                .enumerate()
                .try_for_each(|(index, items)| run(index, items))?,
            _ => cpu.for_each_chunk(&mut items, capacity, run)?,
        }
        Ok(Self { items, lens, capacity })
    }

    pub fn iter(&self) -> impl Iterator<Item = &[T]> {
        self.lens.iter().enumerate().map(|(task, &len)| &self.items[task * self.capacity..][..len])
    }

    pub fn total(&self) -> usize {
        self.lens.iter().sum()
    }
}
