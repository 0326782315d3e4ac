//! What pre-processing will do to one picture, and where that leaves its pixels.

use std::borrow::Cow;
use std::ops::Range;

use crate::pipeline::geometry::{Point, Quad};
use crate::pipeline::picture::{Color, Filter, Picture, Size};
use crate::{Result, ensure};

/// The part of a picture that a network looks at.
#[derive(Clone, Copy)]
pub enum Crop {
    /// Left, top, right and bottom, round a person or an animal.
    Box([f32; 4]),
    /// A line of text, clockwise from its top left.
    Quad(Quad),
}

/// A picture's point lies in the input at `point * scale + offset`.
#[derive(Clone, Copy)]
pub struct Mapping {
    pub scale: [f64; 2],
    pub offset: [f64; 2],
}

impl Mapping {
    pub fn to_picture(self, point: Point) -> Point {
        [0, 1].map(|axis| ((f64::from(point[axis]) - self.offset[axis]) / self.scale[axis]) as f32)
    }
}

enum Edit {
    Grey,
    /// With the columns and rows of the result that are kept.
    Resize(Size, Filter, [Range<usize>; 2]),
    Window([isize; 2], Size, Color),
    Warp([[f64; 3]; 2], Size, Color),
}

/// The padding that is added once pixels have become floats.
#[derive(Clone, Copy, Default)]
pub struct Margin {
    /// Where the pixels begin.
    pub corner: Size,
    pub fill: [f32; 3],
}

pub struct Plan {
    /// Of the input so far.
    size: Size,
    edits: Vec<Edit>,
    margin: Option<Margin>,
    pub mapping: Mapping,
    /// The middle and the size of what a pose's warp takes in.
    pub(super) focus: [[f64; 2]; 2],
    /// The share of the input's width that is not padding, for a line of text.
    pub valid_ratio: f64,
    is_bgr: bool,
    most_pixels: usize,
}

impl Plan {
    pub(super) fn new(size: Size, is_bgr: bool, most_pixels: usize) -> Self {
        let (mapping, sides) = (Mapping { scale: [1.0; 2], offset: [0.0; 2] }, size.map(|side| side as f64));
        let focus = [sides.map(|side| side / 2.0), sides];
        Self { size, edits: Vec::new(), margin: None, mapping, focus, valid_ratio: 1.0, is_bgr, most_pixels }
    }

    pub fn size(&self) -> Size {
        self.size
    }

    pub fn margin(&self) -> Margin {
        self.margin.unwrap_or_default()
    }

