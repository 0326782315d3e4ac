//! Every rewrite of a node, in one table. A pass leaves alone whatever it does not match in full.

mod activations;
mod adoptions;
mod aten;
mod attention;
mod broadcasts;
mod centernet;
mod channels_last;
mod claim;
mod convolutions;
mod cpu_convolutions;
mod detr_head;
mod folding;
mod gpu_convolutions;
mod guards;
mod joined_offsets;
mod layers;
mod linear;
mod listed_numbers;
mod lstm;
mod report;
mod roi_levels;
mod rounding;
mod separable;
mod slices;
mod stand_ins;
mod tails;
mod traced_attention;
mod transposes;
mod upsampling;
mod widening;

use std::cell::OnceCell;
use std::collections::HashSet;

pub use aten::translates as has_aten_operator;
pub use centernet::has_joined_offsets;
pub use claim::refuse_foreign_forms;
pub use report::{Declined, Report, Rewrite};
pub use stand_ins::lower_opset;

use super::Target::{self, Cpu, Cuda, TensorRt};
use super::{BodyId, Graph, Id, Patch, Settings, facts};
use Stage::*;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Stage {
    /// Corrects exporters' known mistakes.
    Repair,
    Claim,
    /// The first of the passes for speed, which change values' types.
    Widen,
    Speed,
    /// Makes up for kernels that ORT lacks.
    StandIn,
    Guard,
}

/// Writes the nodes that replace one, or returns `None`.
type Pass = fn(&Patch, &Context) -> Option<()>;

const ALL: &[Target] = &[Cpu, Cuda, TensorRt];
/// TensorRT runs standard ops itself, and each node of ours would cut its engine in two.
const ORT: &[Target] = &[Cpu, Cuda];

const RESIZE: &str = "a linear Resize runs on our kernel, with the activation after it";

/// In the order in which they run.
#[rustfmt::skip]
const PASSES: &[(Stage, &[Target], Pass, &str)] = &[
    (Repair, ALL, listed_numbers::unwrap, "an attribute that must be a number is not a list of one"),
    (Repair, ALL, detr_head::repair, "a DETR head takes each picture's boxes from its own queries"),
    (Claim, ALL, aten::translate, "an ATen node becomes the op that it names"),
    (Claim, ALL, claim::claim, "a custom op moves to our domain"),
    (Widen, &[Cpu], widening::widen, "an f16 model computes in f32"),
    (Widen, &[Cpu], widening::skip_idle_casts, ""),
    (Speed, ORT, traced_attention::fuse, "traced deformable attention runs as one op"),
    (Speed, ORT, roi_levels::fuse, "a RoIAlign for each level runs as one op"),
    (Speed, ORT, centernet::adopt, "CenterNet's DCNv2 takes the usual form"),
    (Speed, ORT, adoptions::deform_conv, "DeformConv runs on our kernel"),
    (Speed, ORT, adoptions::grid_sample, "GridSample runs on our kernel"),
    (Speed, ORT, adoptions::roi_align, "RoiAlign runs on our kernel"),
    (Speed, ORT, adoptions::nms, "NonMaxSuppression runs on our kernel"),
    (Speed, &[Cpu], broadcasts::transpose_operands, "a Transpose moves to the small operands of a broadcast"),
    (Speed, &[Cpu], tails::fuse_arg_max, "ArgMax over channels runs as one op with the Resize before it"),
    (Speed, &[Cpu], tails::fuse_mask, "a comparison runs as one op with the Resize before it"),
    (Speed, &[Cpu], tails::adopt_last_resize, RESIZE),
    (Speed, &[Cpu], linear::adopt_layer_norm, "LayerNorm runs as one op of ours"),
    (Speed, &[Cpu], attention::fuse, "attention runs as one op, without its Transposes"),
    (Speed, &[Cpu], linear::adopt, "MatMul or Gemm runs on our kernel, with a packed weight"),
    (Speed, &[Cpu], lstm::adopt, "an LSTM runs on our kernels"),
    (Speed, &[Cpu], upsampling::convolve_first, "a pointwise convolution reads maps before they are enlarged"),
    (Speed, &[Cpu], convolutions::adopt, "a convolution runs on our kernels"),
    (Speed, &[Cuda], convolutions::adopt, "a convolution takes in the layers after it"),
    (Speed, ORT, joined_offsets::join, "offsets and mask are read without Slice, Concat and Sigmoid"),
    (Speed, ORT, folding::affine, "BatchNormalization, scale or bias is folded into the weight"),
    (Speed, ORT, folding::residual, "a residual Add is folded in"),
    (Speed, ORT, folding::activation, "an activation is folded in"),
    (Speed, &[Cpu], folding::late_residual, "a residual Add after the activation is folded in"),
    (Speed, &[Cpu], activations::fuse, "a traced activation runs as one op"),
    (Speed, ALL, claim::drop_unread_output, "an output that nothing reads is not computed"),
    (Speed, &[Cpu], channels_last::lay_out, "a layer keeps its channels last"),
    (Speed, &[Cpu], tails::read_twins, "a head reads its maps with their channels last"),
    (Speed, &[Cpu], tails::adopt_resize, RESIZE),
    (Speed, &[Cpu], transposes::adopt, "a Transpose to or from channels last runs on our kernel"),
    (Speed, &[Cpu], cpu_convolutions::pack, ""),
    (Speed, &[Cpu], separable::join, "a depthwise convolution runs as one op with the pointwise ones beside it"),
    (Speed, &[Cuda], channels_last::lay_out, "a layer is laid out for the GPU"),
    (StandIn, ALL, stand_ins::deform_conv, "DeformConv runs on our kernel"),
    (StandIn, ALL, stand_ins::roi_align, "RoiAlign runs on our kernel"),
    (Guard, ALL, guards::guard, "a check stands before an op that some values would crash"),
];

/// What passes know besides the graph, and what they decide once for all of it.
struct Context<'a> {
    settings: &'a Settings<'a>,
    target: Target,
    is_half_model: OnceCell<bool>,
    has_several_convolutions: OnceCell<bool>,
    lacks_deform_conv: OnceCell<bool>,
    early_values: OnceCell<HashSet<Id>>,
}

impl Stage {
    /// Runs the stage's passes, one after the other, each over the whole graph.
    pub fn run(self, graph: &mut Graph, settings: &Settings) -> Report {
        let Some(target) =
            (if matches!(self, Widen | Speed) { settings.speed_for } else { Some(settings.target) })
        else {
            return Report::default();
        };
        let (is_half_model, has_several_convolutions, lacks_deform_conv, early_values) = Default::default();
        let context = Context {
            settings,
            target,
            is_half_model,
            has_several_convolutions,
            lacks_deform_conv,
            early_values,
        };
        let matches_patterns = matches!(self, Repair | Widen | Speed);
        let mut log = report::Log::default();
        for &(_, _, pass, description) in PASSES.iter().filter(|own| own.0 == self && own.1.contains(&target))
        {
            let bodies = if matches_patterns { vec![BodyId::MAIN] } else { graph.bodies_from(BodyId::MAIN) };
            graph.sweep(
                &bodies,
                |patch| (!matches_patterns || patch.node.is_matchable()).then(|| pass(patch, &context))?,
                |graph, node, outcome| log.add(graph, description, node, outcome),
            );
        }
        let report = log.finish(graph);
        // Only these change what is true of a value.
        if matches!(self, Repair | Claim | Widen) && !report.rewrites.is_empty() {
            facts::refresh(graph);
        }
        report
    }
}
