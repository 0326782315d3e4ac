//! From a batch of jobs to the graph's inputs.

use std::ffi::CStr;

use super::contract::{Contract, Feed, Layout};
use super::job::Job;
use super::transfer::{Mover, Staging};
use super::{batch_input, strings};
use crate::Result;
use crate::memory::{Place, Region, room};
use crate::runtime::{Runner, Value};
use crate::tensor::{DType, element_count};

/// The values stay valid until the jobs are finished, or `staging` is used again.
pub fn gather<'a, R>(
    contract: &'a Contract,
    runner: &Runner,
    mover: &mut Mover,
    staging: &mut [Staging],
    jobs: &mut [Job<R>],
) -> Result<Vec<(&'a CStr, Value)>> {
    let place = runner.session().options.place();
    let (for_feeds, for_derived) = staging.split_at_mut(contract.feeds.len());
    let mut values = Vec::with_capacity(contract.feeds.len() + contract.derived.len());
    for ((index, feed), staging) in contract.feeds.iter().enumerate().zip(for_feeds) {
        if jobs[0].inputs[index].is_none() {
            continue;
        }
        let shape = batch_shape(contract, feed, index, jobs)?;
        let value = if feed.dtype == DType::String {
            gather_strings(feed, index, &shape, mover, staging, jobs)
        } else {
            let pieces = jobs.iter().flat_map(|job| job.pieces(index));
            // SAFETY: jobs are finished only after the mover's wait, and the last batch ended with one.
            unsafe {
                let region = match runner.replays() {
                    // A graph reads its inputs at the same address each time.
                    true => mover.stage(pieces, place, staging),
                    false => mover.gather(pieces, place, feed.dtype.size(), staging),
                };
                runner.borrow(feed.dtype, shape, region?)
            }
        };
        values.push((&*feed.name, value.map_err(|error| error.within(format!("input {:?}", feed.name)))?));
    }
    for (derived, staging) in contract.derived.iter().zip(for_derived) {
        let shapes: Vec<_> = jobs.iter().map(|job| job.shape(derived.source)).collect();
        let tensor = batch_input::compute(derived.kind, derived.dtype, &shapes)?;
        // SAFETY: as above, and the tensor is pageable.
        let value = unsafe {
            let region = mover.stage([Region::of(tensor.bytes())].into_iter(), place, staging)?;
            runner.borrow(derived.dtype, tensor.shape().to_vec(), region)?
        };
        values.push((&derived.name, value));
    }
    if place == Place::Host {
        mover.wait()?;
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
fn gather_strings<R>(
    feed: &Feed,
    index: usize,
    shape: &[usize],
    mover: &mut Mover,
    staging: &mut Staging,
    jobs: &mut [Job<R>],
) -> Result<Value> {
    let pieces = jobs.iter().flat_map(|job| job.pieces(index));
    let is_on_host = pieces.clone().all(|piece| piece.place == Place::Host);
    // SAFETY: as in `gather`, and the bytes are read only once they have arrived.
    let mut bytes = unsafe {
        let region = mover.gather(pieces, Place::Host, 1, staging)?;
        if !is_on_host {
            mover.wait()?;
        }
        if region.len == 0 { &[][..] } else { std::slice::from_raw_parts(region.address, region.len) }
    };
    let mut elements = room::with_capacity(element_count(shape)?)?;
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
