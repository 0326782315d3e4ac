//! From a batch of jobs to the graph's inputs.

use std::ffi::CStr;

use super::contract::{Contract, Feed, Layout};
use super::job::Job;
use super::{batch_input, strings};
use crate::Result;
use crate::memory::host;
use crate::runtime::{Runner, Value};
use crate::tensor::{DType, element_count};

/// # Safety
/// The jobs outlive the values and the run's outputs, and the runner's next wait. None of those is used after
/// the next batch has been gathered.
pub unsafe fn gather<'a, R>(
    contract: &'a Contract,
    runner: &mut Runner,
    jobs: &mut [Job<R>],
) -> Result<Vec<(&'a CStr, Value)>> {
    let mut values = Vec::with_capacity(contract.feeds.len() + contract.derived.len());
    for (index, feed) in contract.feeds.iter().enumerate() {
        if jobs[0].inputs()[index].is_none() {
            continue;
        }
        let shape = batch_shape(contract, feed, index, jobs)?;
        let pieces = jobs.iter().flat_map(|job| job.pieces(index));
        // SAFETY: as the caller promises.
        let value = unsafe {
            match feed.dtype {
                DType::String => runner
                    .host_bytes(index, pieces)
                    .and_then(|bytes| decode_strings(feed, index, &shape, bytes, jobs)),
                dtype => runner.input(index, dtype, shape, pieces),
            }
        };
        values.push((&*feed.name, value.map_err(|error| error.within(format!("input {:?}", feed.name)))?));
    }
    for (slot, derived) in (contract.feeds.len()..).zip(&contract.derived) {
        let shapes: Vec<_> = jobs.iter().map(|job| job.shape(derived.source)).collect();
        let tensor = batch_input::compute(derived.kind, derived.dtype, &shapes)?;
        // SAFETY: as the caller promises.
        values.push((&derived.name, unsafe { runner.copied_input(slot, &tensor) }?));
    }
    Ok(values)
}

fn batch_shape<R>(contract: &Contract, feed: &Feed, index: usize, jobs: &[Job<R>]) -> Result<Vec<usize>> {
    let mut shape = jobs[0].shape(index).to_vec();
    match feed.layout {
        Layout::Scalar => shape.clear(),
        Layout::Ragged => {
            shape = vec![jobs.iter().map(|job| element_count(job.shape(index))).sum::<Result<_>>()?]
        }
        Layout::Rows if contract.is_batched => shape[0] = jobs.iter().map(|job| job.rows).sum(),
        Layout::Rows => {}
    }
    Ok(shape)
}

/// A job whose strings are malformed fails, and keeps its rows as empty strings.
fn decode_strings<R>(
    feed: &Feed,
    index: usize,
    shape: &[usize],
    mut bytes: &[u8],
    jobs: &mut [Job<R>],
) -> Result<Value> {
    let mut elements = host::with_capacity(element_count(shape)?)?;
    for job in jobs {
        let own;
        (own, bytes) = bytes.split_at(job.pieces(index).map(|piece| piece.len).sum());
        let count = element_count(job.shape(index))?;
        match strings::decode(own, count, feed.is_padded) {
            Ok(decoded) => elements.extend(decoded),
            Err(error) => {
                elements.resize(elements.len() + count, &[][..]);
                job.note(Err(error.within(format!("input {:?}", feed.name))));
            }
        }
    }
    Value::from_strings(shape, &elements)
}
