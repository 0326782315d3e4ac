//! Deformable convolution: DCNv2, and DCNv1, which is DCNv2 without mask and bias.

mod centernet;
mod cpu;
mod cuda;
mod layout;
mod masked;

pub use centernet::CenterNetParameters;
use layout::Layout;
pub use masked::MaskedConvParameters;

use super::limits::SAMPLES;
use super::shape::map_size;
use super::standalone::Case;
use super::weight::{Weight, precision};
use super::window::{Axis, CpuOnly, activation};
use super::{Attribute, Attributes, Call, Constants, Declaration, Device, Dim, Op, Port, Shapes};
use crate::cpu::Cpu;
use crate::cpu::epilogue::{Activation, Epilogue};
use crate::cpu::matmul::Precision;
use crate::cpu::planes::MAX_SIDE;
use crate::cpu::rows::Rows;
use crate::cuda::{Floats, Gpu};
use crate::tensor::HostTensor;
use crate::{Result, bail, ensure};

const MODULATED: &str = "MMCVModulatedDeformConv2d";

pub const OPS: &[Declaration] = &[
    Declaration {
        inputs: &[
            Port::main("input"),
            Port::any("offset"),
            Port::any("mask"),
            Port::any("weight"),
            Port::any("bias").optional(),
        ],
        outputs: &[Port::main("output")],
        cuda_example: Some(|rng| example(rng, true)),
        ..Declaration::new(MODULATED, |attributes| DeformConv::build(attributes, true))
    },
    Declaration {
        inputs: &[Port::main("input"), Port::any("offset"), Port::any("weight")],
        outputs: &[Port::main("output")],
        cuda_example: Some(|rng| example(rng, false)),
        ..Declaration::new("MMCVDeformConv2d", |attributes| DeformConv::build(attributes, false))
    },
];

pub const OTHERS: &[Declaration] = &[centernet::DCN_V2, centernet::PLUGIN, masked::MASKED_CONV];

/// With an activation folded in, and a mask in any of the forms that its attribute `mask` names.
///
/// The maps and the weight may have their channels last, and the offsets may end in unread channels.
pub const FUSED: &[Declaration] = &[Declaration {
    cuda_example: Some(fused_example),
    inputs: OPS[0].inputs,
    outputs: OPS[0].outputs,
    ..Declaration::private("FusedDeformConv", |attributes| {
        let mask = match attributes.text("mask", None)?.as_str() {
            "none" => Mask::None,
            "given" => Mask::Given,
            "logits" => Mask::Logits,
            other => bail!("attribute 'mask' cannot be '{other}'"),
        };
        let layout = |name| {
            attributes
                .flag(name, false)
                .map(|is_last| if is_last { Layout::ChannelsLast } else { Layout::Planes })
        };
        Ok(Box::new(DeformConv {
            mask,
            activation: activation(attributes)?,
            layout: layout("channels_last")?,
            weight_layout: layout("weight_channels_last")?,
            weight: Weight::parse(attributes, 3)?,
            precision: precision(attributes)?,
            cpu_only: CpuOnly::among(attributes, &["activation", "precision", "weight_shape"]),
            spare_offsets: attributes.size("spare_offsets", 0, Some(0))?,
            ..DeformConv::read(attributes, true)?
        }))
    })
}];

fn example(rng: &mut fastrand::Rng, modulated: bool) -> Case {
    let mut random = |shape: &[usize], limit: f32| HostTensor::random(shape, -limit..limit, rng);
    let mut case = Case::default().int("padding", 1).int("deform_groups", 2);
    case = case.input(random(&[2, 16, 5, 7], 1.0)).input(random(&[2, 36, 5, 7], 2.0));
    let weight = random(&[6, 16, 3, 3], 0.3);
    if modulated {
        case.input(random(&[2, 18, 5, 7], 1.0)).input(weight).input(random(&[6], 1.0))
    } else {
        case.input(weight)
    }
}

