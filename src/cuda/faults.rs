//! How a kernel fails a request over a value in its input, with no copy to the host in mid-graph.

use cudarc::driver::sys;
use parking_lot::Mutex;

use super::driver::{Handle, get};
use super::twin;
use crate::{Error, Result};

twin! {
    "common.cuh": Fault::Report;
    /// Pinned host memory that kernels write.
    #[derive(Clone, Copy, Default)]
    struct Report {
        value: i64,
        /// Zero until a fault is raised.
        ticket: u32,
    }
}

twin! {
    "common.cuh": Fault;
    /// What a kernel calls `raise` on.
    #[derive(Clone, Copy, Debug)]
    pub struct Fault {
        report: *mut Report,
        ticket: u32,
    }
}

/// Reports are reused, never freed, because freeing pinned memory waits for the whole device.
static SPARE_REPORTS: Mutex<Vec<Handle<Report>>> = Mutex::new(Vec::new());

/// Says what is wrong, given the value that a kernel raised.
pub(super) type Message = Box<dyn Fn(i64) -> String + Send>;

/// A report that one owner reads.
pub(super) struct Mailbox(Handle<Report>);

impl Mailbox {
    /// Fills an empty slot. A device must be current.
    pub fn in_slot(slot: &mut Option<Self>) -> Result<&Self> {
        let mailbox = slot.take().map_or_else(|| blank_report().map(Self), Ok)?;
        Ok(slot.insert(mailbox))
    }

    pub fn fault(&self, ticket: u32) -> Fault {
        Fault { report: self.0.0, ticket }
    }

    /// The ticket and the value of the first fault since the last call.
    pub fn take(&self) -> Option<(u32, i64)> {
        let report = self.0.0;
        // SAFETY: the report is ours. A kernel writes the ticket last, and nothing once there is one.
        unsafe {
            let ticket = (&raw const (*report).ticket).read_volatile();
            (ticket != 0).then(|| {
                let value = (&raw const (*report).value).read_volatile();
                (&raw mut (*report).ticket).write_volatile(0);
                (ticket, value)
            })
        }
    }
}

/// The faults that the kernels of one stream, or of one graph, may raise. It must outlive their runs.
#[derive(Default)]
pub(super) struct Faults {
    mailbox: Option<Mailbox>,
    /// The message of each ticket, from 1 on.
    messages: Vec<Message>,
}

impl Faults {
    /// A device must be current.
    pub fn add(&mut self, message: Message) -> Result<Fault> {
        let mailbox = Mailbox::in_slot(&mut self.mailbox)?;
        self.messages.push(message);
        Ok(mailbox.fault(self.messages.len() as u32))
    }

    pub fn is_empty(&self) -> bool {
        self.messages.is_empty()
    }

    /// The first fault that was raised, once the stream has been waited for.
    pub fn check(&self) -> Result<()> {
        let raised = self.mailbox.as_ref().and_then(Mailbox::take);
        let message = raised.and_then(|(ticket, value)| Some(self.messages.get(ticket as usize - 1)?(value)));
        message.map_or(Ok(()), |message| Err(Error::invalid(message)))
    }

    /// The same for kernels that will not run again.
    pub fn take(&mut self) -> Result<()> {
        let result = self.check();
        self.messages.clear();
        result
    }
}

impl Drop for Faults {
    fn drop(&mut self) {
        SPARE_REPORTS.lock().extend(self.mailbox.take().map(|mailbox| mailbox.0));
    }
}

fn blank_report() -> Result<Handle<Report>> {
    if let Some(report) = SPARE_REPORTS.lock().pop() {
        return Ok(report);
    }
    let flags = sys::CU_MEMHOSTALLOC_PORTABLE | sys::CU_MEMHOSTALLOC_DEVICEMAP;
    // SAFETY: the memory is new, and large enough. Every GPU sees it at the host's address.
    unsafe {
        let report = get!(cuMemHostAlloc(size_of::<Report>(), flags))?.cast::<Report>();
        report.write(Report::default());
        Ok(Handle(report))
    }
}
