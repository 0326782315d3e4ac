//! What holds for every op, on the cases that the fuzzer starts from.

#[path = "../../tools/fuzz/src/ops/damage.rs"]
mod damage;
#[path = "../../tools/fuzz/src/ops/draw.rs"]
mod draw;
#[path = "../../tools/fuzz/src/ops/rig.rs"]
mod rig;
#[path = "../../tools/fuzz/src/ops/valid.rs"]
mod valid;

use std::alloc::{GlobalAlloc, Layout, System};
use std::backtrace::Backtrace;
use std::cell::Cell;

use draw::Draw;
use rig::Setup;
use rustops::cpu::{Cpu, SerialHost};
use rustops::cuda::has_kernels;
use rustops::error::Kind;
use rustops::ops::standalone::Case;
use rustops::ops::{Attribute, Declaration, Dim, OutputSizes, Shapes, Tensor, private_registry, registry};
use rustops::tensor::DType;
use valid::{Load, valid_case};

use crate::common::{run_everywhere, simulator, stream};
use crate::support::batches::{assert_images_run_alone, entry};

const USUAL: Load = Load { images: 2, items: 40 };

fn noise(seed: u64) -> [u8; 200] {
    let mut bytes = [0; 200];
    fastrand::Rng::with_seed(seed).fill(&mut bytes);
    bytes
}

fn cases(load: Load, count: u64) -> impl Iterator<Item = (&'static Declaration, Case)> {
    let case = move |op: &Declaration, seed| valid_case(op.name, load, &mut Draw::new(&noise(seed)));
    registry().chain(private_registry()).flat_map(move |op| (0..count).map(move |seed| (op, case(op, seed))))
}

#[test]
fn an_op_leaves_sizes_unknown_only_as_it_declares() {
    for (op, case) in cases(USUAL, 4) {
        let dims = |input: &Tensor| input.shape().iter().copied().map(Dim::Fixed).collect();
        let mut inputs = Shapes(case.tensors().iter().map(|input| input.as_ref().map(dims)).collect());
        // An absent last input would pass for one of unknown rank.
        inputs.0.pop_if(|last| last.is_none());
        let outputs = case.build(op).unwrap().output_shapes(&inputs);
        let has_unknown = outputs.iter().any(|dims| dims.as_ref().unwrap().contains(&Dim::Unknown));
        let expected = match op.output_sizes {
            OutputSizes::FromShapes => false,
            OutputSizes::FromInputs(sizing) => sizing.iter().any(|&input| inputs.of(input).is_some()),
            OutputSizes::FromData => true,
        };
        assert_eq!(has_unknown, expected, "{}", op.name);
    }
}

#[test]
fn each_name_means_one_op() {
    for op in registry() {
        for (domain, name) in op.qualified_names() {
            assert_eq!(rustops::ops::find(domain, name).unwrap().name, op.name);
        }
    }
}

#[test]
#[should_panic = "the tensor is on a GPU"]
fn a_gpus_tensor_cannot_be_read_as_a_slice() {
    // SAFETY: it is given to no call.
    let tensor = unsafe { Tensor::new(DType::F32, vec![1], std::ptr::dangling()).on_gpu() };
    tensor.bytes(&Cpu::new(&SerialHost));
}

#[test]
fn any_allocation_from_the_host_may_fail() {
    for (op, case) in cases(USUAL, 12) {
        let halves = op.types.len() > 1;
        for case in [Some(&case), halves.then(|| case.to_half()).as_ref()].into_iter().flatten() {
            let setup = Setup { threads: 3, is_contrary: true, ..Setup::default() };
            let runs = (0..).map(|failing| Setup { failing: Some(failing), ..setup }.run(op, case));
            for (failures, run) in runs.enumerate() {
                let Err(error) = run else {
                    assert!(failures > 0 && run.unwrap() == setup.run(op, case).unwrap(), "{}", op.name);
                    break;
                };
                assert!(
                    error.kind == Kind::Unavailable && error.message.contains("out of memory"),
                    "{error}"
                );
            }
        }
    }
}

/// Fails one of a thread's allocations that are larger than any list of a fixed length.
struct FailingHeap;

thread_local! {
    static GRANTS_LEFT: Cell<Option<usize>> = const { Cell::new(None) };
}

// SAFETY: it passes on to the system's allocator, or fails.
unsafe impl GlobalAlloc for FailingHeap {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        let left = GRANTS_LEFT.get().filter(|_| layout.size() > 4096);
        if let Some(left) = left {
            GRANTS_LEFT.set(left.checked_sub(1));
        }
        // Asking the system how much memory is free takes buffers of a fixed size.
        let is_excused = left == Some(0) && Backtrace::force_capture().to_string().contains("sysinfo");
        if is_excused {
            GRANTS_LEFT.set(left);
        }
        // SAFETY: as the caller promises.
        if left == Some(0) && !is_excused { std::ptr::null_mut() } else { unsafe { System.alloc(layout) } }
    }

    unsafe fn dealloc(&self, memory: *mut u8, layout: Layout) {
        // SAFETY: as the caller promises.
        unsafe { System.dealloc(memory, layout) }
    }
}

#[global_allocator]
static HEAP: FailingHeap = FailingHeap;

