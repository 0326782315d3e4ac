//! Soft NMS, which lowers the scores of overlapping boxes where the others drop them.

use fearless_simd::dispatch;
use fearless_simd::prelude::*;

use super::listed::{INDICES, INPUTS, read_offset, single_class};
use super::overlap::{Block, Outline, Overlap, Upright, coordinates, set_lane};
use super::{BOXES, SCORES};
use crate::cpu::Cpu;
use crate::cpu::math::exp;
use crate::cpu::simd::{MAX_LANES, load, store};
use crate::ops::{Attributes, Call, Declaration, Dim, Op, OutputSizes, Port, Shapes};
use crate::{Result, bail, ensure};

pub const SOFT: Declaration = Declaration {
    any_domain: false,
    inputs: INPUTS,
    outputs: &[Port::main("dets"), INDICES],
    output_sizes: OutputSizes::FromData,
    ..Declaration::new("SoftNonMaxSuppression", SoftNms::build)
};

#[derive(Clone, Copy)]
enum Decay {
    Hard { iou: f32 },
    Linear { iou: f32 },
    Gaussian { sigma: f32 },
}

struct SoftNms {
    overlap: Upright,
    decay: Decay,
    min_score: f32,
}

/// The working list. Its order decides ties, so it is rearranged exactly as mmcv's is.
struct List<'a> {
    blocks: &'a mut [Block],
    /// NaN for an entry that has been emitted, and past the end.
    scores: &'a mut [f32],
    indices: &'a mut [u32],
    len: usize,
}

impl List<'_> {
    #[inline(always)]
    fn get(&self, position: usize) -> (Outline, f32, u32) {
        let block = &self.blocks[position / MAX_LANES];
        let outline = std::array::from_fn(|field| block[field][position % MAX_LANES]);
        (outline, self.scores[position], self.indices[position])
    }

    #[inline(always)]
    fn set(&mut self, position: usize, (outline, score, index): (Outline, f32, u32)) {
        set_lane(&mut self.blocks[position / MAX_LANES], position % MAX_LANES, &outline);
        (self.scores[position], self.indices[position]) = (score, index);
    }

    /// The first position from `start` on whose score is below `low` or at least `high`.
    #[inline(always)]
    fn find_outside<S: Simd>(&self, simd: S, start: usize, low: f32, high: f32) -> Option<usize> {
        for start in (start..self.len).step_by(S::f32s::LEN) {
            let scores = load(simd, &self.scores[start..]);
            let found = (scores.simd_lt(low) | scores.simd_ge(high)).to_bitmask();
            if found != 0 {
                return Some(start + found.trailing_zeros() as usize);
            }
        }
        None
    }
}

impl SoftNms {
    fn build(attributes: &Attributes) -> Result<Box<dyn Op>> {
        let decay = match attributes.int("method", None)? {
            0 => Decay::Hard { iou: attributes.float("iou_threshold", None)? },
            1 => Decay::Linear { iou: attributes.float("iou_threshold", None)? },
            2 => {
                let sigma = attributes.float("sigma", None)?;
                ensure!(sigma > 0.0, "attribute 'sigma' must be above 0, not {sigma}");
                Decay::Gaussian { sigma }
            }
            other => bail!("attribute 'method' must be 0 (hard), 1 (linear) or 2 (Gaussian), not {other}"),
        };
        let min_score = attributes.float("min_score", None)?;
        Ok(Box::new(Self {
            overlap: Upright::with_offset(read_offset(attributes)?.into()),
            decay,
            min_score,
        }))
    }

