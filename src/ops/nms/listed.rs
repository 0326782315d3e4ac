//! The ops that list the indices of as many boxes as there turn out to be.

use bytemuck::{Pod, Zeroable};
use fearless_simd::dispatch;

use super::greedy::{Kept, Lists, Pick, suppress};
use super::overlap::{Kind, Overlap, Upright, coordinates, corners_around};
use super::ranking::{Ranking, Scores, score_of, so_many_reach};
use super::{BOXES, Rules, SCORES, Threshold, cuda, examples};
use crate::cpu::Cpu;
use crate::cuda::Gpu;
use crate::ops::limits::BOX_COMPARISONS;
use crate::ops::{Attributes, Call, Declaration, Dim, Op, OutputSizes, Port, Shapes};
use crate::tensor::DType;
use crate::{Result, bail, ensure};

pub const INPUTS: &[Port] = &[Port::main("boxes"), Port::any("scores")];
pub const INDICES: Port = Port::fixed("indices", DType::I64);

pub const ROTATED: Declaration = Declaration {
    inputs: INPUTS,
    outputs: &[INDICES],
    output_sizes: OutputSizes::FromData,
    cuda_example: Some(examples::listed),
    ..Declaration::new("NMSRotated", |attributes| {
        let rules = Rules::strict(attributes, "score_threshold", "iou_threshold")?;
        Ok(Box::new(Listing { rules, kind: Kind::Rotated, is_centred: false, keep: usize::MAX }))
    })
};

pub const MATCH: Declaration = Declaration {
    inputs: &[INPUTS[BOXES], INPUTS[SCORES], Port::any("iou_threshold"), Port::any("score_threshold")],
    outputs: &[INDICES],
    output_sizes: OutputSizes::FromData,
    ..Declaration::new("NMSMatch", |_| Ok(Box::new(Match)))
};

pub const PLAIN: Declaration = Declaration {
    any_domain: false,
    inputs: INPUTS,
    outputs: &[INDICES],
    output_sizes: OutputSizes::FromData,
    ..Declaration::new("NonMaxSuppression", |attributes| Ok(Box::new(PlainNms::parse(attributes)?)))
};

pub fn read_offset(attributes: &Attributes) -> Result<u8> {
    let offset = attributes.int("offset", Some(0))?;
    ensure!(matches!(offset, 0 | 1), "attribute 'offset' must be 0 or 1, not {offset}");
    Ok(offset as u8)
}

/// Checks boxes [N, 4] and scores [N], and returns N.
pub fn single_class(call: &Call<Cpu>) -> Result<usize> {
    let [boxes] = call.dims(SCORES)?;
    call.expect_shape(BOXES, &[boxes, Upright::WIDTH], SCORES)?;
    call.limit(BOX_COMPARISONS).check(&[boxes, boxes])?;
    Ok(boxes)
}

/// Checks boxes [B, N, width] and scores [B, C, N], and returns B, C and N.
fn class_major<Device>(call: &Call<Device>, width: usize) -> Result<[usize; 3]> {
    let [images, classes, boxes] = call.dims(SCORES)?;
    call.expect_shape(BOXES, &[images, boxes, width], SCORES)?;
    // With no boxes there is no list to make, however many classes are claimed.
    Ok([if boxes == 0 { 0 } else { images }, classes, boxes])
}

/// Checks the work on lists of `count` scores, of which up to `keep` that pass `threshold` may be kept, and
/// returns the most that one list keeps. `candidates` goes from the number that pass to the number of boxes
/// compared with those kept.
fn most_kept(
    call: &Call<Cpu>,
    scores: &[f32],
    [count, keep]: [usize; 2],
    threshold: Threshold,
    candidates: impl Fn(usize) -> usize,
) -> Result<usize> {
    let limit = call.limit(BOX_COMPARISONS);
    // The scores are read an extra time only if it would be too much for all of them to pass.
    if scores.len() * count.min(keep) <= limit.most() {
        return Ok(count.min(keep));
    }
    let (mut most, mut comparisons) = (0, 0);
    for scores in scores.chunks(count) {
        let passing = scores.iter().filter(|&&score| threshold.passes(score)).count();
        let kept = passing.min(keep);
        (most, comparisons) = (most.max(kept), comparisons + kept * candidates(passing));
    }
    limit.check(&[comparisons]).map(|()| most)
}

