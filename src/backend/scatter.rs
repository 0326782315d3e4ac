//! From the graph's outputs to each job's response and state.

use std::collections::HashMap;
use std::ffi::CStr;
use std::ops::Range;

use super::contract::{Contract, Fetch};
use super::job::Job;
use super::strings;
use crate::cpu::prefer_huge_pages;
use crate::memory::{Place, Region};
use crate::runtime::{Copier, Destination, Runner, Value, is_usable};
use crate::tensor::{DType, element_count};
use crate::{Error, Result, ensure};

/// One job's part of an output.
pub struct Share {
    pub shape: Vec<usize>,
    elements: Range<usize>,
}

/// One output of a run, on its way to the jobs.
pub struct Scatter<'a> {
    pub contract: &'a Contract,
    pub fetch: &'a Fetch,
    pub index: usize,
    /// Where to ask Triton for memory.
    pub preferred: Place,
}

impl Scatter<'_> {
    /// Where a session on `place` puts the output, unless it has a value to write [`direct`](Self::direct)ly.
    pub fn destination<'v>(&self, place: Place, direct: Option<&'v Value>) -> (&CStr, Destination<'v>) {
        let place = if self.fetch.dtype == DType::String { Place::Host } else { place };
        (&self.fetch.name, direct.map_or(Destination::Anywhere(place), Destination::Into))
    }

    /// Cuts an output of this shape among the jobs, or says why that would hand one client another's data.
    pub fn shares<R>(&self, shape: &[usize], jobs: &[Job<R>]) -> Result<Vec<Share>> {
        let name = &self.fetch.name;
        let is_uncut = self.contract.has_guessed_batch && jobs.len() == 1 && !self.fetch.is_state;
        if self.fetch.scatter_source.is_none() && self.contract.is_batched && !is_uncut {
            let rows: usize = jobs.iter().map(|job| job.rows).sum();
            ensure!(
                *shape.first().unwrap_or(&1) == rows,
                "output {name:?} has shape {shape:?}, whose first axis is not the batch of {rows}. Serve the \
                 model unbatched: set max_batch_size to 0 and the parameter 'batching' to off"
            );
        }
        let mut shares = Vec::with_capacity(jobs.len());
        let mut start = 0;
        for job in jobs {
            let own = self.share_shape(shape, job, is_uncut)?;
            let end = element_count(&own)?.saturating_add(start);
            shares.push(Share { shape: own, elements: start..end });
            start = end;
        }
        ensure!(
            start == element_count(shape)?,
            "output {name:?} is {shape:?}, but requests expect {start} elements"
        );
        Ok(shares)
    }

    fn share_shape<R>(&self, shape: &[usize], job: &Job<R>, is_uncut: bool) -> Result<Vec<usize>> {
        let Fetch { name, dims, .. } = self.fetch;
        let configured = |source: &[usize]| {
            let size =
                |(axis, &size): (usize, &i64)| usize::try_from(size).ok().or(source.get(axis).copied());
            dims.iter().enumerate().map(size).collect::<Option<Vec<_>>>()
        };
        let own = match self.fetch.scatter_source {
            Some(source) => configured(job.shape(source)).ok_or_else(|| {
                Error::invalid(format!("output {name:?} has more axes than its source_input"))
            })?,
            None if shape.is_empty() && (self.contract.is_batched || dims.iter().all(|&size| size == 1)) => {
                vec![1; dims.len()]
            }
            None if self.contract.is_batched && !is_uncut => [&[job.rows], &shape[1..]].concat(),
            None => shape.to_vec(),
        };
        let fits = |(&size, &configured): (&usize, &i64)| configured == -1 || configured == size as i64;
        ensure!(
            !self.fetch.is_reshaped || (own.len() == dims.len() && own.iter().zip(dims).all(fits)),
            "output {name:?} has shape {own:?}, but its reshape expects {dims:?}"
        );
        Ok(own)
    }

    /// Queues the copies. A job whose memory cannot be had fails alone.
    ///
    /// # Safety
    /// `value` and the jobs live until the copier's next wait.
    pub unsafe fn deliver(
        &self,
        value: &Value,
        shares: Vec<Share>,
        copier: &mut Copier,
        jobs: &mut [Job],
    ) -> Result<()> {
        let text = (value.dtype() == DType::String).then(|| value.strings()).transpose()?;
        let size = value.dtype().size();
        for (job, Share { shape, elements }) in
            jobs.iter_mut().zip(shares).filter(|(job, _)| job.failure.is_none())
        {
            let encoded;
            let data = if let Some((bytes, bounds)) = &text {
                encoded = strings::encode(bytes, &bounds[elements.start..=elements.end])?;
                Region::of(&encoded)
            } else {
                value.region().part(elements.start * size, elements.len() * size)
            };
            // SAFETY: as the caller promises, and `encoded` is pageable.
            let delivered = unsafe { self.deliver_share(job, &shape, data, copier) };
            job.note(delivered.map_err(|error| error.within(format!("output {:?}", self.fetch.name))));
        }
        Ok(())
    }

    unsafe fn deliver_share(
        &self,
        job: &mut Job,
        shape: &[usize],
        data: Region,
        copier: &mut Copier,
    ) -> Result<()> {
        if job.outputs[self.index].is_wanted {
            let region = self.response_memory(job, shape, data.len)?;
            // SAFETY: as `deliver`'s caller promises.
            unsafe { copier.copy(region, data)? };
        }
        if self.fetch.is_state {
            let state = job.request.state(&self.fetch.name, self.fetch.dtype, shape, data.len, data.place)?;
            // SAFETY: as above.
            unsafe { copier.copy(state.region, data)? };
            job.states.push(state);
        }
        Ok(())
    }

    pub fn response_memory(&self, job: &mut Job, shape: &[usize], len: usize) -> Result<Region> {
        let Fetch { name, dtype, .. } = self.fetch;
        match &job.outputs[self.index].allocated {
            Some((earlier, region)) if earlier == shape && region.len == len => Ok(*region),
            Some((earlier, _)) => {
                Err(Error::internal(format!("its shape changed from {earlier:?} to {shape:?}")))
            }
            None => {
                let preferred = if *dtype == DType::String { Place::Host } else { self.preferred };
                let region = job.request.output(name, *dtype, shape, len, preferred)?;
                if region.place == Place::Host {
                    // A large response has just been mapped, and a fault for each small page costs more than filling it.
                    prefer_huge_pages(region.address, region.len);
                }
                job.outputs[self.index].allocated = Some((shape.to_vec(), region));
                Ok(region)
            }
        }
    }

    /// A lone job's own response memory as a value for the run to write, if the session can use it.
    /// `shape` is what the run is known to give.
    ///
    /// # Safety
    /// The job is finished only once the value, and the outputs of the run, are gone.
    pub unsafe fn direct(
        &self,
        runner: &Runner,
        shape: &[usize],
        inputs: &[(&CStr, Value)],
        job: &mut Job,
    ) -> Result<Option<Value>> {
        if !job.outputs[self.index].is_wanted || self.fetch.is_input {
            return Ok(None);
        }
        let dtype = self.fetch.dtype;
        let share = self.shares(shape, std::slice::from_ref(job))?.remove(0);
        let region = self.response_memory(job, &share.shape, share.elements.len() * dtype.size())?;
        // A client may point its inputs and outputs at the same shared memory.
        let others = job.outputs.iter().enumerate().filter(|(index, _)| *index != self.index);
        let others = others.filter_map(|(_, output)| Some(output.allocated.as_ref()?.1));
        let is_aliased =
            inputs.iter().map(|(_, input)| input.region()).chain(others).any(|other| other.overlaps(region));
        if is_aliased || !is_usable(region, runner.place(), dtype.size()) {
            return Ok(None);
        }
        // SAFETY: the region is aligned, and the caller promises the rest.
        unsafe { runner.borrow(dtype, shape.to_vec(), region) }.map(Some)
    }
}