    /// Leaves the emitted indices at the start of the list, and their scores in `emitted`.
    #[inline(always)]
    fn emit_all<S: Simd>(&self, simd: S, list: &mut List, emitted: &mut [f32]) {
        let mut highest = list.scores.iter().copied().fold(f32::NEG_INFINITY, f32::max);
        let mut position = 0;
        while let Some(best) = list.find_outside(simd, position, f32::NAN, highest) {
            let (outline, score, index) = list.get(best);
            list.set(best, list.get(position));
            (list.scores[position], list.indices[position], emitted[position]) = (f32::NAN, index, score);
            position += 1;
            let lowest;
            (lowest, highest) = self.decay_from(simd, list, position, &outline);
            let mut start = if lowest < self.min_score { position } else { list.len };
            while let Some(dropped) = list.find_outside(simd, start, self.min_score, f32::NAN) {
                list.len -= 1;
                list.set(dropped, list.get(list.len));
                list.scores[list.len] = f32::NAN;
                start = dropped;
            }
        }
        list.len = position;
    }

    /// Lowers the scores from `position` on, and returns the lowest and the highest of them.
    #[inline(always)]
    fn decay_from<S: Simd>(
        &self,
        simd: S,
        list: &mut List,
        position: usize,
        emitted: &Outline,
    ) -> (f32, f32) {
        let (zero, one) = (S::f32s::splat(simd, 0.0), S::f32s::splat(simd, 1.0));
        let mut lowest = S::f32s::splat(simd, f32::INFINITY);
        let mut highest = -lowest;
        for start in (position - position % S::f32s::LEN..list.len).step_by(S::f32s::LEN) {
            let block = &list.blocks[start / MAX_LANES];
            let overlap = self.overlap.iou(simd, emitted, block, start % MAX_LANES).unwrap_or(zero);
            let overlap = overlap.simd_gt(zero).select(overlap, zero);
            let weight = match self.decay {
                Decay::Hard { iou } => overlap.simd_ge(iou).select(zero, one),
                Decay::Linear { iou } => overlap.simd_ge(iou).select(one - overlap, one),
                Decay::Gaussian { sigma } => exp(simd, -(overlap * overlap) / sigma),
            };
            let scores = load(simd, &list.scores[start..]) * weight;
            store::<S>(scores, &mut list.scores[start..]);
            lowest = scores.simd_lt(lowest).select(scores, lowest);
            highest = scores.simd_gt(highest).select(scores, highest);
        }
        (lowest.reduce_min(), highest.reduce_max())
    }
}

impl Op for SoftNms {
    fn output_shapes(&self, _: &Shapes) -> Vec<Option<Vec<Dim>>> {
        vec![Some(vec![Dim::Unknown, Dim::Fixed(5)]), Some(vec![Dim::Unknown])]
    }

    fn run_cpu(&self, call: &Call<Cpu>) -> Result<()> {
        let (cpu, count) = (&call.device, single_class(call)?);
        let (boxes, scores) = (call.floats(BOXES)?, call.floats(SCORES)?);
        let mut list = List {
            blocks: &mut cpu.scratch(&[count.div_ceil(MAX_LANES)])?,
            scores: &mut cpu.scratch(&[count + MAX_LANES])?,
            indices: &mut cpu.scratch(&[count])?,
            len: 0,
        };
        list.scores.fill(f32::NAN);
        for (index, &score) in scores.iter().enumerate().filter(|(_, score)| !score.is_nan()) {
            let outline = self.overlap.outline(coordinates(&boxes, Upright::WIDTH, index));
            list.set(list.len, (outline, score, index as u32));
            list.len += 1;
        }
        let mut emitted = cpu.scratch(&[count])?;
        dispatch!(cpu.level, simd => self.emit_all(simd, &mut list, &mut emitted));

        let indices = call.output::<i64>(1, Some(list.len))?;
        call.fill_floats(0, Some(list.len), |dets| {
            for (position, det) in dets.as_chunks_mut().0.iter_mut().enumerate() {
                indices[position] = list.indices[position].into();
                *det = coordinates(&boxes, Upright::WIDTH, list.indices[position] as usize);
                det[4] = emitted[position];
            }
            Ok(())
        })
    }
}
