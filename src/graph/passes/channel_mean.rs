//! A mean over the channels of a feature map is a pointwise convolution, and ours is faster than ORT's ReduceMean.

use super::Editor;
use super::convolutions::CONV;
use super::integers::{int_attribute, listed_ints};
use crate::graph::DOMAIN;
use crate::graph::onnx::Node;
use crate::tensor::HostTensor;

/// Element-wise ops to look back through. A malformed graph may have a cycle.
const DEPTH: usize = 6;

/// Must come before residuals are folded, which may broadcast a convolution's channels.
pub fn adopt(editor: &mut Editor, index: usize) -> Option<()> {
    let mean = editor.node(index).filter(|node| node.is("ReduceMean"))?;
    let is_over_channels = matches!(listed_ints(editor, mean, "axes", 1)?[..], [1 | -3]);
    let input =
        mean.input.first().filter(|_| is_over_channels && int_attribute(mean, "keepdims", 1) == Some(1))?;
    let channels = channels_of(editor, input, DEPTH)?;
    editor.spend(channels)?;
    let mut node = Node {
        name: mean.name.clone(),
        output: mean.output.clone(),
        ..Node::of(DOMAIN, CONV, &[input], &[])
    };
    let weight = HostTensor::new(&[1, channels, 1, 1], &vec![1.0 / channels as f32; channels]);
    node.input.extend([editor.add_constant(&weight), editor.add_constant(&HostTensor::new(&[1], &[0f32]))]);
    editor.put(index, node);
    Some(())
}

/// The channels of a four-axis f32 value that comes from our convolutions.
fn channels_of(editor: &Editor, value: &str, depth: usize) -> Option<usize> {
    let node = editor.producer(value)?;
    let input = |at: usize| channels_of(editor, node.input.get(at)?, depth.checked_sub(1)?);
    if node.is_ours(CONV) {
        usize::try_from(*editor.constant_tensor(node.input.get(1)?)?.dims.first()?).ok()
    } else if node.is("Add") || node.is("Mul") {
        Some(input(0)?.max(input(1)?))
    } else {
        input(0).filter(|_| node.is("Relu") || node.is("Sigmoid"))
    }
}
