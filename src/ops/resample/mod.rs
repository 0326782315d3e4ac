//! Ops that resample whole feature maps: bicubic resizing, CARAFE and rotated feature alignment.

mod bicubic;
mod carafe;
mod feature_align;

pub use bicubic::Bicubic;

use super::{Declaration, Port};

const OUTPUT: &[Port] = &[Port::main("output")];

pub const OPS: &[Declaration] = &[
    Declaration {
        inputs: &[Port::main("input")],
        outputs: OUTPUT,
        cuda_example: Some(bicubic::example),
        ..Declaration::new("TRTBicubicInterpolate", |attributes| Ok(Box::new(Bicubic::parse(attributes)?)))
    },
    Declaration {
        inputs: &[Port::main("input"), Port::any("masks")],
        outputs: OUTPUT,
        cuda_example: Some(carafe::example),
        ..Declaration::new("MMCVCARAFE", carafe::Carafe::build)
    },
    Declaration {
        inputs: &[Port::main("input"), Port::any("boxes")],
        outputs: OUTPUT,
        ..Declaration::new("MMCVRotatedFeatureAlign", feature_align::FeatureAlign::build)
    },
];
