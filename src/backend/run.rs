//! From a batch's inputs to its responses' outputs: gather, run, scatter.

use std::ffi::CStr;

use tracing::debug;

use super::contract::Contract;
use super::gather::gather;
use super::instance::InstanceState;
use super::job::Job;
use super::scatter::Scatter;
use super::singly::{self, Joined};
use super::transfer::Staging;
use crate::Result;
use crate::error::Kind;
use crate::memory::Place;
use crate::runtime::Value;
use crate::triton::{Timing, now};

/// What queued copies may use until the instance has waited for them.
#[derive(Default)]
pub struct Held {
    /// The outputs of each run.
    outputs: Vec<Vec<Value>>,
    staging: Vec<Staging>,
    /// One for each row, once rows that ran singly have been joined.
    row_timings: Vec<Timing>,
}

impl Held {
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

impl InstanceState {
    /// On a GPU, it leaves the outputs' copies queued.
    pub fn run(&mut self, jobs: &mut [Job], held: &mut Held, timing: &mut Timing) -> Result<()> {
        if let [job] = jobs
            && !self.stacks
            && job.rows > 1
        {
            // The model may need several rows, or give no row for each. A request's own rows keep no secret.
            let error = match self.run_rows(job, held, timing) {
                Err(error) if error.kind != Kind::Unavailable => error,
                result => return result,
            };
            self.mover.wait()?;
            *held = Held::default();
            debug!("a request runs whole, since its rows do not run singly: {error}");
        }
        self.run_whole(jobs, held, timing)
    }

    fn run_rows(&mut self, job: &mut Job, held: &mut Held, timing: &mut Timing) -> Result<()> {
        let Self { contract, runner, staging, mover, output_place, budget, .. } = self;
        let scatters = scatters(contract, std::slice::from_ref(job), *output_place);
        let place = runner.session().options.place();
        let destinations: Vec<_> = scatters.iter().map(|scatter| scatter.destination(place, None)).collect();
        let (mut shapes, mut timings) = (vec![Vec::new(); scatters.len()], Vec::new());
        let rows = singly::split(contract, job, mover, &mut held.staging)?;
        timing.inputs_ready = now();
        for row in rows {
            let (mut row, mut own) = ([row], Timing::at(now()));
            let inputs = gather(contract, runner, mover, staging, &mut row)?;
            mover.begin_run()?;
            own.inputs_ready = now();
            held.outputs.push(super::explained(*budget, runner.run(&inputs, &destinations))?);
            // The next row reuses the staging, unless an output is an input that lies there.
            mover.wait()?;
            if scatters.iter().any(|scatter| scatter.fetch.is_input) {
                held.staging.extend(staging.iter_mut().map(std::mem::take));
            }
            (own.computed, own.ended) = (now(), now());
            timings.push(own);
            for ((scatter, value), shapes) in
                scatters.iter().zip(&held.outputs[timings.len() - 1]).zip(&mut shapes)
            {
                shapes.push(scatter.shares(&value.shape, &row)?.remove(0).shape);
            }
        }
        timing.computed = now();
        let join = |(at, shapes)| Joined::new(held.outputs.iter().map(|row: &Vec<Value>| &row[at]), shapes);
        let joined: Vec<_> = shapes.into_iter().enumerate().map(join).collect::<Result<_>>()?;
        for (scatter, joined) in scatters.iter().zip(joined) {
            // SAFETY: the caller waits before it drops the values or finishes the job.
            let delivered = unsafe { joined.deliver(scatter, job, mover) };
            job.note(delivered.map_err(|error| error.within(format!("output {:?}", scatter.fetch.name))));
        }
        held.row_timings = timings;
        Ok(())
    }

    fn run_whole(&mut self, jobs: &mut [Job], held: &mut Held, timing: &mut Timing) -> Result<()> {
        let Self { contract, runner, staging, mover, shapes, output_place, budget, .. } = self;
        let scatters = scatters(contract, jobs, *output_place);
        if scatters.is_empty() {
            return Ok(());
        }
        let inputs = gather(contract, runner, mover, staging, jobs)?;

        let (place, has_static_shapes) =
            (runner.session().options.place(), runner.session().has_static_shapes);
        let is_predictable = has_static_shapes && jobs.len() == 1 && !runner.replays();
        let known = is_predictable.then(|| shapes.recall(&jobs[0])).flatten();
        let direct = |scatter: &Scatter| match known.and_then(|known| known.get(&scatter.index)) {
            Some(shape) => scatter.direct(runner, shape, &inputs, &mut jobs[0]),
            None => Ok(None),
        };
        let direct: Vec<_> = scatters.iter().map(direct).collect::<Result<_>>()?;

        mover.begin_run()?;
        timing.inputs_ready = now();
        let mut attempt = |writes_directly: bool| {
            let pairs = scatters.iter().zip(&direct);
            let destinations: Vec<(&CStr, _)> = pairs
                .map(|(scatter, direct)| {
                    scatter.destination(place, direct.as_ref().filter(|_| writes_directly))
                })
                .collect();
            // SAFETY: the last batch's outputs are gone, and these are gone before the next run.
            super::explained(*budget, unsafe { runner.run_or_replay(&inputs, &destinations) })
        };
        // ORT holds memory that it is given, but not its own, to the shapes that the file declares. They may be stale.
        let outputs = attempt(true).or_else(|error| match direct.iter().any(Option::is_some) {
            true => attempt(false).inspect(|_| shapes.give_up(&error)),
            false => Err(error),
        });
        held.outputs.push(outputs?);
        let outputs = &held.outputs[0];
        if jobs.len() > 1 || scatters.iter().any(|scatter| scatter.fetch.is_state) {
            // A kernel's fault shows only at the wait. By then a state, or an input that shares its output's
            // memory, could have been overwritten. And when run singly, the jobs could need other shapes.
            mover.wait()?;
        }
        timing.computed = now();

        // Every output is checked before any response gets memory, so that the jobs can still be run singly.
        let cuts = scatters.iter().zip(outputs).map(|(scatter, value)| scatter.shares(&value.shape, jobs));
        let cuts: Vec<_> = cuts.collect::<Result<_>>()?;
        for (((scatter, value), shares), direct) in scatters.iter().zip(outputs).zip(cuts).zip(&direct) {
            if is_predictable && direct.is_none() {
                shapes.remember(&jobs[0], scatter.index, value);
            }
            // SAFETY: the caller waits before it drops the values or finishes the jobs.
            unsafe { scatter.deliver(value, shares, mover, jobs)? };
        }
        Ok(())
    }
}
