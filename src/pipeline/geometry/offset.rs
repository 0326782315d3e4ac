//! Growing a polygon, with round joins.
//!
//! Clipper 2 puts other points on its arcs than the Clipper 1 of pyclipper, which moves a rectangle round
//! them by over a pixel. So the arcs are made here, and the library only resolves their overlaps.

use std::f64::consts::{PI, TAU};

use clipper2_rust::{FillRule, Point64, union_subjects_64};

use super::{Pixel, cross, dot, edges, signed_area, step};

/// How far a chord may lie from its arc.
const ARC_TOLERANCE: f64 = 0.25;

/// `None` unless one outline results: a polygon may close round a hole.
pub fn grow(polygon: &[Pixel], distance: f64) -> Option<Vec<Pixel>> {
    let mut corners: Vec<_> = edges(polygon).filter(|(own, next)| own != next).map(|(own, _)| own).collect();
    if signed_area(&corners) < 0.0 {
        corners.reverse();
    }
    if corners.len() < 3 {
        return None;
    }
    match &union_subjects_64(&vec![push_out(&corners, distance)], FillRule::Positive)[..] {
        [outline] => Some(outline.iter().map(|point| [point.x as i32, point.y as i32]).collect()),
        _ => None,
    }
}

/// A path along the moved edges, which loops at each inner corner.
fn push_out(corners: &[Pixel], distance: f64) -> Vec<Point64> {
    let normal = |(from, to)| {
        let [x, y] = step(from, to);
        let factor = 1.0 / (x * x + y * y).sqrt();
        [y * factor, -x * factor]
    };
    let normals: Vec<_> = edges(corners).map(normal).collect();
    let sag = ARC_TOLERANCE.min(distance * ARC_TOLERANCE);
    let steps_a_turn = (PI / (1.0 - sag / distance).acos()).min(distance * PI);
    let (sin, cos) = (TAU / steps_a_turn).sin_cos();

    let (mut path, mut before) = (Vec::new(), normals[normals.len() - 1]);
    for (corner, &after) in corners.iter().zip(&normals) {
        let mut add = |direction: [f64; 2]| {
            let [x, y] =
                [0, 1].map(|axis| (f64::from(corner[axis]) + direction[axis] * distance).round() as i64);
            path.push(Point64::new(x, y));
        };
        let (turn, alignment) = (cross(before, after), dot(before, after));
        if (turn * distance).abs() < 1.0 && alignment > 0.0 {
            // A bend of under a pixel is added to the next.
            add(before);
            continue;
        }
        if turn < 0.0 {
            add(before);
            add([0.0; 2]);
        } else {
            let steps = (steps_a_turn / TAU * turn.atan2(alignment).abs()).round().max(1.0);
            let turned =
                std::iter::successors(Some(before), |[x, y]| Some([x * cos - y * sin, x * sin + y * cos]));
            turned.take(steps as usize).for_each(&mut add);
        }
        add(after);
        before = after;
    }
    path
}
