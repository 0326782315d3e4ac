//! NMS over all classes of each image, with a fixed number of padded outputs, as the TensorRT plugins have.

use super::greedy::{Lists, Pick};
use super::overlap::{Coordinates, Kind, coordinates, corners_around, order_corners};
use super::ranking::Scores;
use super::{BOXES, Rules, SCORES, cuda};
use crate::cpu::Cpu;
use crate::cuda::Gpu;
use crate::ops::limits::BOX_COMPARISONS;
use crate::ops::{Call, Dim, Op, Shapes};
use crate::{Result, bail, ensure};

pub const ANCHORS: usize = 2;

/// How a box follows from the input, and from its anchor if there is one.
#[derive(Clone, Copy)]
#[repr(C)]
pub enum Coding {
    AsGiven,
    Corners,
    CentreAndSize,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Layout {
    /// Each box followed by its score; labels; optional indices. The integers are padded with -1.
    Dets,
    /// Counts; boxes; scores; classes as floats, padded with -1.
    Nvidia { count_rank: usize },
    /// Counts; boxes; scores; classes as integers; perhaps indices. All are padded with 0.
    Efficient { has_indices: bool },
}

pub struct BatchedNms {
    pub rules: Rules,
    pub kind: Kind,
    pub coding: Coding,
    pub layout: Layout,
    /// Outputs for each image.
    pub keep: usize,
    /// How many classes the node says that there are.
    pub classes: Option<usize>,
    pub background: Option<usize>,
    pub clips: bool,
    pub scores_are_logits: bool,
}

/// A call's sizes, checked against each other.
#[derive(Clone, Copy)]
pub struct Sizes {
    pub images: usize,
    pub boxes: usize,
    pub classes: usize,
    /// 1 if all classes share a box.
    pub box_classes: usize,
    /// 1 if all images share the anchors.
    pub anchor_images: usize,
}

struct Operands<'a> {
    sizes: Sizes,
    boxes: &'a [f32],
    anchors: Option<&'a [f32]>,
}

impl BatchedNms {
    pub fn ties_by_class(&self) -> bool {
        !matches!(self.layout, Layout::Efficient { .. })
    }

    pub fn sizes<Device>(&self, call: &Call<Device>) -> Result<Sizes> {
        let ([images, boxes, classes], width) = (call.dims(SCORES)?, self.kind.width());
        if let Some(stated) = self.classes {
            ensure!(stated == classes, "{} does not have the node's {stated} classes", call.describe(SCORES));
        }
        let box_classes = match *call.input(BOXES)?.shape() {
            [b, n, q] if [b, n, q] == [images, boxes, width] => 1,
            [b, n, c, q] if [b, n, q] == [images, boxes, width] && (c == 1 || c == classes) => c,
            _ => bail!(
                "{} does not fit {}: expected [{images}, {boxes}, 1 or {classes}, {width}]",
                call.describe(BOXES),
                call.describe(SCORES)
            ),
        };
        let mut anchor_images = 1;
        if let Some(anchors) = call.optional(ANCHORS) {
            anchor_images = if anchors.shape().first() == Some(&1) { 1 } else { images };
            call.expect_shape(ANCHORS, &[anchor_images, boxes, width], BOXES)?;
        }
        let walked = self.rules.most_walked(classes).min(boxes * classes);
        call.limit(BOX_COMPARISONS).check(&[images, walked, self.keep.min(walked)])?;
        Ok(Sizes { images, boxes, classes, box_classes, anchor_images })
    }

    #[inline(always)]
    fn decode(&self, operands: &Operands, image: usize, index: usize, class: usize) -> Coordinates {
        let Sizes { boxes, box_classes, anchor_images, .. } = operands.sizes;
        let row = (image * boxes + index) * box_classes + class.min(box_classes - 1);
        let given = coordinates(operands.boxes, self.kind.width(), row);
        let row = image.min(anchor_images - 1) * boxes + index;
        let anchor = operands.anchors.map(|anchors| coordinates(anchors, self.kind.width(), row));
        match (self.coding, anchor) {
            (Coding::AsGiven, _) | (Coding::Corners, None) => given,
            (Coding::Corners, Some(anchor)) => {
                let (given, anchor) = (order_corners(given), order_corners(anchor));
                std::array::from_fn(|field| given[field] + if field < 4 { anchor[field] } else { 0.0 })
            }
            (Coding::CentreAndSize, _) => {
                let [mut x, mut y, mut width, mut height, angle] = given;
                if let Some([anchor_x, anchor_y, anchor_width, anchor_height, _]) = anchor {
                    (x, y) = (x * anchor_width + anchor_x, y * anchor_height + anchor_y);
                    (width, height) = (anchor_width * width.exp(), anchor_height * height.exp());
                }
                corners_around([x, y, width, height, angle])
            }
        }
    }

