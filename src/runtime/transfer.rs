//! Moving bytes between a caller's buffers and the session's, wherever either lies.

use std::mem::MaybeUninit;
use std::sync::Arc;

use tracing::warn;

use super::parallel;
use crate::Result;
use crate::cuda::{Buffer, Relay, Stream};
use crate::memory::{Place, Region, host};

/// ORT's CUDA kernels expect the alignment of its own allocations.
const GPU_ALIGNMENT: usize = 256;

/// Threads share a copy of several of these, most of whose time goes to faulting in the target's pages.
const HOST_PIECE: usize = 4 << 20;

/// Whether a session on `place` can use the region as it is, for elements of `size` bytes.
pub fn is_usable(region: Region, place: Place, size: usize) -> bool {
    let alignment = if place == Place::Host { size } else { GPU_ALIGNMENT };
    region.place == place && region.address.addr().is_multiple_of(alignment)
}

/// Which copies of pageable memory go by way of pinned memory.
#[derive(Clone, Copy, Default)]
pub struct Pinning {
    pub inputs: bool,
    pub outputs: bool,
}

/// A stream that copies are queued on.
struct CopyStream {
    stream: Arc<Stream>,
    pinning: Pinning,
    /// Made for the first copy that needs it.
    relay: Option<Relay>,
}

impl CopyStream {
    /// # Safety
    /// As for [`Copier::copy`].
    unsafe fn copy(&mut self, to: Region, from: Region) -> Result<()> {
        // SAFETY: as the caller promises.
        unsafe {
            if self.upload(to, [from].into_iter())? {
                return Ok(());
            }
            if self.pinning.outputs
                && let Some(relay) = self.relay_for([to].into_iter())?
            {
                return relay.download(to.address, from.address, to.len);
            }
            self.stream.copy(to.address, from.address, to.len)
        }
    }

    /// Copies the pieces end to end by way of the relay, or returns `false` if they have no use for it.
    ///
    /// # Safety
    /// As for [`Copier::copy`].
    unsafe fn upload(&mut self, to: Region, pieces: impl Iterator<Item = Region> + Clone) -> Result<bool> {
        let pieces = pieces.filter(|piece| piece.len > 0);
        if !self.pinning.inputs || to.len == 0 {
            return Ok(false);
        }
        let Some(relay) = self.relay_for(pieces.clone())? else { return Ok(false) };
        // SAFETY: as the caller promises, and the pieces are on the host.
        unsafe {
            let bytes = |piece: Region| std::slice::from_raw_parts(piece.address.cast_const(), piece.len);
            relay.upload(to.address, &pieces.map(bytes).collect::<Vec<_>>()).map(|()| true)
        }
    }

    /// The relay, if all the regions are pageable.
    fn relay_for(&mut self, regions: impl Iterator<Item = Region>) -> Result<Option<&mut Relay>> {
        for region in regions {
            if region.place != Place::Host || !Relay::is_pageable(&self.stream, region.address)? {
                return Ok(None);
            }
        }
        if self.relay.is_none() {
            match Relay::new(self.stream.clone()) {
                Ok(relay) => self.relay = Some(relay),
                Err(error) => {
                    warn!("copies to and from GPU {} use no pinned memory: {error}", self.stream.device());
                    self.pinning = Pinning::default();
                }
            }
        }
        Ok(self.relay.as_mut())
    }

    fn wait(&mut self) -> Result<()> {
        self.relay.as_mut().map_or_else(|| self.stream.synchronize(), Relay::synchronize)
    }
}

/// Copies that involve a GPU are queued, and are complete only after [`wait`](Self::wait).
pub struct Copier {
    /// A GPU instance has its own, which orders all its copies with its kernels. A CPU instance has one for
    /// each device that requests have used.
    streams: Vec<CopyStream>,
    is_on_gpu: bool,
    pinning: Pinning,
    is_pending: bool,
}

impl Copier {
    pub fn new(own: Option<Arc<Stream>>, pinning: Pinning) -> Self {
        let streams: Vec<_> =
            own.into_iter().map(|stream| CopyStream { stream, pinning, relay: None }).collect();
        Self { is_on_gpu: !streams.is_empty(), streams, pinning, is_pending: false }
    }

    /// Readies the session's GPU for a run that [`wait`](Self::wait) must then see out. A run on the CPU has
    /// no order with copies from a GPU, so they are waited for.
    pub fn begin_run(&mut self) -> Result<()> {
        if !self.is_on_gpu {
            return self.wait();
        }
        self.is_pending = true;
        self.streams[0].stream.make_current()
    }

    fn stream_for(&mut self, device: usize) -> Result<&mut CopyStream> {
        if let Some(index) =
            self.streams.iter().position(|own| self.is_on_gpu || own.stream.device() == device)
        {
            return Ok(&mut self.streams[index]);
        }
        let stream = Stream::new(device)?.into();
        Ok(self.streams.push_mut(CopyStream { stream, pinning: self.pinning, relay: None }))
    }

    /// # Safety
    /// Both regions stay valid until the next `wait`. A pageable source is done with when this returns.
    pub unsafe fn copy(&mut self, to: Region, from: Region) -> Result<()> {
        assert_eq!(to.len, from.len);
        match (to.place, from.place) {
            _ if to.len == 0 || to.address == from.address => {}
            (Place::Host, Place::Host) if to.len >= 4 * HOST_PIECE && !to.overlaps(from) => {
                // SAFETY: as the caller promises.
                let (to, from) = unsafe {
                    (
                        std::slice::from_raw_parts_mut(to.address.cast::<MaybeUninit<u8>>(), to.len),
                        std::slice::from_raw_parts(from.address.cast(), to.len),
                    )
                };
                let copy = |(to, from): (&mut [_], &[_])| {
                    to.copy_from_slice(from);
                    Ok(())
                };
                return parallel::map(to.chunks_mut(HOST_PIECE).zip(from.chunks(HOST_PIECE)), copy)
                    .into_iter()
                    .collect();
            }
            // SAFETY: as the caller promises. A client may put both in one shared memory region.
            (Place::Host, Place::Host) => unsafe { std::ptr::copy(from.address, to.address, to.len) },
            (Place::Gpu(device), _) | (_, Place::Gpu(device)) => {
                self.is_pending = true;
                // SAFETY: as the caller promises.
                unsafe { self.stream_for(device)?.copy(to, from)? };
            }
        }
        Ok(())
    }

