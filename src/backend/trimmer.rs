//! Gives memory back while no model runs, if the system is short of it.

use std::sync::mpsc::{self, RecvTimeoutError, Sender};
use std::thread::{self, JoinHandle};
use std::time::Duration;

use crate::runtime::Budget;
use crate::{Error, Result};

/// Well within the time for which the shield lets a request wait for room.
const QUIET: Duration = Duration::from_millis(500);

/// The thread ends as its sender is dropped, and must have before Triton unloads this library.
pub struct Trimmer(Option<(Sender<()>, JoinHandle<()>)>);

impl Trimmer {
    pub fn start(budget: &'static Budget) -> Result<Self> {
        let (stop, stopped) = mpsc::channel();
        let thread = thread::Builder::new().name("rustops-trimmer".to_owned()).spawn(move || {
            while stopped.recv_timeout(QUIET) == Err(RecvTimeoutError::Timeout) {
                if let Err(error) = budget.trim_if_quiet() {
                    tracing::error!("cannot shrink the arena: {error}");
                }
            }
        });
        Ok(Self(Some((stop, thread.map_err(Error::unavailable)?))))
    }
}

impl Drop for Trimmer {
    fn drop(&mut self) {
        if let Some((stop, thread)) = self.0.take() {
            drop(stop);
            let _ = thread.join();
        }
    }
}
