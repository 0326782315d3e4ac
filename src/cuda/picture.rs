//! Launches kernels/picture.cu.

use super::{Floats, Gpu, Grid, Pointer, twin};
use crate::Result;

twin! {
    "picture.cu": NormalizePicture;
    /// Puts grey or RGB pixels at `corner` of a canvas of planes. Pairs are x and y, and triples are by
    /// plane.
    pub struct NormalizePicture {
        pub pixels: Pointer<u8>,
        pub planes: Floats,
        pub size: [i32; 2],
        pub corner: [i32; 2],
        pub canvas: [i32; 2],
        pub channels: i32,
        pub is_bgr: i32,
        pub mean: [f32; 3],
        pub deviation: [f32; 3],
        pub fill: [f32; 3],
    }
}

impl Gpu<'_> {
    /// # Safety
    /// The pixels and the planes are as large as the sizes say.
    pub unsafe fn normalize_picture(&self, picture: &NormalizePicture) -> Result<()> {
        let grid = Grid::over(picture.canvas[0] as usize * picture.canvas[1] as usize);
        // SAFETY: as the caller promises.
        unsafe { self.launch("normalize_picture", grid, picture) }
    }
}
