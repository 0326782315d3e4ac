//! Copies between pageable memory and a GPU, by way of pinned memory that is reused.
//!
//! The driver would block on each of them. Here the host fills or empties one slot while the GPU works on
//! others.

use std::ptr;
use std::sync::Arc;

use cudarc::driver::sys;

use super::driver::{Handle, Memory, call, get, memory_at};
use super::stream::{ALIGNMENT, Stream};
use crate::Result;

/// Long enough to hide the cost of queueing a copy, and short enough that the GPU starts early.
const SLOT_BYTES: usize = 2 << 20;
const SLOTS: usize = 8;

pub struct Relay {
    stream: Arc<Stream>,
    pinned: Handle<u8>,
    /// Used in turn.
    slots: Vec<Slot>,
    current: usize,
}

struct Slot {
    /// Recorded behind its copies, when the next slot becomes the current one.
    event: Handle<sys::CUevent_st>,
    used: usize,
    deliveries: Vec<Delivery>,
}

/// The host's half of a download.
struct Delivery {
    to: Handle<u8>,
    from: Handle<u8>,
    len: usize,
}

impl Slot {
    /// # Safety
    /// Its copies have finished, and its downloads' targets are still valid.
    unsafe fn empty(&mut self) {
        self.used = 0;
        for Delivery { to, from, len } in self.deliveries.drain(..) {
            // SAFETY: as the caller promises.
            unsafe { ptr::copy_nonoverlapping(from.0, to.0, len) };
        }
    }

    /// # Safety
    /// It is not the current slot, and its downloads' targets are still valid.
    unsafe fn wait_and_empty(&mut self) -> Result<()> {
        // SAFETY: as the caller promises.
        unsafe { call!(cuEventSynchronize(self.event.0)).map(|()| self.empty()) }
    }
}

impl Relay {
    pub fn new(stream: Arc<Stream>) -> Result<Self> {
        stream.make_current()?;
        // SAFETY: the device is current.
        unsafe {
            let pinned = get!(cuMemHostAlloc(SLOTS * SLOT_BYTES, sys::CU_MEMHOSTALLOC_PORTABLE))?;
            let mut relay = Self { stream, pinned: Handle(pinned.cast()), slots: Vec::new(), current: 0 };
            for _ in 0..SLOTS {
                let event = get!(cuEventCreate(sys::CUevent_flags::CU_EVENT_DISABLE_TIMING as u32))?;
                relay.slots.push(Slot { event: Handle(event), used: 0, deliveries: Vec::new() });
            }
            Ok(relay)
        }
    }

    /// Whether host memory needs a relay, to be copied without blocking.
    pub fn is_pageable(stream: &Stream, address: *const u8) -> Result<bool> {
        stream.make_current()?;
        Ok(memory_at(address)? == Memory::Pageable)
    }

    /// Queues a copy of the pieces, end to end. However many they are, it takes one call for each slot.
    ///
    /// # Safety
    /// `to` is as [`Stream::copy`] needs it, for all of their bytes.
    pub unsafe fn upload(&mut self, to: *mut u8, pieces: &[&[u8]]) -> Result<()> {
        let (mut later, mut piece) = (pieces.iter(), &[][..]);
        for (start, len) in chunks(pieces.iter().map(|piece| piece.len()).sum()) {
            let (pinned, mut filled) = (self.reserve(len)?, 0);
            while filled < len {
                if piece.is_empty() {
                    piece = later.next().expect("the pieces add up to the chunks");
                }
                let part;
                (part, piece) = piece.split_at(piece.len().min(len - filled));
                // SAFETY: nothing else uses this part of the slot.
                unsafe { ptr::copy_nonoverlapping(part.as_ptr(), pinned.add(filled), part.len()) };
                filled += part.len();
            }
            // SAFETY: as the caller promises.
            unsafe { self.stream.copy(to.wrapping_add(start), pinned, len)? };
        }
        Ok(())
    }

    /// Queues a copy to the host, which [`synchronize`](Self::synchronize) completes.
    ///
    /// # Safety
    /// As for [`Stream::copy`], until then.
    pub unsafe fn download(&mut self, to: *mut u8, from: *const u8, bytes: usize) -> Result<()> {
        for (start, len) in chunks(bytes) {
            // SAFETY: as the caller promises, and nothing else uses this part of the slot.
            unsafe {
                let pinned = self.reserve(len)?;
                self.stream.copy(pinned, from.wrapping_add(start), len)?;
                let delivery = Delivery { to: Handle(to.add(start)), from: Handle(pinned), len };
                self.slots[self.current].deliveries.push(delivery);
            }
        }
        Ok(())
    }

    /// Forgets the downloads that have not been completed, whose targets may have gone.
    pub fn abandon(&mut self) {
        self.slots.iter_mut().for_each(|slot| slot.deliveries.clear());
    }

    fn reserve(&mut self, len: usize) -> Result<*mut u8> {
        if self.slots[self.current].used + len > SLOT_BYTES {
            self.stream.make_current()?;
            let next = (self.current + 1) % SLOTS;
            // SAFETY: the stream is live, and a download's caller keeps its target until `synchronize`.
            unsafe {
                call!(cuEventRecord(self.slots[self.current].event.0, self.stream.raw().cast()))?;
                if self.slots[next].used > 0 {
                    self.slots[next].wait_and_empty()?;
                }
            }
            self.current = next;
        }
        let used = &mut self.slots[self.current].used;
        let start = std::mem::replace(used, (*used + len).next_multiple_of(ALIGNMENT));
        Ok(self.pinned.0.wrapping_add(self.current * SLOT_BYTES + start))
    }

    /// As [`Stream::synchronize`]. Whatever the outcome, no download's target is touched afterwards.
    pub fn synchronize(&mut self) -> Result<()> {
        let (newer, older) = self.slots.split_at_mut(self.current + 1);
        let earlier = older.iter_mut().chain(&mut newer[..self.current]);
        // SAFETY: a download's caller keeps its target until now.
        let delivered = self.stream.make_current().and_then(|()| unsafe {
            earlier.filter(|slot| !slot.deliveries.is_empty()).try_for_each(|slot| slot.wait_and_empty())
        });
        let result = delivered.and(self.stream.synchronize());
        for slot in &mut self.slots {
            slot.deliveries.retain(|_| result.is_ok());
            // SAFETY: as above, and the stream is idle.
            unsafe { slot.empty() };
        }
        self.current = 0;
        result
    }
}

impl Drop for Relay {
    fn drop(&mut self) {
        let _ = self.stream.synchronize();
        // SAFETY: these are ours, and the stream is done with them.
        unsafe {
            self.slots.iter().for_each(|slot| _ = call!(cuEventDestroy_v2(slot.event.0)));
            let _ = call!(cuMemFreeHost(self.pinned.0.cast()));
        }
    }
}

/// The start and the length of each.
fn chunks(bytes: usize) -> impl Iterator<Item = (usize, usize)> {
    (0..bytes).step_by(SLOT_BYTES).map(move |start| (start, SLOT_BYTES.min(bytes - start)))
}
