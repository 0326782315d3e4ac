//! A request, read against the model's contract.

use std::ffi::CStr;

use super::contract::{Contract, Layout};
use crate::memory::Region;
use crate::ops::MAX_ELEMENTS;
use crate::tensor::{DType, bounding_count, element_count};
use crate::triton::{Input, Request, State};
use crate::{Error, Result, bail, ensure};

/// A warm-up sample, or one row of a request, has `()` for its request.
pub struct Job<R = Request> {
    pub request: R,
    /// Its share of the batch axis, or 1 without batching.
    pub rows: usize,
    /// One for each feed. Only an optional one can be `None`. Their memory is valid while the job lives.
    inputs: Vec<Option<Input>>,
    /// One for each fetch.
    pub outputs: Vec<Output>,
    /// New states, to commit once they are written.
    pub states: Vec<State>,
    /// A fault of this job alone, which leaves the rest of its batch to go on.
    pub failure: Option<Error>,
}

#[derive(Clone, Default)]
pub struct Output {
    pub is_wanted: bool,
    /// Its shape and memory in the response, which Triton gives only once.
    pub allocated: Option<(Vec<usize>, Region)>,
}

impl Job {
    /// A request that cannot be read comes back with its `failure` set, and must not be run.
    pub fn new(mut request: Request, contract: &Contract, host_policy: &CStr) -> Self {
        request.keep_failure_from_cache(contract.cached_output.clone());
        let mut job = Self::empty(request, contract);
        let read = job.read_inputs(contract, |request, name| request.input(name, host_policy));
        job.failure = read.and_then(|()| job.read_outputs(contract)).err();
        job
    }

    fn read_outputs(&mut self, contract: &Contract) -> Result<()> {
        for name in self.request.requested_outputs()? {
            let name = name?;
            let Some(index) = contract.fetches.iter().position(|fetch| *fetch.name == *name) else {
                bail!("the model has no output {name:?}");
            };
            self.outputs[index].is_wanted = true;
        }
        if contract.cached_output.is_some() && !contract.is_sequence {
            // The cache gives this response to every request with these inputs, whichever outputs it names.
            self.outputs.iter_mut().for_each(|output| output.is_wanted = true);
        }
        Ok(())
    }
}

impl Job<()> {
    /// # Safety
    /// The inputs' memory outlives the job.
    pub unsafe fn of_row(inputs: Vec<Option<Input>>) -> Self {
        Self { request: (), rows: 1, inputs, outputs: Vec::new(), states: Vec::new(), failure: None }
    }

    /// # Safety
    /// As for [`of_row`](Self::of_row).
    pub unsafe fn sample(contract: &Contract, find: impl Fn(&CStr) -> Result<Option<Input>>) -> Result<Self> {
        let mut job = Self::empty((), contract);
        job.read_inputs(contract, |(), name| find(name)).map(|()| job)
    }
}

impl<R> Job<R> {
    fn empty(request: R, contract: &Contract) -> Self {
        let outputs = vec![Output::default(); contract.fetches.len()];
        Self { request, rows: 1, inputs: Vec::new(), outputs, states: Vec::new(), failure: None }
    }

    fn read_inputs(
        &mut self,
        contract: &Contract,
        find: impl Fn(&R, &CStr) -> Result<Option<Input>>,
    ) -> Result<()> {
        for feed in &contract.feeds {
            let (input, name, rank) = (find(&self.request, &feed.name)?, &feed.name, feed.rank);
            ensure!(input.is_some() || feed.optional, "input {name:?} is missing");
            if let Some(input @ Input { shape, .. }) = &input {
                // Triton strips the batch axis from a request that has no rows.
                ensure!(
                    shape.len() == rank,
                    "input {name:?} has shape {shape:?}: it needs {rank} axes and a row"
                );
                check_bytes(input, feed.dtype).map_err(|error| error.within(format!("input {name:?}")))?;
                if contract.is_batched {
                    let rows = if self.inputs.is_empty() { shape[0] } else { self.rows };
                    ensure!(shape[0] == rows, "input {name:?} has {} rows, not {rows}", shape[0]);
                    self.rows = rows;
                }
            }
            self.inputs.push(input);
        }
        Ok(())
    }

    pub fn inputs(&self) -> &[Option<Input>] {
        &self.inputs
    }

    pub fn shape(&self, feed: usize) -> &[usize] {
        self.inputs[feed].as_ref().map_or(&[], |input| &input.shape)
    }

    pub fn pieces(&self, feed: usize) -> impl Iterator<Item = Region> + Clone {
        self.inputs[feed].iter().flat_map(|input| &input.pieces).copied()
    }

    /// Whether the two can share a run. Triton compares the shapes of inputs, but not those of states.
    pub fn stacks_with(&self, other: &Self, contract: &Contract) -> bool {
        let mut feeds = contract.feeds.iter().enumerate().filter(|(_, feed)| feed.layout != Layout::Ragged);
        contract.is_batched && feeds.all(|(feed, _)| self.shape(feed)[1..] == other.shape(feed)[1..])
    }

    /// Keeps the first failure.
    pub fn note(&mut self, result: Result<()>) {
        self.failure = self.failure.take().or(result.err());
    }
}

/// Triton's own check wraps around for a huge shape, and does not cover states.
pub fn check_bytes(Input { shape, pieces }: &Input, dtype: DType) -> Result<()> {
    let (count, len) = (element_count(shape)?, pieces.iter().map(|piece| piece.len).sum::<usize>());
    let needed = count * dtype.size();
    let fits = if dtype == DType::String { count <= len / 4 } else { len == needed };
    ensure!(fits, "{len} bytes do not hold {dtype} {shape:?}");
    if count == 0 {
        // Kernels loop over an empty input's other axes all the same.
        ensure!(
            bounding_count(shape) <= MAX_ELEMENTS,
            "{shape:?} is empty, but its other axes are over the limit of {MAX_ELEMENTS} elements"
        );
    }
    Ok(())
}
