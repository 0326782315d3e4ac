//! BorderDet's pooling: the largest of the samples along each side of a box, from that side's own channels.

use bytemuck::Zeroable;
use fearless_simd::dispatch;
use fearless_simd::prelude::*;

use super::interleaved::Interleaved;
use crate::cpu::pixels::Pixels;
use crate::cpu::simd::{MAX_LANES, Square, lanes, store_partial, transpose, zero_square};
use crate::cpu::taps::{Tap, Window, load_pairs};
use crate::cpu::{Cpu, SharedSlice};
use crate::cuda::{Floats, Gpu, Grid, twin};
use crate::ops::limits::SAMPLES;
use crate::ops::shape::map_size;
use crate::ops::standalone::Case;
use crate::ops::{Attributes, Call, Declaration, Dim, Op, Port, Shapes};
use crate::tensor::HostTensor;
use crate::{Result, ensure};

const INPUT: usize = 0;
const BOXES: usize = 1;

/// Top, left, bottom and right.
const SIDES: usize = 4;
/// Models use 10.
const MOST_STEPS: usize = 1 << 16;
/// Boxes that one task pools, for a vector of channels.
const TASK_BOXES: usize = 256;

pub const BORDER_ALIGN: Declaration = Declaration {
    inputs: &[Port::main("input"), Port::any("boxes")],
    outputs: &[Port::main("output")],
    cuda_example: Some(|rng| {
        let case =
            Case::default().int("pool_size", 3).input(HostTensor::random(&[2, 44, 5, 7], -1.0..1.0, rng));
        case.input(HostTensor::random(&[2, 9, 4], 0.0..4.5, rng))
    }),
    ..Declaration::new("MMCVBorderAlign", BorderAlign::build)
};

twin! {
    "pooling.cu": Borders;
    struct Borders {
        input: Floats,
        boxes: Floats,
        output: Floats,
        images: i32,
        channels: i32,
        height: i32,
        width: i32,
        box_count: i32,
        steps: i32,
    }
}

struct BorderAlign {
    /// Between the samples of a side.
    steps: usize,
}

/// A call's sizes, checked against each other.
#[derive(Clone, Copy)]
struct Sizes {
    images: usize,
    /// Of each side.
    channels: usize,
    map: [usize; 2],
    boxes: usize,
}

impl BorderAlign {
    fn build(attributes: &Attributes) -> Result<Box<dyn Op>> {
        let steps = attributes.size("pool_size", 1, None)?;
        ensure!(steps <= MOST_STEPS, "attribute 'pool_size' is {steps}, over the limit of {MOST_STEPS}");
        Ok(Box::new(Self { steps }))
    }

    fn sizes<Device>(&self, call: &Call<Device>) -> Result<Sizes> {
        let ([images, channels, height, width], [_, boxes, _]) = (call.dims(INPUT)?, call.dims(BOXES)?);
        ensure!(
            channels.is_multiple_of(SIDES),
            "the channels of {} must divide among 4 sides",
            call.describe(INPUT)
        );
        call.expect_shape(BOXES, &[images, boxes, 4], INPUT)?;
        let channels = channels / SIDES;
        call.limit(SAMPLES).check(&[
            images,
            boxes,
            SIDES,
            self.steps + 1,
            channels.next_multiple_of(MAX_LANES),
        ])?;
        Ok(Sizes { images, channels, map: map_size(height, width), boxes })
    }

    /// For each of a vector of boxes, the maxima of a vector of channels. Pairs are (y, x).
    #[inline(always)]
    fn pool_side<S: Simd>(
        &self,
        pixels: Pixels<S, 1>,
        map: [usize; 2],
        mut point: [S::f32s; 2],
        step: [S::f32s; 2],
    ) -> Square<S> {
        let simd = point[0].token();
        let (mut maxima, mut corners) = ([S::f32s::splat(simd, f32::MIN); MAX_LANES], [Tap::zeroed(); 4]);
        for _ in 0..=self.steps {
            Window { start: [0; 2], end: map }.write_clamped::<S>(map, point, &mut corners);
            for (lane, most) in maxima[..S::f32s::LEN].iter_mut().enumerate() {
                let mut sample = [S::f32s::splat(simd, 0.0)];
                for corner in &corners {
                    pixels.add(corner.pixels[lane], corner.weights[lane], &mut sample);
                }
                *most = sample[0].simd_gt(*most).select(sample[0], *most);
            }
            // Summed, as in mmcv, so that the last point rounds alike.
            point = [point[0] + step[0], point[1] + step[1]];
        }
        maxima
    }

