//! Writes custom ops as standard ONNX, where they have an exact standard form.

mod builder;
mod forms;
mod upgrade;

use std::collections::{BTreeMap, HashSet};

use builder::Builder;
use forms::{Known, Site};

use super::Extent;
use super::nodes::{all_nodes, for_each_body, qualified};
use super::onnx::{Model, Node, Opset, Tensor};
use super::order::{sort_nodes, writes};
use super::values::shape_of;
use crate::ops::{self, Attributes, Declaration};
use crate::tensor::DType;
use crate::{Result, bail, ensure};

/// The number of nodes, by op and by the reason that they were left.
pub type Counts = BTreeMap<(String, Option<String>), usize>;

/// Rewrites the nodes of each op that `is_wanted`, and raises the opset as far as that needs.
/// Our nodes must not have been claimed.
pub fn to_standard(model: &mut Model, is_wanted: &dyn Fn(&Declaration) -> bool) -> Result<Counts> {
    ensure!(
        model.opset_import.iter().any(Opset::is_standard),
        "the model imports no opset of the standard ops"
    );
    let from = model.opset();
    let (known, taken) = survey(model)?;
    let functions =
        model.functions.iter().map(|function| qualified(function.domain(), function.name())).collect();
    let mut converter = Converter {
        is_wanted,
        known,
        taken,
        functions,
        opset: from,
        obstacle: upgrade::obstacle(model, from),
    };

    let needs = all_nodes(model).into_iter().filter_map(|node| converter.replacement(node)?.ok());
    converter.opset = needs.map(|(_, opset)| opset).fold(from, i64::max);
    if converter.opset > from {
        upgrade::raise(model, [from, converter.opset], &mut converter.taken)?;
    }
    let mut counts = Counts::new();
    for_each_body(model, &mut |graph| {
        for node in std::mem::take(&mut graph.node) {
            let replacement = converter.replacement(&node);
            if let Some(result) = &replacement {
                let reason = result.as_ref().err().map(|error| error.message.clone());
                *counts.entry((qualified(node.domain(), node.op_type()), reason)).or_default() += 1;
            }
            graph.node.extend(replacement.and_then(Result::ok).map_or(vec![node], |(nodes, _)| nodes));
        }
        sort_nodes(graph)
    })?;
    let domains: HashSet<_> = all_nodes(model).iter().map(|node| node.domain().to_owned()).collect();
    model.opset_import.retain(|opset| opset.is_standard() || domains.contains(opset.domain()));
    Ok(counts)
}

/// What the file says of its values, and all of their names.
fn survey(model: &mut Model) -> Result<(Known, HashSet<String>)> {
    let (mut known, mut names) = (Known::new(), HashSet::new());
    let describe = |tensor: &Tensor| {
        let dims = shape_of(tensor).map(|shape| shape.into_iter().map(Extent::Fixed).collect());
        (DType::from_onnx(tensor.data_type()), dims)
    };
    for_each_body(model, &mut |graph| {
        let declared = graph.value_info.iter().chain(&graph.input).chain(&graph.output);
        known.extend(declared.map(|info| (info.name().to_owned(), (info.dtype(), info.dims()))));
        known.extend(graph.initializer.iter().map(|tensor| (tensor.name().to_owned(), describe(tensor))));
        for node in &graph.node {
            let constant = node.attribute.iter().find_map(|a| a.t.as_ref()).filter(|_| node.is("Constant"));
            known.extend(node.output.first().cloned().zip(constant.map(describe)));
            names.extend(writes(node).map(str::to_owned));
        }
        Ok(())
    })?;
    names.extend(known.keys().cloned());
    Ok((known, names))
}

struct Converter<'a> {
    is_wanted: &'a dyn Fn(&Declaration) -> bool,
    known: Known,
    taken: HashSet<String>,
    functions: HashSet<String>,
    opset: i64,
    /// Why the opset cannot be raised.
    obstacle: Option<String>,
}

impl Converter<'_> {
    /// For a node of ours: its standard form and the opset that this needs, or why there is none.
    fn replacement(&mut self, node: &Node) -> Option<Result<(Vec<Node>, i64)>> {
        let op = ops::find(node.domain(), node.op_type()).filter(|op| (self.is_wanted)(op))?;
        (!self.functions.contains(&qualified(node.domain(), node.op_type()))).then(|| self.write(node, op))
    }

    fn write(&mut self, node: &Node, op: &Declaration) -> Result<(Vec<Node>, i64)> {
        let required = op.inputs.iter().filter(|port| !port.optional).count();
        ensure!(node.input.len() >= required && !node.output.is_empty(), "it lacks an input or an output");
        let site = Site {
            node,
            attributes: Attributes(&|name| node.get(name)),
            known: &self.known,
            opset: self.opset,
        };
        (op.build)(&site.attributes)?;
        let mut builder = Builder::new(node, &mut self.taken);
        let needed = forms::write(op.name, &site, &mut builder)?;
        if let Some(obstacle) = self.obstacle.as_ref().filter(|_| needed > self.opset) {
            bail!("it needs opset {needed}, and {obstacle}");
        }
        Ok((builder.nodes, needed))
    }
}
