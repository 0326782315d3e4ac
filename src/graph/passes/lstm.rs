//! An LSTM becomes one product for all its inputs, and an op of ours that takes the steps.

use super::Context;
use super::convolutions::require_wide_vectors;
use super::linear::LINEAR;
use crate::graph::{Id, Node, Patch};
use crate::tensor::{DType, HostTensor};

pub const STEPS: &str = "LstmSteps";

pub fn adopt(patch: &Patch, context: &Context) -> Option<()> {
    let node = Some(patch.node).filter(|node| node.is("LSTM") && node.outputs.len() <= 3)?;
    let is_plain = node.input(4).or(node.input(7)).is_none()
        && !["activations", "clip"].iter().any(|name| node.has(name))
        && (node.int("input_forget", 0)?, node.int("layout", 0)?) == (0, 0);
    patch.require(is_plain, "it has sequence lengths, peepholes, or gates or a layout of its own")?;
    require_wide_vectors(patch, context)?;
    let constant = |at| patch.constant(node.input(at)?).filter(|own| own.dtype() == Some(DType::F32));
    let (weight, recurrence) =
        patch.expect(constant(1).zip(constant(2)), "its weights are not f32 constants")?;
    let ([directions, rows, inputs], [.., hidden]) = (weight.shape()?, recurrence.shape::<3>()?);
    let has_both = node.text("direction", "forward")? == "bidirectional";
    let fits = recurrence.shape() == Some([1 + usize::from(has_both), rows, hidden])
        && [directions, rows] == [1 + usize::from(has_both), 4 * hidden]
        && node.int("hidden_size", 0)? == hidden as i64
        && hidden.min(inputs) > 0;
    fits.then_some(())?;
    let mut bias = vec![0.0; directions * rows];
    if node.input(3).is_some() {
        let given = constant(3).filter(|given| given.shape() == Some([directions, 2 * rows]))?.to_host()?;
        for (sums, terms) in bias.chunks_mut(rows).zip(given.values::<f32>().chunks(2 * rows)) {
            sums.iter_mut().enumerate().for_each(|(row, sum)| *sum = terms[row] + terms[rows + row]);
        }
    }
    patch.spend(bias.len())?;
    let matrix = || Some(patch.stored(weight.transposed([1, inputs], &[directions * rows, inputs])?));
    let matrix = patch.shared((node.inputs[1], "rows", 0), matrix)?;
    let bias = patch.tensor(&HostTensor::new(&[bias.len()], &bias));
    let gates = patch.add(Node::ours(LINEAR, &[node.input(0)?, matrix, bias]));
    let mut steps =
        Node::ours(STEPS, &[gates, node.inputs[2]]).with_those_of(node, &["direction"]).accepted()?;
    steps.inputs.extend(node.inputs.iter().skip(5).take(2));
    let output = |at| node.outputs.get(at).copied().filter(|&own| own != Id::ABSENT);
    steps.outputs = (0..3).map(|at| output(at).unwrap_or_else(|| patch.output_for(STEPS))).collect();
    patch.push(Node { name: node.name.clone(), ..steps });
    Some(())
}
