//! A request, read against the model's contract.

use std::ffi::CStr;

use super::contract::{Contract, Layout};
use crate::memory::Region;
use crate::triton::{Input, Request, State};
use crate::{Error, Result, bail, ensure};

pub struct Job {
    pub request: Request,
    /// Its share of the batch axis, or 1 without batching.
    pub rows: usize,
    /// One for each feed. Only an optional one can be `None`.
    pub inputs: Vec<Option<Input>>,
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
    pub fn new(request: Request, contract: &Contract, host_policy: &CStr) -> Self {
        let outputs = vec![Output::default(); contract.fetches.len()];
        let mut job =
            Self { request, rows: 1, inputs: Vec::new(), outputs, states: Vec::new(), failure: None };
        job.failure = job.read(contract, host_policy).err();
        job
    }

    fn read(&mut self, contract: &Contract, host_policy: &CStr) -> Result<()> {
        for feed in &contract.feeds {
            let (input, name, rank) = (self.request.input(&feed.name, host_policy)?, &feed.name, feed.rank);
            ensure!(input.is_some() || feed.optional, "input {name:?} is missing");
            if let Some(Input { shape, .. }) = &input {
                // Triton strips the batch axis from a request that has no rows.
                ensure!(
                    shape.len() == rank,
                    "input {name:?} has shape {shape:?}: it needs {rank} axes and a row"
                );
                if contract.is_batched {
                    let rows = if self.inputs.is_empty() { shape[0] } else { self.rows };
                    ensure!(shape[0] == rows, "input {name:?} has {} rows, not {rows}", shape[0]);
                    self.rows = rows;
                }
            }
            self.inputs.push(input);
        }
        for name in self.request.requested_outputs()? {
            let name = name?;
            let Some(index) = contract.fetches.iter().position(|fetch| *fetch.name == *name) else {
                bail!("the model has no output {name:?}");
            };
            self.outputs[index].is_wanted = true;
        }
        Ok(())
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
