//! The simulator refuses what a GPU would, and shows what a GPU might hide.

use std::os::unix::process::ExitStatusExt;

use rustops::Result;
use rustops::cuda::{Buffer, Gemm, Grid, Matrix, Pointer, Stream};

use crate::common::{rerun, simulator};
use crate::probes::{assert_fails, gpu, stream_on};

#[repr(C)]
struct Probe {
    values: Pointer<f32>,
    index: i32,
}

const ONE_THREAD: Grid = Grid { blocks: 1, threads: 1 };
const TWO_WARPS: Grid = Grid { blocks: 1, threads: 64 };

fn launch(stream: &Stream, kernel: &'static str, grid: Grid, values: *const u8, index: i32) -> Result<()> {
    // SAFETY: the simulator stops a kernel before it strays.
    unsafe { gpu(stream).launch(kernel, grid, &Probe { values: Pointer::new(values), index }) }?;
    stream.synchronize()
}

/// Runs a probe on the values 0 to 63, and returns what it made of them.
fn probe(kernel: &'static str, grid: Grid, index: i32) -> Result<Vec<f32>> {
    let stream = stream_on(0);
    let mut values: Vec<f32> = (0..64u8).map(f32::from).collect();
    let buffer = Buffer::new(&stream, size_of_val(&values[..]))?;
    // SAFETY: the sizes match, and the values are not used until the wait.
    unsafe {
        stream.copy(buffer.address(), values.as_ptr().cast(), buffer.len())?;
        launch(&stream, kernel, grid, buffer.address(), index)?;
        stream.copy(values.as_mut_ptr().cast(), buffer.address(), buffer.len())?;
    }
    stream.synchronize().map(|()| values)
}

#[test]
fn accesses_outside_an_allocation_are_refused() {
    assert_eq!(probe("transpose_probe_read", ONE_THREAD, 63).unwrap()[0], 63.0);
    assert_fails(
        probe("transpose_probe_read", ONE_THREAD, 64),
        "a read of 4 bytes is out of bounds, at byte 256",
    );
    assert_fails(probe("transpose_probe_write", ONE_THREAD, -1), "a write of 4 bytes is out of bounds");
    assert_fails(probe("transpose_probe_shared", ONE_THREAD, 4), "an array index is out of bounds");
}

#[test]
fn a_misaligned_wide_load_is_refused() {
    assert_eq!(probe("transpose_probe_wide", ONE_THREAD, 4).unwrap()[0], 7.0);
    assert_fails(probe("transpose_probe_wide", ONE_THREAD, 2), "misaligned");
}

#[test]
fn an_overflowing_index_is_refused() {
    assert_fails(probe("transpose_probe_overflow", ONE_THREAD, 1 << 16), "overflows");
}

#[test]
fn a_kernel_reaches_only_its_own_device_and_pinned_memory() {
    let (stream, other) = (stream_on(0), stream_on(1));
    let write = |address| launch(&stream, "transpose_probe_write", ONE_THREAD, address, 0);
    write(simulator().pinned(&stream, 4).as_ptr()).unwrap();
    let (pageable, remote) = (Box::new(0f32), Buffer::new(&other, 4).unwrap());
    for address in [(&raw const *pageable).cast(), remote.address().cast_const()] {
        assert_fails(write(address), "out of bounds");
    }
}

#[test]
fn impossible_launches_are_refused() {
    for (blocks, threads) in [(1 << 31, 1), (1 << 32, 1), (1, 0), (1, 257)] {
        assert_fails(probe("transpose_probe_read", Grid { blocks, threads }, 0), "empty or oversized");
    }
    assert_fails(probe("transpose_probe_raise", ONE_THREAD, 0), "16 bytes in Rust and 24 in C++");
    assert_fails(probe("transpose_probe_absent", ONE_THREAD, 0), "not found");
    assert_fails(probe("transpose_probe_deadlock", TWO_WARPS, 0), "never comes");
}

#[test]
fn a_missing_barrier_shows() {
    let reversed: Vec<f32> = (0..64u8).rev().map(f32::from).collect();
    assert_eq!(probe("transpose_probe_reverse", TWO_WARPS, 1).unwrap(), reversed);
    assert!(probe("transpose_probe_reverse", TWO_WARPS, 0).unwrap()[0].is_nan());
}

#[test]
fn collectives_follow_cuda() {
    let expected: [fn(u16) -> u16; 6] = [
        |_| 63 * 64 / 2,
        |thread| thread | 31,
        |thread| if thread % 32 < 2 { thread } else { thread - 2 },
        |thread| if thread % 8 >= 6 { thread } else { thread + 2 },
        |thread| if thread < 32 { 32 } else { 8 },
        |_| 40,
    ];
    for (index, expected) in (0..).zip(expected) {
        let expected: Vec<f32> = (0..64).map(expected).map(f32::from).collect();
        assert_eq!(
            probe("transpose_probe_collective", TWO_WARPS, index).unwrap(),
            expected,
            "result {index}"
        );
    }
}

#[test]
fn new_memory_is_poisoned_and_a_copy_ends_only_at_a_wait() {
    let stream = stream_on(0);
    let (buffer, host) = (Buffer::new(&stream, 4).unwrap(), std::cell::Cell::new(0f32));
    // SAFETY: the sizes match. Looking early is sound on the simulator, which has no other thread.
    unsafe { stream.copy(host.as_ptr().cast(), buffer.address(), 4) }.unwrap();
    assert_eq!(host.get(), 0.0);
    stream.synchronize().unwrap();
    assert!(host.get().is_nan());
}

#[test]
fn copies_fills_and_products_are_bounded() {
    let stream = stream_on(0);
    let gpu = gpu(&stream);
    let [short, long] = [3, 4].map(|count| gpu.workspace::<f32>(&[count]).unwrap());
    let [left, right, product] = [long, long, short].map(|values| Matrix::new(values.into(), 2, 0));
    let gemm = Gemm { batch: 1, rows: 2, columns: 2, depth: 2, scale: 1.0, left, right, product };
    // SAFETY: the simulator refuses each of these.
    unsafe {
        assert_fails(gpu.copy(short, long, 4).and(stream.synchronize()), "a copy is out of bounds");
        assert_fails(gpu.fill(short, 4, 0).and(stream.synchronize()), "a fill is out of bounds");
        assert_fails(gpu.gemm(&gemm).and(stream.synchronize()), "a cuBLAS matrix is out of bounds");
        assert_fails(gpu.gemm(&Gemm { depth: 3, ..gemm }), "INVALID_VALUE");
    }
}

#[test]
fn the_host_cannot_touch_device_memory() {
    let Some(mut child) = rerun("the_host_cannot_touch_device_memory") else {
        let buffer = Buffer::new(&stream_on(0), 4).unwrap();
        // SAFETY: none is needed, since this process is meant to die here, and to leave no core file.
        unsafe {
            libc::prctl(libc::PR_SET_DUMPABLE, 0);
            buffer.address().read_volatile();
        }
        return;
    };
    assert_eq!(child.output().unwrap().status.signal(), Some(libc::SIGSEGV));
}
