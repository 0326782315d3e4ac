//! Launches kernels/transpose.cu.

use super::{Floats, Gpu, Grid, twin};
use crate::Result;

const TILE: usize = 32;

twin! {
    "transpose.cu": Transpose;
    /// Turns `[batch, rows, columns]` into `[batch, columns, rows]`. The two may differ in type.
    pub struct Transpose {
        pub from: Floats,
        pub to: Floats,
        pub rows: i32,
        pub columns: i32,
    }
}

impl Gpu<'_> {
    /// # Safety
    /// Both hold `batch` matrices, and do not overlap.
    pub unsafe fn transpose(&self, batch: usize, transpose: &Transpose) -> Result<()> {
        let tiles = (transpose.rows as usize).div_ceil(TILE) * (transpose.columns as usize).div_ceil(TILE);
        // SAFETY: as the caller promises.
        unsafe { self.launch("transpose_tiles", Grid::blocks(batch * tiles), transpose) }
    }
}
