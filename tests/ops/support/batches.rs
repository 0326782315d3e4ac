//! Holds a batch to its entries run singly.

use rustops::ops::standalone::Case;
use rustops::tensor::HostTensor;

use crate::common::run_everywhere;

/// One entry of a tensor's first axis, keeping that axis.
pub fn entry(tensor: &HostTensor, index: usize) -> HostTensor {
    let len = tensor.bytes().len() / tensor.shape()[0];
    let shape = [&[1], &tensor.shape()[1..]].concat();
    HostTensor::from_bytes(tensor.dtype(), &shape, &tensor.bytes()[index * len..][..len])
}

/// Asserts that each entry of every output is, bit for bit, that of `single(entry)` on the same target.
#[track_caller]
pub fn assert_entries_run_alone(op: &str, case: &Case, single: impl Fn(usize) -> Case) {
    let together = run_everywhere(op, case);
    let entries = together[0].1.as_ref().unwrap()[0].shape()[0];
    assert!(entries > 0, "{op}: an empty batch shows nothing");
    for index in 0..entries {
        for ((target, together), (_, alone)) in together.iter().zip(run_everywhere(op, &single(index))) {
            for (together, alone) in together.as_ref().unwrap().iter().zip(alone.unwrap()) {
                assert!(entry(together, index).bytes() == alone.bytes(), "{target}: entry {index}");
            }
        }
    }
}

/// As [`assert_entries_run_alone`], where the inputs in `batched` have an entry for each image.
#[track_caller]
pub fn assert_images_run_alone(op: &str, case: &Case, batched: &[usize]) {
    assert_entries_run_alone(op, case, |image| {
        let mut single = case.clone();
        for &index in batched {
            single.inputs[index] = Some(entry(case.inputs[index].as_ref().unwrap(), image));
        }
        single
    });
}
