//! Faults on another program's stream, where nothing tells us that a run has ended.
//!
//! Only a wait lets an op fail its run. But a session runs its nodes in the same order each time, so once one
//! run has shown that route, only the last node that can raise a fault waits, on behalf of all. A branch can skip that
//! node, and ORT does not tell an op that it lies in one, so this has to be asked for.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::io::Write;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Weak};

use cudarc::driver::sys::CUstream;
use parking_lot::Mutex;

use super::faults::{Fault, Faults, Message};
use crate::{Error, Result};

const ONE_WAIT: &str = "RUSTOPS_ONE_WAIT_A_RUN";

/// A session's, by stream. Runs at the same time have a stream each, unless the program gives them one.
type Routes = Mutex<HashMap<usize, Arc<Mutex<Route>>>>;

/// One node of a session.
pub struct Waypoint {
    node: u64,
    routes: Arc<Routes>,
    always_waits: bool,
}

impl Waypoint {
    /// `session` is any number that its nodes share, and that no other live session has.
    pub fn new(session: usize) -> Self {
        static SESSIONS: Mutex<BTreeMap<usize, Weak<Routes>>> = Mutex::new(BTreeMap::new());
        static NODES: AtomicU64 = AtomicU64::new(0);
        let mut sessions = SESSIONS.lock();
        let routes = sessions.get(&session).and_then(Weak::upgrade).unwrap_or_else(|| {
            sessions.retain(|_, routes| routes.strong_count() > 0);
            let routes = Arc::default();
            sessions.insert(session, Arc::downgrade(&routes));
            routes
        });
        let always_waits = std::env::var_os(ONE_WAIT).is_none_or(|text| text.is_empty() || text == "0");
        Self { node: NODES.fetch_add(1, Ordering::Relaxed), routes, always_waits }
    }

    /// Notes that the node runs. Without a result, it waits for its own faults. `wait` waits for the stream.
    pub(super) fn visit(&self, stream: CUstream, wait: impl FnOnce() -> Result<()>) -> Result<Option<Visit>> {
        if self.always_waits {
            return Ok(None);
        }
        let shared = self.routes.lock().entry(stream.addr()).or_default().clone();
        let mut route = shared.lock();
        if route.has_visitor {
            // Another run shares the stream. Its node collects what is pending, as it ends.
            route.is_irregular = true;
            return Ok(None);
        }
        if let Some(place) = route.advance(self.node) {
            route.has_visitor = true;
            return Ok(Some(Visit { route: shared.clone(), place }));
        }
        // There is no telling whether these are of this run, or of one that missed the node that waits.
        route.collect(wait).inspect_err(|error| log(error, "this run or the one before")).map(|()| None)
    }
}

#[derive(Default)]
struct Route {
    /// In the order of the first run.
    nodes: Vec<u64>,
    known: HashSet<u64>,
    /// The place of the node that is expected next, once the first has come round again.
    next: Option<usize>,
    /// The place of the last node that can raise a fault.
    collector: usize,
    /// Whether a run has gone another way, as branches, loops and runs that share the stream do.
    is_irregular: bool,
    has_visitor: bool,
    faults: Faults,
}

impl Route {
    /// The node's place, if runs have so far kept to the route.
    fn advance(&mut self, node: u64) -> Option<usize> {
        if self.next.is_none() && !self.is_irregular && self.known.insert(node) {
            self.nodes.push(node);
            return Some(self.nodes.len() - 1);
        }
        let place = self.next.unwrap_or(0);
        self.is_irregular = self.is_irregular || self.nodes[place] != node;
        self.next = Some((place + 1) % self.nodes.len());
        (!self.is_irregular).then_some(place)
    }

    fn collect(&mut self, wait: impl FnOnce() -> Result<()>) -> Result<()> {
        if self.faults.is_empty() { Ok(()) } else { wait().and(self.faults.take()) }
    }
}

impl Drop for Route {
    fn drop(&mut self) {
        if let Err(error) = self.faults.take() {
            log(&error, "a session's last run");
        }
    }
}

/// One run of one node.
pub(super) struct Visit {
    route: Arc<Mutex<Route>>,
    place: usize,
}

impl Visit {
    /// A device must be current.
    pub fn add(&self, message: Message) -> Result<Fault> {
        let mut route = self.route.lock();
        route.collector = route.collector.max(self.place);
        route.faults.add(message)
    }

    /// Returns the first fault of the run so far, unless a later node will.
    pub fn end(self, has_failed: bool, wait: impl FnOnce() -> Result<()>) -> Result<()> {
        let mut route = self.route.lock();
        route.has_visitor = false;
        if self.place < route.collector && !route.is_irregular && !has_failed {
            return Ok(());
        }
        let result = route.collect(wait);
        if (has_failed || result.is_err()) && !route.is_irregular {
            // The run ends here. If it was the first, the rest of the route is still to be seen.
            if route.next.is_some() {
                route.next = Some(0);
            } else {
                *route = Route::default();
            }
        }
        result
    }
}

fn log(error: &Error, run: &str) {
    let advice = format!("Unset {ONE_WAIT}, so that it is always the faulty run that fails");
    let _ = writeln!(std::io::stderr(), "rustops: the outputs of {run} are not valid: {error}. {advice}");
}
