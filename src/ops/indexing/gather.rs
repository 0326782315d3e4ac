//! Takes each image's own choice of rows.

use super::{BYTES_PER_TASK, PLAIN_TYPES};
use crate::cpu::Cpu;
use crate::ops::{Call, Declaration, Dim, Op, Port, Shapes};
use crate::{Result, bail, ensure};

pub const GATHER_TOPK: Declaration = Declaration {
    types: PLAIN_TYPES,
    inputs: &[Port::main("data"), Port::any("indices")],
    outputs: &[Port::main("output")],
    ..Declaration::new("GatherTopk", |_| Ok(Box::new(GatherTopk)))
};

const DATA: usize = 0;
const INDICES: usize = 1;

/// A call's sizes: each image has `rows`, of which it takes `taken`.
#[derive(Clone, Copy)]
struct Sizes {
    rows: usize,
    taken: usize,
    row_bytes: usize,
}

impl Sizes {
    fn of<Device>(call: &Call<Device>) -> Result<Self> {
        let data = call.input(DATA)?;
        let Some((&taken, images)) = call.input(INDICES)?.shape().split_last() else {
            bail!("{} must have an axis", call.describe(INDICES));
        };
        let Some([rows, rest @ ..]) = data.shape().strip_prefix(images) else {
            bail!(
                "{} does not fit {}: expected {images:?} and more axes",
                call.describe(DATA),
                call.describe(INDICES)
            );
        };
        Ok(Self { rows: *rows, taken, row_bytes: rest.iter().product::<usize>() * data.dtype().size() })
    }

    /// Copies the rows for `indices`, which are in range and start at position `first` among all of them.
    /// Inlined, so that a constant `row_bytes` turns each copy into a move or two.
    #[inline(always)]
    fn copy(self, row_bytes: usize, data: &[u8], first: usize, indices: &[i64], output: &mut [u8]) {
        let (mut image, mut place) = (first / self.taken, first % self.taken);
        for (&index, output) in indices.iter().zip(output.chunks_exact_mut(row_bytes)) {
            let row = if index < 0 { index + self.rows as i64 } else { index } as usize;
            output.copy_from_slice(&data[(image * self.rows + row) * row_bytes..][..row_bytes]);
            (image, place) = if place + 1 == self.taken { (image + 1, 0) } else { (image, place + 1) };
        }
    }
}

struct GatherTopk;

impl Op for GatherTopk {
    fn output_shapes(&self, inputs: &Shapes) -> Vec<Option<Vec<Dim>>> {
        let join = |(data, indices): (&[Dim], &[Dim])| Some([indices, data.get(indices.len()..)?].concat());
        vec![inputs.of(DATA).zip(inputs.of(INDICES)).and_then(join)]
    }

    fn run_cpu(&self, call: &Call<Cpu>) -> Result<()> {
        let sizes @ Sizes { rows, row_bytes, .. } = Sizes::of(call)?;
        let (data, indices) = (call.input(DATA)?.bytes(&call.device), call.ints(INDICES)?);
        for index in indices.iter() {
            ensure!(
                (-(rows as i64)..rows as i64).contains(index),
                "index {index} is out of range for the {rows} rows of {}",
                call.describe(DATA)
            );
        }
        let task_rows = BYTES_PER_TASK.div_ceil(row_bytes.max(1));
        call.device.for_each_chunk(call.output_bytes(0, None)?, task_rows * row_bytes, |task, output| {
            let (first, indices) = (task * task_rows, &indices[task * task_rows..]);
            // A score, a label, an upright box and a rotated one.
            match row_bytes {
                4 => sizes.copy(4, data, first, indices, output),
                8 => sizes.copy(8, data, first, indices, output),
                16 => sizes.copy(16, data, first, indices, output),
                20 => sizes.copy(20, data, first, indices, output),
                _ => sizes.copy(row_bytes, data, first, indices, output),
            }
            Ok(())
        })
    }
}