/// A kernel that makes a plain `Vec` aborts this program.
#[test]
fn any_large_allocation_from_the_heap_may_fail() {
    for (op, mut case) in cases(Load { images: 2, items: 700 }, 12) {
        // Reading an attribute copies it.
        case.attributes
            .retain(|(_, value)| !matches!(value, Attribute::Floats(values) if values.len() > 1000));
        for grants in 0.. {
            GRANTS_LEFT.set(Some(grants));
            let run = Setup { is_contrary: grants % 2 == 1, ..Setup::default() }.run(op, &case);
            if GRANTS_LEFT.take().is_some() {
                assert!(run.is_ok(), "{}: {run:?}", op.name);
                break;
            }
            assert_eq!(run.err().map(|error| error.kind), Some(Kind::Unavailable), "{}", op.name);
        }
    }
}

/// Of the stale bytes, 0xff reads as NaN.
#[test]
fn a_thousand_repeats_give_the_same_bits_whatever_memory_held() {
    for (op, case) in cases(USUAL, 1) {
        let first = Setup::default().run(op, &case).unwrap();
        for repeat in 0..1000 {
            let setup = Setup {
                stale: repeat as u8,
                threads: 1 + repeat % 5,
                is_contrary: repeat % 3 == 0,
                ..Setup::default()
            };
            assert!(setup.run(op, &case).unwrap() == first, "{} with {setup:?}", op.name);
        }
    }
}

#[test]
fn no_images_and_no_boxes_rois_or_queries_are_legal() {
    for load in [Load { images: 0, ..USUAL }, Load { items: 0, ..USUAL }] {
        for (op, case) in cases(load, 3) {
            let shapes = |outputs: Vec<rustops::tensor::HostTensor>| -> Vec<_> {
                outputs.iter().map(|output| output.shape().to_vec()).collect()
            };
            let expected = shapes(Setup::default().run(op, &case).unwrap());
            for (target, outputs) in run_everywhere(op.name, &case) {
                assert_eq!(
                    shapes(outputs.unwrap_or_else(|error| panic!("{target}: {error}"))),
                    expected,
                    "{target}"
                );
            }
        }
    }
}

#[test]
fn on_the_simulator_empty_outputs_launch_nothing() {
    let loads = [Load { images: 0, ..USUAL }, Load { items: 0, ..USUAL }];
    let all = loads.into_iter().flat_map(|load| cases(load, 3));
    for (op, case) in all.filter(|(op, _)| op.has_cuda() && has_kernels()) {
        simulator().take_activity();
        let outputs = case.run_cuda(op, &*case.build(op).unwrap(), &stream()).unwrap();
        let is_empty = outputs.iter().all(|output| output.bytes().is_empty());
        assert!(!is_empty || simulator().take_activity().launches == 0, "{}", op.name);
    }
}

/// The simulator fails a kernel that leaves its memory or overflows an integer.
#[test]
fn on_the_simulator_damaged_cases_are_refused_or_run_as_on_the_cpu() {
    for (index, op) in registry().filter(|op| op.has_cuda() && has_kernels()).enumerate() {
        for seed in (0..40).map(|seed| seed << 8 | index as u64) {
            let bytes = noise(seed);
            let draw = &mut Draw::new(&bytes);
            let mut case = valid_case(op.name, Load { images: 1, items: 7 }, draw);
            (0..2).for_each(|_| damage::damage(op, &mut case, draw));
            let on_cpu = Setup { most_output_bytes: 1 << 14, ..Setup::default() }.run(op, &case);
            if on_cpu.as_ref().is_err_and(|error| error.kind == Kind::Unavailable) {
                continue;
            }
            let on_gpu = case.build(op).and_then(|built| case.run_cuda(op, &*built, &stream()));
            // With nothing to write, a GPU looks at no index.
            let is_idle = on_gpu.as_ref().is_ok_and(|outputs| outputs[0].bytes().is_empty());
            let [on_cpu, on_gpu] = [on_cpu, on_gpu].map(Result::err);
            let agree = on_cpu.as_ref().map(|error| error.kind) == on_gpu.as_ref().map(|error| error.kind);
            assert!(agree || is_idle, "{} on seed {seed}: {on_cpu:?} and {on_gpu:?}", op.name);
        }
    }
}

/// The other ops have no batch, or have such a test beside their formula.
#[test]
fn a_batch_of_different_images_equals_them_run_singly() {
    for images in [2, 3, 7] {
        for (op, case) in cases(Load { images, items: 30 }, 2) {
            let batched: &[usize] = match op.name {
                "MMCVModulatedDeformConv2d" | "FusedDeformConv" => &[0, 1, 2],
                "MMCVDeformConv2d" | "MMCVCARAFE" | "MMCVRotatedFeatureAlign" => &[0, 1],
                "TRTBicubicInterpolate" | "Mark" => &[0],
                _ => continue,
            };
            assert_images_run_alone(op.name, &case, batched);
        }
    }
}

#[test]
fn a_batch_of_eight_lists_the_rows_of_its_images_run_singly() {
    let listing = |(op, _): &(&Declaration, Case)| matches!(op.name, "NMSRotated" | "NMSMatch");
    for (op, case) in cases(Load { images: 8, items: 60 }, 4).filter(listing) {
        let together = run_everywhere(op.name, &case);
        for image in 0..8 {
            let mut single = case.clone();
            single.inputs[..2].iter_mut().flatten().for_each(|input| *input = entry(input, image));
            for ((target, together), (_, alone)) in together.iter().zip(run_everywhere(op.name, &single)) {
                let (together, alone) = (&together.as_ref().unwrap()[0], &alone.unwrap()[0]);
                let [together, alone] =
                    [together, alone].map(|rows| rows.values::<i64>().chunks(rows.shape()[1]));
                let own = together.filter(|row| row[0] == image as i64);
                assert!(own.map(|row| &row[1..]).eq(alone.map(|row| &row[1..])), "{target}: image {image}");
            }
        }
    }
}
