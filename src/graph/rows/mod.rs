//! Shows that a graph gives each row of a batch what it gives that row alone, or says what stands in the way.
//!
//! The batch axis is followed through every node by symbolic sizes. Of the file's declarations only the inputs' are
//! believed, since ORT enforces no others. A stacked run may still fail where single ones do not.

mod addresses;
mod contents;
mod fact;
mod fractions;
mod layers;
mod moves;
mod reshape;
mod rules;
mod site;
mod sizes;
mod walk;

use std::collections::HashMap;

use fact::{Axis, Fact, LONGEST, Origin};
pub use sizes::{Sizes, follow_sizes};
use walk::{Scope, Walk};

use super::functions::inline;
use super::nodes::for_each_body;
use super::onnx::Model;
use super::size::{Size, Unknown};
use super::{Extent, Signature};

/// What becomes of a batch, where every input holds one along its first axis.
#[derive(Clone, Debug, Default)]
pub struct Rows {
    outputs: Vec<Output>,
    /// Sizes for each row that may not be whole numbers, and the nodes that make them.
    assumptions: Vec<(Size, String)>,
    /// An input that cannot hold a batch.
    unfit_input: Option<String>,
    /// For each value, the axes that grow with the batch.
    batch_axes: HashMap<String, Vec<usize>>,
}

#[derive(Clone, Debug)]
struct Output {
    name: String,
    origin: Origin,
    /// `None` if it is not known, or there is none.
    first_axis: Option<Axis>,
}

impl Rows {
    /// Small constants must not be external.
    pub fn follow(model: &Model) -> Self {
        let inlined = (!model.functions.is_empty()).then(|| {
            let mut copy = model.clone();
            inline(&mut copy, &|_| true);
            copy
        });
        let model = inlined.as_ref().unwrap_or(model);
        let (mut scope, mut unfit_input) = (Scope::of(&model.graph, None), None);
        let signature = Signature::of(model);
        for input in signature.required_inputs() {
            let axis = |(at, extent): (usize, &Extent)| match extent {
                Extent::Fixed(size) => Axis::fixed(*size as i64),
                _ if at == 0 => Size::from(Unknown::Batch).into(),
                _ => Size::axis(&input.name, at).into(),
            };
            let shape: Option<Vec<_>> = input
                .dims
                .as_ref()
                .filter(|dims| dims.len() <= LONGEST)
                .map(|dims| dims.iter().enumerate().map(axis).collect());
            let mut origin = Origin::Rows;
            if !shape.iter().flatten().next().is_some_and(Axis::holds_batch) {
                origin = Origin::Mixed(format!("input '{}'", input.name).into());
                unfit_input.get_or_insert(format!(
                    "input '{}' {} has no dynamic first axis",
                    input.name,
                    input.shape_text()
                ));
            }
            scope.facts.insert(&input.name, Fact { origin, shape, content: None });
        }
        let mut walk = Walk::new(model.opset());
        walk.body(&model.graph, &mut scope);
        let output = |name: &str| {
            let fact = scope.get(name).cloned().unwrap_or(Fact::unknown(Origin::Shared));
            let first_axis = fact.shape.and_then(|shape| shape.into_iter().next());
            Output { name: name.to_owned(), origin: fact.origin, first_axis }
        };
        let outputs = model.graph.output.iter().map(|info| output(info.name())).collect();
        Self { outputs, assumptions: walk.assumptions, unfit_input, batch_axes: walk.batch_axes }
    }

    /// Why rows must run singly, if the outputs that `is_fetched` are to be each row's own.
    pub fn stacking_obstacle(&self, is_fetched: impl Fn(&str) -> bool) -> Option<String> {
        let suspect = |node: &str| format!("{node} may let the rows of a batch affect each other");
        let obstacle = |Output { name, origin, first_axis }: &Output| {
            let leading = first_axis.as_ref().filter(|axis| axis.laps.is_one());
            match (origin, leading.and_then(|axis| axis.size.per_row())) {
                (Origin::Mixed(node), _) => Some(suspect(node)),
                (Origin::Numbers | Origin::Addresses, _) => {
                    Some(format!("output '{name}' numbers the rows of a batch"))
                }
                // Each run checks that this size is 1, which is a whole number.
                (Origin::Rows, Some(each)) if each.number().is_none_or(|each| each == 1) => {
                    self.assumptions.iter().find(|(size, _)| *size != each).map(|(_, node)| suspect(node))
                }
                _ => Some(format!("output '{name}' does not begin with the batch")),
            }
        };
        let mut fetched = self.outputs.iter().filter(|output| is_fetched(&output.name));
        self.unfit_input.clone().or_else(|| fetched.find_map(obstacle))
    }

    /// Why the model cannot be served with a batch axis, even one row at a time.
    pub fn batching_obstacle(&self) -> Option<String> {
        self.outputs.iter().find_map(|Output { name, first_axis, .. }| {
            let size = &first_axis.as_ref()?.size;
            let for_one_row = size.per_row().as_ref().unwrap_or(size).number();
            (size.is_count() || for_one_row.is_some_and(|size| size != 1))
                .then(|| format!("the first axis of output '{name}' is not the batch"))
        })
    }

    /// Drops each declared size that is fixed where a value grows with the batch, as after an input was made dynamic.
    /// ORT would fold it into the graph. Returns whether there was one.
    pub fn drop_stale_sizes(&mut self, model: &mut Model) -> bool {
        let (batch_axes, mut changed) = (std::mem::take(&mut self.batch_axes), false);
        let _ = for_each_body(model, &mut |graph| {
            for info in graph.value_info.iter_mut().chain(&mut graph.output) {
                let Some(axes) = batch_axes.get(info.name()) else { continue };
                let tensor = info.value_type.as_mut().and_then(|own| own.tensor_type.as_mut());
                let dims =
                    tensor.and_then(|own| own.shape.as_mut()).into_iter().flat_map(|shape| &mut shape.dim);
                for (_, dim) in dims.enumerate().filter(|(at, _)| axes.contains(at)) {
                    changed |= dim.dim_value.take().is_some();
                }
            }
            Ok(())
        });
        changed
    }
}
