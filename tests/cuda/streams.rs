//! Streams, workspace and faults, on the simulator.

use cudarc::driver::sys;
use rustops::cuda::{Buffer, Fault, Gpu, Grid, Stream, View, device_info, has_kernels};
use rustops::error::Kind;

use crate::common::{rerun, simulator};
use crate::probes::{assert_fails, gpu, stream_on};

#[repr(C)]
struct Raise {
    fault: Fault,
    value: i32,
}

/// Queues a kernel that fails unless `value` is 0.
fn raise(gpu: &Gpu, name: &'static str, value: i32) {
    let fault = gpu.fault(move |value| format!("{name} met {value}")).unwrap();
    // SAFETY: the kernel touches only the fault.
    unsafe { gpu.launch("transpose_probe_raise", Grid::over(1), &Raise { fault, value }) }.unwrap();
}

#[test]
fn our_stream_reports_the_first_fault_at_its_one_wait() {
    let stream = stream_on(1);
    simulator().take_activity();
    for (name, value) in [("first", 0), ("second", -7), ("third", 9)] {
        let gpu = gpu(&stream);
        raise(&gpu, name, value);
        gpu.finish().unwrap();
    }
    let activity = simulator().take_activity();
    assert_eq!((activity.launches, activity.stream_waits, activity.copies), (3, 0, 0));
    let error = stream.synchronize().unwrap_err();
    assert_eq!((error.kind, &*error.message), (Kind::Invalid, "node 'probe': second met -7"));

    raise(&gpu(&stream), "next batch", 0);
    stream.synchronize().unwrap();
}

#[test]
fn on_a_foreign_stream_the_op_itself_reports() {
    stream_on(1).make_current().unwrap();
    let mut foreign = std::ptr::null_mut();
    // SAFETY: a context is current, and the stream is never destroyed.
    let new_gpu = unsafe {
        sys::cuStreamCreate(&mut foreign, 0).result().unwrap();
        || Gpu::new(foreign.cast(), "unused").unwrap()
    };
    stream_on(0).make_current().unwrap();
    simulator().take_activity();
    new_gpu().finish().unwrap();
    assert_eq!(simulator().take_activity().stream_waits, 0);

    for (value, expected) in [(5, Some("kernel met 5")), (0, None)] {
        let gpu = new_gpu();
        raise(&gpu, "kernel", value);
        assert_eq!(gpu.finish().err().map(|error| error.message).as_deref(), expected);
    }
}

#[test]
fn workspace_outlasts_the_queued_work_and_no_more() {
    let stream = stream_on(0);
    let mut host = [0i32; 3];
    let table = {
        let gpu = gpu(&stream);
        let table = gpu.upload(&[1, 2, 3]).unwrap();
        // SAFETY: all three stay inside the table, and `host` is not used until the wait.
        unsafe {
            assert_eq!(gpu.read(table.skip(2)).unwrap(), 3);
            gpu.fill(table.skip(1), 1, 0xff).unwrap();
            stream.copy(host.as_mut_ptr().cast(), table.address(), size_of_val(&host)).unwrap();
        }
        table
    };
    // SAFETY: the simulator refuses this, since the run has ended.
    unsafe { gpu(&stream).fill(table, 1, 0) }.unwrap();
    assert_fails(stream.synchronize(), "a fill is out of bounds");
    assert_eq!(host, [1, -1, 3]);
}

/// One node, which works in tables of these lengths. Each must keep its values while the others are written.
fn use_workspace(stream: &Stream, lengths: &[usize]) {
    let mut copies: Vec<_> = lengths.iter().map(|&len| vec![0u8; len]).collect();
    {
        let gpu = gpu(stream);
        let tables: Vec<_> = lengths.iter().map(|&len| gpu.workspace::<u8>(&[len]).unwrap()).collect();
        // SAFETY: each table is as long as its copy, which is not used until the wait.
        unsafe {
            for (index, (table, &len)) in tables.iter().zip(lengths).enumerate() {
                assert_eq!(table.address().addr() % 256, 0);
                gpu.fill(*table, len, 1 + index as u8).unwrap();
            }
            for (table, copy) in tables.iter().zip(&mut copies) {
                stream.copy(copy.as_mut_ptr(), table.address(), copy.len()).unwrap();
            }
        }
    }
    stream.synchronize().unwrap();
    for (index, copy) in copies.iter().enumerate() {
        assert!(*copy == vec![1 + index as u8; copy.len()], "table {index} of {lengths:?}");
    }
}

#[test]
fn a_lasting_stream_allocates_workspace_only_as_it_grows() {
    simulator();
    let stream = Stream::lasting(0).unwrap();
    let nodes: [&[usize]; 6] = [&[1000, 3], &[1000, 3], &[5], &[1100], &[700, 9000, 1], &[700, 9000, 1]];
    let is_quiet = nodes.map(|lengths| {
        simulator().take_activity();
        use_workspace(&stream, lengths);
        let activity = simulator().take_activity();
        activity.allocations + activity.device_waits == 0
    });
    assert_eq!(is_quiet, [false, true, true, true, false, true]);
}

#[test]
fn a_gpu_with_no_memory_pools_has_workspace() {
    let Some(mut child) = rerun("a_gpu_with_no_memory_pools_has_workspace") else {
        let stream = stream_on(0);
        simulator().take_activity();
        use_workspace(&stream, &[1000, 3]);
        return assert_eq!(simulator().take_activity().allocations, 2);
    };
    let run = child.env("SIMULATOR_NO_POOLS", "1").output().unwrap();
    assert!(String::from_utf8_lossy(&run.stdout).contains("1 passed"), "{run:?}");
}

#[test]
fn an_empty_grid_is_not_launched() {
    let stream = stream_on(0);
    // SAFETY: no thread runs.
    unsafe { gpu(&stream).launch("transpose_probe_raise", Grid::over(0), &()) }.unwrap();
    assert_eq!(simulator().take_activity().launches, 0);
}

#[test]
fn a_lack_of_memory_or_of_a_device_is_named() {
    let stream = stream_on(0);
    let error = Buffer::new(&stream, 1 << 40).err().unwrap();
    assert_eq!(error.kind, Kind::Unavailable);
    assert_fails::<()>(Err(error), "1099511627776 bytes on GPU 0");
    assert_fails(gpu(&stream).workspace::<f32>(&[1 << 20, 1 << 20]), "workspace of shape [1048576, 1048576]");
    assert_fails(Stream::new(2), "there is no GPU 2: the CUDA driver sees 2");
}

#[test]
fn a_device_describes_itself() {
    simulator();
    let info = device_info(1).unwrap();
    assert_eq!((&*info.name, info.capability), ("Simulator", (8, 0)));
    assert!(info.free_memory > 0);
}

#[test]
fn a_host_with_no_gpu_gets_an_error() {
    let name = "a_host_with_no_gpu_gets_an_error";
    let Some(mut child) = rerun(name) else {
        let error = Stream::new(0).err().unwrap();
        assert_eq!(error.kind, Kind::Unavailable);
        let cause = if has_kernels() { "CUDA driver" } else { "no CUDA kernels (built without nvcc)" };
        return assert_fails::<()>(Err(error), cause);
    };
    let run = child.env("CUDA_VISIBLE_DEVICES", "").output().unwrap();
    assert!(String::from_utf8_lossy(&run.stdout).contains("1 passed"), "{run:?}");
}
