//! Intersection over union of one box with a vector of others, for upright and for rotated boxes,
//! and what stands in for it where boxes are taken as Gaussians.

use fearless_simd::prelude::*;

use crate::cpu::math::exp;
use crate::cpu::simd::{MAX_LANES, load};
use crate::cuda::twin;

/// A box as a tensor holds it. An upright box leaves the last value 0.
pub type Coordinates = [f32; 5];

/// What an [`Overlap`] works out once for each box.
pub type Outline = [f32; 7];

/// The outlines of [`MAX_LANES`] boxes, field by field.
pub type Block = [[f32; MAX_LANES]; 7];

/// Box `index` of a tensor whose boxes have `width` values.
#[inline(always)]
pub fn coordinates(boxes: &[f32], width: usize, index: usize) -> Coordinates {
    let values = &boxes[index * width..][..width];
    [values[0], values[1], values[2], values[3], values.get(4).copied().unwrap_or(0.0)]
}

#[inline(always)]
pub fn set_lane(block: &mut Block, lane: usize, outline: &Outline) {
    for (field, &value) in block.iter_mut().zip(outline) {
        field[lane] = value;
    }
}

pub trait Overlap: Copy + Sync {
    /// Values in one box.
    const WIDTH: usize;

    fn outline(self, coordinates: Coordinates) -> Outline;

    /// The IoU of `one` with the boxes of `block` from `lane` on, or `None` if it is plainly 0 for all.
    /// Where a box is not finite, it is 0 or NaN.
    fn iou<S: Simd>(self, simd: S, one: &Outline, block: &Block, lane: usize) -> Option<S::f32s>;
}

#[derive(Clone, Copy)]
pub enum Kind {
    Upright(Upright),
    Rotated,
    Gaussian,
}

impl Kind {
    pub fn width(self) -> usize {
        match self {
            Self::Upright(_) => Upright::WIDTH,
            Self::Rotated => Rotated::WIDTH,
            Self::Gaussian => Gaussian::WIDTH,
        }
    }
}

twin! {
    "nms.cu": Upright;
    /// Boxes (x1, y1, x2, y2). The default is the plain definition, and the fields are the plugins' variations.
    #[derive(Clone, Copy, Debug, Default)]
    pub struct Upright {
        /// Whether swapped corners are put in order, or make an empty box.
        pub orders_corners: bool,
        /// Added to each side of a box: 1 where coordinates count whole pixels, both ends included.
        pub area_offset: f32,
        /// Added to each side of an intersection.
        pub intersection_offset: f32,
        /// Boxes that are further apart than this do not intersect, whatever the offsets.
        pub widest_gap: f32,
    }
}

impl Upright {
    pub fn with_offset(offset: f32) -> Self {
        Self { orders_corners: false, area_offset: offset, intersection_offset: offset, widest_gap: offset }
    }
}

/// Puts the smaller value of each axis first. NaN stays where it is.
#[inline(always)]
pub fn order_corners([x1, y1, x2, y2, angle]: Coordinates) -> Coordinates {
    let order = |a: f32, b: f32| if a > b { (b, a) } else { (a, b) };
    let ((x1, x2), (y1, y2)) = (order(x1, x2), order(y1, y2));
    [x1, y1, x2, y2, angle]
}

/// From a centre and a size.
#[inline(always)]
pub fn corners_around([x, y, width, height, angle]: Coordinates) -> Coordinates {
    [x - width / 2.0, y - height / 2.0, x + width / 2.0, y + height / 2.0, angle]
}

impl Overlap for Upright {
    const WIDTH: usize = 4;

    #[inline(always)]
    fn outline(self, corners: Coordinates) -> Outline {
        let [x1, y1, x2, y2, _] = if self.orders_corners { order_corners(corners) } else { corners };
        [x1, y1, x2, y2, (x2 - x1 + self.area_offset) * (y2 - y1 + self.area_offset), 0.0, 0.0]
    }