/// Only the calling thread, for work that would be over by the time another woke.
fn worthwhile_threads<'a>(cpu: Cpu<'a>, scores: &[f32], threshold: Threshold) -> Cpu<'a> {
    const FEW_SCORES: usize = 1 << 16;
    const FEW_CANDIDATES: usize = 1 << 10;
    let is_shared = cpu.threads > 1
        && (scores.len() > FEW_SCORES || so_many_reach(&cpu, scores, threshold, FEW_CANDIDATES));
    Cpu { threads: if is_shared { cpu.threads } else { 1 }, ..cpu }
}

/// Writes a row for each item: its image, its class, and then what `describe` gives.
fn write_rows<T: Pod + Send, const MORE: usize>(
    call: &Call<Cpu>,
    lists: &Lists<T>,
    classes: usize,
    describe: impl Fn(&T) -> [u32; MORE],
) -> Result<()> {
    let mut rows = call.output::<i64>(0, Some(lists.total()))?.chunks_exact_mut(2 + MORE);
    for (task, list) in lists.iter().enumerate() {
        for (item, row) in list.iter().zip(&mut rows) {
            (row[0], row[1]) = ((task / classes) as i64, (task % classes) as i64);
            row[2..].copy_from_slice(&describe(item).map(i64::from));
        }
    }
    Ok(())
}

/// Suppresses within each image and class, and gives a row for each box kept: image, class, box.
pub struct Listing {
    pub rules: Rules,
    pub kind: Kind,
    /// Whether an upright box is a centre and a size.
    pub is_centred: bool,
    /// In each image and class.
    pub keep: usize,
}

impl Listing {
    pub fn row_shapes() -> Vec<Option<Vec<Dim>>> {
        vec![Some(vec![Dim::Unknown, Dim::Fixed(3)])]
    }

    /// Images, classes and boxes.
    pub fn sizes<Device>(&self, call: &Call<Device>) -> Result<[usize; 3]> {
        class_major(call, self.kind.width())
    }
}

impl Op for Listing {
    fn output_shapes(&self, _: &Shapes) -> Vec<Option<Vec<Dim>>> {
        Self::row_shapes()
    }

    fn run_cpu(&self, call: &Call<Cpu>) -> Result<()> {
        let [images, classes, count] = self.sizes(call)?;
        let (boxes, scores) = (call.floats(BOXES)?, call.floats(SCORES)?);
        let kept = most_kept(call, &scores, [count, self.keep], self.rules.score, |passing| passing)?;
        let cpu = worthwhile_threads(call.device, &scores, self.rules.score);
        let picks = Lists::collect(&cpu, [images * classes, kept], |cpu, task, picks| {
            let locate = |index, _| {
                let given = coordinates(&boxes, self.kind.width(), task / classes * count + index);
                if self.is_centred { corners_around(given) } else { given }
            };
            let scores = Scores::of_one_class(&scores[task * count..][..count]);
            // Most classes are not in the picture, and need no scratch space.
            if !so_many_reach(cpu, scores.values, self.rules.score, 1) {
                return Ok(0);
            }
            self.kind.suppress(cpu, &self.rules, scores, locate, picks)
        })?;
        write_rows(call, &picks, classes, |pick| [pick.index])
    }

    fn run_cuda(&self, call: &Call<Gpu>) -> Result<()> {
        cuda::run_listed(self, call)
    }
}

/// mmcv's NonMaxSuppression.
#[derive(Clone, Copy, Debug)]
pub struct PlainNms {
    pub iou_threshold: f32,
    /// Added to each box's width and height: 0 or 1.
    pub offset: u8,
}

impl PlainNms {
    pub fn parse(attributes: &Attributes) -> Result<Self> {
        Ok(Self { iou_threshold: attributes.float("iou_threshold", None)?, offset: read_offset(attributes)? })
    }
}

