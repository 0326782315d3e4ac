//! Resize, in the modes that PyTorch's `interpolate` exports.

use fearless_simd::dispatch;
use fearless_simd::prelude::*;

use super::{INPUT, Output, declare, dims_of, for_each_line, is_wide, with_maps};
use crate::Result;
use crate::cpu::Cpu;
use crate::cpu::lists::ScratchList;
use crate::cpu::rows::Rows;
use crate::cpu::simd::{copy, covering, load, store};
use crate::cuda::{Floats, Gpu, twin};
use crate::ops::resizing::{Mapping, Resizing};
use crate::ops::standalone::Case;
use crate::ops::{Attribute, Call, Declaration, Dim, Op, OutputSizes, Port, Shapes};
use crate::tensor::{DType, HostTensor};

const SIZES: usize = 1;

/// It takes ONNX's attributes. The output's size is ONNX's `sizes`, with the channels second, or else follows
/// from the attribute `scales`, for the height and the width.
pub const RESIZE: Declaration = Declaration {
    host_inputs: &[SIZES],
    output_sizes: OutputSizes::FromInputs(&[SIZES]),
    ..declare(
        "ChannelsLastResize",
        &[Port::main("input"), Port::fixed("sizes", DType::I64).optional()],
        |attributes| Ok(Box::new(Resize(Resizing::parse(attributes)?))),
        |rng| {
            let case = Case::default().attribute("mode", Attribute::Text("linear".into()));
            with_maps(case, &[&[2, 3, 5, 8]], rng).input(HostTensor::new(&[4], &[2i64, 8, 7, 4]))
        },
    )
};

struct Resize(Resizing);

#[inline(always)]
fn mix<S: Simd>(simd: S, [first, second]: [&[f32]; 2], fraction: f32, mixed: &mut [f32]) {
    let (first, second) = (&first[..mixed.len()], &second[..mixed.len()]);
    if mixed.len() < S::f32s::LEN {
        let pairs = mixed.iter_mut().zip(first.iter().zip(second));
        return pairs.for_each(|(mixed, (first, second))| *mixed = first + (second - first) * fraction);
    }
    for start in covering::<S>(mixed.len()) {
        let first = load(simd, &first[start..]);
        store::<S>((load(simd, &second[start..]) - first).mul_add(fraction, first), &mut mixed[start..]);
    }
}

twin! {
    "channels_last.cu": Resize;
    struct Parameters {
        output: Output,
        input: Floats,
        images: Mapping,
        y: Mapping,
        x: Mapping,
        channels: Mapping,
        is_linear: bool,
    }
}

impl Resize {
    fn resize(
        &self,
        cpu: &Cpu,
        (values, [_, height, width, channels]): (&[f32], [usize; 4]),
        [images, down, across, along]: [Mapping; 4],
        (output, shape): (&mut [f32], [usize; 4]),
    ) -> Result<()> {
        if output.is_empty() {
            return Ok(());
        }
        let mut columns = ScratchList::new(cpu, &[shape[2]])?;
        columns.extend((0..shape[2]).map(|column| across.neighbours(column)));
        let lines = Rows::dense(values, width * channels);
        for_each_line(cpu, (output, shape), width * channels, |[image, row], line, halfway| {
            let (rows, fraction) = down.neighbours(row);
            let sources = rows.map(|row| lines.row(images.nearest(image) * height + row));
            let pixels = line.chunks_exact_mut(shape[3]).zip(&*columns);
            dispatch!(cpu.level, simd => if self.0.is_linear {
                mix(simd, sources, fraction, halfway);
                for (pixel, &([left, right], fraction)) in pixels {
                    mix(simd, [&halfway[left * channels..], &halfway[right * channels..]], fraction, pixel);
                }
            } else {
                for (pixel, &([left, _], _)) in pixels {
                    let source = &sources[0][left * channels..][..channels];
                    if shape[3] == channels {
                        copy(simd, source, pixel);
                    } else {
                        for (channel, value) in pixel.iter_mut().enumerate() {
                            *value = source[along.nearest(channel)];
                        }
                    }
                }
            });
        })
    }
}

impl Op for Resize {
    fn output_shapes(&self, inputs: &Shapes) -> Vec<Option<Vec<Dim>>> {
        let [images, height, width, channels] = dims_of(inputs, INPUT);
        let sides = self.0.sides([height, width]);
        vec![Some(
            sides.map_or(vec![Dim::Unknown; 4], |[height, width]| vec![images, height, width, channels]),
        )]
    }

    fn run_cpu(&self, call: &Call<Cpu>) -> Result<()> {
        let sizes = call.optional(SIZES).map(|_| call.ints(SIZES)).transpose()?;
        let (shape, mappings) = self.0.geometry(call.dims(INPUT)?, sizes.as_deref())?;
        let (values, input) = (call.floats(INPUT)?, call.dims(INPUT)?);
        call.settle_shape(0, &shape);
        call.fill_floats(0, None, |output| {
            self.resize(&call.device, (&values, input), mappings, (output, shape))
        })
    }

    fn run_cuda(&self, call: &Call<Gpu>) -> Result<()> {
        let sizes = call.optional(SIZES).map(|_| call.host_input(SIZES)).transpose()?;
        let (shape, mappings) = self.0.geometry(call.dims(INPUT)?, sizes.as_ref().map(HostTensor::values))?;
        let (input, channels) = (call.floats(INPUT)?, mappings[3].input as usize);
        call.settle_shape(0, &shape);
        let output = Output::new(
            call.output_floats(0, None)?,
            shape,
            channels == shape[3] && is_wide(input, channels),
        );
        let [images, y, x, channels] = mappings;
        let parameters = Parameters { output, input, images, y, x, channels, is_linear: self.0.is_linear };
        // SAFETY: the kernel keeps each position inside the input, which is empty only if the output is.
        unsafe { call.device.launch("channels_last_resize", output.grid(), &parameters) }
    }
}
