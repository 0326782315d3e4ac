//! Launches kernels/nms.cu, whose structs these mirror.

use bytemuck::{Pod, Zeroable};

use super::Rules;
use super::batched::{ANCHORS, BatchedNms, Coding, Layout, Sizes};
use super::greedy::Pick;
use super::listed::Listing;
use super::overlap::{Kind, Upright};
use super::ranking::{Key, end_of_keys};
use super::rounds::Rounds;
use super::{BOXES, SCORES};
use crate::Result;
use crate::cuda::twins::{self, CudaType};
use crate::cuda::{BLOCK, Floats, Gpu, Grid, Ints, Pointer, twin};
use crate::ops::Call;
use crate::ops::limits::{BOX_COMPARISONS, Limit};

/// Threads in a block that ranks.
const RANKERS: usize = 1024;

twin! {
    "nms.cu": Keying;
    #[derive(Clone, Copy)]
    struct Keying {
        boxes: i32,
        classes: i32,
        ties_by_class: bool,
        end: Key,
    }
}

twin! {
    "nms.cu": Candidates;
    struct Candidates {
        scores: Floats,
        keying: Keying,
        background: i32,
        blocks_per_problem: i32,
        keys: Pointer<Key>,
        counts: Pointer<i32>,
    }
}

impl CudaType for Coding {
    const KIND: twins::Kind = twins::Kind::Named("Coding");
}

twin! {
    "nms.cu": Boxes;
    #[derive(Clone, Copy)]
    struct Boxes {
        values: Floats,
        anchors: Floats,
        count: i32,
        classes: i32,
        width: i32,
        anchor_images: i32,
        problems_per_image: i32,
        coding: Coding,
    }
}

/// An outline and a class.
pub type Contender = [u32; 8];

twin! {
    "nms.cu": Picks;
    #[derive(Clone, Copy)]
    struct Picks {
        values: Pointer<Pick>,
        counts: Pointer<i32>,
        capacity: i32,
    }
}

twin! {
    "nms.cu": Suppress;
    struct Suppress {
        keying: Keying,
        boxes: Boxes,
        upright: Upright,
        iou_limit: f32,
        is_class_agnostic: bool,
        per_class: i32,
        per_problem: i32,
        keys: Pointer<Key>,
        key_counts: Pointer<i32>,
        batches: Pointer<Key>,
        seen: Pointer<i32>,
        kept: Pointer<Contender>,
        picks: Picks,
        rounds: Rounds,
    }
}

twin! {
    "nms.cu": Pad;
    struct Pad {
        picks: Picks,
        boxes: Boxes,
        out_boxes: Floats,
        out_scores: Floats,
        float_labels: Floats,
        labels: Ints,
        indices: Ints,
        counts: Ints,
        box_stride: i32,
        score_stride: i32,
        images: i32,
        keep: i32,
        padding: i32,
        clips: bool,
        scores_are_logits: bool,
    }
}

twin! {
    "nms.cu": List;
    struct List {
        picks: Picks,
        problems: i32,
        problems_per_image: i32,
        starts: Pointer<i32>,
        totals: Pointer<Totals>,
        rows: Pointer<i64>,
    }
}

twin! {
    "nms.cu": Totals;
    #[derive(Clone, Copy, Default, Pod, Zeroable)]
    struct Totals {
        rows: u64,
        /// Unwritten unless they were counted.
        comparisons: u64,
    }
}

twin! {
    "nms.cu": Comparisons;
    struct Comparisons {
        counts: Pointer<i32>,
        totals: Pointer<Totals>,
        most: u64,
        problems: i32,
        capacity: i32,
    }
}

/// Independent sets of scores, each [boxes, classes].
struct Problems {
    count: usize,
    classes: usize,
    scores: Floats,
    boxes: Boxes,
    kind: Kind,
    rules: Rules,
    background: Option<usize>,
    ties_by_class: bool,
    keep: usize,
    /// Present if only the scores can tell whether the work is within the limit.
    limit: Option<(Limit, Pointer<Totals>)>,
}

