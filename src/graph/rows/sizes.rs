//! What the rules show of each value's rank and sizes, whether or not the inputs hold a batch.

use std::collections::HashMap;

use super::fact::{Axis, Fact, LONGEST, Origin};
use super::fractions::range_lengths;
use super::walk::{Scope, Walk};
use crate::graph::onnx::{Model, ValueInfo};
use crate::graph::size::Size;
use crate::graph::{Extent, Signature};

pub struct Sizes {
    /// `None` for one that may differ between runs.
    pub dims: Vec<Option<usize>>,
    /// The elements of a small tensor, if all are known whole numbers.
    pub content: Option<Vec<i64>>,
}

/// The main graph's values of known rank, in runs where some have the `given` shapes.
/// What the file declares fills the gaps that the rules leave, since ORT believes it too.
pub fn follow_sizes<'a>(model: &'a Model, given: &HashMap<&str, &[i64]>) -> HashMap<&'a str, Sizes> {
    let (graph, mut walk) = (&model.graph, Walk::new(model.opset()));
    let declared = |info: &ValueInfo| {
        let axis = |(at, extent)| match extent {
            Extent::Fixed(size) => Axis::fixed(size as i64),
            _ => Size::axis(info.name(), at).into(),
        };
        let dims = info.dims().filter(|dims| dims.len() <= LONGEST)?;
        Some((info.name().to_owned(), dims.into_iter().enumerate().map(axis).collect()))
    };
    walk.hints.extend(graph.value_info.iter().chain(&graph.output).chain(&graph.input).filter_map(declared));
    for (&name, shape) in given.iter().filter(|(_, shape)| shape.len() <= LONGEST) {
        let shape: Vec<_> = shape.iter().copied().map(Axis::fixed).collect();
        let mut known = Fact { shape: walk.hints.remove(name), ..Fact::unknown(Origin::Shared) };
        known.complete(&shape);
        walk.hints.extend(known.shape.map(|shape| (name.to_owned(), shape)));
    }

    let mut scope = follow(model, &mut walk);
    let lengths = range_lengths(graph, &scope);
    if !lengths.is_empty() {
        walk.hints.extend(lengths.into_iter().map(|(name, len)| (name.to_owned(), vec![Axis::fixed(len)])));
        scope = follow(model, &mut walk);
    }
    let sizes = |(name, fact): (&'a str, Fact)| {
        let dims = fact.shape?.iter().map(|axis| axis.size.number()?.try_into().ok()).collect();
        let content = fact.content.and_then(|content| content.values.iter().map(Size::number).collect());
        Some((name, Sizes { dims, content }))
    };
    scope.facts.into_iter().filter(|(name, _)| !name.is_empty()).filter_map(sizes).collect()
}

fn follow<'a>(model: &'a Model, walk: &mut Walk) -> Scope<'a, 'a> {
    let graph = &model.graph;
    let mut scope = Scope::of(graph, None);
    for (input, value) in graph.input.iter().zip(Signature::of(model).inputs) {
        // From version 4 on, a request may override an initializer that is also an input.
        if !value.optional || model.ir_version() >= 4 {
            let (origin, shape) = (Origin::Mixed(value.name.into()), walk.hints.get(input.name()).cloned());
            scope.facts.insert(input.name(), Fact { origin, shape, content: None });
        }
    }
    walk.body(graph, &mut scope);
    scope
}
