//! The forms that stand in for standard nodes, which take their inputs as those have them.

use super::{Form, INDEXED, MAX_LEVELS, OUTPUT, PYRAMID, RoiAlign, cuda};
use crate::ops::{Attributes, Declaration, Op, Port};
use crate::{Result, ensure};

const ROUTED: [Port; PYRAMID.len() + 1] = {
    let mut ports = [PYRAMID[0]; PYRAMID.len() + 1];
    ports[1] = Port::any("levels");
    ports.split_at_mut(2).1.copy_from_slice(PYRAMID.split_at(1).1);
    ports
};

pub const PRIVATE: &[Declaration] = &[
    Declaration {
        inputs: INDEXED,
        outputs: OUTPUT,
        cuda_example: Some(cuda::indexed_example),
        ..Declaration::private("StandardRoiAlign", |attributes| {
            Ok(Box::new(RoiAlign { form: Form::Indexed, ..RoiAlign::parse(attributes)? }))
        })
    },
    Declaration {
        inputs: &ROUTED,
        outputs: OUTPUT,
        cuda_example: Some(cuda::routed_example),
        ..Declaration::private("RoutedRoiAlign", routed)
    },
];

/// It has the attributes of the op for one map, and a scale for each level.
fn routed(attributes: &Attributes) -> Result<Box<dyn Op>> {
    let scales = attributes.floats("spatial_scales")?.unwrap_or_default();
    ensure!(
        (1..=MAX_LEVELS).contains(&scales.len()),
        "attribute 'spatial_scales' must hold 1 to {MAX_LEVELS} scales, not {}",
        scales.len()
    );
    let build = if attributes.flag("rotated", false)? { RoiAlign::rotated } else { RoiAlign::parse };
    let always_widens = attributes.flag("always_widens", false)?;
    Ok(Box::new(RoiAlign { form: Form::Routed, scales, always_widens, ..build(attributes)? }))
}
