//! Random detections, and overlap and suppression computed naively in f64.

use fastrand::Rng;
use proptest::prelude::*;
use rustops::tensor::HostTensor;

/// What a detector saw.
#[derive(Clone, Debug)]
pub struct Scene {
    pub images: usize,
    pub boxes: usize,
    pub classes: usize,
    /// Scores are multiples of 1 / `levels`, so that few levels make many ties.
    pub levels: u32,
    pub objects: usize,
    pub seed: u64,
}

pub const CROWD: Scene = Scene { images: 2, boxes: 150, classes: 3, levels: 1 << 20, objects: 12, seed: 0 };

prop_compose! {
    pub fn scenes()(
        images in 1..4usize, boxes in 0..200usize, classes in 1..5usize,
        levels in prop_oneof![Just(8), Just(1 << 20)], objects in 1..60usize, seed in any::<u64>(),
    ) -> Scene {
        Scene { images, boxes, classes, levels, objects, seed }
    }
}

impl Scene {
    pub fn scores(&self, shape: &[usize]) -> HostTensor {
        let mut rng = Rng::with_seed(self.seed);
        let draw = |_| rng.u32(..self.levels) as f32 / self.levels as f32;
        HostTensor::new(shape, &(0..shape.iter().product()).map(draw).collect::<Vec<_>>())
    }

    /// Boxes that cluster on the objects: corners if the last size is 4, and rotated boxes if it is 5.
    pub fn boxes(&self, shape: &[usize]) -> HostTensor {
        let (&width, rest) = shape.split_last().unwrap();
        let mut rng = Rng::with_seed(!self.seed);
        let mut values = Vec::new();
        for _ in 0..rest.iter().product() {
            let mut object = Rng::with_seed(rng.usize(..self.objects) as u64);
            let mut draw =
                |least: f32, span: f32, jitter: f32| least + object.f32() * span + rng.f32() * jitter;
            let [x, y, w, h] =
                [(-10.0, 60.0), (-10.0, 60.0), (1.0, 20.0), (1.0, 20.0)].map(|(a, b)| draw(a, b, 4.0));
            match width {
                4 => values.extend([x, y, x + w, y + h]),
                _ => values.extend([x, y, w, h, draw(-7.0, 14.0, 0.4)]),
            }
        }
        HostTensor::new(shape, &values)
    }
}

pub fn floats(shape: &[usize], values: &[f32]) -> HostTensor {
    HostTensor::new(shape, values)
}

pub fn upright_iou(a: &[f64], b: &[f64], offset: f64) -> f64 {
    let side = |axis: usize| (a[axis + 2].min(b[axis + 2]) - a[axis].max(b[axis]) + offset).max(0.0);
    let area = |c: &[f64]| (c[2] - c[0] + offset) * (c[3] - c[1] + offset);
    let intersection = side(0) * side(1);
    if intersection == 0.0 { 0.0 } else { intersection / (area(a) + area(b) - intersection) }
}

fn polygon(b: &[f64]) -> Vec<[f64; 2]> {
    let (sin, cos) = b[4].sin_cos();
    let corner = |(i, j): (f64, f64)| {
        let (u, v) = (i * b[2].abs() / 2.0, j * b[3].abs() / 2.0);
        [b[0] + u * cos - v * sin, b[1] + u * sin + v * cos]
    };
    [(1.0, 1.0), (-1.0, 1.0), (-1.0, -1.0), (1.0, -1.0)].map(corner).to_vec()
}

fn edges(points: &[[f64; 2]]) -> impl Iterator<Item = ([f64; 2], [f64; 2])> {
    points.iter().copied().zip(points.iter().copied().cycle().skip(1))
}

/// Cuts one polygon by each edge of the other (Sutherland and Hodgman).
pub fn rotated_iou(a: &[f64], b: &[f64]) -> f64 {
    if a[2] * a[3] < 1e-14 || b[2] * b[3] < 1e-14 {
        return 0.0;
    }
    let mut common = polygon(a);
    for (from, to) in edges(&polygon(b)) {
        let depth = |p: [f64; 2]| (to[0] - from[0]) * (p[1] - from[1]) - (to[1] - from[1]) * (p[0] - from[0]);
        let mut cut = Vec::new();
        for (p, q) in edges(&common) {
            if depth(p) >= 0.0 {
                cut.push(p);
            }
            if (depth(p) >= 0.0) != (depth(q) >= 0.0) {
                cut.push([0, 1].map(|i| p[i] + (q[i] - p[i]) * depth(p) / (depth(p) - depth(q))));
            }
        }
        common = cut;
    }
    let intersection = edges(&common).map(|(p, q)| p[0] * q[1] - q[0] * p[1]).sum::<f64>() / 2.0;
    intersection / (a[2] * a[3] + b[2] * b[3] - intersection)
}

/// The `candidates` by descending score. Equal scores keep their order, and NaN is left out.
pub fn ranked<T: Copy>(candidates: impl IntoIterator<Item = T>, score: impl Fn(T) -> f64) -> Vec<T> {
    let mut ranked: Vec<_> = candidates.into_iter().filter(|&candidate| !score(candidate).is_nan()).collect();
    ranked.sort_by(|&a, &b| score(b).partial_cmp(&score(a)).unwrap());
    ranked
}

pub fn greedy<T: Copy>(ranked: impl IntoIterator<Item = T>, suppresses: impl Fn(T, T) -> bool) -> Vec<T> {
    let mut kept: Vec<T> = Vec::new();
    for candidate in ranked {
        if !kept.iter().any(|&leader| suppresses(leader, candidate)) {
            kept.push(candidate);
        }
    }
    kept
}