    /// The pieces as one region on `place`: the only piece itself if it can be used there, or else a copy.
    ///
    /// # Safety
    /// As for [`stage`](Self::stage).
    pub unsafe fn gather(
        &mut self,
        pieces: impl Iterator<Item = Region> + Clone,
        place: Place,
        element_size: usize,
        staging: &mut Staging,
    ) -> Result<Region> {
        let len: usize = pieces.clone().map(|piece| piece.len).sum();
        let whole = pieces.clone().find(|&piece| piece.len == len && is_usable(piece, place, element_size));
        // SAFETY: as the caller promises.
        whole.map_or_else(|| unsafe { self.stage(pieces, place, staging) }, Ok)
    }

    /// The pieces, end to end, once they have arrived on the host.
    ///
    /// # Safety
    /// As for [`stage`](Self::stage), and neither the pieces nor `staging` change for `'a`.
    pub unsafe fn read<'a>(
        &mut self,
        pieces: impl Iterator<Item = Region> + Clone,
        staging: &mut Staging,
    ) -> Result<&'a [u8]> {
        let is_on_host = pieces.clone().all(|piece| piece.place == Place::Host);
        // SAFETY: as the caller promises, and every byte has been written before the slice is made.
        unsafe {
            let region = self.gather(pieces, Place::Host, 1, staging);
            let region = if is_on_host { region } else { self.wait().and(region) }?;
            Ok(if region.len == 0 { &[] } else { std::slice::from_raw_parts(region.address, region.len) })
        }
    }

    /// Space for `len` bytes in `staging` on `place`. What lay there may be freed.
    pub(super) fn reserve(&mut self, len: usize, place: Place, staging: &mut Staging) -> Result<Region> {
        match place {
            Place::Host => staging.on_host(len),
            Place::Gpu(device) => staging.on_gpu(&self.stream_for(device)?.stream, len),
        }
    }

    /// Copies the pieces, end to end, into `staging` on `place`.
    ///
    /// # Safety
    /// The pieces are as [`copy`](Self::copy) needs them, and nothing queued still uses `staging`.
    pub unsafe fn stage(
        &mut self,
        pieces: impl Iterator<Item = Region> + Clone,
        place: Place,
        staging: &mut Staging,
    ) -> Result<Region> {
        let len = pieces.clone().map(|piece| piece.len).sum();
        let staged = self.reserve(len, place, staging)?;
        if let Place::Gpu(device) = place {
            self.is_pending = true;
            // An HTTP body comes in many small pieces, and a call for each would take longer than its copy.
            // SAFETY: as the caller promises.
            if unsafe { self.stream_for(device)?.upload(staged, pieces.clone())? } {
                return Ok(staged);
            }
        }
        let mut start = 0;
        for piece in pieces {
            // SAFETY: as the caller promises.
            unsafe { self.copy(staged.part(start, piece.len), piece)? };
            start += piece.len;
        }
        Ok(staged)
    }

    /// Ends a batch that a panic has cut short, if there is one. Its responses have gone, so they get no more
    /// bytes.
    pub fn recover(&mut self) {
        self.streams.iter_mut().filter_map(|own| own.relay.as_mut()).for_each(Relay::abandon);
        let _ = self.wait();
    }

    /// Waits for our streams, never for a device. Also returns what their kernels found wrong.
    pub fn wait(&mut self) -> Result<()> {
        if !std::mem::take(&mut self.is_pending) {
            return Ok(());
        }
        // Every stream is waited for, even after one has failed.
        self.streams.iter_mut().map(CopyStream::wait).reduce(Result::and).unwrap_or(Ok(()))
    }
}

/// A buffer that is reused from batch to batch.
#[derive(Default)]
pub struct Staging {
    /// Words, so that every element type is aligned.
    host: Vec<u64>,
    gpu: Option<Buffer>,
}

impl Staging {
    /// One outsize batch must not hold its memory for good.
    fn suits(capacity: usize, len: usize) -> bool {
        const ALWAYS_KEPT: usize = 256 << 20;
        len <= capacity && capacity <= ALWAYS_KEPT.max(4 * len)
    }

    /// For the end of a batch, when nothing uses the buffer.
    pub fn trim(&mut self) {
        if !host::may_keep(self.host.capacity() * 8) {
            self.host = Vec::new();
        }
    }

    fn on_host(&mut self, len: usize) -> Result<Region> {
        if !Self::suits(self.host.capacity() * 8, len) {
            self.host = Vec::new();
            self.host = host::with_capacity(len.div_ceil(8))?;
        }
        Ok(Region { address: self.host.as_mut_ptr().cast(), len, place: Place::Host })
    }

    fn on_gpu(&mut self, stream: &Stream, len: usize) -> Result<Region> {
        // The old buffer goes before its successor comes.
        let buffer = match self.gpu.take().filter(|buffer| Self::suits(buffer.len(), len)) {
            Some(buffer) => buffer,
            None => Buffer::new(stream, len.max(1))?,
        };
        Ok(Region { address: self.gpu.insert(buffer).address(), len, place: Place::Gpu(stream.device()) })
    }
}
