//! The channel that is largest at each pixel of a resized map, which is never made.

use fearless_simd::dispatch;
use fearless_simd::prelude::*;

use super::lines::{Geometry, blend};
use super::{INPUT, Resize, declare};
use crate::cpu::Cpu;
use crate::cpu::simd::load;
use crate::ops::limits::SAMPLES;
use crate::ops::resizing::Resizing;
use crate::ops::{Attributes, Call, Declaration, Dim, Op, Port, Shapes};
use crate::tensor::DType;
use crate::{Result, ensure};

/// It takes ArgMax's `keepdims` and `select_last_index`, and `channels_last` for its input's layout.
/// `softmax` says that one stood before the ArgMax.
pub const ARG_MAX: Declaration =
    declare("ResizedArgMax", &[Port::fixed("labels", DType::I64)], ArgMax::build);

/// Rows that lie between the same two lines share their loads, for as many as there are registers.
const MOST_ROWS: usize = 4;

struct ArgMax {
    resize: Resize,
    keeps_axis: bool,
    prefers_last: bool,
    has_softmax: bool,
}

impl ArgMax {
    fn build(attributes: &Attributes) -> Result<Box<dyn Op>> {
        let is_channels_last = attributes.flag("channels_last", false)?;
        Ok(Box::new(Self {
            resize: Resize { resizing: Resizing::parse(attributes)?, is_channels_last },
            keeps_axis: attributes.flag("keepdims", true)?,
            prefers_last: attributes.flag("select_last_index", false)?,
            has_softmax: attributes.flag("softmax", false)?,
        }))
    }

    fn shape<T>(&self, [images, one, height, width]: [T; 4]) -> Vec<T> {
        if self.keeps_axis { vec![images, one, height, width] } else { vec![images, height, width] }
    }

    /// Labels up to `ROWS` rows, which have these shares of the second line.
    #[inline(always)]
    fn label<S: Simd, const ROWS: usize>(
        &self,
        simd: S,
        geometry: &Geometry,
        (lines, shares): ([&[f32]; 2], [f32; MOST_ROWS]),
        labels: &mut [i64],
    ) {
        let (lanes, width) = (S::f32s::LEN, geometry.to[1]);
        let [above, below] = lines.map(|line| line.chunks_exact(geometry.channels * lanes));
        for (first, (above, below)) in (0..width).step_by(lanes).zip(above.zip(below)) {
            let strip = ([above, below], shares);
            // The usual case has a loop of its own, with no branch in it.
            let best = match [geometry.is_linear, self.prefers_last, self.has_softmax] {
                [true, false, false] => best_channels::<S, ROWS>(simd, strip, [true, false, false]),
                other => best_channels::<S, ROWS>(simd, strip, other),
            };
            for (row, best) in labels.chunks_exact_mut(width).zip(best) {
                row[first..].iter_mut().zip(best.as_slice()).for_each(|(label, &best)| *label = best.into());
            }
        }
    }
}

/// As in ONNX Runtime, NaN never takes the lead, and never loses it.
#[inline(always)]
fn best_channels<S: Simd, const ROWS: usize>(
    simd: S,
    ([above, below], shares): ([&[f32]; 2], [f32; MOST_ROWS]),
    [is_linear, prefers_last, has_softmax]: [bool; 3],
) -> [S::i32s; ROWS] {
    let (lanes, first) = (S::f32s::LEN, S::i32s::splat(simd, 0));
    let (mut most, mut best) = ([load(simd, above); ROWS], [first; ROWS]);
    for row in (0..ROWS).filter(|_| is_linear) {
        most[row] = blend::<S>([most[row], load(simd, below)], S::f32s::splat(simd, shares[row]));
    }
    let mut channel = first;
    for (above, below) in above[lanes..].chunks_exact(lanes).zip(below[lanes..].chunks_exact(lanes)) {
        let pair = [load(simd, above), load(simd, below)];
        channel += 1;
        for row in 0..ROWS {
            let value = if is_linear { blend::<S>(pair, S::f32s::splat(simd, shares[row])) } else { pair[0] };
            let leads = if prefers_last { value.simd_ge(most[row]) } else { value.simd_gt(most[row]) };
            (most[row], best[row]) = (leads.select(value, most[row]), leads.select(channel, best[row]));
            if has_softmax {
                most[row] = value.simd_eq(value).select(most[row], value);
            }
        }
    }
    // A softmax keeps the order, unless a NaN or an infinite maximum makes NaN of every channel.
    for row in (0..ROWS).filter(|_| has_softmax) {
        best[row] = most[row].abs().simd_lt(f32::INFINITY).select(best[row], first);
    }
    best
}

impl Op for ArgMax {
    fn output_shapes(&self, inputs: &Shapes) -> Vec<Option<Vec<Dim>>> {
        let [images, _, height, width] = self.resize.dims(inputs);
        vec![Some(self.shape([images, Dim::Fixed(1), height, width]))]
    }

    fn run_cpu(&self, call: &Call<Cpu>) -> Result<()> {
        let geometry @ Geometry { images, to: [height, width], .. } = self.resize.geometry(call)?;
        ensure!(geometry.channels > 0, "{} has no channel to choose", call.describe(INPUT));
        call.settle_shape(0, &self.shape([images, 1, height, width]));
        call.limit(SAMPLES).check(&[images, geometry.channels, height, width])?;
        let (cpu, input) = (&call.device, call.floats(INPUT)?);
        geometry.for_each_band(cpu, (&input, call.output(0, None)?), |lines, band, labels| {
            let mut rows = band.clone().map(|row| (row, geometry.sources(row))).peekable();
            while let Some((row, (sources, share))) = rows.next() {
                let (mut shares, mut count) = ([share; MOST_ROWS], 1);
                while let Some((_, (_, share))) =
                    rows.next_if(|(_, (own, _))| count < MOST_ROWS && *own == sources)
                {
                    shares[count] = share;
                    count += 1;
                }
                let blends = (lines.pair(sources), shares);
                let labels = &mut labels[(row - band.start) * width..][..count * width];
                dispatch!(cpu.level, simd => match count {
                    1 => self.label::<_, 1>(simd, &geometry, blends, labels),
                    _ => self.label::<_, MOST_ROWS>(simd, &geometry, blends, labels),
                });
            }
            Ok(())
        })
    }
}