    /// Calls `write` with each pick's image and its `width` elements of `output`, and pads the rest.
    fn fill<T: Copy>(
        &self,
        picks: &Lists<Pick>,
        output: &mut [T],
        (width, padding): (usize, T),
        write: impl Fn(usize, &Pick, &mut [T]),
    ) {
        output.fill(padding);
        for (image, (picks, output)) in picks.iter().zip(output.chunks_mut(self.keep * width)).enumerate() {
            picks.iter().zip(output.chunks_mut(width)).for_each(|(pick, row)| write(image, pick, row));
        }
    }

    fn write(&self, call: &Call<Cpu>, operands: &Operands, picks: &Lists<Pick>) -> Result<()> {
        let width = self.kind.width();
        let write_box = |image, pick: &Pick, row: &mut [f32]| {
            let decoded = self.decode(operands, image, pick.index as usize, pick.class as usize);
            for (value, decoded) in row[..width].iter_mut().zip(decoded) {
                *value = if self.clips { decoded.clamp(0.0, 1.0) } else { decoded };
            }
        };
        let floats = |output, row, write: &dyn Fn(usize, &Pick, &mut [f32])| {
            call.fill_floats(output, None, |output| {
                self.fill(picks, output, row, write);
                Ok(())
            })
        };
        if self.layout == Layout::Dets {
            self.fill(picks, call.output(1, None)?, (1, -1), |_, pick, row| row[0] = i64::from(pick.class));
            if call.wants_output(2) {
                self.fill(picks, call.output(2, None)?, (1, -1), |_, pick, row| {
                    row[0] = i64::from(pick.index)
                });
            }
            return floats(0, (width + 1, 0.0), &|image, pick, row| {
                write_box(image, pick, row);
                row[width] = pick.score;
            });
        }
        for (count, picks) in call.output::<i32>(0, None)?.iter_mut().zip(picks.iter()) {
            *count = picks.len() as i32;
        }
        floats(1, (width, 0.0), &write_box)?;
        floats(2, (1, 0.0), &|_, pick, row| {
            row[0] = if self.scores_are_logits { 1.0 / (1.0 + (-pick.score).exp()) } else { pick.score };
        })?;
        if let Layout::Efficient { has_indices } = self.layout {
            self.fill(picks, call.output(3, None)?, (1, 0), |_, pick, row| row[0] = pick.class as i32);
            if has_indices {
                self.fill(picks, call.output(4, None)?, (1, 0), |_, pick, row| row[0] = pick.index as i32);
            }
            return Ok(());
        }
        floats(3, (1, -1.0), &|_, pick, row| row[0] = pick.class as f32)
    }
}

impl Op for BatchedNms {
    fn output_shapes(&self, inputs: &Shapes) -> Vec<Option<Vec<Dim>>> {
        let shape = |rest: &[usize]| {
            Some(std::iter::once(inputs.dim(SCORES, 0)).chain(rest.iter().copied().map(Dim::Fixed)).collect())
        };
        let (keep, width) = (self.keep, self.kind.width());
        let counts = match self.layout {
            Layout::Dets => return vec![shape(&[keep, width + 1]), shape(&[keep]), shape(&[keep])],
            Layout::Nvidia { count_rank: 1 } => shape(&[]),
            _ => shape(&[1]),
        };
        let mut shapes = vec![counts, shape(&[keep, width]), shape(&[keep]), shape(&[keep])];
        if self.layout == (Layout::Efficient { has_indices: true }) {
            shapes.push(shape(&[keep]));
        }
        shapes
    }

    fn batched_inputs(&self, _: &Shapes) -> &'static [usize] {
        &[BOXES, SCORES, ANCHORS]
    }

    fn run_cpu(&self, call: &Call<Cpu>) -> Result<()> {
        let sizes @ Sizes { images, classes, .. } = self.sizes(call)?;
        let (boxes, scores) = (call.floats(BOXES)?, call.floats(SCORES)?);
        let anchors = call.optional(ANCHORS).map(|_| call.floats(ANCHORS)).transpose()?;
        let operands = Operands { sizes, boxes: &boxes, anchors: anchors.as_deref() };
        let pairs = sizes.boxes * classes;
        let picks = Lists::collect(&call.device, [images, self.keep.min(pairs)], |cpu, image, picks| {
            let values = &scores[image * pairs..][..pairs];
            let scores =
                Scores { values, classes, background: self.background, ties_by_class: self.ties_by_class() };
            let locate = |index, class| self.decode(&operands, image, index, class);
            self.kind.suppress(cpu, &self.rules, scores, locate, picks)
        })?;
        self.write(call, &operands, &picks)
    }

    fn run_cuda(&self, call: &Call<Gpu>) -> Result<()> {
        cuda::run_batched(self, call)
    }
}
