//! Every rewrite of a node, in one table. A pass leaves alone whatever it does not match in full.

mod adoptions;
mod channel_mean;
mod channels_last;
mod claim;
mod convolutions;
mod detr_head;
mod folding;
mod gpu_convolutions;
mod gpu_layers;
mod guards;
mod joined_offsets;
mod report;
mod roi_levels;
mod stand_ins;
mod traced_attention;
mod workload;

use std::cell::OnceCell;

pub use claim::refuse_foreign_forms;
pub use report::{Declined, Report, Rewrite};
pub use stand_ins::lower_opset;

use super::Target::{self, Cpu, Cuda, TensorRt};
use super::{BodyId, Graph, Patch, Settings, facts};
use Stage::*;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Stage {
    /// Corrects exporters' known mistakes.
    Repair,
    Claim,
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

/// In the order in which they run.
#[rustfmt::skip]
const PASSES: &[(Stage, &[Target], Pass, &str)] = &[
    (Repair, ALL, detr_head::repair, "a DETR head takes each picture's boxes from its own queries"),
    (Claim, ALL, claim::claim, "a custom op moves to our domain"),
    (Speed, ORT, traced_attention::fuse, "traced deformable attention runs as one op"),
    (Speed, ORT, roi_levels::fuse, "a RoIAlign for each level runs as one op"),
    (Speed, ORT, adoptions::deform_conv, "DeformConv runs on our kernel"),
    (Speed, ORT, adoptions::grid_sample, "GridSample runs on our kernel"),
    (Speed, ORT, adoptions::roi_align, "RoiAlign runs on our kernel"),
    (Speed, ORT, adoptions::nms, "NonMaxSuppression runs on our kernel"),
    (Speed, &[Cpu], convolutions::adopt, "Conv runs on our direct and Winograd kernels"),
    (Speed, &[Cpu], convolutions::adopt_transposed, "2x2 ConvTranspose runs as four pointwise convolutions"),
    (Speed, &[Cpu], channel_mean::adopt, "a mean over channels runs as a pointwise convolution"),
    (Speed, &[Cuda], gpu_convolutions::adopt, "a convolution takes in the layers after it"),
    (Speed, ORT, joined_offsets::join, "offsets and mask are read without Slice, Concat and Sigmoid"),
    (Speed, ORT, folding::affine, "BatchNormalization, scale or bias is folded into the weight"),
    (Speed, ORT, folding::residual, "a residual Add is folded in"),
    (Speed, ORT, folding::activation, "an activation is folded in"),
    (Speed, ALL, claim::drop_unread_output, "an output that nothing reads is not computed"),
    (Speed, &[Cpu], convolutions::pack, ""),
    (Speed, &[Cuda], channels_last::lay_out, "a layer is laid out for the GPU"),
    (StandIn, ALL, stand_ins::deform_conv, "DeformConv runs on our kernel"),
    (StandIn, ALL, stand_ins::roi_align, "RoiAlign runs on our kernel"),
    (Guard, ALL, guards::guard, "a check stands before an op that some values would crash"),
];

/// What passes know besides the graph, and what they decide once for all of it.
struct Context<'a> {
    settings: &'a Settings<'a>,
    target: Target,
    cpu_scope: OnceCell<convolutions::Scope>,
    has_several_convolutions: OnceCell<bool>,
    lacks_deform_conv: OnceCell<bool>,
}

impl Stage {
    /// Runs the stage's passes, one after the other, each over the whole graph.
    pub fn run(self, graph: &mut Graph, settings: &Settings) -> Report {
        let Some(target) = (if self == Speed { settings.speed_for } else { Some(settings.target) }) else {
            return Report::default();
        };
        let (cpu_scope, has_several_convolutions, lacks_deform_conv) = Default::default();
        let context = Context { settings, target, cpu_scope, has_several_convolutions, lacks_deform_conv };
        let matches_patterns = matches!(self, Repair | Speed);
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
        let mut report = log.finish(graph);
        report.keeps_layout = context.cpu_scope.get() == Some(&convolutions::Scope::All);
        // Only these change what is true of a value.
        if matches!(self, Repair | Claim) && !report.rewrites.is_empty() {
            facts::refresh(graph);
        }
        report
    }
}
