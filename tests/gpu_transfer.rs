//! The backend's gather and scatter, on simulated GPUs, for every pairing of memory types.

mod common;

use std::sync::Arc;

use common::simulator::simulator;
use rustops::backend::transfer::{Mover, Staging};
use rustops::cuda::{Buffer, Stream};
use rustops::memory::{Place, Region};

#[derive(Clone, Copy, Debug, PartialEq)]
enum Memory {
    Pageable,
    Pinned,
    Gpu(usize),
}

const MEMORIES: [Memory; 4] = [Memory::Pageable, Memory::Pinned, Memory::Gpu(0), Memory::Gpu(1)];
const INSTANCES: [Place; 3] = [Place::Host, Place::Gpu(0), Place::Gpu(1)];

/// Memory that holds `bytes` for good, `skew` bytes past an aligned address.
fn region(memory: Memory, bytes: &[u8], skew: usize) -> Region {
    let len = bytes.len();
    let stream = Stream::new(if let Memory::Gpu(device) = memory { device } else { 0 }).unwrap();
    let (start, place) = match memory {
        Memory::Pageable => (vec![0u64; len + skew].leak().as_mut_ptr().cast(), Place::Host),
        Memory::Pinned => (simulator().pinned(&stream, len + skew).as_mut_ptr(), Place::Host),
        Memory::Gpu(device) => {
            (Box::leak(Box::new(Buffer::new(&stream, len + skew).unwrap())).address(), Place::Gpu(device))
        }
    };
    let region = Region { address: start.wrapping_add(skew), len, place };
    // SAFETY: both hold `len` bytes.
    unsafe { stream.copy(region.address, bytes.as_ptr(), len).unwrap() };
    stream.synchronize().unwrap();
    region
}

/// Reads on a stream of its own, so that it sees nothing that the mover has only queued.
fn contents(region: Region) -> Vec<u8> {
    let (stream, mut bytes) = (Stream::new(0).unwrap(), vec![0; region.len]);
    // SAFETY: both hold `len` bytes.
    unsafe { stream.copy(bytes.as_mut_ptr(), region.address, region.len).unwrap() };
    stream.synchronize().unwrap();
    bytes
}

fn mover(instance: Place) -> Mover {
    simulator();
    Mover::new(if let Place::Gpu(device) = instance {
        Some(Arc::new(Stream::new(device).unwrap()))
    } else {
        None
    })
}

#[test]
fn a_batch_goes_in_and_out_with_each_byte_copied_once() {
    let data: Vec<u8> = (0..200).collect();
    for (instance, source, target) in INSTANCES.into_iter().flat_map(|instance| {
        MEMORIES.into_iter().flat_map(move |source| MEMORIES.map(|target| (instance, source, target)))
    }) {
        let label = format!("{source:?} through {instance:?} to {target:?}");
        let (mut mover, mut staging) = (mover(instance), Staging::default());
        // The pieces split an element, and lie at odd addresses.
        let pieces = [0..7, 7..7, 7..200].map(|range| region(source, &data[range], 1));
        let responses = [120, 80].map(|len| region(target, &vec![0; len], 3));
        simulator().take_activity();

        // SAFETY: every region lives for good.
        unsafe {
            let batch = mover.gather(pieces.into_iter(), instance, 4, &mut staging).unwrap();
            assert_eq!(batch.place, instance, "{label}");
            if instance == Place::Host {
                mover.wait().unwrap();
            }
            mover.begin_run().unwrap();
            mover.copy(responses[0], batch.part(0, 120)).unwrap();
            mover.copy(responses[1], batch.part(120, 80)).unwrap();
        }
        mover.wait().unwrap();

        let activity = simulator().take_activity();
        let uses_gpu = |memory| instance != Place::Host || matches!(memory, Memory::Gpu(_));
        let legs = usize::from(uses_gpu(source)) + usize::from(uses_gpu(target));
        assert_eq!((activity.copied_bytes, activity.device_waits), (200 * legs, 0), "{label}");
        if instance != Place::Host {
            assert_eq!(activity.stream_waits, 1, "{label}");
        }
        assert_eq!(responses.map(contents).concat(), data, "{label}");
    }
}

#[test]
fn one_batch_may_mix_every_kind_of_memory() {
    for instance in INSTANCES {
        let (mut mover, mut staging) = (mover(instance), Staging::default());
        let pieces = [0, 1, 2, 3].map(|index| region(MEMORIES[index], &[index as u8; 2], 0));
        // SAFETY: every region lives for good.
        let batch = unsafe { mover.gather(pieces.into_iter(), instance, 1, &mut staging).unwrap() };
        mover.wait().unwrap();
        assert_eq!(contents(batch), [0, 0, 1, 1, 2, 2, 3, 3], "{instance:?}");
    }
}

#[test]
fn a_lone_piece_is_used_where_it_lies_only_if_aligned_and_on_the_device() {
    for (instance, memory) in
        INSTANCES.into_iter().flat_map(|instance| MEMORIES.map(|memory| (instance, memory)))
    {
        for skew in [0, 2] {
            let (mut mover, mut staging) = (mover(instance), Staging::default());
            let piece = region(memory, &[5; 16], skew);
            // SAFETY: the region lives for good.
            let batch = unsafe { mover.gather([piece].into_iter(), instance, 4, &mut staging).unwrap() };
            mover.wait().unwrap();
            assert_eq!(
                batch.address == piece.address,
                skew == 0 && piece.place == instance,
                "{memory:?} for {instance:?}"
            );
            assert_eq!(contents(batch), [5; 16]);
        }
    }
}

#[test]
fn staging_only_grows() {
    let (mut mover, mut staging) = (mover(Place::Gpu(0)), Staging::default());
    let pieces = [100, 40, 100, 300, 0].map(|len| region(Memory::Pinned, &vec![1; len], 0));
    let allocations = pieces.map(|piece| {
        simulator().take_activity();
        // SAFETY: the region lives for good, and the last copy has been waited for.
        unsafe { mover.gather([piece].into_iter(), Place::Gpu(0), 1, &mut staging).unwrap() };
        mover.wait().unwrap();
        simulator().take_activity().allocations
    });
    assert_eq!(allocations, [1, 0, 0, 1, 0]);
}
