//! Resize, in the modes that PyTorch's `interpolate` exports.

use fearless_simd::dispatch;
use fearless_simd::prelude::*;

use super::combine::{broadcast_dims, broadcast_shape};
use super::{
    Combination, INPUT, Operand, Output, declare, declare_for_cpu, dims_of, for_each_line, is_wide, with_maps,
};
use crate::Result;
use crate::cpu::Cpu;
use crate::cpu::epilogue::Activation;
use crate::cpu::lists::ScratchList;
use crate::cpu::rows::Rows;
use crate::cpu::simd::{copy, covering, load, store};
use crate::cuda::{Floats, Gpu, twin};
use crate::ops::resizing::{Mapping, Resizing};
use crate::ops::standalone::Case;
use crate::ops::{Attribute, Call, Declaration, Dim, Op, OutputSizes, Port, Shapes};
use crate::tensor::{DType, HostTensor};

const SIZES: usize = 1;
const ADDEND: usize = 1;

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

/// The same, plus a map that may broadcast.
pub const RESIZED_SUM: Declaration = Declaration {
    output_sizes: OutputSizes::FromInputs(&[SIZES + 1]),
    ..declare_for_cpu(
        "ChannelsLastResizedSum",
        &[Port::main("input"), Port::main("addend"), Port::fixed("sizes", DType::I64).optional()],
        |attributes| Ok(Box::new(ResizedSum(Resize(Resizing::parse(attributes)?)))),
    )
};

struct Resize(Resizing);
struct ResizedSum(Resize);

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
    fn dims(&self, inputs: &Shapes) -> Option<[Dim; 4]> {
        let [images, height, width, channels] = dims_of(inputs, INPUT);
        self.0.sides([height, width]).map(|[height, width]| [images, height, width, channels])
    }

    fn geometry(&self, call: &Call<Cpu>, sizes: usize) -> Result<([usize; 4], [Mapping; 4])> {
        let sizes = call.optional(sizes).map(|_| call.ints(sizes)).transpose()?;
        self.0.geometry(call.dims(INPUT)?, sizes.as_deref())
    }

    /// `addend` has the output's shape.
    fn resize<'a>(
        &self,
        call: &Call<'a, Cpu<'a>>,
        (shape, [images, down, across, along]): ([usize; 4], [Mapping; 4]),
        addend: Option<&[f32]>,
        output: &mut [f32],
    ) -> Result<()> {
        let (cpu, values, [_, height, width, channels]) =
            (&call.device, call.floats(INPUT)?, call.dims(INPUT)?);
        if output.is_empty() {
            return Ok(());
        }
        let mut columns = ScratchList::new(cpu, &[shape[2]])?;
        columns.extend((0..shape[2]).map(|column| across.neighbours(column)));
        let lines = Rows::dense(&values, width * channels);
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
            if let Some(addend) = addend {
                let addend = &addend[(image * shape[1] + row) * line.len()..];
                dispatch!(cpu.level, _ => line.iter_mut().zip(addend).for_each(|(sum, term)| *sum += term));
            }
        })
    }
}

impl Op for Resize {
    fn output_shapes(&self, inputs: &Shapes) -> Vec<Option<Vec<Dim>>> {
        vec![Some(self.dims(inputs).unwrap_or([Dim::Unknown; 4]).into())]
    }

    fn run_cpu(&self, call: &Call<Cpu>) -> Result<()> {
        let geometry = self.geometry(call, SIZES)?;
        call.settle_shape(0, &geometry.0);
        call.fill_floats(0, None, |output| self.resize(call, geometry, None, output))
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

impl Op for ResizedSum {
    fn output_shapes(&self, inputs: &Shapes) -> Vec<Option<Vec<Dim>>> {
        let resized = self.0.dims(inputs);
        vec![Some(
            resized.map_or([Dim::Unknown; 4], |own| broadcast_dims(own, dims_of(inputs, ADDEND))).into(),
        )]
    }

    fn run_cpu(&self, call: &Call<Cpu>) -> Result<()> {
        let (geometry @ (resized, _), other) = (self.0.geometry(call, SIZES + 1)?, call.dims(ADDEND)?);
        let (shape, addend) = (broadcast_shape(resized, other)?, call.floats(ADDEND)?);
        call.settle_shape(0, &shape);
        call.fill_floats(0, None, |output| {
            if resized == other || output.is_empty() {
                return self.0.resize(call, geometry, Some(&addend), output);
            }
            let mut values = call.device.scratch(&resized)?;
            self.0.resize(call, geometry, None, &mut values)?;
            let operands =
                vec![Operand::broadcast(&values[..], resized), Operand::broadcast(&addend[..], other)];
            Combination { shape, operands, multiplies: false, activation: Activation::NONE }
                .compute(&call.device, output)
        })
    }
}
