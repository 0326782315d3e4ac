//! The passes that move standard ops, and traced patterns of them, to our ops.

use super::Target::Cpu;
use super::{Pass, standard_ops, traced_attention};

pub const PASSES: &[Pass] = &[
    Pass {
        description: "traced deformable attention runs as one op",
        targets: &[Cpu],
        apply: |editor, index, known| traced_attention::fuse(editor, index, &known.types, &known.shapes),
    },
    Pass {
        description: "DeformConv runs on our kernel",
        targets: &[Cpu],
        apply: |editor, index, _| standard_ops::adopt_deform_conv(editor, index),
    },
    Pass {
        description: "GridSample runs on our kernel",
        targets: &[Cpu],
        apply: |editor, index, known| standard_ops::adopt_grid_sample(editor, index, &known.types),
    },
    Pass {
        description: "RoiAlign runs on our kernel",
        targets: &[Cpu],
        apply: |editor, index, known| standard_ops::adopt_roi_align(editor, index, &known.types),
    },
];
