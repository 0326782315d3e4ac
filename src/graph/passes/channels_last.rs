//! Keeps a network's maps with their channels last, from one convolution to the next.
//!
//! A node that moves gives a twin of its output, and a Transpose after it gives the output as it was. The next node
//! that moves reads the twin, so only the Transposes at the edges are left with readers.

use super::{Context, cpu_convolutions, gpu_convolutions, layers, transposes};
use crate::graph::facts::Layout;
use crate::graph::{Graph, Id, Node, Patch, Target};
use crate::tensor::{DType, HostTensor};

/// Where each of ONNX's four axes lies once the channels come last.
pub const MOVED_AXES: [i64; 4] = [0, 3, 1, 2];
pub const TO_CHANNELS_LAST: [i64; 4] = [0, 2, 3, 1];

/// Convolutions and the layers between them go in one sweep, since each takes its form from those before it.
pub fn lay_out(patch: &Patch, context: &Context) -> Option<()> {
    let is_for_cpu = context.target == Target::Cpu;
    match patch.node {
        node if node.is("Transpose") && is_for_cpu => transposes::merge(patch).or_else(|| recognize(patch)),
        node if node.is("Reshape") && is_for_cpu && transposes::shuffle(patch).is_some() => Some(()),
        node if node.is("Gather") && is_for_cpu && transposes::unfold(patch).is_some() => Some(()),
        node if node.is_standard() => layers::follow(patch, is_for_cpu),
        _ if is_for_cpu => cpu_convolutions::settle(patch).or_else(|| layers::follow_ours(patch)),
        _ => gpu_convolutions::settle(patch, context),
    }
}

/// The input of a file's own Transpose from channels last is a twin too, as in Swin and ConvNeXt.
fn recognize(patch: &Patch) -> Option<()> {
    let input = patch.node.input(0).filter(|&input| patch[input].dtype == Some(DType::F32))?;
    (patch.node.ints("perm") == MOVED_AXES).then(|| patch.lay_out_channels_last(input))?;
    patch.finish(patch.node.clone())
}

/// The twin that costs nothing to read.
pub fn twin(graph: &Graph, value: Id) -> Option<Id> {
    graph.before_transpose(value, &MOVED_AXES).filter(|&twin| graph[twin].layout == Layout::ChannelsLast)
}

/// The twin of any value with four axes.
pub fn make_twin(patch: &Patch, value: Id) -> Option<Id> {
    let transposed = || patch.add(transposes::reordering(value, &TO_CHANNELS_LAST));
    let make = || Some(transposes::tokens_as_map(patch, value).unwrap_or_else(transposed));
    twin(patch, value).or_else(|| patch.shared((value, "transposed", 0), make))
}

/// The twin of a constant with up to four axes, padded with zeros to at least `least` channels.
pub fn constant_twin(patch: &Patch, value: Id, least: usize) -> Option<Id> {
    patch.shared((value, "channels last", least), || {
        let (stored, mut shape) = (patch.constant(value)?, [1; 4]);
        let own = shape.iter_mut().rev().zip(stored.dims().iter().rev());
        own.for_each(|(size, &own)| *size = own as usize);
        let [count, channels, height, width] = Some(shape).filter(|_| stored.dims().len() <= 4)?;
        let twin = stored.transposed([channels, height * width], &[count, height, width, channels])?;
        Some(patch.stored(if channels < least { padded(&twin.to_host()?, least).into() } else { twin }))
    })
}

fn padded(tensor: &HostTensor, channels: usize) -> HostTensor {
    let (shape, size) = (tensor.shape(), tensor.dtype().size());
    let mut wide = HostTensor::filled(tensor.dtype(), &[&shape[..3], &[channels]].concat(), 0);
    let pixels = wide.bytes_mut().chunks_mut(channels * size).zip(tensor.bytes().chunks(shape[3] * size));
    pixels.for_each(|(wide, own)| wide[..own.len()].copy_from_slice(own));
    wide
}

/// Finishes the patch with `moved`, which reads twins.
pub fn finish_moved(patch: &Patch, moved: Node) -> Option<()> {
    let twins: Vec<_> = patch.node.outputs.iter().map(|_| patch.output_for("channels_last")).collect();
    patch.push(Node { name: patch.node.name.clone(), outputs: twins.clone(), ..moved });
    finish_with_twins(patch, twins)
}

/// Finishes a patch that has made its outputs' twins.
pub fn finish_with_twins(patch: &Patch, twins: Vec<Id>) -> Option<()> {
    for (twin, &output) in
        twins.into_iter().zip(&patch.node.outputs).filter(|(_, output)| patch.is_read(**output))
    {
        patch.lay_out_channels_last(twin);
        patch.push(Node { outputs: vec![output], ..transposes::reordering(twin, &MOVED_AXES) });
    }
    Some(())
}
