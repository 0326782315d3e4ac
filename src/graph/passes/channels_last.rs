//! Keeps a network's maps with their channels last, from one convolution on a GPU to the next.
//!
//! A node that moves gives a twin of its output, and a Transpose after it gives the output as it was. The next node
//! that moves reads the twin, so only the Transposes at the edges are left with readers.

use std::collections::HashMap;

use super::Editor;
use crate::graph::DOMAIN;
use crate::graph::onnx::Node;
use crate::tensor::{DType, HostTensor};

/// Where each of ONNX's four axes lies once the channels come last.
pub const MOVED_AXES: [i64; 4] = [0, 3, 1, 2];
const TO_CHANNELS_LAST: [i64; 4] = [0, 2, 3, 1];

#[derive(Default)]
pub struct Twins {
    /// Of the outputs of the nodes that have moved. Each is f32 or f16.
    given: HashMap<String, String>,
    /// Of the other values, which had to be transposed.
    transposed: HashMap<String, String>,
    /// Of constants, by their name and their least channels, so that shared weights stay shared.
    constants: HashMap<(String, usize), String>,
}

impl Twins {
    /// The twin that costs nothing to read.
    pub fn of(&self, value: &str) -> Option<&String> {
        self.given.get(value)
    }

    /// The twin of any value with four axes, for the node at `index`.
    pub fn make(&mut self, editor: &mut Editor, index: usize, value: &str) -> String {
        if let Some(twin) = self.given.get(value) {
            return twin.clone();
        }
        let transpose = Node::of("", "Transpose", &[value], &[]).with_ints("perm", &TO_CHANNELS_LAST);
        self.transposed.entry(value.to_owned()).or_insert_with(|| editor.insert(index, transpose)).clone()
    }

    /// The twin of a constant with up to four axes, padded with zeros to at least `least` channels.
    pub fn constant(&mut self, editor: &mut Editor, value: &str, least: usize) -> Option<String> {
        let key = (editor.original(value).to_owned(), least);
        if !self.constants.contains_key(&key) {
            let twin = with_channels_last(&editor.constant(value)?, least)?;
            self.constants.insert(key.clone(), editor.add_constant(&twin));
        }
        Some(self.constants[&key].clone())
    }

    /// Puts `moved`, which reads twins and has no outputs yet, in the place of the node at `index`.
    pub fn replace(&mut self, editor: &mut Editor, index: usize, mut moved: Node) -> Option<()> {
        let original = editor.node(index)?;
        moved.name.clone_from(&original.name);
        let mut transposes = Vec::new();
        for output in &original.output {
            let mut twin = format!("rustops/channels_last/{output}");
            while editor.producer(&twin).is_some() || editor.is_read(&twin) {
                twin.push('_');
            }
            transposes.push(Node::of("", "Transpose", &[&twin], &[output]).with_ints("perm", &MOVED_AXES));
            self.given.insert(output.clone(), twin.clone());
            moved.output.push(twin);
        }
        // In two steps, since the original's outputs must be free before other nodes give them.
        editor.replace(index, vec![moved, transposes.last()?.clone()]);
        editor.replace(index, transposes);
        Some(())
    }
}

/// One of our ops, with no outputs yet.
pub fn ours(op: &str, inputs: &[String]) -> Node {
    Node { input: inputs.to_vec(), ..Node::of(DOMAIN, op, &[], &[]) }
}

/// The node, with those attributes of `source` that have one of the `names`.
pub fn with_attributes(mut node: Node, source: &Node, names: &[&str]) -> Node {
    node.attribute
        .extend(source.attribute.iter().filter(|attribute| names.contains(&attribute.name())).cloned());
    node
}

pub fn is_float(dtype: Option<DType>) -> bool {
    matches!(dtype, Some(DType::F32 | DType::F16))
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
