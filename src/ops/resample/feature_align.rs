//! R3Det's feature refinement: each pixel gains the features at the centre and corners of its box.

use fearless_simd::prelude::*;

use crate::cpu::Cpu;
use crate::cpu::simd::{load_partial, store};
use crate::cpu::taps::{Tap, Window};
use crate::cpu::warp::{Locator, Sizes, warp};
use crate::ops::{Attributes, Call, Dim, Op, Shapes};
use crate::{Result, ensure};

const INPUT: usize = 0;
const BOXES: usize = 1;

/// The centre and the corners of a box, in half widths and half heights.
const POINTS: [[f32; 2]; 5] = [[0.0, 0.0], [1.0, 1.0], [-1.0, 1.0], [-1.0, -1.0], [1.0, -1.0]];

pub struct FeatureAlign {
    scale: f32,
    points: usize,
}

struct Boxes<'a> {
    plane: [usize; 2],
    points: usize,
    /// Six rows with a value for each pixel: the (y, x) of the centre, the half width and the half height.
    rows: &'a [f32],
}

impl FeatureAlign {
    pub fn build(attributes: &Attributes) -> Result<Box<dyn Op>> {
        let points = attributes.size("points", 1, None)?;
        ensure!(points == 1 || points == POINTS.len(), "attribute 'points' must be 1 or 5, not {points}");
        Ok(Box::new(Self { scale: attributes.float("spatial_scale", None)?, points }))
    }
}

impl Op for FeatureAlign {
    fn output_shapes(&self, inputs: &Shapes) -> Vec<Option<Vec<Dim>>> {
        vec![Some((0..4).map(|axis| inputs.dim(INPUT, axis)).collect())]
    }

    fn batched_inputs(&self, _: &Shapes) -> &'static [usize] {
        &[INPUT, BOXES]
    }

    fn run_cpu(&self, call: &Call<Cpu>) -> Result<()> {
        let [images, channels, height, width] = call.dims(INPUT)?;
        let area = height * width;
        // R3Det passes the boxes as a flat list.
        if call.input(BOXES)?.shape() != [images * area, 5] {
            call.expect_shape(BOXES, &[images, height, width, 5], INPUT)?;
        }
        let (input, boxes, count) = (call.floats(INPUT)?, call.floats(BOXES)?, images * area);
        let mut rows = call.device.scratch(&[6, count])?;
        for (pixel, &[y, x, width, height, angle]) in boxes.as_chunks().0.iter().enumerate() {
            let (sin, cos) = if self.points == 1 { (0.0, 0.0) } else { angle.sin_cos() };
            let (across, down) = (width / 2.0, height / 2.0);
            for (row, value) in
                [y, x, across * sin, across * cos, down * cos, -down * sin].into_iter().enumerate()
            {
                rows[row * count + pixel] = value * self.scale;
            }
        }
        let boxes = Boxes { plane: [height, width], points: self.points, rows: &rows };
        let sizes = Sizes { images, channels, area, points: area };
        call.fill_floats(0, None, |output| warp(&call.device, sizes, &boxes, &input, output))
    }
}

impl Boxes<'_> {
    #[inline(always)]
    fn row<S: Simd>(&self, simd: S, row: usize, start: usize) -> S::f32s {
        load_partial(simd, &self.rows[row * (self.rows.len() / 6) + start..])
    }
}

impl Locator for Boxes<'_> {
    fn taps(&self) -> usize {
        1 + 4 * self.points
    }

    #[inline(always)]
    fn locate<S: Simd>(&self, simd: S, start: usize, taps: &mut [Tap]) -> bool {
        let (corners, own) = taps.split_at_mut(4 * self.points);
        let pixel = (start % (self.plane[0] * self.plane[1])) as i32;
        own[0].pixels = std::array::from_fn(|lane| pixel.wrapping_add(lane as i32));
        store::<S>(S::f32s::splat(simd, 1.0), &mut own[0].weights);
        let window = Window { start: [0; 2], end: self.plane };
        for (index, ([across, down], taps)) in POINTS.into_iter().zip(corners.chunks_exact_mut(4)).enumerate()
        {
            let mut point = [self.row(simd, 0, start), self.row(simd, 1, start)];
            if index > 0 {
                for (axis, coordinate) in point.iter_mut().enumerate() {
                    *coordinate +=
                        self.row(simd, 2 + axis, start) * across + self.row(simd, 4 + axis, start) * down;
                }
            }
            window.write_clamped::<S>(self.plane, point, taps);
        }
        true
    }
}
