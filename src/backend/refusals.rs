//! Configurations that Triton accepts, and then serves wrongly.

use super::config::Config;
use crate::{Result, ensure};

pub fn check(config: &Config) -> Result<()> {
    check_state_order(config).and(check_cached_reshapes(config))
}

/// Triton hands the nth of the states' outputs, by name, to the nth of their inputs, whatever the configuration pairs.
fn check_state_order(config: &Config) -> Result<()> {
    let mut states: Vec<_> = config.states().collect();
    let mut inputs: Vec<_> = states.iter().map(|state| &state.input_name).collect();
    states.sort_by_key(|state| &state.output_name);
    inputs.sort();
    for (state, input) in states.into_iter().zip(inputs) {
        ensure!(
            state.input_name == *input || state.use_same_buffer_for_input_output,
            "Triton pairs states by sorted name, and would hand output '{}' to input '{input}', not to '{}'. Name the \
             states so that both sides sort alike, or, if their sizes are fixed, give each \
             use_same_buffer_for_input_output: true",
            state.output_name,
            state.input_name
        );
    }
    Ok(())
}

/// The cache holds an output as the client got it, and Triton reshapes it again at each hit.
fn check_cached_reshapes(config: &Config) -> Result<()> {
    let open_axes = |dims: &[i64]| (0..dims.len()).filter(|&axis| dims[axis] == -1).collect::<Vec<_>>();
    for port in config.output.iter().filter(|_| config.response_cache.enable) {
        ensure!(
            open_axes(&port.dims.0) == open_axes(port.graph_dims()),
            "Triton's response cache would give output '{}' a wrong shape, since its reshape moves a -1. Remove one \
             of the two",
            port.name
        );
    }
    Ok(())
}
