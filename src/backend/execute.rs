//! The path of a batch: gather, run once, scatter, answer.

use super::gather::gather;
use super::instance::InstanceState;
use super::job::Job;
use super::scatter::Scatter;
use crate::error::{Kind, guard};
use crate::memory::{Region, room};
use crate::runtime::{Budget, Value};
use crate::triton::{Instance, Request, Timing, now};
use crate::{Error, Result};

impl InstanceState {
    pub fn execute(&mut self, instance: Instance, requests: Vec<Request>) {
        let mut started = now();
        if self.warm_ups_left > 0 {
            // The instance ran these samples as it loaded.
            self.warm_ups_left -= 1;
            return requests.into_iter().for_each(|request| request.finish(Ok(()), Timing::at(started)));
        }
        let hold = requests.first().and_then(|request| request.hold().ok());
        let mut batches: Vec<Vec<Job>> = Vec::new();
        for request in requests {
            let mut job = Job::new(request, &self.contract, &self.host_policy);
            if self.contract.is_sequence {
                let cleared = self.clear_unset_states(&job.request);
                job.note(cleared);
            }
            let Some(job) = self.admit(job, started) else { continue };
            match batches.iter_mut().find(|batch| batch[0].stacks_with(&job, &self.contract)) {
                Some(batch) => batch.push(job),
                None => batches.push(vec![job]),
            }
        }
        for batch in batches {
            self.answer(instance, batch, started);
            started = now();
        }
        if let Some(hold) = hold {
            self.holder.keep(instance, hold);
        }
    }

    /// Zeroes a new sequence's states where they lie, so that they are clean even if this request fails.
    fn clear_unset_states(&mut self, request: &Request) -> Result<()> {
        if !request.starts_sequence()? {
            return Ok(());
        }
        for feed in self.contract.feeds.iter().filter(|feed| feed.starts_unset) {
            for piece in
                request.input(&feed.name, &self.host_policy)?.into_iter().flat_map(|state| state.pieces)
            {
                let zeros = room::zeros(piece.len)?;
                // SAFETY: the state is this sequence's alone, and the copy is waited for.
                unsafe { self.mover.copy(piece, Region::of(&zeros)) }.and(self.mover.wait())?;
            }
        }
        Ok(())
    }

    /// Answers a job that is not worth running, and returns any other.
    fn admit(&self, mut job: Job, started: u64) -> Option<Job> {
        if !self.contract.is_sequence && job.request.is_cancelled() {
            job.note(Err(Error::new(Kind::Cancelled, "the request was cancelled")));
        }
        let Some(error) = &job.failure else { return Some(job) };
        job.request.finish(Err(error), Timing::at(started));
        None
    }

    fn answer(&mut self, instance: Instance, mut jobs: Vec<Job>, started: u64) {
        let mut timing = Timing::at(started);
        // Queued copies may still use the run's values and the jobs' memory, whatever went wrong.
        let mut outputs = Vec::new();
        let result = guard(|| self.run(&mut jobs, &mut outputs, &mut timing));
        let result = result.and(self.mover.wait());
        timing.ended = now();
        drop(outputs);
        if let Some(Err(error)) =
            self.budget.filter(|budget| self.shrinks || budget.is_tight()).map(Budget::shrink)
        {
            tracing::error!("cannot shrink the arena: {error}");
        }

        // A new state may lie where the old one did.
        let can_repeat = !self.contract.keeps_rows && jobs.iter().all(|job| job.states.is_empty());
        if result.is_err() && jobs.len() > 1 && can_repeat {
            // One bad request must not take its neighbours with it.
            for job in jobs {
                if let Some(job) = self.admit(job, started) {
                    self.answer(instance, vec![job], now());
                }
            }
            return;
        }
        if result.is_ok() {
            instance.report_batch(jobs.iter().map(|job| job.rows).sum(), timing);
        }
        for Job { request, states, failure, .. } in jobs {
            // SAFETY: the request is finished only afterwards.
            let commit = |()| states.into_iter().try_for_each(|state| unsafe { state.commit() });
            let result = failure.map_or_else(|| result.clone(), Err).and_then(commit);
            request.finish(result.as_ref().copied(), timing);
        }
    }

    /// Leaves the run's values in `outputs`, and on a GPU leaves their copies queued.
    fn run(&mut self, jobs: &mut [Job], outputs: &mut Vec<Value>, timing: &mut Timing) -> Result<()> {
        let Self { contract, runner, staging, mover, shapes, output_place, budget, .. } = self;
        let scatters: Vec<_> = (contract.fetches.iter().enumerate())
            .filter(|&(index, fetch)| fetch.is_state || jobs.iter().any(|job| job.outputs[index].is_wanted))
            .map(|(index, fetch)| Scatter { contract, fetch, index, preferred: *output_place })
            .collect();
        if scatters.is_empty() {
            return Ok(());
        }
        let inputs = gather(contract, runner, mover, staging, jobs)?;

        let (place, has_static_shapes) =
            (runner.session().options.place(), runner.session().has_static_shapes);
        let is_predictable = has_static_shapes && jobs.len() == 1;
        let known = is_predictable.then(|| shapes.recall(&jobs[0])).flatten();
        let direct = |scatter: &Scatter| match known.and_then(|known| known.get(&scatter.index)) {
            Some(shape) => scatter.direct(runner, shape, &inputs, &mut jobs[0]),
            None => Ok(None),
        };
        let direct: Vec<_> = scatters.iter().map(direct).collect::<Result<_>>()?;
        let destinations = scatters.iter().zip(&direct);
        let destinations: Vec<_> =
            destinations.map(|(scatter, direct)| scatter.destination(place, direct.as_ref())).collect();

        mover.begin_run()?;
        timing.inputs_ready = now();
        *outputs = super::explained(*budget, runner.run(&inputs, &destinations))?;
        if (!has_static_shapes && jobs.len() > 1) || scatters.iter().any(|scatter| scatter.fetch.is_state) {
            // A kernel's fault shows only at the wait. By then a state could have been overwritten, or the jobs
            // could need other shapes, when run singly, than their responses already have.
            mover.wait()?;
        }
        timing.computed = now();

        // Every output is checked before any response gets memory, so that the jobs can still be run singly.
        let cuts =
            scatters.iter().zip(outputs.iter()).map(|(scatter, value)| scatter.shares(&value.shape, jobs));
        let cuts: Vec<_> = cuts.collect::<Result<_>>()?;
        for (((scatter, value), shares), direct) in scatters.iter().zip(outputs.iter()).zip(cuts).zip(&direct)
        {
            if is_predictable && direct.is_none() {
                shapes.remember(&jobs[0], scatter.index, value);
            }
            // SAFETY: `answer` waits before it drops the values or finishes the jobs.
            unsafe { scatter.deliver(value, shares, mover, jobs)? };
        }
        Ok(())
    }
}
