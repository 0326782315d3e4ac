//! Which shapes have run, and which of them have a graph.

use std::collections::HashMap;
use std::ffi::{CStr, CString};

use crate::cuda::Graph;
use crate::memory::Region;
use crate::runtime::{Destination, Value};
use crate::tensor::DType;

const MOST_GRAPHS: usize = 32;
const MOST_SHAPES: usize = 1024;
/// A graph makes way for another once so many runs have not used it.
const IDLE_RUNS: u64 = 1024;
/// The most plain runs that a shape may need before its capture.
const MOST_RUNS_BEFORE_CAPTURE: u32 = 4096;
/// Another thread can spoil a capture, so one failure proves nothing.
const MOST_FAILURES: u32 = 3;

/// What follows from a capture that failed.
pub enum AfterFailure {
    TryAgain,
    NotTheseShapes,
    NotThisModel,
}

/// The inputs' names and shapes, and the outputs' names.
#[derive(Clone, PartialEq, Eq, Hash)]
pub struct Key(Vec<(CString, Vec<usize>)>, Vec<CString>);

impl Key {
    pub fn of(inputs: &[(&CStr, Value)], outputs: &[(&CStr, Destination)]) -> Self {
        let inputs = inputs.iter().map(|(name, value)| ((*name).to_owned(), value.shape().to_vec()));
        Self(inputs.collect(), outputs.iter().map(|(name, _)| (*name).to_owned()).collect())
    }
}

/// A run that can be repeated.
pub struct Replay {
    pub graph: Graph,
    pub inputs: Vec<Region>,
    /// In ORT's arena, which regards them as free.
    pub outputs: Vec<(DType, Vec<usize>, Region)>,
}

// SAFETY: the regions are addresses on a GPU, which belong to no thread.
unsafe impl Send for Replay {}

#[derive(Default)]
pub struct Replays {
    /// For each shape that has run, its plain runs since graphs were last dropped.
    plain_runs: HashMap<Key, u32>,
    /// With the run that last used each.
    graphs: HashMap<Key, (Replay, u64)>,
    runs: u64,
    /// How often graphs have been dropped.
    losses: u32,
    /// For each shape, its failed captures since the last that succeeded.
    failures: HashMap<Key, u32>,
    has_captured: bool,
}

impl Replays {
    /// The graph for these shapes, if it reads these very inputs.
    pub fn find(&mut self, key: &Key, inputs: &[(&CStr, Value)]) -> Option<&Replay> {
        self.runs += 1;
        let addresses = self.graphs.get(key)?.0.inputs.iter().map(|region| region.address);
        if !addresses.eq(inputs.iter().map(|(_, value)| value.region().address)) {
            self.drop_graphs();
        }
        let (replay, last_run) = self.graphs.get_mut(key)?;
        *last_run = self.runs;
        Some(replay)
    }

    /// On new shapes a kernel may free memory that graphs use, as ORT's Gemm does with its vector of ones.
    pub fn before_plain_run(&mut self, inputs: &[(&CStr, Value)], outputs: &[(&CStr, Destination)]) -> Key {
        let key = Key::of(inputs, outputs);
        if !self.plain_runs.contains_key(&key) {
            self.drop_graphs();
            if self.plain_runs.len() == MOST_SHAPES {
                self.plain_runs.clear();
                self.failures.clear();
            }
        }
        key
    }

    /// For one that succeeded.
    pub fn after_plain_run(&mut self, key: Key) {
        let runs = self.plain_runs.entry(key).or_default();
        *runs = runs.saturating_add(1);
    }

    /// Captures cost time, and ORT keeps a little pinned memory from each. So they get rarer as graphs are
    /// lost.
    pub fn is_worth_capturing(&self, key: &Key) -> bool {
        let runs_needed = 2u32.saturating_pow(1 + self.losses / 4).min(MOST_RUNS_BEFORE_CAPTURE);
        let has_slot = self.graphs.len() < MOST_GRAPHS || self.idlest().is_some();
        let may_retry = self.failures.get(key).is_none_or(|&failures| failures < MOST_FAILURES);
        has_slot && may_retry && self.plain_runs.get(key).is_some_and(|&runs| runs >= runs_needed)
    }

    pub fn insert(&mut self, key: Key, replay: Replay) {
        if let Some(idlest) = self.idlest().filter(|_| self.graphs.len() == MOST_GRAPHS).cloned() {
            self.graphs.remove(&idlest);
            self.plain_runs.insert(idlest, 0);
        }
        self.failures.remove(&key);
        self.has_captured = true;
        self.graphs.insert(key, (replay, self.runs));
    }

    pub fn note_failure(&mut self, key: Key) -> AfterFailure {
        let failures = self.failures.entry(key).or_default();
        *failures += 1;
        match *failures {
            ..MOST_FAILURES => AfterFailure::TryAgain,
            _ if self.has_captured => AfterFailure::NotTheseShapes,
            _ => AfterFailure::NotThisModel,
        }
    }

    fn idlest(&self) -> Option<&Key> {
        let (key, (_, last_run)) = self.graphs.iter().min_by_key(|(_, (_, last_run))| *last_run)?;
        (self.runs - last_run >= IDLE_RUNS).then_some(key)
    }

    fn drop_graphs(&mut self) {
        self.losses = self.losses.saturating_add(u32::from(!self.graphs.is_empty()));
        self.graphs.clear();
        self.plain_runs.values_mut().for_each(|runs| *runs = 0);
    }
}
