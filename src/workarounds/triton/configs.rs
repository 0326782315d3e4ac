//! Configurations that Triton 2.51 accepts, and then serves wrongly.

use crate::{Result, ensure};

/// A sequence's state, as the configuration pairs it.
pub struct StatePair<'a> {
    pub input: &'a str,
    pub output: &'a str,
    pub shares_buffer: bool,
}

/// Triton hands the nth of the states' outputs, by name, to the nth of their inputs, whatever the pairs are.
pub fn check_state_order(mut states: Vec<StatePair>) -> Result<()> {
    let mut inputs: Vec<_> = states.iter().map(|state| state.input).collect();
    states.sort_by_key(|state| state.output);
    inputs.sort();
    for (StatePair { input: own, output, shares_buffer }, input) in states.into_iter().zip(inputs) {
        ensure!(
            own == input || shares_buffer,
            "Triton pairs states by sorted name, and would hand output '{output}' to input '{input}', not to \
             '{own}'. Name the states so that both sides sort alike, or, if their sizes are fixed, give each \
             use_same_buffer_for_input_output: true"
        );
    }
    Ok(())
}

/// The cache holds an output as the client got it, and Triton reshapes it again at each hit.
pub fn check_cached_reshape(output: &str, dims: &[i64], graph_dims: &[i64]) -> Result<()> {
    let open_axes = |dims: &[i64]| (0..dims.len()).filter(|&axis| dims[axis] == -1).collect::<Vec<_>>();
    ensure!(
        open_axes(dims) == open_axes(graph_dims),
        "Triton's response cache would give output '{output}' a wrong shape, since its reshape moves a -1. \
         Remove one of the two"
    );
    Ok(())
}