impl Op for PlainNms {
    fn output_shapes(&self, _: &Shapes) -> Vec<Option<Vec<Dim>>> {
        vec![Some(vec![Dim::Unknown])]
    }

    fn run_cpu(&self, call: &Call<Cpu>) -> Result<()> {
        let mut picks = call.device.scratch::<Pick>(&[single_class(call)?])?;
        let (boxes, scores) = (call.floats(BOXES)?, call.floats(SCORES)?);
        let locate = |index, _| coordinates(&boxes, Upright::WIDTH, index);
        let scores = Scores::of_one_class(&scores);
        let rules = Rules::new(Threshold::NONE, Threshold::above(self.iou_threshold));
        let overlap = Upright::with_offset(self.offset.into());
        let count = suppress(&call.device, overlap, &rules, scores, locate, &mut picks)?;
        for (index, pick) in call.output::<i64>(0, Some(count))?.iter_mut().zip(picks.iter()) {
            *index = pick.index.into();
        }
        Ok(())
    }
}

struct Match;

/// Ordered as the output is.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Pod, Zeroable)]
#[repr(C)]
struct Claim {
    leader_place: u32,
    claimed_rank: u32,
    leader: u32,
    claimed: u32,
}

impl Op for Match {
    fn output_shapes(&self, _: &Shapes) -> Vec<Option<Vec<Dim>>> {
        vec![Some(vec![Dim::Unknown, Dim::Fixed(4)])]
    }

    fn run_cpu(&self, call: &Call<Cpu>) -> Result<()> {
        let [images, classes, count] = class_major(call, Upright::WIDTH)?;
        let scalar = |input| match *call.floats(input)? {
            [value] => Ok(value),
            _ => bail!("{} must hold one value", call.describe(input)),
        };
        let (iou, leading_score) = (Threshold::at_least(scalar(2)?), scalar(3)?);
        let (boxes, scores) = (call.floats(BOXES)?, call.floats(SCORES)?);
        most_kept(call, &scores, [count; 2], Threshold::above(leading_score), |_| count)?;
        let claims = Lists::collect(&call.device, [images * classes, count], |cpu, task, claims| {
            let boxes = &boxes[task / classes * count * Upright::WIDTH..];
            find_claims(cpu, boxes, &scores[task * count..][..count], iou, leading_score, claims)
        })?;
        write_rows(call, &claims, classes, |claim| [claim.leader, claim.claimed])
    }
}

/// A leader at or below `leading_score` gives no rows, and outranks none that does, so it is not even kept.
fn find_claims(
    cpu: &Cpu,
    boxes: &[f32],
    scores: &[f32],
    iou: Threshold,
    leading_score: f32,
    claims: &mut [Claim],
) -> Result<usize> {
    let most_leaders = scores.iter().filter(|&&score| score > leading_score).count();
    if most_leaders == 0 {
        return Ok(0);
    }
    let overlap = Upright::default();
    let mut kept = Kept::new(cpu, overlap, iou, 1, most_leaders)?;
    let mut leaders = cpu.scratch::<u32>(&[most_leaders])?;
    let mut ranking = Ranking::new(*cpu, Scores::of_one_class(scores), Threshold::NONE);
    let keys = ranking.next(scores.len())?;
    let (mut led, mut count) = (0, 0);
    dispatch!(cpu.level, simd => for (rank, &key) in keys.iter().enumerate() {
        let index = key as u32;
        let outline = overlap.outline(coordinates(boxes, Upright::WIDTH, index as usize));
        if let Some(place) = kept.first_rival(simd, 0, &outline) {
            let (leader_place, claimed_rank) = (place as u32, rank as u32);
            claims[count] = Claim { leader_place, claimed_rank, leader: leaders[place], claimed: index };
            count += 1;
        } else if score_of(key) > leading_score {
            kept.push(0, &outline);
            leaders[led] = index;
            led += 1;
        }
    });
    claims[..count].sort_unstable();
    Ok(count)
}
