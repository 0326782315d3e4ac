//! The cases of the self-check: crowded enough that suppression, every bound and the padding all take part.

use fastrand::Rng;

use crate::ops::standalone::Case;
use crate::tensor::HostTensor;

const IMAGES: usize = 2;
const BOXES: usize = 90;
const CLASSES: usize = 3;

/// Corners if `width` is 4, and rotated boxes if it is 5.
fn crowd(rng: &mut Rng, width: usize, scores: [usize; 3]) -> Case {
    let mut boxes = HostTensor::random(&[IMAGES, BOXES, width], 0.0..10.0, rng);
    for values in boxes.values_mut::<f32>().chunks_mut(width) {
        values[2..4].iter_mut().for_each(|value| *value += 10.0);
    }
    let case = Case::default().input(boxes).input(HostTensor::random(&scores, 0.0..1.0, rng));
    case.float("score_threshold", 0.2).float("iou_threshold", 0.4)
}

pub fn listed(rng: &mut Rng) -> Case {
    crowd(rng, 5, [IMAGES, CLASSES, BOXES])
}

/// It has enough boxes for the whole GPU to compare them.
pub fn standard(rng: &mut Rng) -> Case {
    const MANY: usize = 600;
    Case::default()
        .input(HostTensor::random(&[1, MANY, 4], 0.0..20.0, rng))
        .input(HostTensor::random(&[1, 2, MANY], 0.0..1.0, rng))
        .input(HostTensor::new(&[], &[MANY as i64]))
        .input(HostTensor::new(&[], &[0.4f32]))
        .input(HostTensor::new(&[], &[0.2f32]))
}

pub fn mmdeploy(rng: &mut Rng, width: usize) -> Case {
    let case = crowd(rng, width, [IMAGES, BOXES, CLASSES]).int("num_classes", CLASSES as i64);
    case.int("topk", 60).int("keep_topk", 50).int("clip_boxes", 0)
}

pub fn nvidia(rng: &mut Rng) -> Case {
    let case =
        crowd(rng, 4, [IMAGES, BOXES, CLASSES]).float("scoreThreshold", 0.2).float("iouThreshold", 0.4);
    case.int("numClasses", CLASSES as i64).int("topK", 60).int("keepTopK", 50).int("clipBoxes", 0)
}

/// It keeps so few that the best candidates must be selected before they are sorted.
pub fn efficient(rng: &mut Rng, width: usize) -> Case {
    crowd(rng, width, [IMAGES, BOXES, CLASSES]).int("max_output_boxes", 8).int("box_coding", 1)
}
