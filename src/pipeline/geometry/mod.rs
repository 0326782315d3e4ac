//! Outlines and rectangles. Text detectors were tuned with OpenCV and Clipper, so these give what those give.

mod borders;
mod fill;
mod offset;
mod rectangle;
mod simplify;

pub use borders::borders;
pub use fill::{line, mean_inside};
pub use offset::grow;
pub use rectangle::{Rectangle, clockwise};
pub use simplify::simplify;

pub type Point = [f32; 2];
pub type Quad = [Point; 4];
pub type Pixel = [i32; 2];

/// Each corner of a closed outline, with the next.
pub fn edges<T: Copy>(outline: &[T]) -> impl Iterator<Item = (T, T)> {
    outline.iter().copied().zip(outline.iter().copied().cycle().skip(1))
}

fn step(from: Pixel, to: Pixel) -> [f64; 2] {
    [0, 1].map(|axis| f64::from(to[axis]) - f64::from(from[axis]))
}

fn cross(a: [f64; 2], b: [f64; 2]) -> f64 {
    a[0] * b[1] - a[1] * b[0]
}

fn dot(a: [f64; 2], b: [f64; 2]) -> f64 {
    a[0] * b[0] + a[1] * b[1]
}

pub fn perimeter(outline: &[Pixel]) -> f64 {
    edges(outline).map(|(from, to)| dot(step(from, to), step(from, to)).sqrt()).sum()
}

/// Positive for an outline that runs clockwise, with y downwards.
pub fn signed_area(outline: &[Pixel]) -> f64 {
    edges(outline).map(|(from, to)| cross(from.map(f64::from), to.map(f64::from))).sum::<f64>() / 2.0
}

/// The least and the greatest coordinates.
pub fn bounds(pixels: &[Pixel]) -> [Pixel; 2] {
    pixels.iter().fold([[i32::MAX; 2], [i32::MIN; 2]], |[least, most], &[x, y]| {
        [[least[0].min(x), least[1].min(y)], [most[0].max(x), most[1].max(y)]]
    })
}
