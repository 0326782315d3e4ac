//! Resize of a map whose channels come second, with an activation and perhaps a threshold after it.

use fearless_simd::prelude::*;
use fearless_simd::{Level, dispatch};

use super::lines::{Geometry, Lines, blend};
use super::{INPUT, Resize, declare};
use crate::Result;
use crate::cpu::Cpu;
use crate::cpu::epilogue::Activation;
use crate::cpu::rows::RowsMut;
use crate::cpu::simd::{load, store_partial};
use crate::ops::resizing::Resizing;
use crate::ops::window::activation;
use crate::ops::{Attributes, Call, Declaration, Dim, Op, Port, Shapes};
use crate::tensor::DType;

pub const RESIZE: Declaration =
    declare("ResizePlanes", &[Port::main("output")], |attributes| Planes::build(attributes, None));

/// Whether each value is above `threshold`, or with `inclusive` at least that.
pub const MASK: Declaration = declare("ResizedMask", &[Port::fixed("mask", DType::Bool)], |attributes| {
    let (value, is_inclusive) = (attributes.float("threshold", None)?, attributes.flag("inclusive", false)?);
    Planes::build(attributes, Some(Threshold { value, is_inclusive }))
});

#[derive(Clone, Copy)]
struct Threshold {
    value: f32,
    is_inclusive: bool,
}

struct Planes {
    resize: Resize,
    activation: Activation,
    threshold: Option<Threshold>,
}

impl Planes {
    fn build(attributes: &Attributes, threshold: Option<Threshold>) -> Result<Box<dyn Op>> {
        let resize = Resize { resizing: Resizing::parse(attributes)?, is_channels_last: false };
        Ok(Box::new(Self { resize, activation: activation(attributes)?, threshold }))
    }

    fn write_row(
        &self,
        level: Level,
        geometry: &Geometry,
        lines: &mut Lines,
        row: usize,
        values: &mut [f32],
    ) {
        let (sources, share) = geometry.sources(row);
        let pair = lines.pair(sources);
        if geometry.is_linear {
            dispatch!(level, simd => blend_lines(simd, pair, share, values));
        } else {
            values.copy_from_slice(&pair[0][..values.len()]);
        }
        self.activation.apply_to(level, &mut RowsMut::dense(values, geometry.to[1]));
    }
}

#[inline(always)]
fn blend_lines<S: Simd>(simd: S, lines: [&[f32]; 2], share: f32, values: &mut [f32]) {
    let [above, below] = lines.map(|line| line.chunks_exact(S::f32s::LEN));
    for (values, (above, below)) in values.chunks_mut(S::f32s::LEN).zip(above.zip(below)) {
        let pair = [load(simd, above), load(simd, below)];
        store_partial::<S>(blend::<S>(pair, S::f32s::splat(simd, share)), values);
    }
}

impl Op for Planes {
    fn output_shapes(&self, inputs: &Shapes) -> Vec<Option<Vec<Dim>>> {
        vec![Some(self.resize.dims(inputs).into())]
    }

    fn run_cpu(&self, call: &Call<Cpu>) -> Result<()> {
        let whole @ Geometry { images, channels, to: [height, width], .. } = self.resize.geometry(call)?;
        call.settle_shape(0, &[images, channels, height, width]);
        // Each plane is an image of its own.
        let geometry = &Geometry { images: images * channels, channels: 1, ..whole };
        let (cpu, input) = (&call.device, call.floats(INPUT)?);
        let Some(Threshold { value: least, is_inclusive }) = self.threshold else {
            return call.fill_floats(0, None, |output| {
                geometry.for_each_band(cpu, (&input, output), |lines, rows, output| {
                    for (row, values) in rows.zip(output.chunks_exact_mut(width)) {
                        self.write_row(cpu.level, geometry, lines, row, values);
                    }
                    Ok(())
                })
            });
        };
        geometry.for_each_band(cpu, (&input, call.output_bytes(0, None)?), |lines, rows, output| {
            let mut values = cpu.scratch(&[width])?;
            for (row, mask) in rows.zip(output.chunks_exact_mut(width)) {
                self.write_row(cpu.level, geometry, lines, row, &mut values);
                dispatch!(cpu.level, _ => for (is_set, &value) in mask.iter_mut().zip(&*values) {
                    *is_set = u8::from((value > least) | (is_inclusive & (value == least)));
                });
            }
            Ok(())
        })
    }
}