    /// Pools `boxes` of one image for one block of channels, each of which has its own of `outputs`.
    #[inline(always)]
    fn pool<S: Simd>(
        &self,
        simd: S,
        (maps, map): (&Interleaved, [usize; 2]),
        [image, block]: [usize; 2],
        boxes: &[f32],
        outputs: &mut [&mut [f32]],
    ) {
        let (lanes, zero) = (S::f32s::LEN, S::f32s::splat(simd, 0.0));
        for (vector, boxes) in boxes.chunks(4 * lanes).enumerate() {
            let (first, last) =
                (load_pairs(simd, boxes), load_pairs(simd, boxes.get(2 * lanes..).unwrap_or_default()));
            let ((left, right), (top, bottom)) =
                (first[0].deinterleave(last[0]), first[1].deinterleave(last[1]));
            let (down, across) = ((bottom - top) / self.steps as f32, (right - left) / self.steps as f32);
            let walks = [
                ([top, left], [zero, across]),
                ([top, left], [down, zero]),
                ([bottom, right], [zero, -across]),
                ([bottom, right], [-down, zero]),
            ];
            let mut sides = [zero_square(simd); SIDES];
            for (side, (start, step)) in walks.into_iter().enumerate() {
                let pixels = maps.pixels(simd, image * SIDES + side, block);
                sides[side] = transpose::<S>(self.pool_side(pixels, map, start, step));
            }
            for (channel, output) in outputs.iter_mut().enumerate() {
                let level = sides[0][channel].interleave(sides[2][channel]);
                let upright = sides[1][channel].interleave(sides[3][channel]);
                let (first, last) = (level.0.interleave(upright.0), level.1.interleave(upright.1));
                let parts = output[4 * lanes * vector..].chunks_mut(lanes);
                for (values, part) in [first.0, first.1, last.0, last.1].into_iter().zip(parts) {
                    store_partial::<S>(values, part);
                }
            }
        }
    }
}

impl Op for BorderAlign {
    fn output_shapes(&self, inputs: &Shapes) -> Vec<Option<Vec<Dim>>> {
        let channels = inputs.dim(INPUT, 1).map(|channels| Some(channels / SIDES));
        vec![Some(vec![inputs.dim(INPUT, 0), channels, inputs.dim(BOXES, 1), Dim::Fixed(SIDES)])]
    }

    fn batched_inputs(&self, _: &Shapes) -> &'static [usize] {
        &[INPUT, BOXES]
    }

    fn run_cpu(&self, call: &Call<Cpu>) -> Result<()> {
        let (cpu, Sizes { images, channels, map, boxes: count }) = (&call.device, self.sizes(call)?);
        let (input, boxes, lanes) = (call.floats(INPUT)?, call.floats(BOXES)?, lanes(cpu.level));
        call.fill_floats(0, None, |output| {
            if output.is_empty() {
                return Ok(());
            }
            let maps = Interleaved::new(cpu, &input, [images * SIDES, channels, map[0] * map[1]])?;
            let (output, runs) = (SharedSlice::new(output), count.div_ceil(TASK_BOXES));
            cpu.for_each(images * maps.blocks * runs, |task| {
                let (image, block) = (task / runs / maps.blocks, task / runs % maps.blocks);
                let first = task % runs * TASK_BOXES;
                let boxes = &boxes[4 * (image * count + first)..][..4 * TASK_BOXES.min(count - first)];
                let mut outputs: [&mut [f32]; MAX_LANES] = Default::default();
                let outputs = &mut outputs[..lanes.min(channels - block * lanes)];
                for (channel, part) in (block * lanes..).zip(&mut *outputs) {
                    let start = SIDES * ((image * channels + channel) * count + first);
                    // SAFETY: no other task has these boxes of this channel.
                    *part = unsafe { output.part(start..start + boxes.len()) };
                }
                dispatch!(cpu.level, simd => self.pool(simd, (&maps, map), [image, block], boxes, outputs));
                Ok(())
            })
        })
    }

    fn run_cuda(&self, call: &Call<Gpu>) -> Result<()> {
        let Sizes { images, channels, map: [height, width], boxes } = self.sizes(call)?;
        let borders = Borders {
            input: call.floats(INPUT)?,
            boxes: call.floats(BOXES)?,
            output: call.output_floats(0, None)?,
            images: images as i32,
            channels: channels as i32,
            height: height as i32,
            width: width as i32,
            box_count: boxes as i32,
            steps: self.steps as i32,
        };
        let grid = Grid::channel_runs([images, channels, boxes * SIDES]);
        // SAFETY: `sizes` checked the shapes, and the kernel checks each coordinate.
        unsafe { call.device.launch("pooling_borders", grid, &borders) }
    }
}
