//! From a batch's inputs to its responses' outputs: gather, run, scatter.

use std::ffi::CStr;

use tracing::debug;

use super::contract::Contract;
use super::gather::gather;
use super::instance::TensorServer;
use super::job::Job;
use super::row_by_row::{self, Joined};
use super::scatter::Scatter;
use crate::Result;
use crate::error::Kind;
use crate::memory::Place;
use crate::runtime::{Staging, Value};
use crate::triton::{Timing, now};

/// What queued copies may use until the instance has waited for them.
#[derive(Default)]
pub struct InFlight {
    /// The outputs of each run.
    outputs: Vec<Vec<Value>>,
    staging: Vec<Staging>,
    /// One for each row, once rows that ran singly have been joined.
    row_timings: Vec<Timing>,
}

impl InFlight {
    pub fn release(self) -> Vec<Timing> {
        self.row_timings
    }
}

fn scatters<'a>(contract: &'a Contract, jobs: &[Job], preferred: Place) -> Vec<Scatter<'a>> {
    (contract.fetches.iter().enumerate())
        .filter(|&(index, fetch)| fetch.is_state || jobs.iter().any(|job| job.outputs[index].is_wanted))
        .map(|(index, fetch)| Scatter { contract, fetch, index, preferred })
        .collect()
}

impl TensorServer {
    /// On a GPU, it leaves the outputs' copies queued.
    ///
    /// # Safety
    /// The jobs and `in_flight` live until the runner's next wait, and `in_flight` is gone before its next
    /// batch.
    pub unsafe fn run(
        &mut self,
        jobs: &mut [Job],
        in_flight: &mut InFlight,
        timing: &mut Timing,
    ) -> Result<()> {
        if let [job] = jobs
            && !self.stacks
            && job.rows > 1
        {
            // The model may need several rows, or give no row for each. A request's own rows keep no secret.
            // SAFETY: as the caller promises.
            let error = match unsafe { self.run_rows(job, in_flight, timing) } {
                Err(error) if error.kind != Kind::Unavailable => error,
                result => return result,
            };
            self.runner.wait()?;
            *in_flight = InFlight::default();
            debug!("a request runs whole, since its rows do not run singly: {error}");
        }
        // SAFETY: as the caller promises.
        unsafe { self.run_whole(jobs, in_flight, timing) }
    }

    /// # Safety
    /// As for [`run`](Self::run).
    unsafe fn run_rows(
        &mut self,
        job: &mut Job,
        in_flight: &mut InFlight,
        timing: &mut Timing,
    ) -> Result<()> {
        let Self { contract, runner, output_place, .. } = self;
        let scatters = scatters(contract, std::slice::from_ref(job), *output_place);
        let place = runner.place();
        let destinations: Vec<_> = scatters.iter().map(|scatter| scatter.destination(place, None)).collect();
        let (mut shapes, mut timings) = (vec![Vec::new(); scatters.len()], Vec::new());
        // SAFETY: the rows are gone before the job, and before the staging.
        let rows = unsafe { row_by_row::split(contract, job, runner.copier(), &mut in_flight.staging) }?;
        timing.inputs_ready = now();
        for row in rows {
            let (mut row, mut own) = ([row], Timing::at(now()));
            // SAFETY: as the caller promises, and staging that an output may lie in is kept below.
            let inputs = unsafe { gather(contract, runner, &mut row) }?;
            own.inputs_ready = now();
            in_flight.outputs.push(runner.run(&inputs, &destinations)?);
            // The next row reuses the staging, unless an output is an input that lies there.
            runner.wait()?;
            if scatters.iter().any(|scatter| scatter.fetch.is_input) {
                in_flight.staging.extend(runner.take_staging());
            }
            (own.computed, own.ended) = (now(), now());
            timings.push(own);
            for ((scatter, value), shapes) in
                scatters.iter().zip(&in_flight.outputs[timings.len() - 1]).zip(&mut shapes)
            {
                shapes.push(scatter.shares(value.shape(), &row)?.remove(0).shape);
            }
        }
        timing.computed = now();
        let join =
            |(at, shapes)| Joined::new(in_flight.outputs.iter().map(|row: &Vec<Value>| &row[at]), shapes);
        let joined: Vec<_> = shapes.into_iter().enumerate().map(join).collect::<Result<_>>()?;
        for (scatter, joined) in scatters.iter().zip(joined) {
            // SAFETY: the caller waits before it drops the values or finishes the job.
            let delivered = unsafe { joined.deliver(scatter, job, runner.copier()) };
            job.note(delivered.map_err(|error| error.within(format!("output {:?}", scatter.fetch.name))));
        }
        in_flight.row_timings = timings;
        Ok(())
    }

