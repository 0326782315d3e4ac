//! An op library such as a user might bring, in mmdeploy's domain. The backend's tests load it.

use rustops::Result;
use rustops::cpu::Cpu;
use rustops::ops::{Call, Declaration, Dim, Op, Port, Shapes};

const fn unary(name: &'static str) -> Declaration {
    const INPUTS: &[Port] = &[Port::main("x")];
    const OUTPUTS: &[Port] = &[Port::main("y")];
    let declaration = Declaration::new(name, |_| Ok(Box::new(Triple)));
    Declaration { domains: &["mmdeploy"], inputs: INPUTS, outputs: OUTPUTS, ..declaration }
}

/// The second has the name of one of ours, and gives another answer.
const OPS: &[Declaration] = &[unary("Triple"), unary("TRTBicubicInterpolate")];

rustops::export_ops!(OPS);

/// Panics on NaN, in whichever of the pool's threads meets it.
struct Triple;

impl Op for Triple {
    fn output_shapes(&self, inputs: &Shapes) -> Vec<Option<Vec<Dim>>> {
        vec![inputs.of(0).map(<[Dim]>::to_vec)]
    }

    fn run_cpu(&self, call: &Call<Cpu>) -> Result<()> {
        let input = call.floats(0)?;
        call.fill_floats(0, None, |output| {
            call.device.for_each_chunk(output, 1, |index, value| {
                assert!(!input[index].is_nan(), "Triple met NaN");
                value[0] = 3.0 * input[index];
                Ok(())
            })
        })
    }
}