    #[inline(always)]
    fn iou<S: Simd>(self, simd: S, one: &Outline, block: &Block, lane: usize) -> Option<S::f32s> {
        let &[x1, y1, x2, y2, area, ..] = one;
        let width = load(simd, &block[2][lane..]).min(x2) - load(simd, &block[0][lane..]).max(x1);
        let height = load(simd, &block[3][lane..]).min(y2) - load(simd, &block[1][lane..]).max(y1);
        let touch = width.min(height).simd_ge(-self.widest_gap);
        let intersection = (width + self.intersection_offset) * (height + self.intersection_offset);
        Some(ratio(simd, touch, intersection, load(simd, &block[4][lane..]) + area))
    }
}

/// Boxes (centre x, centre y, width, height, radians).
#[derive(Clone, Copy, Debug)]
pub struct Rotated;

impl Overlap for Rotated {
    const WIDTH: usize = 5;

    #[inline(always)]
    fn outline(self, [x, y, width, height, angle]: Coordinates) -> Outline {
        /// mmcv's bound, below which a box overlaps nothing.
        const LEAST_AREA: f32 = 1e-14;
        let (half_width, half_height) = (width.abs() / 2.0, height.abs() / 2.0);
        let radius = (half_width * half_width + half_height * half_height).sqrt();
        let (sin, cos) = angle.sin_cos();
        [
            x,
            y,
            if width * height >= LEAST_AREA { radius } else { f32::NAN },
            half_width,
            half_height,
            cos,
            sin,
        ]
    }

    #[inline(always)]
    fn iou<S: Simd>(self, simd: S, one: &Outline, block: &Block, lane: usize) -> Option<S::f32s> {
        let &[x, y, radius, half_width, half_height, cos, sin] = one;
        let (dx, dy) = (load(simd, &block[0][lane..]) - x, load(simd, &block[1][lane..]) - y);
        let reach = load(simd, &block[2][lane..]) + radius;
        let near = dx.mul_add(dx, dy * dy).simd_lt(reach * reach);
        if !near.any_true() {
            return None;
        }

        // From here on the frame is that of `one`, in which it is upright and centred.
        let (x, y) = (dx * cos + dy * sin, dy * cos - dx * sin);
        let (long, short) = (load(simd, &block[3][lane..]), load(simd, &block[4][lane..]));
        let (other_cos, other_sin) = (load(simd, &block[5][lane..]), load(simd, &block[6][lane..]));
        let (cos, sin) = (other_cos * cos + other_sin * sin, other_sin * cos - other_cos * sin);

        // Two rectangles are apart exactly when one of their four axes separates them.
        let (along, across) = (cos.abs(), sin.abs());
        let touch = near
            & x.abs().simd_lt(long * along + short * across + half_width)
            & y.abs().simd_lt(long * across + short * along + half_height)
            & (x * cos + y * sin).abs().simd_lt(along * half_width + across * half_height + long)
            & (y * cos - x * sin).abs().simd_lt(across * half_width + along * half_height + short);
        if !touch.any_true() {
            return None;
        }

        let (ux, uy, vx, vy) = (long * cos, long * sin, -short * sin, short * cos);
        let corners = [
            [x + ux + vx, y + uy + vy],
            [x - ux + vx, y - uy + vy],
            [x - ux - vx, y - uy - vy],
            [x + ux - vx, y + uy - vy],
        ];
        let mut intersection = S::f32s::splat(simd, 0.0);
        for side in 0..4 {
            intersection +=
                swept_area(simd, corners[side], corners[(side + 1) % 4], [half_width, half_height]);
        }
        let (area, other_area) = (4.0 * half_width * half_height, long * short * 4.0);
        Some(ratio(simd, touch, intersection.min(other_area.min(area)), other_area + area))
    }
}

