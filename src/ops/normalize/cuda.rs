//! Launches kernels/normalize.cu.

use super::{INPUT, Rows};
use crate::Result;
use crate::cuda::{Floats, Gpu, Grid, Pointer, twin};
use crate::ops::Call;

const WARP: usize = 32;
/// The values that a warp holds, and the fewer that the kernel for short rows does.
const PIECE: usize = 32 * WARP;
const SHORT_PIECE: usize = 8 * WARP;

/// A mean and a variance.
type Moments = [f32; 2];

twin! {
    "normalize.cu": Normalize;
    struct Normalize {
        input: Floats,
        scale: Floats,
        bias: Floats,
        output: Floats,
        of_pieces: Pointer<Moments>,
        of_rows: Pointer<Moments>,
        rows: i32,
        len: i32,
        pieces: i32,
        channels: i32,
        epsilon: f32,
    }
}

/// # Safety
/// `rows` describes the input. The scale and the bias are null, or as long as it says.
pub unsafe fn normalize(call: &Call<Gpu>, rows: Rows, [scale, bias]: [Floats; 2]) -> Result<()> {
    let (gpu, count, pieces) =
        (&call.device, call.input(INPUT)?.len() / rows.len.max(1), rows.len.div_ceil(PIECE));
    let mut parameters = Normalize {
        input: call.floats(INPUT)?,
        scale,
        bias,
        output: call.output_floats(0, None)?,
        of_pieces: Pointer::default(),
        of_rows: Pointer::default(),
        rows: count as i32,
        len: rows.len as i32,
        pieces: pieces as i32,
        channels: rows.channels.unwrap_or(0) as i32,
        epsilon: rows.epsilon,
    };
    let each_piece = Grid::over(count * pieces * WARP);
    // SAFETY: as the caller promises, and the workspace has an entry for each piece and for each row.
    unsafe {
        if pieces > 1 {
            (parameters.of_pieces, parameters.of_rows) =
                (gpu.workspace(&[count, pieces])?, gpu.workspace(&[count])?);
            gpu.launch("normalize_measure_pieces", each_piece, &parameters)?;
            gpu.launch("normalize_measure_rows", Grid::over(count * WARP), &parameters)?;
        }
        let kernel = if rows.len <= SHORT_PIECE { "normalize_write_short" } else { "normalize_write" };
        gpu.launch(kernel, each_piece, &parameters)
    }
}