    /// # Safety
    /// As for [`run`](Self::run).
    unsafe fn run_whole(
        &mut self,
        jobs: &mut [Job],
        in_flight: &mut InFlight,
        timing: &mut Timing,
    ) -> Result<()> {
        let Self { contract, runner, shapes, output_place, .. } = self;
        let scatters = scatters(contract, jobs, *output_place);
        if scatters.is_empty() {
            return Ok(());
        }
        // SAFETY: as the caller promises.
        let inputs = unsafe { gather(contract, runner, jobs) }?;

        let (place, has_static_shapes) = (runner.place(), runner.session().has_static_shapes);
        let is_predictable = has_static_shapes && jobs.len() == 1 && !runner.replays();
        let known = is_predictable.then(|| shapes.recall(&jobs[0])).flatten();
        let direct = |scatter: &Scatter| match known.and_then(|known| known.get(&scatter.index)) {
            // SAFETY: as the caller promises.
            Some(shape) => unsafe { scatter.direct(runner, shape, &inputs, &mut jobs[0]) },
            None => Ok(None),
        };
        let direct: Vec<_> = scatters.iter().map(direct).collect::<Result<_>>()?;

        timing.inputs_ready = now();
        let mut attempt = |writes_directly: bool| {
            let pairs = scatters.iter().zip(&direct);
            let destinations: Vec<(&CStr, _)> = pairs
                .map(|(scatter, direct)| {
                    scatter.destination(place, direct.as_ref().filter(|_| writes_directly))
                })
                .collect();
            // SAFETY: the last batch's outputs are gone, and these are gone before the next run.
            unsafe { runner.run_or_replay(&inputs, &destinations) }
        };
        // ORT holds memory that it is given, but not its own, to the shapes that the file declares. They may
        // be stale.
        let outputs = attempt(true).or_else(|error| match direct.iter().any(Option::is_some) {
            true => attempt(false).inspect(|_| shapes.give_up(&error)),
            false => Err(error),
        });
        in_flight.outputs.push(outputs?);
        let outputs = &in_flight.outputs[0];
        if jobs.len() > 1 || scatters.iter().any(|scatter| scatter.fetch.is_state) {
            // A kernel's fault shows only at the wait. By then a state, or an input that shares its output's
            // memory, could have been overwritten. And when run singly, the jobs could need other shapes.
            runner.wait()?;
        }
        timing.computed = now();

        // Every output is checked before any response gets memory, so that the jobs can still be run singly.
        let cuts = scatters.iter().zip(outputs).map(|(scatter, value)| scatter.shares(value.shape(), jobs));
        let cuts: Vec<_> = cuts.collect::<Result<_>>()?;
        for (((scatter, value), shares), direct) in scatters.iter().zip(outputs).zip(cuts).zip(&direct) {
            if is_predictable && direct.is_none() {
                shapes.remember(&jobs[0], scatter.index, value);
            }
            // SAFETY: the caller waits before it drops the values or finishes the jobs.
            unsafe { scatter.deliver(value, shares, runner.copier(), jobs)? };
        }
        Ok(())
    }
}
