//! Rectangles at any angle.

use super::{Pixel, Point, Quad, cross, dot, edges, step};

pub struct Rectangle {
    pub center: [f64; 2],
    pub sides: [f64; 2],
    /// A unit vector along the first side.
    pub direction: [f64; 2],
}

impl Rectangle {
    /// The one of least area round some pixels. One of its sides lies along an edge of their hull.
    pub fn around(pixels: &[Pixel]) -> Self {
        let hull = convex_hull(pixels);
        let along = |(from, to)| {
            let edge = if from == to { [1.0, 0.0] } else { step(from, to) };
            let [x, y] = edge.map(|part| part / dot(edge, edge).sqrt());
            let [(start, end), (near, far)] = [[x, y], [-y, x]].map(|axis| {
                let positions = hull.iter().map(|pixel| dot(pixel.map(f64::from), axis));
                positions.fold((f64::MAX, f64::MIN), |(least, most), at| (least.min(at), most.max(at)))
            });
            let (a, b) = ((start + end) / 2.0, (near + far) / 2.0);
            Self {
                center: [a * x - b * y, a * y + b * x],
                sides: [end - start, far - near],
                direction: [x, y],
            }
        };
        let area = |own: &Self| own.sides[0] * own.sides[1];
        let least = edges(&hull).map(along).min_by(|a, b| area(a).total_cmp(&area(b)));
        least.unwrap_or(Self { center: [0.0; 2], sides: [0.0; 2], direction: [1.0, 0.0] })
    }

    /// In order round the rectangle.
    pub fn corners(&self) -> Quad {
        let Self { center, sides: [length, breadth], direction: [x, y] } = *self;
        [[-0.5, -0.5], [0.5, -0.5], [0.5, 0.5], [-0.5, 0.5]].map(|[a, b]| {
            let (a, b) = (a * length, b * breadth);
            [(center[0] + a * x - b * y) as f32, (center[1] + a * y + b * x) as f32]
        })
    }
}

/// Clockwise corners, turned to begin with the left end of the edge that runs most nearly to the right.
///
/// The corner nearest the top left of the bounds is no substitute: that is often the bottom left one of a long
/// line that rises to the right.
pub fn clockwise(mut quad: Quad) -> Quad {
    let rightness =
        |from: Point, to: Point| (to[0] - from[0]) / (to[0] - from[0]).hypot(to[1] - from[1]).max(1e-6);
    let edge = |index: usize| rightness(quad[index], quad[(index + 1) % 4]);
    let first = (0..4).rev().max_by(|&a, &b| edge(a).total_cmp(&edge(b))).unwrap_or(0);
    quad.rotate_left(first);
    quad
}

/// Andrew's monotone chain.
fn convex_hull(pixels: &[Pixel]) -> Vec<Pixel> {
    let mut sorted = pixels.to_vec();
    sorted.sort_unstable();
    sorted.dedup();
    if sorted.len() < 3 {
        return sorted;
    }
    let half = |pixels: &mut dyn Iterator<Item = &Pixel>| {
        let mut chain: Vec<Pixel> = Vec::new();
        for &pixel in pixels {
            while matches!(chain[..], [.., a, b] if cross(step(a, b), step(b, pixel)) <= 0.0) {
                chain.pop();
            }
            chain.push(pixel);
        }
        chain.pop();
        chain
    };
    [half(&mut sorted.iter()), half(&mut sorted.iter().rev())].concat()
}
