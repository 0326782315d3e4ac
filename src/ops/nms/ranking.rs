//! An image's candidates from the best down, sorted only as far as they are needed.

use fearless_simd::dispatch;
use fearless_simd::prelude::*;

use super::Threshold;
use crate::Result;
use crate::cpu::simd::load;
use crate::cpu::{Cpu, Scratch};

/// A score above a position, such that ascending keys are descending scores, with ties in order of position.
pub type Key = u64;

/// Scores that are compared with a threshold at once.
const GROUP: usize = u64::BITS as usize;

#[inline(always)]
fn rank_of(score: f32) -> u32 {
    // Adding 0 makes -0 tie with 0.
    flip((score + 0.0).to_bits())
}

/// Turns a float's bits into a number that falls as the float rises, and back.
#[inline(always)]
fn flip(bits: u32) -> u32 {
    if bits >> 31 == 0 { bits ^ (u32::MAX >> 1) } else { bits }
}

#[inline(always)]
pub fn score_of(key: Key) -> f32 {
    f32::from_bits(flip((key >> 32) as u32))
}

/// The keys below this are those of scores that pass.
pub fn end_of_keys(threshold: Threshold) -> Key {
    let rank = Key::from(rank_of(threshold.value)) + Key::from(threshold.is_inclusive);
    if threshold.value.is_nan() { 0 } else { rank << 32 }
}

/// Whether `count` scores or more are at least the threshold's value, as each that passes is.
pub fn so_many_reach(cpu: &Cpu, scores: &[f32], threshold: Threshold, count: usize) -> bool {
    let ((groups, tail), mut found) = (scores.as_chunks(), 0);
    dispatch!(cpu.level, simd => {
        for values in groups {
            found += reaching(simd, values, threshold.value).count_ones() as usize;
            if found >= count {
                return true;
            }
        }
        found + tail.iter().filter(|&&score| score >= threshold.value).count() >= count
    })
}

/// A bit for each value that is at least `floor`.
#[inline(always)]
fn reaching<S: Simd>(simd: S, values: &[f32; GROUP], floor: f32) -> u64 {
    let mut bits = 0;
    for lane in (0..GROUP).step_by(S::f32s::LEN) {
        bits |= load(simd, &values[lane..]).simd_ge(floor).to_bitmask() << lane;
    }
    bits
}

/// One image's scores, [boxes, classes].
#[derive(Clone, Copy)]
pub struct Scores<'a> {
    pub values: &'a [f32],
    pub classes: usize,
    pub background: Option<usize>,
    /// Whether equal scores go by class and then by box, and not the other way round.
    pub ties_by_class: bool,
}

impl<'a> Scores<'a> {
    pub fn of_one_class(values: &'a [f32]) -> Self {
        Self { values, classes: 1, background: None, ties_by_class: false }
    }

    /// The box and the class that a key stands for.
    #[inline(always)]
    pub fn locate(&self, key: Key) -> (u32, u32) {
        let (position, classes) = (key as u32, self.classes as u32);
        if classes == 1 {
            (position, 0)
        } else if self.ties_by_class {
            let boxes = self.values.len() as u32 / classes;
            (position % boxes, position / boxes)
        } else {
            (position / classes, position % classes)
        }
    }

    #[inline(always)]
    fn key(&self, index: usize) -> Option<Key> {
        let (mut position, classes) = (index as u32, self.classes as u32);
        let class = if classes == 1 { 0 } else { position % classes };
        if self.ties_by_class && classes > 1 {
            position = class * (self.values.len() as u32 / classes) + position / classes;
        }
        let key = Key::from(rank_of(self.values[index])) << 32 | Key::from(position);
        (Some(class as usize) != self.background).then_some(key)
    }
}

pub struct Ranking<'a> {
    cpu: Cpu<'a>,
    scores: Scores<'a>,
    /// The keys that are still to come.
    remaining: std::ops::Range<Key>,
    batch: Option<Scratch<'a, Key>>,
}

impl<'a> Ranking<'a> {
    pub fn new(cpu: Cpu<'a>, scores: Scores<'a>, threshold: Threshold) -> Self {
        Self { cpu, scores, remaining: 0..end_of_keys(threshold), batch: None }
    }

    /// The next `count` keys in order, or as many as are left. Each call reads all the scores.
    pub fn next(&mut self, count: usize) -> Result<&[Key]> {
        /// Reading this many scores takes several times as long as waking a thread.
        const SCORES_PER_TASK: usize = 1 << 17;
        let Self { cpu, scores, .. } = *self;
        let (total, remaining) = (scores.values.len(), self.remaining.clone());
        if remaining.is_empty() || total == 0 || count == 0 {
            return Ok(&[]);
        }
        let parts = (total / SCORES_PER_TASK).clamp(1, cpu.threads);
        let part_len = total.div_ceil(parts);
        // Each part's keys follow their count.
        let capacity = 1 + (2 * count).min(part_len + 1);
        let keys = self.batch.insert(cpu.scratch(&[parts, capacity])?);
        cpu.for_each_chunk(keys, capacity, |part, keys| {
            let (len, keys) = keys.split_at_mut(1);
            let mut best = Best { keys, len: 0, count, range: remaining.clone() };
            let indices = part * part_len..total.min((part + 1) * part_len);
            dispatch!(cpu.level, simd => best.gather(simd, &scores, indices));
            len[0] = best.len as Key;
            Ok(())
        })?;
        let mut len = 0;
        for start in (0..parts).map(|part| part * capacity) {
            let found = keys[start] as usize;
            keys.copy_within(start + 1..start + 1 + found, len);
            len += found;
        }
        if len > count {
            keys[..len].select_nth_unstable(count);
        }
        let keys = &mut keys[..len.min(count)];
        keys.sort_unstable();
        self.remaining.start = keys.get(count - 1).map_or(remaining.end, |last| last + 1);
        Ok(keys)
    }
}

/// At least the `count` smallest keys so far. Whenever `keys` fills up, the rest go and `range` narrows.
struct Best<'a> {
    keys: &'a mut [Key],
    len: usize,
    count: usize,
    range: std::ops::Range<Key>,
}

impl Best<'_> {
    #[inline(always)]
    fn gather<S: Simd>(&mut self, simd: S, scores: &Scores, indices: std::ops::Range<usize>) {
        let (groups, tail) = scores.values[indices.clone()].as_chunks::<GROUP>();

        let mut floor = self.floor();
        for (group, values) in groups.iter().enumerate() {
            let mut passing = reaching(simd, values, floor);
            while passing != 0 {
                self.offer(scores.key(indices.start + group * GROUP + passing.trailing_zeros() as usize));
                passing &= passing - 1;
                floor = self.floor();
            }
        }
        for index in indices.end - tail.len()..indices.end {
            if scores.values[index] >= floor {
                self.offer(scores.key(index));
            }
        }
    }

    /// No lower score can have a key in range.
    #[inline(always)]
    fn floor(&self) -> f32 {
        score_of(self.range.end - 1)
    }

    #[inline(always)]
    fn offer(&mut self, key: Option<Key>) {
        if let Some(key) = key.filter(|key| self.range.contains(key)) {
            self.keys[self.len] = key;
            self.len += 1;
            if self.len == self.keys.len() {
                self.range.end = *self.keys.select_nth_unstable(self.count).1;
                self.len = self.count;
            }
        }
    }
}
