//! The names, ports and attributes of the TensorRT plugins that [`BatchedNms`] stands in for.

use super::batched::{BatchedNms, Coding, Layout};
use super::overlap::{Kind, Upright};
use super::{Rules, Threshold, examples};
use crate::ops::{Attributes, Declaration, Op, Port};
use crate::tensor::DType;
use crate::{Result, bail};

const INPUTS: &[Port] = &[Port::main("boxes"), Port::any("scores")];

pub const UPRIGHT: Declaration = Declaration {
    inputs: INPUTS,
    outputs: &[
        Port::main("dets"),
        Port::fixed("labels", DType::I64),
        Port::fixed("index", DType::I64).optional(),
    ],
    cuda_example: Some(|rng| examples::mmdeploy(rng, 4)),
    ..Declaration::new("TRTBatchedNMS", |attributes| mmdeploy(attributes, Kind::Upright(Upright::default())))
};

pub const ROTATED: Declaration = Declaration {
    name: "TRTBatchedRotatedNMS",
    build: |attributes| mmdeploy(attributes, Kind::Rotated),
    cuda_example: Some(|rng| examples::mmdeploy(rng, 5)),
    ..UPRIGHT
};

pub const BEV: Declaration = Declaration { name: "TRTBatchedBEVNMS", ..ROTATED };

const COUNT: Port = Port::fixed("num_detections", DType::I32);

const EFFICIENT_OUTPUTS: &[Port] = &[
    COUNT,
    Port::main("detection_boxes"),
    Port::main("detection_scores"),
    Port::fixed("detection_classes", DType::I32),
    Port::fixed("detection_indices", DType::I32),
];

pub const EFFICIENT: Declaration = Declaration {
    inputs: &[INPUTS[0], INPUTS[1], Port::any("anchors").optional()],
    outputs: EFFICIENT_OUTPUTS.split_at(4).0,
    cuda_example: Some(|rng| examples::efficient(rng, 4)),
    ..Declaration::new("EfficientNMS_TRT", |attributes| Ok(Box::new(efficient(attributes)?)))
};

pub const EFFICIENT_INDEXED: Declaration = Declaration {
    name: "EfficientNMSX_TRT",
    outputs: EFFICIENT_OUTPUTS,
    build: |attributes| {
        Ok(Box::new(BatchedNms { layout: Layout::Efficient { has_indices: true }, ..efficient(attributes)? }))
    },
    ..EFFICIENT
};

pub const EFFICIENT_ROTATED: Declaration = Declaration {
    name: "EfficientRotatedNMS_TRT",
    build: |attributes| Ok(Box::new(BatchedNms { kind: Kind::Gaussian, ..efficient(attributes)? })),
    cuda_example: Some(|rng| examples::efficient(rng, 5)),
    ..EFFICIENT
};

pub const NVIDIA_DYNAMIC: Declaration = Declaration {
    inputs: INPUTS,
    outputs: &[COUNT, Port::main("nmsed_boxes"), Port::main("nmsed_scores"), Port::main("nmsed_classes")],
    cuda_example: Some(examples::nvidia),
    ..Declaration::new("BatchedNMSDynamic_TRT", |attributes| nvidia(attributes, 2))
};

pub const NVIDIA_STATIC: Declaration =
    Declaration { name: "BatchedNMS_TRT", build: |attributes| nvidia(attributes, 1), ..NVIDIA_DYNAMIC };

/// A negative label names no class.
fn background(attributes: &Attributes, name: &str, default: i64) -> Result<Option<usize>> {
    Ok(attributes.int(name, Some(default))?.try_into().ok())
}

/// A count that is not positive sets no bound.
fn bound(attributes: &Attributes, name: &str) -> Result<usize> {
    Ok(attributes.int(name, None)?.try_into().ok().filter(|&count| count > 0).unwrap_or(usize::MAX))
}

fn mmdeploy(attributes: &Attributes, kind: Kind) -> Result<Box<dyn Op>> {
    let rules = Rules::strict(attributes, "score_threshold", "iou_threshold")?;
    Ok(Box::new(BatchedNms {
        rules: Rules { per_class: bound(attributes, "topk")?, ..rules },
        kind,
        coding: Coding::AsGiven,
        layout: Layout::Dets,
        keep: attributes.size("keep_topk", 1, None)?,
        classes: Some(attributes.size("num_classes", 1, None)?),
        background: background(attributes, "background_label_id", 0)?,
        clips: attributes.flag("clip_boxes", true)?,
        scores_are_logits: false,
    }))
}

fn nvidia(attributes: &Attributes, count_rank: usize) -> Result<Box<dyn Op>> {
    let rules = Rules::strict(attributes, "scoreThreshold", "iouThreshold")?;
    let area_offset = if attributes.flag("isNormalized", true)? { 0.0 } else { 1.0 };
    let intersection_offset = if attributes.flag("caffeSemantics", true)? { area_offset } else { 0.0 };
    Ok(Box::new(BatchedNms {
        rules: Rules { per_class: bound(attributes, "topK")?, ..rules },
        kind: Kind::Upright(Upright {
            orders_corners: true,
            area_offset,
            intersection_offset,
            widest_gap: 0.0,
        }),
        coding: Coding::AsGiven,
        layout: Layout::Nvidia { count_rank },
        keep: attributes.size("keepTopK", 1, None)?,
        classes: Some(attributes.size("numClasses", 1, None)?),
        background: background(attributes, "backgroundLabelId", -1)?,
        clips: attributes.flag("clipBoxes", true)?,
        scores_are_logits: false,
    }))
}

fn efficient(attributes: &Attributes) -> Result<BatchedNms> {
    /// What the plugin takes on all but the smallest GPUs.
    const CANDIDATES: usize = 5000;
    let scores_are_logits = attributes.flag("score_activation", false)?;
    let mut score = attributes.float("score_threshold", None)?;
    if scores_are_logits {
        // The sigmoid keeps order, so only the outputs need it. Above 1 this is NaN, which nothing passes.
        let odds = f64::from(score.max(0.0)) / (1.0 - f64::from(score));
        score = odds.ln() as f32;
    }
    let rules =
        Rules::new(Threshold::at_least(score), Threshold::at_least(attributes.float("iou_threshold", None)?));
    Ok(BatchedNms {
        rules: Rules {
            per_image: CANDIDATES,
            is_class_agnostic: attributes.flag("class_agnostic", false)?,
            ..rules
        },
        kind: Kind::Upright(Upright { orders_corners: true, ..Upright::default() }),
        coding: match attributes.int("box_coding", Some(0))? {
            0 => Coding::Corners,
            1 => Coding::CentreAndSize,
            other => bail!("attribute 'box_coding' must be 0 (corners) or 1 (centre and size), not {other}"),
        },
        layout: Layout::Efficient { has_indices: false },
        keep: attributes.size("max_output_boxes", 1, None)?,
        classes: None,
        background: background(attributes, "background_class", -1)?,
        clips: false,
        scores_are_logits,
    })
}
