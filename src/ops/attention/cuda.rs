//! Two cuBLAS products with a softmax between them, on a chunk of the scores at a time.

use super::{KEY, MASK, QUERY, Sizes, VALUE, WEIGHTS};
use crate::Result;
use crate::cuda::{Floats, Gemm, Gpu, Grid, Matrix, Pointer, View, twin};
use crate::ops::Call;
use crate::tensor::DType;

const WARP: usize = 32;

/// The second product is only a tile or two wide, so it takes this many rows, over all of a chunk's heads, to
/// give each multiprocessor of a large GPU a tile. Leaving them idle costs more than missing the cache.
const LEAST_CHUNK_ROWS: usize = 1 << 14;
/// Unless a single query has more.
const MOST_CHUNK_SCORES: usize = 1 << 26;

twin! {
    "attention.cu": Softmax;
    struct Softmax {
        scores: Pointer<f32>,
        mask: Floats,
        weights: Floats,
        heads: i32,
        queries: i32,
        keys: i32,
        mask_strides: [i32; 3],
    }
}

twin! {
    "attention.cu": Convert;
    struct Convert {
        from: Floats,
        to: Floats,
        count: i32,
    }
}

fn input_as(call: &Call<Gpu>, input: usize, dtype: DType) -> Result<Floats> {
    let (from, count) = (call.floats(input)?, call.input(input)?.len());
    if from.dtype() == dtype {
        return Ok(from);
    }
    let convert = Convert { from, to: call.device.float_workspace(dtype, &[count])?, count: count as i32 };
    // SAFETY: both have `count` values.
    unsafe { call.device.launch("attention_convert", Grid::over(count), &convert) }.map(|()| convert.to)
}

/// The size of the fewest equal chunks of at most `most`, so that no last one is left small.
fn even_share(count: usize, most: usize) -> usize {
    count.div_ceil(count.div_ceil(most.max(1)))
}

pub fn attend(call: &Call<Gpu>) -> Result<()> {
    let sizes @ Sizes { batch, queries, keys, depth, value_depth, mask_strides } = Sizes::of(call)?;
    let (gpu, query, output) = (&call.device, call.floats(QUERY)?, call.output_floats(0, None)?);
    let (key, value) = (input_as(call, KEY, query.dtype())?, input_as(call, VALUE, query.dtype())?);
    let mask = call.optional(MASK).map(|_| call.floats(MASK)).transpose()?;
    let all_weights = call.wants_output(WEIGHTS).then(|| call.output_floats(WEIGHTS, None)).transpose()?;
    if batch == 0 || queries == 0 || keys == 0 {
        // SAFETY: that is the size of the output.
        return unsafe { gpu.fill(output, batch * queries * value_depth, 0) };
    }

    // A chunk is whole heads, or a part of one, so its rows are contiguous in every tensor.
    let cached = gpu.cache_bytes() / size_of::<f32>() / 2;
    let most_rows = (cached / keys).max(LEAST_CHUNK_ROWS).min(MOST_CHUNK_SCORES / keys).max(1);
    let (chunk_heads, chunk_queries) =
        (even_share(batch, most_rows / queries), even_share(queries, most_rows));
    let scores = gpu.workspace::<f32>(&[chunk_heads, chunk_queries, keys])?;
    let own_weights = match query.dtype() {
        DType::F16 if all_weights.is_none() => {
            gpu.float_workspace(DType::F16, &[chunk_heads, chunk_queries, keys])?
        }
        _ => Floats::new(DType::F32, scores.address())?,
    };
    for head in (0..batch).step_by(chunk_heads) {
        for first in (0..queries).step_by(chunk_queries) {
            let (heads, rows) = (chunk_heads.min(batch - head), chunk_queries.min(queries - first));
            let row = head * queries + first;
            let weights = all_weights.map_or(own_weights, |all| all.skip(row * keys));
            let by_query = |values: Floats, width| Matrix::new(values, width, rows * width);
            let by_key =
                |values: Floats, width| Matrix::new(values.skip(head * keys * width), width, keys * width);
            let scoring = Gemm {
                batch: heads,
                rows,
                columns: keys,
                depth,
                scale: sizes.scale(),
                left: by_query(query.skip(row * depth), depth),
                right: by_key(key, depth).transposed(),
                product: by_query(scores.into(), keys),
            };
            let softmax = Softmax {
                scores,
                mask: mask
                    .map(|mask| mask.skip(head * mask_strides[0] + first * mask_strides[1]))
                    .unwrap_or_default(),
                weights,
                heads: heads as i32,
                queries: rows as i32,
                keys: keys as i32,
                mask_strides: mask_strides.map(|stride| stride as i32),
            };
            let blending = Gemm {
                columns: value_depth,
                depth: keys,
                scale: 1.0,
                left: by_query(weights, keys),
                right: by_key(value, value_depth),
                product: by_query(output.skip(row * value_depth), value_depth),
                ..scoring
            };
            // SAFETY: `Sizes` checked every shape, and the chunk lies inside the tensors and fits the workspace.
            unsafe {
                gpu.gemm(&scoring)?;
                gpu.launch("attention_softmax", Grid::over(heads * rows * WARP), &softmax)?;
                gpu.gemm(&blending)?;
            }
        }
    }
    Ok(())
}
