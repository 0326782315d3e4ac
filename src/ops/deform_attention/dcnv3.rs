//! InternImage's DCNv3.

use super::cuda::Sums;
use super::{Sizes, cpu};
use crate::cpu::Cpu;
use crate::cuda::{Gpu, twin};
use crate::ops::limits::SAMPLES;
use crate::ops::standalone::Case;
use crate::ops::window::Axis;
use crate::ops::{Attributes, Call, Dim, Op, Shapes};
use crate::tensor::HostTensor;
use crate::{Result, bail, ensure};

const INPUT: usize = 0;
const OFFSET: usize = 1;
const MASK: usize = 2;

/// Pairs are (height, width).
pub struct Dcnv3 {
    kernel: [usize; 2],
    axes: [Axis; 2],
    groups: usize,
    group_channels: usize,
    offset_scale: f32,
    removes_center: bool,
}

/// A call's sizes, checked against each other.
struct Geometry {
    sizes: Sizes,
    map: [usize; 2],
    /// Of the output.
    columns: usize,
}

twin! {
    "deform_attention.cu": Dcnv3;
    struct Parameters {
        sums: Sums,
        map: [i32; 2],
        kernel: [i32; 2],
        stride: [i32; 2],
        dilation: [i32; 2],
        shift: [f32; 2],
        offset_scale: f32,
        columns: i32,
        skipped: i32,
    }
}

pub fn example(rng: &mut fastrand::Rng) -> Case {
    let ones = ["stride_h", "stride_w", "pad_h", "pad_w", "dilation_h", "dilation_w"];
    let case = ones.into_iter().fold(Case::default(), |case, name| case.int(name, 1));
    case.int("kernel_h", 3)
        .int("kernel_w", 3)
        .int("group", 2)
        .int("group_channels", 16)
        .float("offset_scale", 1.5)
        .input(HostTensor::random(&[2, 4, 5, 32], -1.0..1.0, rng))
        .input(HostTensor::random(&[2, 4, 5, 36], -2.0..2.0, rng))
        .input(HostTensor::random(&[2, 4, 5, 18], 0.0..0.5, rng))
}

impl Dcnv3 {
    pub fn build(attributes: &Attributes) -> Result<Box<dyn Op>> {
        let axis = |side: &str| -> Result<_> {
            let size = |name: &str, least| attributes.size(&format!("{name}_{side}"), least, None);
            let axis = Axis::even(size("stride", 1)?, size("pad", 0)?, size("dilation", 1)?);
            Ok((size("kernel", 1)?, axis))
        };
        let ((height, down), (width, across)) = (axis("h")?, axis("w")?);
        let removes_center = attributes.flag("remove_center", false)?;
        ensure!(
            !removes_center || (height == width && height % 2 == 1),
            "attribute 'remove_center' needs a square kernel of odd size, not {height} x {width}"
        );
        Ok(Box::new(Self {
            kernel: [height, width],
            axes: [down, across],
            groups: attributes.size("group", 1, None)?,
            group_channels: attributes.size("group_channels", 1, None)?,
            offset_scale: attributes.float("offset_scale", None)?,
            removes_center,
        }))
    }

    fn geometry<Device>(&self, call: &Call<Device>) -> Result<Geometry> {
        let (heads, channels) = (self.groups, self.group_channels);
        let [images, height, width, all_channels] = call.dims(INPUT)?;
        ensure!(
            all_channels == heads * channels,
            "the last axis of {} must hold {heads} groups of {channels} channels",
            call.describe(INPUT)
        );
        let (Some(rows), Some(columns)) = (self.output_size(0, height), self.output_size(1, width)) else {
            bail!("{} is smaller than the kernel", call.describe(INPUT));
        };
        let points = self.kernel[0] * self.kernel[1] - usize::from(self.removes_center);
        call.expect_shape(MASK, &[images, rows, columns, heads.saturating_mul(points)], INPUT)?;
        call.expect_shape(OFFSET, &[images, rows, columns, 2 * heads * points], INPUT)?;
        call.limit(SAMPLES).check(&[call.input(MASK)?.len(), channels])?;
        let sizes = Sizes { pixels: height * width, heads, channels, queries: rows * columns, points };
        Ok(Geometry { sizes, map: [height, width], columns })
    }

    fn output_size(&self, axis: usize, input: usize) -> Option<usize> {
        self.axes[axis].output_size(input, self.kernel[axis])
    }

    /// The tap that is left out, or a number beyond them all.
    fn skipped(&self) -> usize {
        if self.removes_center { self.kernel[0] * self.kernel[1] / 2 } else { i32::MAX as usize }
    }

    /// Where a tap with no offset lies, for the first output pixel. Taps run down each column.
    fn shift(&self, tap: usize) -> [f32; 2] {
        let tap = [tap % self.kernel[0], tap / self.kernel[0]];
        [0, 1].map(|axis| {
            let Axis { padding, dilation, .. } = self.axes[axis];
            let radius = (dilation * (self.kernel[axis] - 1) / 2) as f32;
            radius - padding as f32 + self.offset_scale * ((tap[axis] * dilation) as f32 - radius)
        })
    }
}

impl Op for Dcnv3 {
    fn output_shapes(&self, inputs: &Shapes) -> Vec<Option<Vec<Dim>>> {
        let side = |axis: usize| inputs.dim(INPUT, axis + 1).map(|size| self.output_size(axis, size));
        vec![Some(vec![
            inputs.dim(INPUT, 0),
            side(0),
            side(1),
            Dim::Fixed(self.groups * self.group_channels),
        ])]
    }

    fn batched_inputs(&self, _: &Shapes) -> &'static [usize] {
        &[INPUT, OFFSET, MASK]
    }

    fn run_cpu(&self, call: &Call<Cpu>) -> Result<()> {
        let Geometry { sizes, map, columns } = self.geometry(call)?;
        let anchor = |point| cpu::Anchor {
            map,
            first: 0,
            scale: [self.offset_scale; 2],
            shift: self.shift(point + usize::from(point >= self.skipped())),
        };
        let [down, across] = self.axes.map(|axis| axis.stride);
        let origin = |query: usize| [(query / columns * down) as f32, (query % columns * across) as f32];
        cpu::attend(call, sizes, [INPUT, OFFSET, MASK], None, anchor, origin)
    }

    fn run_cuda(&self, call: &Call<Gpu>) -> Result<()> {
        let Geometry { sizes, map, columns } = self.geometry(call)?;
        let (sums, grid) = Sums::new(call, sizes, [INPUT, OFFSET, MASK])?;
        let pairs =
            [map, self.kernel, self.axes.map(|axis| axis.stride), self.axes.map(|axis| axis.dilation)];
        let [map, kernel, stride, dilation] = pairs.map(|pair| pair.map(|size| size as i32));
        let parameters = Parameters {
            sums,
            map,
            kernel,
            stride,
            dilation,
            shift: self.shift(0),
            offset_scale: self.offset_scale,
            columns: columns as i32,
            skipped: self.skipped() as i32,
        };
        // SAFETY: `geometry` checked the shapes, and the kernel checks each coordinate.
        unsafe { call.device.launch("deform_attention_dcnv3", grid, &parameters) }
    }
}
