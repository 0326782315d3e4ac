//! Takes requests in whole, within limits of size and expansion, while the system has room for them.

use std::io::{self, Read};
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use bytes::Bytes;
use flate2::bufread::{MultiGzDecoder, ZlibDecoder};
use parking_lot::Mutex;
use rustops::memory::host::{self, Mebibytes};
use rustops::tickets::Issuer;
use tokio::task::block_in_place;

use super::refusal::{Reason, Refusal};

/// Triton counts a request's bytes in 32 bits.
const LARGEST: usize = i32::MAX as usize;
/// A compressed body may grow to this size, or by this factor.
const FREE_EXPANSION: usize = 256 << 20;
const EXPANSION_FACTOR: usize = 100;
/// Besides ours, Triton holds the bytes as they arrived and as it parsed them.
const TRITONS_COPIES: usize = 2;
/// What requests leave free: one part in this many of all memory, up to a size.
const SPARE_SHARE: usize = 8;
const MOST_SPARE: usize = 128 << 20;
/// Health checks and the like are let in even when memory is short.
const ALWAYS_ADMITTED: usize = 1 << 10;
/// For runs to end and give memory back.
const PATIENCE: Duration = Duration::from_secs(5);
const RETRY: Duration = Duration::from_millis(20);
/// Work on more bytes than this would hold up a thread's other connections.
const LONG_WORK: usize = 1 << 20;

pub struct Intake {
    total: usize,
    /// What may be taken before the system is asked again.
    credit: Mutex<usize>,
    /// Its table counts what Triton will take for the buffers that are still here, where the backend sees it too.
    issuer: Arc<Issuer>,
}

impl Intake {
    pub fn new(issuer: Arc<Issuer>) -> rustops::Result<Arc<Self>> {
        host::fit_heap()?;
        Ok(Arc::new(Self { total: host::total()?, credit: Mutex::new(0), issuer }))
    }

    pub fn buffer(self: &Arc<Self>) -> RequestBuffer {
        RequestBuffer { bytes: Vec::new(), promised: 0, intake: self.clone() }
    }

    pub fn check_size(&self, bytes: usize) -> Result<(), Refusal> {
        let limit = LARGEST.min(self.total / (1 + TRITONS_COPIES));
        match bytes <= limit {
            true => Ok(()),
            false => {
                Err(Reason::TooLarge.saying(format!("the request is over the limit of {}", Mebibytes(limit))))
            }
        }
    }

    /// Takes `own` bytes for this process and promises `tritons`, if both fit.
    fn try_admit(&self, own: usize, tritons: usize) -> bool {
        let (mut credit, needed) = (self.credit.lock(), own + tritons);
        let promised = self.issuer.table.promised_bytes();
        if *credit < needed {
            let spare = MOST_SPARE.min(self.total / SPARE_SHARE);
            let available = host::free().unwrap_or(usize::MAX).saturating_sub(spare + promised.load(Relaxed));
            *credit = available.min(needed + spare / 4);
        }
        let Some(left) = credit.checked_sub(needed) else { return false };
        *credit = left;
        promised.fetch_add(tritons, Relaxed);
        true
    }
}

/// A body or a message on its way to Triton.
pub struct RequestBuffer {
    bytes: Vec<u8>,
    promised: usize,
    intake: Arc<Intake>,
}

impl RequestBuffer {
    pub async fn push(&mut self, bytes: &[u8]) -> Result<(), Refusal> {
        self.intake.check_size(self.bytes.len() + bytes.len())?;
        self.reserve_memory(bytes.len()).await?;
        self.bytes.extend_from_slice(bytes);
        Ok(())
    }

    /// For memory that Triton needs beyond its copies of the bytes.
    pub async fn promise(&mut self, bytes: usize) -> Result<(), Refusal> {
        if bytes > self.intake.total {
            let message =
                format!("parsing the request would take {}. Send tensors as binary data", Mebibytes(bytes));
            return Err(Reason::TooLarge.saying(message));
        }
        self.admit(0, bytes).await
    }

    /// The same, with all from `start` on decompressed. Like Triton, it tells gzip from zlib by the first byte.
    pub async fn expanded(&self, start: usize) -> Result<Self, Refusal> {
        let (kept, packed) = self.bytes.split_at(start);
        let limit = FREE_EXPANSION.max(packed.len().saturating_mul(EXPANSION_FACTOR)).min(LARGEST);
        let unpack = |into: &mut dyn io::Write| {
            let decoder: Box<dyn Read> = match packed.first() {
                Some(0x1f) => Box::new(MultiGzDecoder::new(packed)),
                _ => Box::new(ZlibDecoder::new(packed)),
            };
            let size = block_in_place(|| io::copy(&mut decoder.take(limit as u64 + 1), into));
            size.map_err(|error| Reason::Malformed.saying(format!("cannot decompress the request: {error}")))
        };
        // Measured first, so that a body that is refused takes no memory.
        let size = unpack(&mut io::sink())? as usize;
        if size > limit {
            return Err(Reason::TooLarge
                .saying(format!("the request expands past the limit of {}", Mebibytes(limit))));
        }
        let mut expanded = self.intake.buffer();
        self.intake.check_size(start + size)?;
        expanded.reserve_memory(start + size).await?;
        expanded.bytes.extend_from_slice(kept);
        unpack(&mut expanded.bytes).map(|_| expanded)
    }

    pub fn examine<T>(&self, work: impl FnOnce(&[u8]) -> T) -> T {
        if self.bytes.len() > LONG_WORK { block_in_place(|| work(&self.bytes)) } else { work(&self.bytes) }
    }

    pub fn len(&self) -> usize {
        self.bytes.len()
    }

    /// The promise lasts until the last byte has been sent.
    pub fn seal(self) -> Bytes {
        Bytes::from_owner(self)
    }

    async fn reserve_memory(&mut self, bytes: usize) -> Result<(), Refusal> {
        self.admit(bytes, bytes * TRITONS_COPIES).await?;
        self.bytes.try_reserve(bytes).map_err(|_| out_of_memory())
    }

    async fn admit(&mut self, own: usize, tritons: usize) -> Result<(), Refusal> {
        let mut since = None;
        while !self.intake.try_admit(own, tritons) {
            if self.bytes.len() + own + tritons <= ALWAYS_ADMITTED {
                return Ok(());
            }
            if since.get_or_insert_with(Instant::now).elapsed() > PATIENCE {
                return Err(out_of_memory());
            }
            tokio::time::sleep(RETRY).await;
        }
        self.promised += tritons;
        Ok(())
    }
}

fn out_of_memory() -> Refusal {
    Reason::OutOfMemory.saying("out of memory: the server has no room for the request now")
}

impl AsRef<[u8]> for RequestBuffer {
    fn as_ref(&self) -> &[u8] {
        &self.bytes
    }
}

impl AsMut<[u8]> for RequestBuffer {
    fn as_mut(&mut self) -> &mut [u8] {
        &mut self.bytes
    }
}

impl Drop for RequestBuffer {
    fn drop(&mut self) {
        self.intake.issuer.table.promised_bytes().fetch_sub(self.promised, Relaxed);
    }
}
