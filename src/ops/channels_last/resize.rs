//! Resize, in the modes that PyTorch's `interpolate` exports.

use super::{INPUT, Output, declare, dims_of, fill, is_wide, offset, strides, with_maps};
use crate::cpu::Cpu;
use crate::cuda::{Floats, Gpu, twin};
use crate::ops::standalone::Case;
use crate::ops::{Attribute, Attributes, Call, Declaration, Dim, Op, OutputSizes, Port, Shapes};
use crate::tensor::{DType, HostTensor};
use crate::{Result, bail, ensure};

const SIZES: usize = 1;

/// It takes ONNX's attributes. The output's size is ONNX's `sizes`, with the channels second, or else follows from
/// the attribute `scales`, for the height and the width.
pub const RESIZE: Declaration = Declaration {
    host_inputs: &[SIZES],
    output_sizes: OutputSizes::FromInputs(&[SIZES]),
    ..declare(
        "ChannelsLastResize",
        &[Port::main("input"), Port::fixed("sizes", DType::I64).optional()],
        Resize::build,
        |rng| {
            let case = Case::default().attribute("mode", Attribute::Text("linear".into()));
            with_maps(case, &[&[2, 3, 5, 8]], rng).input(HostTensor::new(&[4], &[2i64, 8, 7, 4]))
        },
    )
};

#[derive(Clone, Copy, PartialEq, Eq)]
enum Coordinates {
    Asymmetric,
    HalfPixel,
    /// The same, but an output of one pixel takes the first.
    TorchHalfPixel,
    AlignCorners,
}

struct Resize {
    is_linear: bool,
    coordinates: Coordinates,
    scales: Option<[f32; 2]>,
}

twin! {
    "channels_last.cu": Mapping;
    /// Where an output's index lies in the input.
    #[derive(Clone, Copy)]
    struct Mapping {
        input: i32,
        shift: f32,
        factor: f32,
        divisor: f32,
    }
}

impl Mapping {
    fn position(self, index: usize) -> f32 {
        ((index as f32 + self.shift) * self.factor / self.divisor - self.shift).max(0.0)
    }

