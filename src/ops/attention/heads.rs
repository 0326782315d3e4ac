//! Attention on `[batch, tokens, channels]` tensors as linear layers write them, so that no Transpose is
//! needed.

use super::cpu::{Mask, Operands, attend};
use super::{KEY, QUERY, Sizes, VALUE};
use crate::cpu::Cpu;
use crate::ops::limits::ATTENTION_SCORES;
use crate::ops::slices::{Slices, rows_of};
use crate::ops::{Call, Declaration, Dim, Op, Port, Shapes};
use crate::{Result, ensure};

/// The heads lie side by side in the channels, or in the `slices` of them that the three inputs have.
///
/// `bias` and `mask` are both added to the scores. Each broadcasts to `[batch, heads, queries, keys]`, and
/// may also repeat along the batch, as a mask for each window of an image does.
pub const PRIVATE: &[Declaration] = &[Declaration {
    inputs: &[
        Port::main("query"),
        Port::main("key"),
        Port::main("value"),
        Port::main("bias").optional(),
        Port::main("mask").optional(),
    ],
    outputs: &[Port::main("output")],
    ..Declaration::private("MultiHeadAttention", |attributes| {
        Ok(Box::new(MultiHead {
            heads: attributes.size("heads", 1, None)?,
            scale: attributes.floats("scale")?.map(|_| attributes.float("scale", None)).transpose()?,
            slices: Slices::parse(attributes, 3)?,
        }))
    })
}];

const MASKS: [usize; 2] = [3, 4];

struct MultiHead {
    heads: usize,
    scale: Option<f32>,
    slices: Slices,
}

impl Op for MultiHead {
    fn output_shapes(&self, inputs: &Shapes) -> Vec<Option<Vec<Dim>>> {
        vec![Some(vec![
            inputs.dim(QUERY, 0),
            inputs.dim(QUERY, 1),
            self.slices.dim(VALUE, inputs.dim(VALUE, 2)),
        ])]
    }

    fn run_cpu(&self, call: &Call<Cpu>) -> Result<()> {
        let (heads, [batch, queries, _], [_, keys, key_width]) =
            (self.heads, call.dims(QUERY)?, call.dims(KEY)?);
        call.expect_shape(KEY, &[batch, keys, key_width], QUERY)?;
        call.expect_shape(VALUE, &[batch, keys, call.dims::<3>(VALUE)?[2]], KEY)?;
        let values = [call.floats(QUERY)?, call.floats(KEY)?, call.floats(VALUE)?];
        let read = |input: usize| {
            let channels = self.slices.channels(input, call, input)?;
            call.input(input).map(|tensor| rows_of(&values[input], tensor.shape(), channels))
        };
        let (query, key, value) = (read(QUERY)?, read(KEY)?, read(VALUE)?);
        let widths @ [width, key_width, value_width] = [query, key, value].map(|rows| rows.shape()[1]);
        ensure!(
            width > 0 && width == key_width && width % heads == 0 && value_width % heads == 0,
            "queries, keys and values of {widths:?} channels do not make {heads} heads"
        );
        let full = [batch, heads, queries, keys];
        call.limit(ATTENTION_SCORES).check(&full)?;
        let given = MASKS.map(|input| call.optional(input).map(|_| call.floats(input)).transpose());
        let mut masks = Vec::new();
        for (input, values) in MASKS.into_iter().zip(&given) {
            let Some(values) = values.as_ref().map_err(Clone::clone)? else { continue };
            let mask = Mask::new(values, call.input(input)?.shape(), full);
            ensure!(mask.is_some(), "{} does not broadcast to {full:?}", call.describe(input));
            masks.extend(mask);
        }
        let sizes = Sizes {
            batch,
            queries,
            keys,
            depth: width / heads,
            value_depth: value_width / heads,
            mask_strides: [0; 3],
        };
        let operands =
            Operands { heads, scale: self.scale.unwrap_or(sizes.scale()), query, key, value, masks: &masks };
        call.fill_floats(0, None, |output| attend(&call.device, &sizes, &operands, output, None))
    }
}
