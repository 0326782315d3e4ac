//! ONNX's NonMaxSuppression, with the results and the order that ONNX Runtime gives it.

use super::listed::{INDICES, INPUTS, Listing};
use super::overlap::{Kind, Upright};
use super::{BOXES, Rules, SCORES, Threshold, examples};
use crate::cpu::Cpu;
use crate::cuda::Gpu;
use crate::ops::{Call, Declaration, Dim, Op, OutputSizes, Port, Shapes};
use crate::tensor::{DType, HostTensor};
use crate::{Result, bail, ensure};

const KEEP: usize = 2;
const IOU: usize = 3;
const SCORE: usize = 4;

pub const STANDARD: Declaration = Declaration {
    inputs: &[
        INPUTS[BOXES],
        INPUTS[SCORES],
        Port::fixed("max_output_boxes_per_class", DType::I64).optional(),
        Port::fixed("iou_threshold", DType::F32).optional(),
        Port::fixed("score_threshold", DType::F32).optional(),
    ],
    outputs: &[INDICES],
    output_sizes: OutputSizes::FromData,
    types: &[DType::F32],
    host_inputs: &[KEEP, IOU, SCORE],
    cuda_example: Some(examples::standard),
    ..Declaration::private("StandardNMS", |attributes| match attributes.int("center_point_box", Some(0))? {
        coding @ (0 | 1) => Ok(Box::new(Standard { is_centred: coding == 1 })),
        other => bail!("attribute 'center_point_box' must be 0 or 1, not {other}"),
    })
};

struct Standard {
    is_centred: bool,
}

impl Standard {
    /// `read` copies an input. Only its first value counts, as in ONNX Runtime. An empty one is absent.
    fn listing<Device>(
        &self,
        call: &Call<Device>,
        read: impl Fn(usize) -> Result<HostTensor>,
    ) -> Result<Listing> {
        let first = |input| -> Result<Option<f64>> {
            let given = call.optional(input).filter(|tensor| !tensor.is_empty());
            ensure!(
                given.is_none_or(|tensor| tensor.dtype() != DType::String),
                "{} must be a number",
                call.name(input)
            );
            Ok(given.map(|_| read(input)).transpose()?.map(|tensor| tensor.to_f64()[0]))
        };
        let iou = first(IOU)?.unwrap_or(0.0) as f32;
        ensure!((0.0..=1.0).contains(&iou), "iou_threshold must be from 0 to 1, not {iou}");
        let score = first(SCORE)?.map_or(Threshold::NONE, |score| Threshold::above(score as f32));
        Ok(Listing {
            rules: Rules::new(score, Threshold::above(iou)),
            kind: Kind::Upright(Upright { orders_corners: !self.is_centred, ..Upright::default() }),
            is_centred: self.is_centred,
            // A negative count saturates to 0.
            keep: first(KEEP)?.unwrap_or(0.0) as usize,
        })
    }
}

impl Op for Standard {
    fn output_shapes(&self, _: &Shapes) -> Vec<Option<Vec<Dim>>> {
        Listing::row_shapes()
    }

    fn run_cpu(&self, call: &Call<Cpu>) -> Result<()> {
        let read = |input| {
            let tensor = call.input(input)?;
            Ok(HostTensor::from_bytes(tensor.dtype(), tensor.shape(), tensor.bytes(&call.device)))
        };
        self.listing(call, read)?.run_cpu(call)
    }

    fn run_cuda(&self, call: &Call<Gpu>) -> Result<()> {
        self.listing(call, |input| call.host_input(input))?.run_cuda(call)
    }
}
