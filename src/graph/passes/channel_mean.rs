//! A mean over the channels of a feature map is a pointwise convolution, and ours is faster than ORT's ReduceMean.

use super::Context;
use super::convolutions::{CONV, Scope};
use crate::graph::{Node, Patch};
use crate::tensor::{DType, HostTensor};

pub fn adopt(patch: &Patch, context: &Context) -> Option<()> {
    let mean = Some(patch.node).filter(|node| node.is("ReduceMean"))?;
    let is_over_channels =
        matches!(patch.listed(mean, "axes", 1)?[..], [1 | -3]) && mean.int("keepdims", 1)? == 1;
    let input = mean.input(0).filter(|&input| patch[input].dtype == Some(DType::F32))?;
    let channels = usize::try_from(patch[input].sizes::<4>()?[1].number()?).ok()?;
    (is_over_channels && channels > 0 && context.cpu_scope.get() == Some(&Scope::All)).then_some(())?;
    patch.spend(channels)?;
    let weight = patch.tensor(&HostTensor::new(&[1, channels, 1, 1], &vec![1.0 / channels as f32; channels]));
    patch.finish(Node::ours(CONV, &[input, weight, patch.tensor(&HostTensor::new(&[1], &[0f32]))]))
}
