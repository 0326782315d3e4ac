//! The provider refuses an engine's input unless it has a rank, and a size or a name for each dimension.

use std::collections::HashMap;

use crate::graph::functions::inline;
use crate::graph::onnx::{Model, ValueInfo};
use crate::graph::order::writes;
use crate::graph::rows::follow_sizes;
use crate::graph::{Extent, types};

/// Describes every value of the main graph whose type and rank are known, since TensorRT chooses the cuts.
///
/// ORT and TensorRT both take equal names for equal sizes, and exporters' names are often wrong. So each
/// dimension gets a name of its own. Only the inputs keep theirs.
pub fn name_dimensions(model: &mut Model) {
    // ORT would write them out itself, with values that nothing describes.
    inline(model, &|_| true);
    let mut count = 0;
    let mut new_name = || {
        count += 1;
        // The prefix is ONNX's own for a name that says nothing.
        format!("unk__rustops_{count}")
    };
    let (sizes, types) = (follow_sizes(model, &HashMap::new()), types::infer(model, &mut |_, _| {}));
    let computed = model.graph.node.iter().filter(|node| !node.is("Constant")).flat_map(writes);
    let describe = |name: &str| {
        let (dtype, dims) = (types.get(name).dtype?, &sizes.get(name)?.dims);
        let extent = |size: &Option<usize>| size.map_or_else(|| Extent::Named(new_name()), Extent::Fixed);
        Some(ValueInfo::of(name, dtype, Some(&dims.iter().map(extent).collect::<Vec<_>>())))
    };
    let described: Vec<_> = computed.filter_map(describe).collect();

    let graph = model.graph.mut_or_insert_default();
    let mut places: HashMap<_, _> =
        described.iter().enumerate().map(|(at, info)| (info.name().to_owned(), at)).collect();
    graph.value_info.retain(|info| !places.contains_key(info.name()));
    for output in &mut graph.output {
        if let Some(at) = places.remove(output.name()) {
            output.value_type = described[at].value_type.clone();
        }
    }
    graph.value_info.extend(described.into_iter().filter(|info| places.contains_key(info.name())));

    let tensors = graph.input.iter_mut().filter_map(|input| input.value_type.as_mut()?.tensor_type.as_mut());
    for dim in tensors.filter_map(|tensor| tensor.shape.as_mut()).flat_map(|shape| &mut shape.dim) {
        if dim.dim_value.is_none_or(|size| size < 0) && dim.dim_param().is_empty() {
            (dim.dim_value, dim.dim_param) = (None, Some(new_name()));
        }
    }
}
