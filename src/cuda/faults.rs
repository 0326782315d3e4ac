//! How a kernel fails a request over a value in its input, with no copy to the host in mid-graph.

use cudarc::driver::sys;
use parking_lot::Mutex;

use super::driver::{Handle, get};
use crate::{Error, Result};

/// Pinned host memory that kernels write. `Fault::Report` in kernels/common.cuh.
#[derive(Clone, Copy, Default)]
#[repr(C)]
struct Report {
    value: i64,
    /// Zero until a fault is raised.
    ticket: u32,
}

/// What a kernel calls `raise` on. `Fault` in kernels/common.cuh.
#[derive(Clone, Copy, Debug)]
#[repr(C)]
pub struct Fault {
    report: *mut Report,
    ticket: u32,
}

/// Reports are reused, never freed, because freeing pinned memory waits for the whole device.
static SPARE_REPORTS: Mutex<Vec<Handle<Report>>> = Mutex::new(Vec::new());

/// The faults that the kernels queued on one stream may raise.
#[derive(Default)]
pub(super) struct Faults {
    report: Option<Handle<Report>>,
    /// The message of each ticket, from 1 on.
    messages: Vec<Box<dyn Fn(i64) -> String + Send>>,
}

impl Faults {
    /// A device must be current.
    pub fn add(&mut self, message: impl Fn(i64) -> String + Send + 'static) -> Result<Fault> {
        let report = match &self.report {
            Some(report) => report.0,
            None => self.report.insert(blank_report()?).0,
        };
        self.messages.push(Box::new(message));
        Ok(Fault { report, ticket: self.messages.len() as u32 })
    }

    pub fn is_empty(&self) -> bool {
        self.messages.is_empty()
    }

    /// The first fault that was raised, once the stream has been waited for.
    pub fn take(&mut self) -> Result<()> {
        let Some(report) = &self.report else { return Ok(()) };
        // SAFETY: the report is ours, and no kernel is left to write it.
        let Report { value, ticket } = unsafe { report.0.replace(Report::default()) };
        let message = self.messages.drain(..).zip(1..).find(|(_, own)| *own == ticket);
        message.map_or(Ok(()), |(message, _)| Err(Error::invalid(message(value))))
    }
}

impl Drop for Faults {
    fn drop(&mut self) {
        // While messages remain, a kernel may still write the report.
        if self.is_empty() {
            SPARE_REPORTS.lock().extend(self.report.take());
        }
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
