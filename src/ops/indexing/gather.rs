//! Takes each image's own choice of rows.

use super::{BYTES_PER_TASK, PLAIN_TYPES};
use crate::cpu::Cpu;
use crate::cuda::{Fault, Gpu, Grid, Ints, Pointer, View, twin};
use crate::ops::standalone::Case;
use crate::ops::{Call, Declaration, Dim, Op, Port, Shapes};
use crate::tensor::HostTensor;
use crate::{Result, bail};

pub const GATHER_TOPK: Declaration = Declaration {
    types: PLAIN_TYPES,
    inputs: &[Port::main("data"), Port::any("indices")],
    outputs: &[Port::main("output")],
    cuda_example: Some(|rng| {
        let indices = HostTensor::new(&[2, 3], &[4i64, 0, -1, 2, -5, 3]);
        Case::default().input(HostTensor::random(&[2, 5, 4], -1.0..1.0, rng)).input(indices)
    }),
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

twin! {
    "indexing.cu": Gather;
    struct Gather {
        data: Pointer<u8>,
        output: Pointer<u8>,
        indices: Ints,
        out_of_range: Fault,
        rows: i32,
        taken: i32,
        count: i32,
        row_words: i32,
        word_bytes: i32,
    }
}

fn out_of_range(index: i64, rows: usize, data: &str) -> String {
    format!("index {index} is out of range for the {rows} rows of {data}")
}

struct GatherTopk;

impl Op for GatherTopk {
    fn output_shapes(&self, inputs: &Shapes) -> Vec<Option<Vec<Dim>>> {
        let join = |(data, indices): (&[Dim], &[Dim])| Some([indices, data.get(indices.len()..)?].concat());
        vec![inputs.of(DATA).zip(inputs.of(INDICES)).and_then(join)]
    }

    fn batched_inputs(&self, inputs: &Shapes) -> &'static [usize] {
        if inputs.of(INDICES).is_some_and(|dims| dims.len() > 1) { &[DATA, INDICES] } else { &[] }
    }

    fn run_cpu(&self, call: &Call<Cpu>) -> Result<()> {
        let sizes @ Sizes { rows, row_bytes, .. } = Sizes::of(call)?;
        let (data, indices) = (call.input(DATA)?.bytes(&call.device), call.ints(INDICES)?);
        if let Some(&index) = indices.iter().find(|index| !(-(rows as i64)..rows as i64).contains(index)) {
            bail!("{}", out_of_range(index, rows, &call.describe(DATA)));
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

    fn run_cuda(&self, call: &Call<Gpu>) -> Result<()> {
        const WIDEST_WORD: usize = 16;
        let (Sizes { rows, taken, row_bytes }, count) = (Sizes::of(call)?, call.input(INDICES)?.len());
        let (data, output, described) = (call.pointer(DATA)?, call.output(0, None)?, call.describe(DATA));
        let offsets = data.address().addr() | output.address().addr() | row_bytes | WIDEST_WORD;
        // An empty tensor may have any address, and the count of words must fit 32 bits even so.
        let word_bytes = call.input(DATA)?.dtype().size().max(1 << offsets.trailing_zeros());
        let row_words = row_bytes / word_bytes;
        let gather = Gather {
            data,
            output,
            indices: call.ints(INDICES)?,
            out_of_range: call.device.fault(move |index| out_of_range(index, rows, &described))?,
            rows: rows as i32,
            taken: taken as i32,
            count: count as i32,
            row_words: row_words as i32,
            word_bytes: word_bytes as i32,
        };
        // SAFETY: the kernel checks each index, and the words are aligned.
        unsafe { call.device.launch("indexing_gather", Grid::over(count * row_words.max(1)), &gather) }
    }
}
