//! Keeps a network's maps with their channels last, from one convolution on a GPU to the next.
//!
//! A node that moves gives a twin of its output, and a Transpose after it gives the output as it was. The next node
//! that moves reads the twin, so only the Transposes at the edges are left with readers.

use super::{Context, gpu_convolutions, gpu_layers};
use crate::graph::facts::Layout;
use crate::graph::{Graph, Id, Node, Patch};
use crate::tensor::HostTensor;

/// Where each of ONNX's four axes lies once the channels come last.
pub const MOVED_AXES: [i64; 4] = [0, 3, 1, 2];
const TO_CHANNELS_LAST: [i64; 4] = [0, 2, 3, 1];

/// Convolutions and the layers between them go in one sweep, since each takes its form from those before it.
pub fn lay_out(patch: &Patch, context: &Context) -> Option<()> {
    if patch.node.is_standard() {
        gpu_layers::follow(patch)
    } else {
        gpu_convolutions::settle(patch, context)
    }
}

/// The twin that costs nothing to read.
pub fn twin(graph: &Graph, value: Id) -> Option<Id> {
    graph.before(value, "Transpose").filter(|&twin| graph[twin].layout == Layout::ChannelsLast)
}

/// The twin of any value with four axes.
pub fn make_twin(patch: &Patch, value: Id) -> Option<Id> {
    let transpose = || Some(patch.add(Node::standard("Transpose", &[value]).with("perm", TO_CHANNELS_LAST)));
    twin(patch, value).or_else(|| patch.shared((value, "transposed", 0), transpose))
}

/// The twin of a constant with up to four axes, padded with zeros to at least `least` channels.
pub fn constant_twin(patch: &Patch, value: Id, least: usize) -> Option<Id> {
    let make = || Some(patch.tensor(&with_channels_last(&patch.constant(value)?.to_host()?, least)?));
    patch.shared((value, "channels last", least), make)
}

/// Finishes the patch with `moved`, which reads twins.
pub fn finish_moved(patch: &Patch, moved: Node) -> Option<()> {
    let twins: Vec<_> = patch.node.outputs.iter().map(|_| patch.output_for("channels_last")).collect();
    patch.push(Node { name: patch.node.name.clone(), outputs: twins.clone(), ..moved });
    for (twin, &output) in twins.into_iter().zip(&patch.node.outputs) {
        patch.lay_out_channels_last(twin);
        patch.push(Node {
            outputs: vec![output],
            ..Node::standard("Transpose", &[twin]).with("perm", MOVED_AXES)
        });
    }
    Some(())
}

fn with_channels_last(tensor: &HostTensor, least: usize) -> Option<HostTensor> {
    let mut shape = [1; 4];
    shape[4usize.checked_sub(tensor.shape().len())?..].copy_from_slice(tensor.shape());
    let [count, channels, height, width] = shape;
    let padded = [count, height, width, channels.max(least)];
    let source = |[entry, row, column, channel]: [usize; 4]| {
        (channel < channels).then(|| ((entry * channels + channel) * height + row) * width + column)
    };
    Some(rearranged(tensor, padded, source))
}

/// A tensor whose every element is the one of `tensor` that `source` names, or else 0.
pub fn rearranged(
    tensor: &HostTensor,
    shape: [usize; 4],
    source: impl Fn([usize; 4]) -> Option<usize>,
) -> HostTensor {
    let (mut moved, size) = (HostTensor::filled(tensor.dtype(), &shape, 0), tensor.dtype().size());
    let mut place = [0; 4];
    for element in moved.bytes_mut().chunks_exact_mut(size) {
        if let Some(source) = source(place) {
            element.copy_from_slice(&tensor.bytes()[source * size..][..size]);
        }
        for axis in (0..4).rev() {
            place[axis] = if place[axis] + 1 < shape[axis] { place[axis] + 1 } else { 0 };
            if place[axis] > 0 {
                break;
            }
        }
    }
    moved
}