fn saturate(count: usize) -> i32 {
    count.try_into().unwrap_or(i32::MAX)
}

impl Problems {
    /// # Safety
    /// The scores and the boxes have the sizes that `self` gives them.
    unsafe fn suppress(&self, gpu: &Gpu) -> Result<Picks> {
        let Self { count, classes, boxes, rules, ties_by_class, .. } = *self;
        let pairs = boxes.count as usize * classes;
        let (capacity, blocks_per_problem) = (self.keep.min(pairs), pairs.div_ceil(BLOCK));
        let keying = Keying {
            boxes: boxes.count,
            classes: classes as i32,
            ties_by_class,
            end: end_of_keys(rules.score),
        };
        let counts_classes = classes > 1 && rules.per_class < boxes.count as usize;
        // The problems' counts, and then those of their classes.
        let counters = count + if counts_classes { count * classes } else { 0 };
        let candidates = Candidates {
            scores: self.scores,
            keying,
            background: self.background.map_or(-1, saturate),
            blocks_per_problem: blocks_per_problem as i32,
            keys: gpu.workspace(&[count, pairs])?,
            counts: gpu.workspace(&[counters])?,
        };
        let (advance, compare, upright) = match self.kind {
            Kind::Upright(upright) => ("nms_upright", "nms_compare_upright", upright),
            Kind::Rotated => ("nms_rotated", "nms_compare_rotated", Upright::default()),
            Kind::Gaussian => ("nms_gaussian", "nms_compare_gaussian", Upright::default()),
        };
        let (rounds, round_count) =
            Rounds::plan(gpu, count, rules.most_walked(classes).min(pairs), capacity)?;
        let mut suppress = Suppress {
            keying,
            boxes,
            upright,
            iou_limit: rules.iou.exclusive_iou(),
            is_class_agnostic: rules.is_class_agnostic,
            per_class: saturate(rules.per_class),
            per_problem: saturate(rules.most_walked(classes)),
            keys: candidates.keys,
            key_counts: candidates.counts,
            batches: gpu.workspace(&[count, pairs])?,
            seen: if counts_classes { candidates.counts.skip(count) } else { Pointer::default() },
            kept: gpu.workspace(&[count, capacity])?,
            picks: Picks {
                values: gpu.workspace(&[count, capacity])?,
                counts: gpu.workspace(&[count])?,
                capacity: capacity as i32,
            },
            rounds,
        };
        // SAFETY: the workspace has a key for every score, and a key names only a box that exists.
        unsafe {
            gpu.fill(candidates.counts, counters, 0)?;
            gpu.launch("nms_candidates", Grid::blocks(count * blocks_per_problem), &candidates)?;
            if let Some((limit, totals)) = self.limit {
                let (counts, most) = (candidates.counts, limit.most() as u64);
                let comparisons =
                    Comparisons { counts, totals, most, problems: count as i32, capacity: capacity as i32 };
                gpu.launch("nms_count_comparisons", Grid::blocks(1), &comparisons)?;
            }
            for round in 0..=round_count {
                (suppress.rounds.is_first, suppress.rounds.is_last) = (round == 0, round == round_count);
                gpu.launch(advance, Grid { blocks: count, threads: RANKERS }, &suppress)?;
                if round < round_count {
                    gpu.launch(compare, rounds.grid(count), &suppress)?;
                }
            }
        }
        Ok(suppress.picks)
    }
}

