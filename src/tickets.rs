//! How the shield of `rustops serve` tells the backend that nobody waits for a request.
//!
//! Each request in flight holds a ticket, whose number names a slot in a table that both processes map. The shield
//! abandons a ticket by writing its number there. No number is used twice, so a slot needs no clearing.

use std::fs::File;
use std::io;
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicI64, AtomicUsize};

use memmap2::MmapRaw;
use parking_lot::Mutex;

use crate::{Error, Result, ensure};

/// The request parameter that holds a ticket's number.
pub const PARAMETER: &str = "rustops_ticket";

const SLOTS: i64 = 1 << 16;
const SLOT_BYTES: usize = SLOTS as usize * size_of::<AtomicI64>();
/// The slots, and then the count of promised bytes.
const BYTES: usize = SLOT_BYTES + size_of::<AtomicUsize>();

/// The table, as the backend reads it.
pub struct Tickets(MmapRaw);

impl Tickets {
    pub fn open(path: &Path) -> Result<Self> {
        let map = File::options().read(true).write(true).open(path).and_then(|file| MmapRaw::map_raw(&file));
        let map = map.map_err(|error| cannot("open", path, error))?;
        ensure!(map.len() == BYTES, "{} is not a table of tickets", path.display());
        Ok(Self(map))
    }

    /// False for a number that was never issued.
    pub fn is_abandoned(&self, ticket: i64) -> bool {
        ticket > 0 && self.slot(ticket).load(Relaxed) == ticket
    }

    /// The memory that Triton is about to take, for requests that the shield has let in.
    pub fn promised_bytes(&self) -> &AtomicUsize {
        // SAFETY: the count lies in the mapping, is aligned, and is only ever used atomically.
        unsafe { AtomicUsize::from_ptr(self.0.as_mut_ptr().add(SLOT_BYTES).cast()) }
    }

    fn slot(&self, ticket: i64) -> &AtomicI64 {
        // SAFETY: the mapping is aligned to a page, holds `SLOTS` numbers, and is only ever used atomically.
        unsafe {
            AtomicI64::from_ptr(self.0.as_mut_ptr().cast::<i64>().add(ticket.rem_euclid(SLOTS) as usize))
        }
    }
}

/// The table, as the shield writes it.
pub struct Issuer {
    pub table: Tickets,
    /// The next number of each slot that no ticket holds.
    free: Mutex<Vec<i64>>,
}

impl Issuer {
    pub fn create(path: &Path) -> Result<Arc<Self>> {
        // Written in full, since a hole that a full disk cannot fill would be a SIGBUS.
        std::fs::write(path, vec![0; BYTES]).map_err(|error| cannot("create", path, error))?;
        Ok(Arc::new(Self { table: Tickets::open(path)?, free: Mutex::new((1..=SLOTS).rev().collect()) }))
    }

    /// None while every slot is held.
    pub fn issue(self: &Arc<Self>) -> Option<Ticket> {
        Some(Ticket { number: self.free.lock().pop()?, issuer: self.clone() })
    }
}

/// Keep it until Triton has answered, so that no later ticket overwrites its mark.
pub struct Ticket {
    number: i64,
    issuer: Arc<Issuer>,
}

impl Ticket {
    pub fn number(&self) -> i64 {
        self.number
    }

    pub fn abandon(&self) {
        self.issuer.table.slot(self.number).store(self.number, Relaxed);
    }
}

impl Drop for Ticket {
    fn drop(&mut self) {
        self.issuer.free.lock().push(self.number + SLOTS);
    }
}

fn cannot(verb: &str, path: &Path, error: io::Error) -> Error {
    Error::unavailable(format!("cannot {verb} {}: {error}", path.display()))
}
