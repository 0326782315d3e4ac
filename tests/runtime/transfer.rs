//! The backend's gather and scatter, on simulated GPUs, for every pairing of memory types.

use std::sync::Arc;

use rustops::cuda::{Buffer, Stream};
use rustops::memory::{Place, Region};
use rustops::runtime::{Copier, Pinning, Staging};

use crate::common::simulator::simulator;

#[derive(Clone, Copy, Debug, PartialEq)]
enum Memory {
    Pageable,
    Pinned,
    Gpu(usize),
}

const MEMORIES: [Memory; 4] = [Memory::Pageable, Memory::Pinned, Memory::Gpu(0), Memory::Gpu(1)];
const INSTANCES: [Place; 3] = [Place::Host, Place::Gpu(0), Place::Gpu(1)];
/// The pinned ring's slot, and all of it.
const SLOT: usize = 2 << 20;
const RING: usize = 8 * SLOT;

/// Memory that holds `bytes` for good, `skew` bytes past an aligned address.
fn region(memory: Memory, bytes: &[u8], skew: usize) -> Region {
    let len = bytes.len();
    let stream = Stream::new(if let Memory::Gpu(device) = memory { device } else { 0 }).unwrap();
    let (start, place) = match memory {
        Memory::Pageable => (vec![0u64; (len + skew).div_ceil(8)].leak().as_mut_ptr().cast(), Place::Host),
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

/// Reads on a stream of its own, so that it sees nothing that the copier has only queued.
fn contents(region: Region) -> Vec<u8> {
    let (stream, mut bytes) = (Stream::new(0).unwrap(), vec![0; region.len]);
    // SAFETY: both hold `len` bytes.
    unsafe { stream.copy(bytes.as_mut_ptr(), region.address, region.len).unwrap() };
    stream.synchronize().unwrap();
    bytes
}

fn copier(instance: Place) -> Copier {
    copier_with(instance, Pinning { inputs: true, outputs: true })
}

fn copier_with(instance: Place, pinning: Pinning) -> Copier {
    simulator();
    let stream = if let Place::Gpu(device) = instance { Some(Stream::new(device).unwrap()) } else { None };
    Copier::new(stream.map(Arc::new), pinning)
}

#[test]
fn a_batch_goes_in_and_out_with_each_byte_copied_once() {
    let data: Vec<u8> = (0..200).collect();
    for (instance, source, target) in INSTANCES.into_iter().flat_map(|instance| {
        MEMORIES.into_iter().flat_map(move |source| MEMORIES.map(|target| (instance, source, target)))
    }) {
        let label = format!("{source:?} through {instance:?} to {target:?}");
        let (mut copier, mut staging) = (copier(instance), Staging::default());
        // The pieces split an element, and lie at odd addresses.
        let pieces = [0..7, 7..7, 7..200].map(|range| region(source, &data[range], 1));
        let responses = [120, 80].map(|len| region(target, &vec![0; len], 3));
        simulator().take_activity();

        // SAFETY: every region lives for good.
        unsafe {
            let batch = copier.gather(pieces.into_iter(), instance, 4, &mut staging).unwrap();
            assert_eq!(batch.place, instance, "{label}");
            if instance == Place::Host {
                copier.wait().unwrap();
            }
            copier.begin_run().unwrap();
            copier.copy(responses[0], batch.part(0, 120)).unwrap();
            copier.copy(responses[1], batch.part(120, 80)).unwrap();
        }
        copier.wait().unwrap();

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
        let (mut copier, mut staging) = (copier(instance), Staging::default());
        let pieces = [0, 1, 2, 3].map(|index| region(MEMORIES[index], &[index as u8; 2], 0));
        // SAFETY: every region lives for good.
        let batch = unsafe { copier.gather(pieces.into_iter(), instance, 1, &mut staging).unwrap() };
        copier.wait().unwrap();
        assert_eq!(contents(batch), [0, 0, 1, 1, 2, 2, 3, 3], "{instance:?}");
    }
}

#[test]
fn a_lone_piece_is_used_where_it_lies_only_if_aligned_and_on_the_device() {
    for (instance, memory) in
        INSTANCES.into_iter().flat_map(|instance| MEMORIES.map(|memory| (instance, memory)))
    {
        for skew in [0, 2] {
            let (mut copier, mut staging) = (copier(instance), Staging::default());
            let piece = region(memory, &[5; 16], skew);
            // SAFETY: the region lives for good.
            let batch = unsafe { copier.gather([piece].into_iter(), instance, 4, &mut staging).unwrap() };
            copier.wait().unwrap();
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
    let (mut copier, mut staging) = (copier(Place::Gpu(0)), Staging::default());
    let pieces = [100, 40, 100, 300, 0].map(|len| region(Memory::Pinned, &vec![1; len], 0));
    let allocations = pieces.map(|piece| {
        simulator().take_activity();
        // SAFETY: the region lives for good, and the last copy has been waited for.
        unsafe { copier.gather([piece].into_iter(), Place::Gpu(0), 1, &mut staging).unwrap() };
        copier.wait().unwrap();
        simulator().take_activity().allocations
    });
    assert_eq!(allocations, [1, 0, 0, 1, 0]);
}

/// No two slots' worth of it are alike.
fn pattern(len: usize) -> Vec<u8> {
    let mut bytes = (0..65521u32).map(|at| (at ^ at >> 8) as u8).collect::<Vec<_>>().repeat(len / 65521 + 1);
    bytes.truncate(len);
    bytes
}

fn writable(bytes: &mut [u8]) -> Region {
    Region { address: bytes.as_mut_ptr(), len: bytes.len(), place: Place::Host }
}

/// Sends pageable pieces of these lengths to the GPU, and fetches them in the opposite order.
fn assert_round_trip(copier: &mut Copier, lengths: &[usize]) {
    let (data, mut staging) = (pattern(lengths.iter().sum()), Staging::default());
    let ranges = lengths.iter().scan(0, |end, len| Some((std::mem::replace(end, *end + len), *len)));
    let (mut sent, mut fetched) = (data.clone(), vec![0; data.len()]);
    let (source, target) = (Region::of(&sent), writable(&mut fetched));
    // SAFETY: a pageable source is done with at once, and the rest lives until the wait.
    unsafe {
        let pieces = ranges.clone().map(|(start, len)| source.part(start, len));
        let batch = copier.stage(pieces, Place::Gpu(0), &mut staging).unwrap();
        sent.as_mut_ptr().write_bytes(0, sent.len());
        for (start, len) in ranges.collect::<Vec<_>>().into_iter().rev() {
            copier.copy(target.part(start, len), batch.part(start, len)).unwrap();
        }
    }
    copier.wait().unwrap();
    assert!(fetched == data, "pieces of {lengths:?}");
}

#[test]
fn pageable_tensors_of_any_size_survive_the_pinned_ring() {
    let mut copier = copier(Place::Gpu(0));
    for len in [0, 1, SLOT - 1, SLOT, SLOT + 1, RING - 1, RING, RING + 1, 2 * RING + SLOT / 2 + 3] {
        assert_round_trip(&mut copier, &[len]);
    }
    assert_round_trip(&mut copier, &[SLOT - 1, 0, 2, SLOT - 1, 255, RING, 257, 0]);
    assert_round_trip(&mut copier, &[SLOT / 2 + 1; 20]);
}

#[test]
fn either_direction_can_go_without_pinned_memory() {
    for (inputs, outputs) in [(false, false), (false, true), (true, false)] {
        let mut copier = copier_with(Place::Gpu(0), Pinning { inputs, outputs });
        simulator().take_activity();
        assert_round_trip(&mut copier, &[3 * SLOT]);
        let copies = |is_pinned| if is_pinned { 3 } else { 1 };
        assert_eq!(simulator().take_activity().copies, copies(inputs) + copies(outputs));
    }
}

#[test]
fn many_small_pieces_take_one_copy_for_each_slot() {
    let (mut copier, mut staging, data) = (copier(Place::Gpu(0)), Staging::default(), pattern(SLOT + 5000));
    simulator().take_activity();
    // SAFETY: the pieces are pageable.
    let batch = unsafe { copier.stage(data.chunks(4001).map(Region::of), Place::Gpu(0), &mut staging) };
    copier.wait().unwrap();
    let activity = simulator().take_activity();
    assert_eq!((activity.copies, activity.stream_waits), (2, 1));
    assert!(contents(batch.unwrap()) == data);
}

#[test]
fn the_responses_of_a_batch_that_was_cut_short_are_left_alone() {
    let (mut copier, mut response) = (copier(Place::Gpu(0)), [0; 4]);
    // SAFETY: both outlive the copier's waits.
    unsafe { copier.copy(writable(&mut response), region(Memory::Gpu(0), &[7; 4], 0)).unwrap() };
    copier.recover();
    assert_round_trip(&mut copier, &[100]);
    assert_eq!(response, [0; 4]);
}