pub fn run_batched(op: &BatchedNms, call: &Call<Gpu>) -> Result<()> {
    let (Sizes { images, boxes, classes, box_classes, anchor_images }, width) =
        (op.sizes(call)?, op.kind.width());
    let boxes = Boxes {
        values: call.floats(BOXES)?,
        anchors: call.optional(ANCHORS).map_or(Ok(Floats::default()), |_| call.floats(ANCHORS))?,
        count: boxes as i32,
        classes: box_classes as i32,
        width: width as i32,
        anchor_images: anchor_images as i32,
        problems_per_image: 1,
        coding: op.coding,
    };
    let problems = Problems {
        count: images,
        classes,
        scores: call.floats(SCORES)?,
        boxes,
        kind: op.kind,
        rules: op.rules,
        background: op.background,
        ties_by_class: op.ties_by_class(),
        keep: op.keep,
        limit: None,
    };
    let (floats, ints) = (|output| call.output_floats(output, None), |output| call.output_ints(output, None));
    let out_boxes = floats(if op.layout == Layout::Dets { 0 } else { 1 })?;
    let mut pad = Pad {
        // SAFETY: `sizes` checked every shape.
        picks: unsafe { problems.suppress(&call.device) }?,
        boxes,
        out_boxes,
        out_scores: out_boxes.skip(width),
        float_labels: Floats::default(),
        labels: Ints::default(),
        indices: Ints::default(),
        counts: Ints::default(),
        box_stride: width as i32 + 1,
        score_stride: width as i32 + 1,
        images: images as i32,
        keep: op.keep as i32,
        padding: -1,
        clips: op.clips,
        scores_are_logits: op.scores_are_logits,
    };
    if op.layout != Layout::Dets {
        pad = Pad {
            counts: ints(0)?,
            out_scores: floats(2)?,
            box_stride: width as i32,
            score_stride: 1,
            ..pad
        };
    }
    match op.layout {
        Layout::Dets if call.wants_output(2) => (pad.labels, pad.indices) = (ints(1)?, ints(2)?),
        Layout::Dets => pad.labels = ints(1)?,
        Layout::Nvidia { .. } => pad.float_labels = floats(3)?,
        Layout::Efficient { has_indices } => {
            (pad.labels, pad.padding) = (ints(3)?, 0);
            pad.indices = if has_indices { ints(4)? } else { Ints::default() };
        }
    }
    // SAFETY: each output has a row for each place of each image.
    unsafe { call.device.launch("nms_pad", Grid::over(images * op.keep), &pad) }
}

/// Waits once, for the number of rows.
pub fn run_listed(op: &Listing, call: &Call<Gpu>) -> Result<()> {
    let [images, classes, count] = op.sizes(call)?;
    if images * classes == 0 || op.keep == 0 {
        return call.output::<i64>(0, Some(0)).map(drop);
    }
    let (gpu, problems_per_image, limit) = (&call.device, classes as i32, call.limit(BOX_COMPARISONS));
    let (totals, may_pass_limit) =
        (gpu.workspace(&[1])?, images * classes * count * count.min(op.keep) > limit.most());
    let problems = Problems {
        count: images * classes,
        classes: 1,
        scores: call.floats(SCORES)?,
        boxes: Boxes {
            values: call.floats(BOXES)?,
            anchors: Floats::default(),
            count: count as i32,
            classes: 1,
            width: op.kind.width() as i32,
            anchor_images: 0,
            problems_per_image,
            coding: if op.is_centred { Coding::CentreAndSize } else { Coding::AsGiven },
        },
        kind: op.kind,
        rules: op.rules,
        background: None,
        ties_by_class: false,
        keep: op.keep,
        limit: may_pass_limit.then_some((limit, totals)),
    };
    // SAFETY: `sizes` checked the shapes, and the output is as long as the first kernel says.
    unsafe {
        let mut list = List {
            picks: problems.suppress(gpu)?,
            problems: problems.count as i32,
            problems_per_image,
            starts: gpu.workspace(&[problems.count])?,
            totals,
            rows: Pointer::default(),
        };
        gpu.launch("nms_count_rows", Grid { blocks: 1, threads: RANKERS }, &list)?;
        let Totals { rows, comparisons } = gpu.read(totals)?;
        if may_pass_limit {
            limit.check(&[comparisons as usize])?;
        }
        list.rows = call.output(0, Some(rows as usize))?;
        gpu.launch("nms_list_rows", Grid::blocks(if rows == 0 { 0 } else { problems.count }), &list)
    }
}
