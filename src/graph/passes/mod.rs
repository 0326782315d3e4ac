//! Rewrites that make a graph faster on the CPU. Each leaves alone whatever it does not match in full.

mod convolutions;
mod editor;
mod folding;
mod integers;
mod joined_offsets;
mod unread_outputs;
mod workload;

use editor::Editor;
use fearless_simd::Level;

use super::onnx::Model;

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
type Pass<'a> = &'a dyn Fn(&mut Editor, usize) -> Option<()>;

/// For a CPU session. Our nodes must have been claimed.
pub fn optimize(model: &mut Model) -> Optimized {
    let mut rewrites = Vec::new();
    let mut editor = Editor::new((*model.graph).clone(), model.ir_version());
    let scope = convolutions::Scope::choose(&editor, Level::new());
    let passes: [(&str, Pass); 8] = [
        ("Conv runs on our direct and Winograd kernels", &|editor, index| scope.adopt(editor, index)),
        ("2x2 ConvTranspose runs as four pointwise convolutions", &|editor, index| {
            scope.adopt_transposed(editor, index)
        }),
        ("offsets and mask are read without Slice, Concat and Sigmoid", &joined_offsets::join),
        ("BatchNormalization, scale or bias is folded into the weight", &folding::fold_affine),
        ("a residual Add is folded in", &folding::fold_residual),
        ("an activation is folded in", &folding::fold_activation),
        ("an output that nothing reads is not computed", &unread_outputs::drop_unread),
        ("", &convolutions::pack),
    ];
    for (description, pass) in passes {
        let mut nodes = Vec::new();
        // A node that absorbs its reader moves to a later index, and so is visited again.
        for index in editor.indices() {
            let Some(node) = editor.node(index) else { continue };
            let name =
                node.name.clone().filter(|name| !name.is_empty()).or_else(|| node.output.first().cloned());
            nodes.extend(pass(&mut editor, index).and(name));
        }
        if !nodes.is_empty() && !description.is_empty() {
            rewrites.push(Rewrite { description, nodes });
        }
    }
    if !rewrites.is_empty() {
        model.graph = Some(editor.finish()).into();
        // From version 4 on, an initializer need not be an input.
        model.set_ir_version(model.ir_version().max(4));
        super::claim::import_missing_domains(model);
    }
    Optimized { rewrites, keeps_layout: scope == convolutions::Scope::All }
}
