//! Rewrites that make a graph right, or faster. Each leaves alone whatever it does not match in full.

mod adoptions;
mod channel_mean;
mod channels_last;
mod convolutions;
mod detr_head;
mod editor;
mod folding;
mod gpu_convolutions;
mod gpu_layers;
mod integers;
mod joined_offsets;
mod pass;
mod producers;
mod roi_levels;
mod shapes;
mod standard_ops;
mod traced_attention;
mod unread_outputs;
mod workload;

use std::cell::{OnceCell, RefCell};

use editor::Editor;
use fearless_simd::Level;
pub use pass::Target;
use pass::{Context, Pass};

use super::nodes::all_nodes;
use super::onnx::Model;
use super::types;
use crate::{Result, ensure, ops};

/// What one pass did.
#[derive(Debug, PartialEq, Eq)]
pub struct Rewrite {
    pub description: &'static str,
    /// The names of the nodes that it changed, or of their first outputs where they have none.
    pub nodes: Vec<String>,
}

#[derive(Debug, Default)]
pub struct Optimized {
    pub rewrites: Vec<Rewrite>,
    /// Every convolution is ours, so ORT's blocked layout would only add conversions.
    pub keeps_layout: bool,
}

/// Changes the node at an index, or returns `None` having changed nothing.
type Change<'a> = &'a dyn Fn(&mut Editor, usize) -> Option<()>;

/// Our private ops take operands that only the passes can prepare, such as packed weights.
pub fn refuse_private_ops(model: &Model) -> Result<()> {
    for node in all_nodes(model) {
        ensure!(
            !ops::private_registry().any(|op| node.is_ours(op.name)),
            "node '{}' is a {}, which rustops writes for itself while loading. Serve the file from before that step",
            node.name(),
            node.op_type()
        );
    }
    Ok(())
}

/// Our nodes must have been claimed, and none may be private. `has_tf32` says that a GPU's tensor cores take f32.
pub fn optimize(model: &mut Model, target: Target, has_tf32: bool) -> Optimized {
    let (mut editor, mut rewrites) = (Editor::new(model), Vec::new());
    let mut run = |editor: &mut Editor, description, change: Change| {
        let nodes = apply(editor, change);
        rewrites.extend((!nodes.is_empty()).then_some(Rewrite { description, nodes }));
    };
    let context = Context { target, types: types::infer(model, &mut |_, _| {}), shapes: OnceCell::new() };
    for pass in adoptions::PASSES.iter().filter(|pass| pass.targets.contains(&target)) {
        run(&mut editor, pass.description, &|editor, index| (pass.apply)(editor, index, &context));
    }

    let scope = match target {
        Target::Cpu => convolutions::Scope::choose(&editor, Level::new()),
        _ => convolutions::Scope::None,
    };
    if target == Target::Cpu {
        run(&mut editor, "Conv runs on our direct and Winograd kernels", &|editor, index| {
            scope.adopt(editor, index)
        });
        run(&mut editor, "2x2 ConvTranspose runs as four pointwise convolutions", &|editor, index| {
            scope.adopt_transposed(editor, index)
        });
        run(&mut editor, "a mean over channels runs as a pointwise convolution", &channel_mean::adopt);
    }
    if target == Target::Cuda && gpu_convolutions::has_several(&editor) {
        run(&mut editor, "a convolution takes in the layers after it", &|editor, index| {
            gpu_convolutions::adopt(editor, index, has_tf32)
        });
    }
    // TensorRT runs these layers itself, and would be left with more and smaller cuts.
    if target != Target::TensorRt {
        run(
            &mut editor,
            "offsets and mask are read without Slice, Concat and Sigmoid",
            &joined_offsets::join,
        );
        run(&mut editor, "BatchNormalization, scale or bias is folded into the weight", &|editor, index| {
            folding::fold_affine(editor, index, target != Target::Cpu)
        });
        run(&mut editor, "a residual Add is folded in", &folding::fold_residual);
        run(&mut editor, "an activation is folded in", &folding::fold_activation);
    }
    run(&mut editor, "an output that nothing reads is not computed", &unread_outputs::drop_unread);
    let (packed, twins) = (RefCell::default(), RefCell::default());
    match target {
        Target::Cpu => {
            apply(&mut editor, &|editor, index| convolutions::pack(editor, index, &mut packed.borrow_mut()));
        }
        Target::Cuda => run(&mut editor, "a layer is laid out for the GPU", &|editor, index| {
            let twins = &mut twins.borrow_mut();
            gpu_convolutions::settle(editor, index, twins, has_tf32)
                .or_else(|| gpu_layers::follow(editor, index, twins, &context.types))
        }),
        Target::TensorRt => {}
    }
    // Only a malformed graph leaves one. The CPU's kernel would then run it, on a weight that is not packed.
    if target != Target::Cpu && editor.nodes().any(gpu_convolutions::is_unsettled) {
        return Optimized::default();
    }

    if !rewrites.is_empty() {
        store(editor, model);
    }
    Optimized { rewrites, keeps_layout: scope == convolutions::Scope::All }
}

/// Corrects exporters' known mistakes, for every device. Small constants must not be external.
pub fn repair(model: &mut Model) -> Option<Rewrite> {
    model.graph.node.iter().find(|node| node.is("TopK"))?;
    let mut editor = Editor::new(model);
    let nodes = Some(apply(&mut editor, &detr_head::repair)).filter(|nodes| !nodes.is_empty())?;
    store(editor, model);
    Some(Rewrite { description: "a DETR head takes each picture's boxes from its own queries", nodes })
}

fn store(editor: Editor, model: &mut Model) {
    model.graph = Some(editor.finish()).into();
    // From version 4 on, an initializer need not be an input.
    model.set_ir_version(model.ir_version().max(4));
    super::claim::import_missing_domains(model);
}

/// Tries a pass at every node, and returns the names of those that it changed.
fn apply(editor: &mut Editor, pass: Change) -> Vec<String> {
    let mut changed = Vec::new();
    // A node that absorbs its reader moves to a later index, and so is visited again.
    for index in editor.indices() {
        let Some(node) = editor.node(index) else { continue };
        let name = node.name.clone().filter(|name| !name.is_empty()).or_else(|| node.output.first().cloned());
        changed.extend(pass(editor, index).map(|()| name.unwrap_or_default()));
    }
    editor.remove_orphans();
    changed
}
