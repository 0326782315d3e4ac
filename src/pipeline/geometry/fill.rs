//! The pixels that a filled polygon covers.

use super::{Pixel, bounds, edges};

/// The mean of a map, `width` wide, over a polygon that lies in it, with its outline.
pub fn mean_inside(map: &[f32], width: usize, polygon: &[Pixel]) -> f32 {
    let [[left, top], [right, bottom]] = bounds(polygon);
    let stride = (right - left + 1) as usize;
    let mut covered = vec![false; stride * (bottom - top + 1) as usize];
    let index = |[x, y]: Pixel| (y - top) as usize * stride + (x - left) as usize;
    edges(polygon).flat_map(|(from, to)| line(from, to)).for_each(|pixel| covered[index(pixel)] = true);

    let (mut crossings, mut sum, mut count) = (Vec::new(), 0.0, 0);
    for (y, row) in (top..).zip(covered.chunks_exact_mut(stride)) {
        let crosses = |(from, to): &(Pixel, Pixel)| (from[1] <= y) != (to[1] <= y);
        // OpenCV walks down each edge in 65,536ths of a pixel.
        let x = |(from, to): (Pixel, Pixel)| {
            let [[x0, y0], [x1, y1]] =
                if from[1] < to[1] { [from, to] } else { [to, from] }.map(|own| own.map(i64::from));
            let moved = ((x1 - x0) << 16) / (y1 - y0) * (i64::from(y) - y0);
            (x0 - i64::from(left) + ((moved + (1 << 15)) >> 16)).clamp(0, stride as i64 - 1) as usize
        };
        crossings.clear();
        crossings.extend(edges(polygon).filter(crosses).map(x));
        crossings.sort_unstable();
        crossings.as_chunks::<2>().0.iter().for_each(|&[enter, leave]| row[enter..=leave].fill(true));
        for (_, &value) in row.iter().zip(&map[y as usize * width + left as usize..]).filter(|pair| *pair.0) {
            (sum, count) = (sum + f64::from(value), count + 1);
        }
    }
    (sum / f64::from(count)) as f32
}

/// Bresenham's, drawn from the left as OpenCV does, which decides its ties.
pub fn line(from: Pixel, to: Pixel) -> impl Iterator<Item = Pixel> {
    let (from, to) = if from[0] <= to[0] { (from, to) } else { (to, from) };
    let delta = [0, 1].map(|axis| i64::from(to[axis] - from[axis]));
    let length = delta[0].max(delta[1].abs()).max(1);
    let part =
        move |delta: i64, index| delta.signum() * ((2 * delta.abs() * index + length - 1) / (2 * length));
    (0..=length).map(move |index| [0, 1].map(|axis| from[axis] + part(delta[axis], index) as i32))
}
