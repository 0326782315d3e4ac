//! Every CUDA kernel passes its self-check, and a wrong one does not.

use rustops::ops::{find, private_registry, registry, self_check};

use crate::common::simulator::plant_bug;
use crate::common::{rerun, simulator, stream};

#[test]
fn every_kernel_matches_the_cpu() {
    let device = stream().device();
    for declaration in registry().chain(private_registry()) {
        self_check(declaration, device).unwrap();
    }
}

#[test]
fn on_the_simulator_a_pass_is_remembered_for_each_device() {
    let declaration = find("mmdeploy", "MMCVDeformConv2d").unwrap();
    let launches = |device| {
        simulator().take_activity();
        self_check(declaration, device).unwrap();
        simulator().take_activity().launches
    };
    launches(0);
    assert!(launches(1) > 0);
    assert_eq!([launches(0), launches(1)], [0, 0]);
}

#[test]
fn on_the_simulator_a_mismatch_fails() {
    for (right, wrong, message) in [
        ("p.mask.at(image, field, pixel)", "p.mask.at(0, 0, pixel)", "f32 output["),
        ("sample<Half, 8>(p)", "void()", "f16 output["),
    ] {
        let mut child = rerun("every_kernel_matches_the_cpu").unwrap();
        let failure = plant_bug(&mut child, "deform_conv.cu", right, wrong);
        let expected = format!("MMCVModulatedDeformConv2d failed its self-check on GPU 0: {message}");
        assert!(failure.contains(&expected), "{failure}");
    }
}
