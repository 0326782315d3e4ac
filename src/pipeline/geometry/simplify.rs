//! Douglas and Peucker's simplification of a closed outline, with OpenCV's choice of the first cut.

use super::{Pixel, cross, dot, step};

pub fn simplify(outline: &[Pixel], tolerance: f64) -> Vec<Pixel> {
    let (count, limit) = (outline.len(), tolerance * tolerance);
    let at = |index: usize| outline[index % count];
    // Three hops to the farthest corner find a pair that is nearly a diameter.
    let (mut start, mut end, mut reach) = (0, 0, 0.0);
    for _ in 0..3 {
        start = end % count;
        let distance = |index| dot(step(at(start), at(index)), step(at(start), at(index)));
        (end, reach) = farthest(start + 1..start + count, distance).unwrap_or((start, 0.0));
    }
    if reach <= limit {
        return vec![at(start)];
    }
    let (mut kept, mut spans) = (Vec::new(), vec![(end, start + count), (start, end)]);
    while let Some((start, end)) = spans.pop() {
        let chord = step(at(start), at(end));
        match farthest(start + 1..end, |index| cross(chord, step(at(start), at(index))).abs()) {
            Some((cut, area)) if area * area > limit * dot(chord, chord) => {
                spans.extend([(cut, end), (start, cut)])
            }
            _ => kept.push(at(start)),
        }
    }
    drop_flat_corners(&mut kept, limit);
    kept
}

/// The first of equals.
fn farthest(indices: std::ops::Range<usize>, distance: impl Fn(usize) -> f64) -> Option<(usize, f64)> {
    indices
        .map(|index| (index, distance(index)))
        .reduce(|best, next| if next.1 > best.1 { next } else { best })
}

/// Drops corners that lie nearly on a slanted line between their neighbours, but no two in a row.
///
/// OpenCV does this in place, so the last corners see a first one that has been rewritten.
fn drop_flat_corners(corners: &mut Vec<Pixel>, limit: f64) {
    let count = corners.len();
    let (mut before, mut own) = (corners[count - 1], corners[0]);
    let (mut read, mut written, mut left) = (1, 0, count);
    while read <= count && left > 2 {
        let after = corners[read % count];
        let chord = step(before, after);
        let is_flat = cross(chord, step(before, own)).powi(2) <= 0.5 * limit * dot(chord, chord)
            && !chord.contains(&0.0)
            && dot(step(before, own), step(own, after)) >= 0.0;
        before = if is_flat { after } else { own };
        corners[written % count] = before;
        own = if is_flat { corners[(read + 1) % count] } else { after };
        (read, written, left) = (read + 1 + usize::from(is_flat), written + 1, left - usize::from(is_flat));
    }
    corners.truncate(left);
}
