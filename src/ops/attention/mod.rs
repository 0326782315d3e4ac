//! Scaled dot-product attention, with the heads folded into the batch.

mod cpu;
mod cuda;
mod heads;

pub use heads::PRIVATE;

use super::limits::ATTENTION_SCORES;
use super::standalone::Case;
use super::{Call, Declaration, Dim, Op, Port, Shapes};
use crate::cpu::Cpu;
use crate::cpu::rows::Rows;
use crate::cuda::Gpu;
use crate::tensor::HostTensor;
use crate::{Result, ensure};

pub const OPS: &[Declaration] = &[Declaration {
    inputs: &[Port::main("query"), Port::any("key"), Port::any("value"), Port::any("mask").optional()],
    outputs: &[Port::main("output"), Port::main("weights").optional()],
    cuda_example: Some(|rng| {
        let shapes = [[3, 9, 16], [3, 40, 16], [3, 40, 16], [1, 9, 40]];
        shapes
            .iter()
            .fold(Case::default(), |case, shape| case.input(HostTensor::random(shape, -2.0..2.0, rng)))
    }),
    ..Declaration::new("ScaledDotProductAttentionTRT", |_| Ok(Box::new(Attention)))
}];

const QUERY: usize = 0;
const KEY: usize = 1;
const VALUE: usize = 2;
const MASK: usize = 3;
const WEIGHTS: usize = 1;

/// A call's sizes, checked against each other.
#[derive(Clone, Copy, Debug)]
struct Sizes {
    batch: usize,
    queries: usize,
    keys: usize,
    depth: usize,
    value_depth: usize,
    /// The mask's steps along the batch, the queries and the keys: 0 where it is broadcast.
    mask_strides: [usize; 3],
}

impl Sizes {
    fn of<Device>(call: &Call<Device>) -> Result<Self> {
        let ([batch, queries, depth], [_, keys, _]) = (call.dims(QUERY)?, call.dims(KEY)?);
        let [_, _, value_depth] = call.dims(VALUE)?;
        call.expect_shape(KEY, &[batch, keys, depth], QUERY)?;
        call.expect_shape(VALUE, &[batch, keys, value_depth], KEY)?;
        ensure!(depth > 0, "{} has no channels", call.describe(QUERY));
        let (full, mut mask_strides) = ([batch, queries, keys], [0; 3]);
        if let Some(mask) = call.optional(MASK) {
            let axes = || mask.shape().iter().rev().zip((0..3).rev());
            ensure!(
                mask.shape().len() <= 3 && axes().all(|(&size, axis)| size == 1 || size == full[axis]),
                "{} does not broadcast to {full:?}",
                call.describe(MASK)
            );
            let mut stride = 1;
            for (&size, axis) in axes().filter(|&(&size, _)| size != 1) {
                mask_strides[axis] = stride;
                stride *= size;
            }
        }
        call.limit(ATTENTION_SCORES).check(&full)?;
        Ok(Self { batch, queries, keys, depth, value_depth, mask_strides })
    }

    fn scale(&self) -> f32 {
        1.0 / (self.depth as f32).sqrt()
    }
}

struct Attention;

impl Op for Attention {
    fn output_shapes(&self, inputs: &Shapes) -> Vec<Option<Vec<Dim>>> {
        let shape = |last| Some(vec![inputs.dim(QUERY, 0), inputs.dim(QUERY, 1), last]);
        vec![shape(inputs.dim(VALUE, 2)), shape(inputs.dim(KEY, 1))]
    }

    fn batched_inputs(&self, inputs: &Shapes) -> &'static [usize] {
        match inputs.of(MASK) {
            Some([_, _, _]) => &[QUERY, KEY, VALUE, MASK],
            _ => &[QUERY, KEY, VALUE],
        }
    }

    fn run_cpu(&self, call: &Call<Cpu>) -> Result<()> {
        let sizes = Sizes::of(call)?;
        let mask = call.optional(MASK).map(|_| call.floats(MASK)).transpose()?;
        let (query, key, value) = (call.floats(QUERY)?, call.floats(KEY)?, call.floats(VALUE)?);
        let Sizes { batch, queries, keys, depth, value_depth, .. } = sizes;
        let mask = mask.as_deref().zip(call.optional(MASK)).and_then(|(values, tensor)| {
            let (entries, matrix) = tensor.shape().split_at(tensor.shape().len().saturating_sub(2));
            cpu::Mask::new(values, &[entries, &[1], matrix].concat(), [batch, 1, queries, keys])
        });
        let operands = cpu::Operands {
            heads: 1,
            scale: sizes.scale(),
            query: Rows::dense(&query, depth),
            key: Rows::dense(&key, depth),
            value: Rows::new(&value, [batch * keys, value_depth], value_depth),
            masks: mask.as_slice(),
        };
        call.fill_floats(0, None, |output| {
            if !call.wants_output(WEIGHTS) {
                return cpu::attend(&call.device, &sizes, &operands, output, None);
            }
            call.fill_floats(WEIGHTS, None, |weights| {
                cpu::attend(&call.device, &sizes, &operands, output, Some(weights))
            })
        })
    }

    fn run_cuda(&self, call: &Call<Gpu>) -> Result<()> {
        cuda::attend(call)
    }
}
