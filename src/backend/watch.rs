//! Stops a run that nobody waits for, or that has gone on for too long.

use std::collections::HashMap;
use std::sync::Arc;
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use parking_lot::{Condvar, Mutex};

use crate::error::{Kind, guard};
use crate::runtime::Stopper;
use crate::tickets::Tickets;
use crate::triton::{Request, Sender};
use crate::{Error, Result};

/// Triton tells a backend nothing, so it must look.
const INTERVAL: Duration = Duration::from_millis(10);

pub fn cancelled() -> Error {
    Error::new(Kind::Cancelled, "the request was cancelled")
}

/// One thread for all instances. It sleeps while nothing runs.
pub struct Watcher {
    shared: Arc<Shared>,
    thread: Option<JoinHandle<()>>,
}

struct Shared {
    state: Mutex<State>,
    wake: Condvar,
    tickets: Option<Tickets>,
}

#[derive(Default)]
struct State {
    runs: HashMap<u64, Run>,
    started: u64,
    is_asleep: bool,
    is_closed: bool,
}

struct Run {
    stopper: Stopper,
    /// Empty for a run that goes on whoever waits.
    senders: Vec<Sender>,
    limit: Option<Duration>,
    since: Instant,
    /// Why it was stopped.
    stop_reason: Option<Error>,
}

impl Watcher {
    pub fn start(tickets: Option<Tickets>) -> Result<Self> {
        let shared = Arc::new(Shared { state: Mutex::default(), wake: Condvar::new(), tickets });
        let own = shared.clone();
        let thread = std::thread::Builder::new().name("rustops-watcher".to_owned()).spawn(move || own.poll());
        Ok(Self { shared, thread: Some(thread.map_err(Error::unavailable)?) })
    }

    pub fn is_abandoned(&self, request: &Request) -> bool {
        // SAFETY: the request is borrowed, so it is not finished.
        unsafe { self.shared.has_left(&request.sender()) }
    }

    /// Does `work`, whose runs `stopper` ends once all `senders` have left, or after `limit`.
    ///
    /// # Safety
    /// No request of `senders` is finished meanwhile.
    pub unsafe fn watch<T>(
        &self,
        stopper: Stopper,
        senders: Vec<Sender>,
        limit: Option<Duration>,
        work: impl FnOnce() -> Result<T>,
    ) -> Result<T> {
        // SAFETY: as the caller promises.
        let (result, stop_reason) = unsafe { self.watch_with_reason(stopper, senders, limit, work) };
        result.map_err(|error| stop_reason.unwrap_or(error))
    }

    /// As [`watch`](Self::watch), for work that outlasts a failed run. It also returns why runs were stopped.
    ///
    /// # Safety
    /// As for `watch`.
    pub unsafe fn watch_with_reason<T>(
        &self,
        stopper: Stopper,
        senders: Vec<Sender>,
        limit: Option<Duration>,
        work: impl FnOnce() -> Result<T>,
    ) -> (Result<T>, Option<Error>) {
        let mut state = self.shared.state.lock();
        state.started += 1;
        let key = state.started;
        state.runs.insert(key, Run { stopper, senders, limit, since: Instant::now(), stop_reason: None });
        if std::mem::take(&mut state.is_asleep) {
            self.shared.wake.notify_one();
        }
        drop(state);
        let result = guard(work);
        let Some(Run { stopper, stop_reason: Some(stop_reason), .. }) =
            self.shared.state.lock().runs.remove(&key)
        else {
            return (result, None);
        };
        stopper.resume();
        (result, Some(stop_reason))
    }
}

impl Shared {
    /// # Safety
    /// The sender's request is not finished.
    unsafe fn has_left(&self, sender: &Sender) -> bool {
        let is_marked = |(tickets, number): (&Tickets, i64)| tickets.is_abandoned(number);
        // SAFETY: as the caller promises.
        unsafe {
            sender.has_cancelled()
                || self.tickets.as_ref().and_then(|all| Some((all, sender.ticket()?))).is_some_and(is_marked)
        }
    }

    fn poll(&self) {
        let (mut state, mut seen) = (self.state.lock(), 0);
        while !state.is_closed {
            // Under steady traffic it stays awake, so that no request pays for waking it.
            state.is_asleep = state.runs.is_empty() && state.started == seen;
            seen = state.started;
            if state.is_asleep {
                self.wake.wait(&mut state);
            } else {
                self.wake.wait_for(&mut state, INTERVAL);
            }
            for run in state.runs.values_mut().filter(|run| run.stop_reason.is_none()) {
                run.stop_reason = self.reason_to_stop(run).inspect(|_| run.stopper.stop());
            }
        }
    }

    fn reason_to_stop(&self, run: &Run) -> Option<Error> {
        // SAFETY: a run is listed only while its requests are not finished.
        if !run.senders.is_empty() && run.senders.iter().all(|sender| unsafe { self.has_left(sender) }) {
            return Some(cancelled());
        }
        let seconds = run.limit.filter(|&limit| run.since.elapsed() >= limit)?.as_secs();
        Some(Error::invalid(format!("the run was stopped at the limit of {seconds} s (time_limit_seconds)")))
    }
}

impl Drop for Watcher {
    fn drop(&mut self) {
        self.shared.state.lock().is_closed = true;
        self.shared.wake.notify_one();
        self.thread.take().map(JoinHandle::join);
    }
}