/// Boxes (x1, y1, x2, y2, radians), turned about their centres, each taken as the Gaussian of the same
/// moments.
///
/// Their overlap is ProbIoU (arXiv 2106.06072): 1 less the Hellinger distance.
#[derive(Clone, Copy, Debug)]
pub struct Gaussian;

impl Overlap for Gaussian {
    const WIDTH: usize = 5;

    /// The mean, the covariance, and the root of its determinant.
    #[inline(always)]
    fn outline(self, [x1, y1, x2, y2, angle]: Coordinates) -> Outline {
        let (width, height, (sin, cos)) = (x2 - x1, y2 - y1, angle.sin_cos());
        let (along, across) = (width * width / 12.0, height * height / 12.0);
        let [xx, yy] = [along * cos * cos + across * sin * sin, along * sin * sin + across * cos * cos];
        let xy = (along - across) * cos * sin;
        [x1 + width / 2.0, y1 + height / 2.0, xx, yy, xy, (width * height).abs() / 12.0, 0.0]
    }

    #[inline(always)]
    fn iou<S: Simd>(self, simd: S, one: &Outline, block: &Block, lane: usize) -> Option<S::f32s> {
        let &[x, y, xx, yy, xy, spread, _] = one;
        let (dx, dy) = (load(simd, &block[0][lane..]) - x, load(simd, &block[1][lane..]) - y);
        let (xx, yy) = (load(simd, &block[2][lane..]) + xx, load(simd, &block[3][lane..]) + yy);
        let xy = load(simd, &block[4][lane..]) + xy;
        let (zero, one) = (S::f32s::splat(simd, 0.0), S::f32s::splat(simd, 1.0));
        let determinant = xx * yy - xy * xy;
        let inverse = one / determinant;
        let distance = (xx * dy * dy + yy * dx * dx - xy * dx * dy * 2.0) * inverse * 0.25;
        // Bhattacharyya's coefficient.
        let shared = exp(simd, -distance) * (load(simd, &block[5][lane..]) * (4.0 * spread) * inverse).sqrt();
        let is_valid = determinant.simd_gt(zero) & shared.simd_gt(zero);
        Some(is_valid.select(one - (one - shared).max(zero).sqrt(), zero))
    }
}

/// The integral of x dy along an edge whose points are clamped into a centred rectangle.
///
/// Clamping a polygon's boundary leaves a curve that encloses just its part inside the rectangle, so by Green's
/// theorem these sum to the intersection. No vertex is classified, so shared edges need no special case.
#[inline(always)]
fn swept_area<S: Simd>(simd: S, from: [S::f32s; 2], to: [S::f32s; 2], [right, top]: [f32; 2]) -> S::f32s {
    let zero = S::f32s::splat(simd, 0.0);
    let (y0, y1) = (from[1].max(-top).min(top), to[1].max(-top).min(top));
    let slope = (to[0] - from[0]) / (to[1] - from[1]);
    let (x0, x1) = ((y0 - from[1]).mul_add(slope, from[0]), (y1 - from[1]).mul_add(slope, from[0]));

    // The mean of the clamped x, from the lengths that lie before, within and after the rectangle.
    let (low, high) = (x0.min(x1), x0.max(x1));
    let (first, last) = (low.max(-right).min(right), high.max(-right).min(right));
    let (before, after) = ((high.min(-right) - low).max(zero), (high - low.max(right)).max(zero));
    let length = before + (last - first) + after;
    let sum = (after - before).mul_add(right, (last - first) * (last + first) * 0.5);
    let mean = length.simd_gt(zero).select(sum / length, first);
    y0.simd_eq(y1).select(zero, mean * (y1 - y0))
}

#[inline(always)]
fn ratio<S: Simd>(simd: S, touch: S::mask32s, intersection: S::f32s, areas: S::f32s) -> S::f32s {
    touch.select(intersection / (areas - intersection), S::f32s::splat(simd, 0.0))
}
