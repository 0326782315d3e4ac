//! Deformable attention on the CPU.
//!
//! A query's points are located a vector at a time, across heads and levels. The value is already
//! channels-last, so each head then sums its corners straight from it.

use fearless_simd::dispatch;
use fearless_simd::prelude::*;

use super::Sizes;
use super::relative::References;
use crate::Result;
use crate::cpu::Cpu;
use crate::cpu::pixels::{Terms, sum_pixels, with_slack};
use crate::cpu::simd::{MAX_LANES, lanes, load, load_partial};
use crate::cpu::taps::{AxisTap, Tap, load_pairs, write_corners};
use crate::ops::Call;

/// Points that one task samples: some tens of microseconds of work.
const TASK_POINTS: usize = 8192;

/// What is the same for one point of every head and query. Pairs are (y, x).
///
/// The point lies at `location * scale + shift`, from its query's origin, on a map that starts at pixel `first`.
pub struct Anchor {
    pub map: [usize; 2],
    pub first: usize,
    pub scale: [f32; 2],
    pub shift: [f32; 2],
}

/// The anchors of a vector of a query's points: the rows below, in their lanes.
type Anchors = [[f32; MAX_LANES]; 8];
const MAP: usize = 0;
const SCALE: usize = 2;
const SHIFT: usize = 4;
/// These two hold the bits of integers, and count each head of a pixel.
const FIRST: usize = 6;
const ROW_STRIDE: usize = 7;

struct Attention<'a> {
    sizes: Sizes,
    anchors: &'a [Anchors],
    value: &'a [f32],
}

/// `inputs` numbers the value, the locations and the weights. With `references`, the last two are offsets and
/// logits.
pub fn attend(
    call: &Call<Cpu>,
    sizes: Sizes,
    inputs: [usize; 3],
    references: Option<&References>,
    anchor: impl Fn(usize) -> Anchor,
    origin: impl Fn(usize) -> [f32; 2] + Sync,
) -> Result<()> {
    let (cpu, Sizes { heads, channels, queries, points, .. }) = (&call.device, sizes);
    let (value, locations, weights) =
        (call.floats(inputs[0])?, call.floats(inputs[1])?, call.floats(inputs[2])?);
    call.fill_floats(0, None, |output| {
        if output.is_empty() || weights.is_empty() {
            output.fill(0.0);
            return Ok(());
        }
        let lanes = lanes(cpu.level);
        let mut anchors = cpu.scratch::<Anchors>(&[(heads * points).div_ceil(lanes)])?;
        anchors.fill(Anchors::default());
        for index in 0..heads * points {
            let Anchor { map, first, scale, shift } = anchor(index % points);
            let [first, stride] = [first * heads + index / points, map[1].wrapping_mul(heads)]
                .map(|n| f32::from_bits(n as u32));
            let column = [map.map(|side| side as f32), scale, shift, [first, stride]];
            for (row, &value) in anchors[index / lanes].iter_mut().zip(column.as_flattened()) {
                row[index % lanes] = value;
            }
        }
        let longer = with_slack(cpu, &value, channels)?;
        let value = longer.as_deref().unwrap_or(&value);
        let attention = Attention { sizes, anchors: &anchors, value };
        let task_queries = TASK_POINTS.div_ceil(heads * points);
        cpu.for_each_chunk(output, task_queries * heads * channels, |task, output| {
            let mut taps = cpu.scratch::<[Tap; 4]>(&[anchors.len()])?;
            let mut resolved = references.map(|references| references.scratch(cpu)).transpose()?;
            for (query, output) in (task * task_queries..).zip(output.chunks_exact_mut(heads * channels)) {
                let origin = origin(query % queries);
                let mut given =
                    [&locations[2 * query * heads * points..], &weights[query * heads * points..]];
                if let Some((references, resolved)) = references.zip(resolved.as_deref_mut()) {
                    given = dispatch!(cpu.level, simd => references.resolve(simd, query, given, resolved));
                }
                dispatch!(cpu.level, simd => attention.answer(simd, query, origin, given, &mut taps, output));
            }
            Ok(())
        })
    })
}

impl Attention<'_> {
    /// `query` counts across all images. The locations and the weights start at its own.
    #[inline(always)]
    fn answer<S: Simd>(
        &self,
        simd: S,
        query: usize,
        origin: [f32; 2],
        [locations, weights]: [&[f32]; 2],
        taps: &mut [[Tap; 4]],
        output: &mut [f32],
    ) {
        let (Sizes { pixels, heads, channels, queries, points, .. }, lanes) = (self.sizes, S::f32s::LEN);
        for (vector, (anchors, taps)) in self.anchors.iter().zip(&mut *taps).enumerate() {
            let start = vector * lanes;
            let [x, y] = load_pairs(simd, &locations[2 * start..]);
            let weight = load_partial(simd, &weights[start..]);
            let [top, bottom] = axis_taps::<S>(anchors, 0, y, origin[0]);
            let [left, right] = axis_taps::<S>(anchors, 1, x, origin[1]);
            let (first, stride) =
                (load(simd, &anchors[FIRST]).bitcast(), load(simd, &anchors[ROW_STRIDE]).bitcast());
            let (heads, zero) = (S::i32s::splat(simd, heads as i32), S::i32s::splat(simd, 0));
            let rows =
                [top.spaced(stride, first).scaled(weight), bottom.spaced(stride, first).scaled(weight)];
            write_corners(rows, [left.spaced(heads, zero), right.spaced(heads, zero)], taps);
        }
        let image = &self.value[query / queries * pixels * heads * channels..];
        for head in 0..heads {
            let corners = Corners { taps, first: head * points, points, lanes };
            sum_pixels(simd, image, pixels * heads, &corners, &mut output[head * channels..][..channels]);
        }
    }
}

#[inline(always)]
fn axis_taps<S: Simd>(anchors: &Anchors, axis: usize, location: S::f32s, origin: f32) -> [AxisTap<S>; 2] {
    let simd = location.token();
    let shift = load(simd, &anchors[SHIFT + axis]) + origin;
    AxisTap::linear(
        location.mul_add(load(simd, &anchors[SCALE + axis]), shift),
        load(simd, &anchors[MAP + axis]),
    )
}

/// One head's points among a query's.
struct Corners<'a> {
    taps: &'a [[Tap; 4]],
    first: usize,
    points: usize,
    lanes: usize,
}

impl Terms<4> for Corners<'_> {
    #[inline(always)]
    fn groups(&self) -> usize {
        self.points
    }

    #[inline(always)]
    fn group(&self, index: usize) -> [(i32, f32); 4] {
        let point = self.first + index;
        let (corners, lane) = (&self.taps[point / self.lanes], point % self.lanes);
        let term = |corner: usize| (corners[corner].pixels[lane], corners[corner].weights[lane]);
        [term(0), term(1), term(2), term(3)]
    }
}
