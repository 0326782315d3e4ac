//! Rectangles at any angle.

use super::{Pixel, Point, Quad, cross, dot, step};

pub struct Rectangle {
    pub center: [f64; 2],
    pub sides: [f64; 2],
    /// A unit vector along the first side.
    pub direction: [f64; 2],
}

impl Rectangle {
    /// The one of least area round some pixels.
    pub fn around(pixels: &[Pixel]) -> Self {
        let hull = convex_hull(pixels);
        let edge = match hull[..] {
            [] | [_] => [1.0, 0.0],
            [from, to] => step(from, to),
            _ => tightest_direction(&hull),
        };
        let [x, y] = edge.map(|part| part / dot(edge, edge).sqrt());
        let [(start, end), (near, far)] = [[x, y], [-y, x]].map(|axis| {
            let positions = hull.iter().map(|pixel| dot(pixel.map(f64::from), axis));
            positions.fold((f64::MAX, f64::MIN), |(least, most), at| (least.min(at), most.max(at)))
        });
        let (a, b) = ((start + end) / 2.0, (near + far) / 2.0);
        Self { center: [a * x - b * y, a * y + b * x], sides: [end - start, far - near], direction: [x, y] }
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

/// Rotating calipers. Small shapes often have two rectangles of one area, so areas are rounded as OpenCV's
/// are.
fn tightest_direction(hull: &[Pixel]) -> [f64; 2] {
    let corner = |index: usize| hull[index % hull.len()];
    let first_with_least =
        |key: fn(Pixel) -> i32| (0..hull.len()).min_by_key(|&index| key(hull[index])).unwrap_or(0);
    // The corners that the top, right, bottom and left jaws touch.
    let mut jaws =
        [|[_, y]: Pixel| y, |[x, _]: Pixel| -x, |[_, y]: Pixel| -y, |[x, _]: Pixel| x].map(first_with_least);
    let mut best = (f32::INFINITY, [1.0, 0.0]);
    for _ in hull {
        // Each jaw's next edge, as the top jaw would lie if that jaw lay along it.
        let ahead =
            |jaw: usize| (0..jaw).fold(step(corner(jaws[jaw]), corner(jaws[jaw] + 1)), |[x, y], _| [y, -x]);
        let nearest =
            (1..4).fold(0, |best, jaw| if cross(ahead(jaw), ahead(best)) > 0.0 { jaw } else { best });
        let direction = ahead(nearest);
        jaws[nearest] += 1;
        let [x, y] = direction.map(|part| part as f32 * dot(direction, direction).sqrt().recip() as f32);
        let [across, down] = [(3, 1), (0, 2)]
            .map(|(from, to)| step(corner(jaws[from]), corner(jaws[to])).map(|part| part as f32));
        let area = (across[0] * x + across[1] * y) * (down[1] * x - down[0] * y);
        if area <= best.0 {
            best = (area, direction);
        }
    }
    best.1
}

/// Clockwise corners, turned to begin with the left end of the edge that runs most nearly to the right.
///
/// The corner nearest the top left of the bounds is no substitute: that is often the bottom left one of a
/// long line that rises to the right.
pub fn clockwise(mut quad: Quad) -> Quad {
    let rightness =
        |from: Point, to: Point| (to[0] - from[0]) / (to[0] - from[0]).hypot(to[1] - from[1]).max(1e-6);
    let edge = |index: usize| rightness(quad[index], quad[(index + 1) % 4]);
    let first = (0..4).rev().max_by(|&a, &b| edge(a).total_cmp(&edge(b))).unwrap_or(0);
    quad.rotate_left(first);
    quad
}

/// Andrew's monotone chain. It runs clockwise from the right.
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
    [half(&mut sorted.iter().rev()), half(&mut sorted.iter())].concat()
}
