//! The path of a batch: which requests share a run, and how each is answered.

use super::instance::TensorServer;
use super::job::Job;
use super::run::InFlight;
use super::watch::cancelled;
use crate::error::Kind;
use crate::memory::{Region, host};
use crate::triton::{Instance, Request, Timing, now};
use crate::{Error, Result};

/// After so many stacked runs in a row have failed whose requests all succeeded alone, an instance tries no more.
const MOST_FUTILE_RUNS: u32 = 3;

impl TensorServer {
    pub fn execute(&mut self, instance: Instance, requests: Vec<Request>) {
        let mut started = now();
        self.runner.copier().recover();
        let mut batches: Vec<Vec<Job>> = Vec::new();
        for request in requests {
            let mut job = Job::new(request, &self.contract, &self.host_policy);
            if self.contract.is_sequence {
                let cleared = self.clear_unset_states(&job.request);
                job.note(cleared);
            }
            let Some(job) = self.admit(job, started) else { continue };
            let may_share = self.stacks && self.futile_runs < MOST_FUTILE_RUNS;
            match batches.iter_mut().find(|batch| may_share && batch[0].stacks_with(&job, &self.contract)) {
                Some(batch) => batch.push(job),
                None => batches.push(vec![job]),
            }
        }
        for (turn, mut batch) in batches.into_iter().enumerate() {
            if turn > 0 {
                started = now();
                batch = batch.into_iter().filter_map(|job| self.admit(job, started)).collect();
            }
            self.answer(instance, batch, started);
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
                let zeros = host::zeros(piece.len)?;
                // SAFETY: the state is this sequence's alone, and the copy is waited for.
                unsafe { self.runner.copier().copy(piece, Region::of(&zeros)) }.and(self.runner.wait())?;
            }
        }
        Ok(())
    }

    /// Answers a job that is not worth running, and returns any other.
    fn admit(&self, mut job: Job, started: u64) -> Option<Job> {
        if !self.contract.is_sequence && self.watcher.is_abandoned(&job.request) {
            job.note(Err(cancelled()));
        }
        let Some(error) = &job.failure else { return Some(job) };
        job.request.finish(Err(error), Timing::at(started));
        None
    }

    /// Returns whether the jobs' run succeeded.
    fn answer(&mut self, instance: Instance, mut jobs: Vec<Job>, started: u64) -> bool {
        if jobs.is_empty() {
            return false;
        }
        let (mut timing, mut in_flight) = (Timing::at(started), InFlight::default());
        let senders =
            jobs.iter().filter(|_| !self.contract.is_sequence).map(|job| job.request.sender()).collect();
        let (watcher, stopper) = (self.watcher.clone(), self.runner.stopper());
        // SAFETY: the jobs are finished only below, after the wait and once the values are gone.
        let result = unsafe {
            watcher
                .watch(stopper, senders, self.time_limit, || self.run(&mut jobs, &mut in_flight, &mut timing))
        };
        // Queued copies may still use the run's values and the jobs' memory, whatever went wrong.
        let result = result.and(self.runner.wait());
        timing.ended = now();
        let row_timings = in_flight.release();
        self.runner.trim();

        // A new state may lie where the old one did.
        let can_repeat = !self.contract.keeps_rows && jobs.iter().all(|job| job.states.is_empty());
        match &result {
            Err(error) if jobs.len() > 1 && can_repeat => {
                self.answer_apart(instance, jobs, error, started);
                return false;
            }
            Ok(()) if jobs.len() > 1 => self.futile_runs = 0,
            _ => {}
        }
        if result.is_ok() && row_timings.is_empty() {
            instance.report_batch(jobs.iter().map(|job| job.rows).sum(), timing);
        }
        row_timings.into_iter().for_each(|timing| instance.report_batch(1, timing));
        for Job { request, states, failure, .. } in jobs {
            // SAFETY: the request is finished only afterwards.
            let commit = |()| states.into_iter().try_for_each(|state| unsafe { state.commit() });
            let result = failure.map_or_else(|| result.clone(), Err).and_then(commit);
            request.finish(result.as_ref().copied(), timing);
        }
        result.is_ok()
    }

    /// One bad request must not take its neighbours with it.
    fn answer_apart(&mut self, instance: Instance, jobs: Vec<Job>, error: &Error, started: u64) {
        // A lack of memory passes.
        let mut was_futile = error.kind != Kind::Unavailable;
        for job in jobs {
            was_futile &= self.admit(job, started).is_some_and(|job| self.answer(instance, vec![job], now()));
        }
        self.futile_runs += u32::from(was_futile);
        if was_futile && self.futile_runs == MOST_FUTILE_RUNS {
            let name = instance.name().unwrap_or_default();
            tracing::info!(
                "instance {name} now runs requests singly, since they fail only when stacked: {error}"
            );
        }
    }
}
