//! The tensors that `batch_input` describes, which Triton leaves to the backend.

use super::config::BatchInputKind as Kind;
use crate::memory::host;
use crate::tensor::{DType, HostTensor, element_count};
use crate::{Error, Result};

/// `shapes` are the source input's, one for each request. `dtype` is i32 or f32.
pub fn compute(kind: Kind, dtype: DType, shapes: &[&[usize]]) -> Result<HostTensor> {
    let counts: Vec<_> = shapes.iter().map(|shape| element_count(shape)).collect::<Result<_>>()?;
    let totals = counts.iter().scan(0, |total, count| {
        *total += count;
        Some(*total)
    });
    let items = shapes.iter().filter_map(|shape| shape.split_first());
    let items = items.flat_map(|(&rows, item)| std::iter::repeat_n(item, rows));
    let values: Vec<usize> = match kind {
        Kind::ElementCount => counts.clone(),
        Kind::AccumulatedCount => totals.collect(),
        Kind::AccumulatedCountWithZero => std::iter::once(0).chain(totals).collect(),
        Kind::MaxCountAsShape => {
            return HostTensor::try_filled(dtype, &[counts.iter().copied().max().unwrap_or(0)], 0);
        }
        Kind::ItemShape | Kind::ItemShapeFlatten => {
            // The lists from here on abort if they get no memory. A request with no data can still claim many rows.
            let most: usize = shapes.iter().filter_map(|shape| Some(shape.first()? * shape.len())).sum();
            host::ensure_free(most.saturating_mul(24))?;
            items.clone().flatten().copied().collect()
        }
    };
    let shape = match kind {
        Kind::ItemShape => vec![items.clone().count(), items.map(<[usize]>::len).next().unwrap_or(0)],
        _ => vec![values.len()],
    };
    if dtype == DType::F32 {
        return Ok(HostTensor::new(&shape, &values.iter().map(|&value| value as f32).collect::<Vec<_>>()));
    }
    let values: Result<Vec<_>, _> = values.into_iter().map(i32::try_from).collect();
    Ok(HostTensor::new(&shape, &values.map_err(|_| Error::invalid("a count does not fit in 32 bits"))?))
}