    /// The input's pixels, without the margin.
    pub fn pixels<'a>(&self, picture: &'a Picture) -> Result<Cow<'a, Picture>> {
        self.edits.iter().try_fold(Cow::Borrowed(picture), |picture, edit| {
            Ok(Cow::Owned(match *edit {
                Edit::Grey => picture.to_grey(),
                Edit::Resize(size, filter, ref part) => picture.resize(size, filter, part),
                Edit::Window(corner, size, fill) => picture.window(corner, size, fill),
                Edit::Warp(matrix, size, fill) => picture.warp(matrix, size, fill),
            }?))
        })
    }

    pub(super) fn sides(&self) -> [f64; 2] {
        self.size.map(|side| side as f64)
    }

    pub(super) fn check(&self, [width, height]: Size) -> Result<()> {
        let most = self.most_pixels;
        ensure!(
            width.saturating_mul(height) <= most,
            "pre-processing would make it {width} x {height}, over the limit of {most} pixels \
             (max_input_pixels)"
        );
        Ok(())
    }

    fn push(&mut self, size: Size, edit: Edit) -> Result<()> {
        self.check(size)?;
        self.size = size;
        self.edits.push(edit);
        Ok(())
    }

    fn color(&self, fill: [f32; 3]) -> Color {
        let [first, green, last] = fill.map(|level| level.round() as u8);
        if self.is_bgr { [last, green, first] } else { [first, green, last] }
    }

    pub(super) fn narrow_to(&mut self, crop: Crop) -> Result<()> {
        match crop {
            Crop::Box(corners) => {
                let [left, top, right, bottom] = corners.map(f64::from);
                self.focus = [[(left + right) / 2.0, (top + bottom) / 2.0], [right - left, bottom - top]];
                Ok(())
            }
            Crop::Quad(quad) => {
                let edges = [1, 3].map(|end| [0, 1].map(|axis| f64::from(quad[end][axis] - quad[0][axis])));
                let sides = edges.map(|[x, y]| x.hypot(y).round().max(1.0));
                let row = |axis: usize| {
                    [edges[0][axis] / sides[0], edges[1][axis] / sides[1], quad[0][axis].into()]
                };
                let size = sides.map(|side| side as usize);
                self.push(size, Edit::Warp([row(0), row(1)], size, [0; 3]))
            }
        }
    }

    pub(super) fn turn_grey(&mut self) {
        self.edits.push(Edit::Grey);
    }

    /// The sides are whole numbers. One that has shrunk to nothing keeps a pixel.
    pub(super) fn resize(&mut self, sides: [f64; 2], filter: Filter) -> Result<()> {
        let size = sides.map(|side| (side as usize).max(1));
        for (axis, old) in self.sides().into_iter().enumerate() {
            self.mapping.scale[axis] *= size[axis] as f64 / old;
            self.mapping.offset[axis] *= size[axis] as f64 / old;
        }
        if size == self.size {
            Ok(())
        } else {
            self.push(size, Edit::Resize(size, filter, size.map(|side| 0..side)))
        }
    }

    /// Crops, or pads with 8-bit levels.
    pub(super) fn window(&mut self, corner: [isize; 2], size: Size, fill: [f32; 3]) -> Result<()> {
        self.mapping.offset = [0, 1].map(|axis| self.mapping.offset[axis] - corner[axis] as f64);
        let is_crop = self.margin.is_none()
            && (0..2).all(|axis| {
                usize::try_from(corner[axis])
                    .is_ok_and(|start| start.saturating_add(size[axis]) <= self.size[axis])
            });
        if is_crop && let Some(Edit::Resize(.., part)) = self.edits.last_mut() {
            let starts = [0, 1].map(|axis| part[axis].start + corner[axis] as usize);
            (*part, self.size) = ([0, 1].map(|axis| starts[axis]..starts[axis] + size[axis]), size);
            return Ok(());
        }
        let is_whole = size == self.size && corner == [0, 0];
        if is_whole { Ok(()) } else { self.push(size, Edit::Window(corner, size, self.color(fill))) }
    }

    /// Pads with floats. `size` leaves room for the input so far at `corner`.
    pub(super) fn add_margin(&mut self, corner: Size, size: Size, fill: [f32; 3]) -> Result<()> {
        if size != self.size {
            self.check(size)?;
            let margin = self.margin.get_or_insert(Margin { corner: [0, 0], fill });
            ensure!(margin.fill == fill, "two steps pad with different values after Normalize");
            margin.corner = [0, 1].map(|axis| margin.corner[axis] + corner[axis]);
            self.mapping.offset = [0, 1].map(|axis| self.mapping.offset[axis] + corner[axis] as f64);
            self.size = size;
        }
        Ok(())
    }

    /// Warps the focus to fill `size`. With `is_unbiased`, its edges meet the outer pixels' centres.
    pub(super) fn warp_focus(&mut self, size: Size, is_unbiased: bool, fill: [f32; 3]) -> Result<()> {
        let ([center, extent], mut matrix) = (self.focus, [[0.0; 3]; 2]);
        for axis in 0..2 {
            let (start, side) = (center[axis] - extent[axis] / 2.0, size[axis] as f64);
            matrix[axis][axis] = extent[axis] / if is_unbiased { (side - 1.0).max(1.0) } else { side };
            matrix[axis][2] = start;
            // The decoders allow for an unbiased warp themselves.
            let scale = side / extent[axis].max(f64::from(f32::EPSILON));
            self.mapping.scale[axis] *= scale;
            self.mapping.offset[axis] = (self.mapping.offset[axis] - start) * scale;
        }
        self.push(size, Edit::Warp(matrix, size, self.color(fill)))
    }
}
