//! The passes that move standard ops, and traced patterns of them, to our ops.
//!
//! TensorRT runs all of these itself, and each node of ours would cut its engine in two.

use super::Target::{Cpu, Cuda};
use super::{Pass, roi_levels, standard_ops, traced_attention};

pub const PASSES: &[Pass] = &[
    Pass {
        description: "traced deformable attention runs as one op",
        targets: &[Cpu, Cuda],
        apply: traced_attention::fuse,
    },
    Pass {
        description: "a RoIAlign for each level runs as one op",
        targets: &[Cpu, Cuda],
        apply: roi_levels::fuse,
    },
    Pass {
        description: "DeformConv runs on our kernel",
        targets: &[Cpu, Cuda],
        apply: standard_ops::adopt_deform_conv,
    },
    Pass {
        description: "GridSample runs on our kernel",
        targets: &[Cpu, Cuda],
        apply: standard_ops::adopt_grid_sample,
    },
    Pass {
        description: "RoiAlign runs on our kernel",
        targets: &[Cpu, Cuda],
        apply: standard_ops::adopt_roi_align,
    },
    Pass {
        description: "NonMaxSuppression runs on our kernel",
        targets: &[Cpu, Cuda],
        apply: |editor, index, _| standard_ops::adopt_nms(editor, index),
    },
];