/// The shapes of large outputs that earlier lone requests gave, for a graph whose shapes are static.
#[derive(Default)]
pub struct ShapeMemo {
    shapes: HashMap<ShapeKey, HashMap<usize, Vec<usize>>>,
    has_given_up: bool,
}

/// The shape of each feed that is present.
type ShapeKey = Vec<Option<Vec<usize>>>;

impl ShapeMemo {
    /// Copying fewer bytes takes no longer than looking them up.
    const SMALLEST: usize = 4096;
    const MOST_ENTRIES: usize = 1024;

    fn key(job: &Job) -> ShapeKey {
        job.inputs().iter().map(|input| input.as_ref().map(|input| input.shape.clone())).collect()
    }

    /// By the index of their fetch.
    pub fn recall(&self, job: &Job) -> Option<&HashMap<usize, Vec<usize>>> {
        if self.shapes.is_empty() { None } else { self.shapes.get(&Self::key(job)) }
    }

    /// For a model that ran only once it wrote into memory of its own.
    pub fn give_up(&mut self, error: &Error) {
        tracing::debug!("outputs are copied into responses from now on: {error}");
        *self = Self { has_given_up: true, ..Self::default() };
    }

    pub fn remember(&mut self, job: &Job, fetch: usize, value: &Value) {
        if value.region().len >= Self::SMALLEST && !self.has_given_up {
            if self.shapes.len() >= Self::MOST_ENTRIES {
                self.shapes.clear();
            }
            self.shapes.entry(Self::key(job)).or_default().insert(fetch, value.shape().to_vec());
        }
    }
}