fn fused_example(rng: &mut fastrand::Rng) -> Case {
    let mut random = |shape: &[usize], limit: f32| HostTensor::random(shape, -limit..limit, rng);
    let flags = ["padding", "channels_last", "weight_channels_last", "spare_offsets"];
    let case = flags.iter().fold(Case::default(), |case, name| case.int(name, 1)).float("slope", 0.1);
    let case = case.attribute("mask", Attribute::Text("logits".into())).input(random(&[2, 5, 7, 16], 1.0));
    let offset = random(&[2, 5, 7, 28], 2.0);
    case.input(offset.clone()).input(offset).input(random(&[8, 3, 3, 16], 0.3)).input(random(&[8], 1.0))
}

const INPUT: usize = 0;
const OFFSET: usize = 1;
const MASK: usize = 2;

/// A call's sizes, checked against each other. Pairs are (height, width).
#[derive(Clone, Copy, Debug)]
struct Geometry {
    images: usize,
    input: [usize; 2],
    output: [usize; 2],
    axes: [Axis; 2],
    filter: Filter,
}

/// The sizes that follow from the weight alone.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
struct Filter {
    channels: usize,
    output_channels: usize,
    kernel: [usize; 2],
    groups: usize,
    deform_groups: usize,
}

impl Filter {
    fn taps(&self) -> usize {
        self.kernel[0] * self.kernel[1]
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Mask {
    None,
    Given,
    /// Each image's offsets are followed by planes whose sigmoid is the mask.
    Logits,
}

/// The attributes of DCNv1 and DCNv2. Pairs are (height, width).
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct DeformConvParameters {
    pub stride: [usize; 2],
    /// At both ends.
    pub padding: [usize; 2],
    pub dilation: [usize; 2],
    pub groups: usize,
    pub deform_groups: usize,
}

impl DeformConvParameters {
    pub fn parse(attributes: &Attributes) -> Result<Self> {
        let pair = |name, least| match attributes.sizes(name, least)?.as_deref() {
            // mmdeploy's DCNv1 repeats each padding, which is not ONNX's order.
            Some(&[top, bottom, left, right]) if name == "padding" && top == bottom && left == right => {
                Ok([top, left])
            }
            _ => attributes.pair(name, least, Some([least; 2])),
        };
        let count = |name| attributes.size(attributes.spelling_of(MODULATED, name), 1, Some(1));
        Ok(Self {
            stride: pair("stride", 1)?,
            padding: pair("padding", 0)?,
            dilation: pair("dilation", 1)?,
            groups: count("groups")?,
            deform_groups: count("deform_groups")?,
        })
    }
}

struct DeformConv {
    /// Whether the inputs are DCNv2's.
    modulated: bool,
    mask: Mask,
    activation: Activation,
    axes: [Axis; 2],
    groups: usize,
    deform_groups: usize,
    /// Of the input, the offsets, the mask and the output.
    layout: Layout,
    weight_layout: Layout,
    spare_offsets: usize,
    precision: Precision,
    cpu_only: CpuOnly,
    weight: Weight,
    /// Present on a GPU, when the weight is a constant.
    ordered: Option<cuda::OrderedWeight>,
}

impl DeformConv {
    fn build(attributes: &Attributes, modulated: bool) -> Result<Box<dyn Op>> {
        Ok(Box::new(Self::read(attributes, modulated)?))
    }

    fn read(attributes: &Attributes, modulated: bool) -> Result<Self> {
        let DeformConvParameters { stride, padding, dilation, groups, deform_groups } =
            DeformConvParameters::parse(attributes)?;
        Ok(Self {
            modulated,
            mask: if modulated { Mask::Given } else { Mask::None },
            activation: Activation::NONE,
            axes: [0, 1].map(|i| Axis::even(stride[i], padding[i], dilation[i])),
            groups,
            deform_groups,
            layout: Layout::Planes,
            weight_layout: Layout::Planes,
            spare_offsets: 0,
            precision: Precision::Exact,
            cpu_only: CpuOnly::default(),
            weight: Weight::plain(if modulated { 3 } else { 2 }),
            ordered: None,
        })
    }

    fn weight_input(&self) -> usize {
        self.weight.input
    }

    fn filter(&self, weight: &[usize]) -> Result<Filter> {
        let Self { groups, deform_groups, .. } = *self;
        let Ok(stored) = weight.try_into() else { bail!("weight {weight:?} must have 4 axes") };
        let [output_channels, group_channels, height, width]: [usize; 4] = self.weight_layout.logical(stored);
        ensure!(!weight.contains(&0), "weight {weight:?} is empty");
        let channels = group_channels * groups;
        ensure!(output_channels % groups == 0, "weight {weight:?} does not divide into {groups} groups");
        ensure!(
            channels % deform_groups == 0,
            "the {channels} channels that weight {weight:?} takes do not divide into {deform_groups} deform groups"
        );
        Ok(Filter { channels, output_channels, kernel: [height, width], groups, deform_groups })
    }

    fn packer(&self, filter: Filter) -> cpu::Packer {
        cpu::Packer { filter, layout: self.weight_layout, precision: self.precision }
    }

    fn geometry<Device>(&self, call: &Call<Device>) -> Result<Geometry> {
        let weight = self.weight_input();
        let filter = self.filter(self.weight.shape(call)?)?;
        let [images, _, height, width] = self.layout.logical(call.dims(INPUT)?);
        let expect = |input, shape, source| call.expect_shape(input, &self.layout.stored(shape), source);
        expect(INPUT, [images, filter.channels, height, width], weight)?;
        let (Some(rows), Some(columns)) = (
            self.axes[0].output_size(height, filter.kernel[0]),
            self.axes[1].output_size(width, filter.kernel[1]),
        ) else {
            bail!("{} is smaller than the kernel of {}", call.describe(INPUT), call.describe(weight));
        };
        ensure!(
            self.spare_offsets == 0 || self.layout == Layout::ChannelsLast,
            "planes have no spare offsets"
        );
        let points = filter.deform_groups * filter.taps();
        let planes = if self.mask == Mask::Logits { 3 * points } else { 2 * points };
        expect(OFFSET, [images, planes + self.spare_offsets, rows, columns], INPUT)?;
        if self.mask == Mask::Given {
            expect(MASK, [images, points, rows, columns], INPUT)?;
        }
        if let Some(bias) = self.bias_input(call) {
            call.expect_shape(bias, &[filter.output_channels], weight)?;
        }
        call.limit(SAMPLES).check(&[images, filter.channels, filter.taps(), rows, columns])?;
        let input = map_size(height, width);
        ensure!(
            input.iter().all(|&side| side <= MAX_SIDE),
            "a {height} x {width} feature map is over the limit of 2^23 pixels a side"
        );
        Ok(Geometry { images, input, output: [rows, columns], axes: self.axes, filter })
    }

    /// Old exporters write an empty tensor for "no bias".
    fn bias_input<Device>(&self, call: &Call<Device>) -> Option<usize> {
        Some(self.weight_input() + 1).filter(|&bias| call.optional(bias).is_some_and(|bias| !bias.is_empty()))
    }
}

impl Op for DeformConv {
    fn output_shapes(&self, inputs: &Shapes) -> Vec<Option<Vec<Dim>>> {
        let dims = |input, layout: Layout| layout.logical([0, 1, 2, 3].map(|axis| inputs.dim(input, axis)));
        let (input, offset) = (dims(INPUT, self.layout), dims(OFFSET, self.layout));
        let weight = self.weight_layout.logical([0, 1, 2, 3].map(|axis| self.weight.dim(inputs, axis)));
        let side = |axis: usize| match input[axis]
            .map(|size| self.axes[axis - 2].output_size(size, weight[axis].size()?))
        {
            Dim::Unknown => offset[axis].map(Some),
            known => known,
        };
        vec![Some(self.layout.stored([input[0], weight[0], side(2), side(3)]).into())]
    }

    fn batched_inputs(&self, _: &Shapes) -> &'static [usize] {
        if self.modulated { &[INPUT, OFFSET, MASK] } else { &[INPUT, OFFSET] }
    }

    fn prepare(&mut self, constants: &mut Constants) -> Result<()> {
        match (constants.device, constants.get(self.weight_input())) {
            (Device::Cpu(_), _) => {
                self.weight =
                    self.weight.prepared(constants, |shape| Ok(self.packer(self.filter(shape)?)))?;
            }
            (Device::Cuda { gpu, main }, Some(weight)) if self.weight_layout == Layout::Planes => {
                self.cpu_only.refuse()?;
                let filter = self.filter(weight.shape())?;
                let values = weight.gpu_floats().map_err(|error| error.within("weight"))?;
                // SAFETY: the filter has the weight's sizes.
                self.ordered = Some(unsafe { cuda::OrderedWeight::new(gpu, filter, values, main) }?);
            }
            (Device::Cuda { .. }, _) => {}
        }
        Ok(())
    }

    fn run_cpu(&self, call: &Call<Cpu>) -> Result<()> {
        let (cpu, geometry) = (&call.device, self.geometry(call)?);
        let packer = self.packer(geometry.filter);
        let weight = self.weight.packed(call, &packer)?;
        let read = |input| self.layout.with_channels_last(cpu, call.floats(input)?, call.dims(input)?);
        let (input, offset) = (read(INPUT)?, read(OFFSET)?);
        let mask = (self.mask == Mask::Given).then(|| read(MASK)).transpose()?;
        let bias = self.bias_input(call).map(|bias| call.floats(bias)).transpose()?;
        let offset = Rows::dense(&offset, self.layout.logical(call.dims(OFFSET)?)[1]);
        let points = self.deform_groups * geometry.filter.taps();
        let operands = cpu::Operands {
            input: Rows::dense(&input, geometry.filter.channels),
            offset: offset.columns(0..2 * points),
            mask: match self.mask {
                Mask::Logits => Some(offset.columns(2 * points..3 * points)),
                _ => mask.as_deref().map(|mask| Rows::dense(mask, points)),
            },
            has_logits: self.mask == Mask::Logits,
            plain: packer.plain(),
            weight: &weight,
            epilogue: Epilogue { bias: bias.as_deref(), activation: self.activation, ..Epilogue::NONE },
        };
        let matrix = [geometry.output[0] * geometry.output[1], geometry.filter.output_channels];
        call.fill_floats(0, None, |output| {
            self.layout.fill(cpu, output, matrix, |output| cpu::convolve(cpu, &geometry, &operands, output))
        })
    }

    fn run_cuda(&self, call: &Call<Gpu>) -> Result<()> {
        self.cpu_only.refuse()?;
        let geometry = self.geometry(call)?;
        let field = |input| {
            Ok::<_, crate::Error>(cuda::Field::new(call.floats(input)?, call.dims(input)?, self.layout))
        };
        let operands = cuda::Operands {
            input: call.floats(INPUT)?,
            offset: field(OFFSET)?,
            mask: match self.mask {
                Mask::None => cuda::Field::default(),
                Mask::Given => field(MASK)?,
                Mask::Logits => field(OFFSET)?.skip(0, 2 * self.deform_groups * geometry.filter.taps()),
            },
            has_logits: self.mask == Mask::Logits,
            weight: call.floats(self.weight_input())?,
            weight_layout: self.weight_layout,
            bias: self.bias_input(call).map_or(Ok(Floats::default()), |bias| call.floats(bias))?,
            activation: self.activation,
            output: call.output_floats(0, None)?,
            layout: self.layout,
        };
        // SAFETY: `geometry` checked every shape.
        unsafe { cuda::convolve(&call.device, &geometry, &operands, self.ordered.as_ref()) }
    }
}
