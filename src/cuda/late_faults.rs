//! Faults on another program's stream, where nothing tells us that a run has ended.
//!
//! Only a wait lets an op fail its own run. Without one, a fault is logged, and fails no run: the next may be
//! another client's.

use std::collections::VecDeque;
use std::io::Write;
use std::sync::atomic::{AtomicBool, Ordering};

use parking_lot::Mutex;

use super::faults::{Fault, Mailbox, Message};
use crate::Result;

const WAITS: &str = "RUSTOPS_WAIT_FOR_FAULTS";

/// More nodes than this are seldom queued at once.
const MOST_MESSAGES: usize = 4096;

static IS_ON: AtomicBool = AtomicBool::new(false);
static PENDING: Mutex<Pending> = Mutex::new(Pending { mailbox: None, messages: VecDeque::new(), last: 0 });

struct Pending {
    mailbox: Option<Mailbox>,
    /// With their tickets.
    messages: VecDeque<(u32, Message)>,
    last: u32,
}

/// From now on no op waits for its faults, unless the environment asks for that.
pub fn stop_waiting_for_faults() {
    let waits = std::env::var_os(WAITS).is_some_and(|value| !value.is_empty() && value != "0");
    IS_ON.store(!waits, Ordering::Relaxed);
}

pub(super) fn is_on() -> bool {
    IS_ON.load(Ordering::Relaxed)
}

/// A device must be current.
pub(super) fn add(message: Message) -> Result<Fault> {
    let Pending { mailbox, messages, last } = &mut *PENDING.lock();
    *last = last.checked_add(1).unwrap_or(1);
    if messages.len() == MOST_MESSAGES {
        messages.pop_front();
    }
    messages.push_back((*last, message));
    Ok(Mailbox::in_slot(mailbox)?.fault(*last))
}

/// Writes to stderr the fault that a kernel has raised since the last look, if there is one.
pub fn log_late_fault() {
    let Pending { mailbox, messages, .. } = &*PENDING.lock();
    let Some((ticket, value)) = mailbox.as_ref().and_then(Mailbox::take) else { return };
    let message = messages.iter().find(|(own, _)| *own == ticket).map(|(_, message)| message(value));
    let _ = writeln!(
        std::io::stderr(),
        "rustops: an earlier run's outputs are not valid: {}. Set {WAITS}=1 to make such a run fail",
        message.as_deref().unwrap_or("a node refused a value")
    );
}