    fn within(self, index: usize) -> usize {
        index.min(self.input as usize - 1)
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
    fn build(attributes: &Attributes) -> Result<Box<dyn Op>> {
        let coordinates =
            match attributes.text("coordinate_transformation_mode", Some("half_pixel"))?.as_str() {
                "asymmetric" => Coordinates::Asymmetric,
                "half_pixel" => Coordinates::HalfPixel,
                "pytorch_half_pixel" => Coordinates::TorchHalfPixel,
                "align_corners" => Coordinates::AlignCorners,
                other => bail!("coordinates cannot be '{other}'"),
            };
        let mode = attributes.text("mode", Some("nearest"))?;
        let floors = attributes.text("nearest_mode", Some("round_prefer_floor"))? == "floor";
        let is_nearest = mode == "nearest" && floors && coordinates == Coordinates::Asymmetric;
        ensure!(is_nearest || mode == "linear", "this mode '{mode}' is not supported");
        let scales = match attributes.floats("scales")?.as_deref() {
            None => None,
            Some(&[height, width]) if height > 0.0 && width > 0.0 => Some([height, width]),
            Some(other) => bail!("attribute 'scales' cannot be {other:?}"),
        };
        Ok(Box::new(Self { is_linear: !is_nearest, coordinates, scales }))
    }

    /// The output's shape, and each axis's mapping.
    fn geometry<Device>(
        &self,
        call: &Call<Device>,
        sizes: Option<&[i64]>,
    ) -> Result<([usize; 4], [Mapping; 4])> {
        let input: [usize; 4] = call.dims(INPUT)?;
        let shape = match (self.scales, sizes) {
            (Some([y, x]), None) => [input[0], scaled(input[1], y), scaled(input[2], x), input[3]],
            (
                None,
                Some(
                    &[
                        images @ 0..=i64::MAX,
                        channels @ 0..=i64::MAX,
                        height @ 0..=i64::MAX,
                        width @ 0..=i64::MAX,
                    ],
                ),
            ) => [images, height, width, channels].map(|size| size as usize),
            _ => bail!("the sizes {:?} must be four, and not negative", sizes.unwrap_or_default()),
        };
        let keeps_planes = shape[0] == input[0] && shape[3] == input[3];
        ensure!(keeps_planes || !self.is_linear, "a linear resize keeps the images and the channels");
        ensure!(shape.contains(&0) || !input.contains(&0), "an empty map cannot be enlarged");
        let mapping = |axis: usize| {
            let (from, to) = (input[axis] as f32, shape[axis] as f32);
            let given = self.scales.and_then(|scales| scales.get(axis.checked_sub(1)?).copied());
            let scale = given.unwrap_or(to / from);
            let (shift, factor, divisor) = match self.coordinates {
                _ if scale == 1.0 => (0.0, 1.0, 1.0),
                Coordinates::TorchHalfPixel | Coordinates::AlignCorners if shape[axis] == 1 => {
                    (0.0, 0.0, 1.0)
                }
                Coordinates::Asymmetric => (0.0, 1.0, scale),
                Coordinates::HalfPixel | Coordinates::TorchHalfPixel => (0.5, 1.0, scale),
                Coordinates::AlignCorners => (0.0, from - 1.0, to - 1.0),
            };
            Mapping { input: input[axis] as i32, shift, factor, divisor }
        };
        Ok((shape, [0, 1, 2, 3].map(mapping)))
    }
}

fn scaled(size: usize, scale: f32) -> usize {
    (size as f32 * scale) as usize
}

impl Op for Resize {
    fn output_shapes(&self, inputs: &Shapes) -> Vec<Option<Vec<Dim>>> {
        let dims = dims_of(inputs, INPUT);
        let side = |at: usize, scale| dims[at].map(|size| Some(scaled(size, scale)));
        vec![Some(
            self.scales
                .map_or(vec![Dim::Unknown; 4], |[y, x]| vec![dims[0], side(1, y), side(2, x), dims[3]]),
        )]
    }

    fn run_cpu(&self, call: &Call<Cpu>) -> Result<()> {
        let sizes = call.optional(SIZES).map(|_| call.ints(SIZES)).transpose()?;
        let (shape, mappings) = self.geometry(call, sizes.as_deref())?;
        let (values, strides) = (call.floats(INPUT)?, strides(call.dims(INPUT)?));
        let resized = |place: [usize; 4]| {
            let positions = [0, 1, 2, 3].map(|axis| mappings[axis].position(place[axis]));
            let at = |down: usize, right: usize| {
                let steps = [0, down, right, 0];
                let index = |axis: usize| mappings[axis].within(positions[axis] as usize + steps[axis]);
                values[offset([0, 1, 2, 3].map(index), strides)]
            };
            let mix =
                |first: f32, second: f32, axis: usize| first + (second - first) * positions[axis].fract();
            let of_row = |down| mix(at(down, 0), at(down, 1), 2);
            if self.is_linear { mix(of_row(0), of_row(1), 1) } else { at(0, 0) }
        };
        call.settle_shape(0, &shape);
        call.fill_floats(0, None, |output| fill(output, shape, resized))
    }

    fn run_cuda(&self, call: &Call<Gpu>) -> Result<()> {
        let sizes = call.optional(SIZES).map(|_| call.host_input(SIZES)).transpose()?;
        let (shape, mappings) = self.geometry(call, sizes.as_ref().map(HostTensor::values))?;
        let (input, channels) = (call.floats(INPUT)?, mappings[3].input as usize);
        call.settle_shape(0, &shape);
        let output = Output::new(
            call.output_floats(0, None)?,
            shape,
            channels == shape[3] && is_wide(input, channels),
        );
        let [images, y, x, channels] = mappings;
        let parameters = Parameters { output, input, images, y, x, channels, is_linear: self.is_linear };
        // SAFETY: the kernel keeps each position inside the input, which is empty only if the output is.
        unsafe { call.device.launch("channels_last_resize", output.grid(), &parameters) }
    }
}
