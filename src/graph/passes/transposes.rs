//! Transposes that undo each other, also across the Reshape between a map and its tokens.

use super::Context;
use super::channels_last::{MOVED_AXES, TO_CHANNELS_LAST, finish_moved, twin};
use super::slices::{Part, joining, parts_of};
use crate::graph::facts::Size;
use crate::graph::{Graph, Id, Node, Patch};
use crate::tensor::DType;

/// A Transpose's order, if it is a sound one.
pub fn order_of(node: &Node) -> Option<Vec<i64>> {
    let order = Some(node.ints("perm")).filter(|order| node.is("Transpose") && !order.is_empty())?;
    (0..order.len() as i64).all(|axis| order.contains(&axis)).then_some(order)
}

/// Goes back through a Transpose: its input, and the order that gives from it what `order` gives from `value`.
pub fn through(graph: &Graph, value: Id, order: &[i64]) -> Option<(Id, Vec<i64>)> {
    let node = graph.producer(value)?;
    let earlier = order_of(node).filter(|earlier| earlier.len() == order.len())?;
    Some((node.input(0)?, order.iter().map(|&axis| earlier[axis as usize]).collect()))
}

/// The node that gives a value's axes in this order.
pub fn reordering(value: Id, order: &[i64]) -> Node {
    if order.is_sorted() {
        Node::standard("Identity", &[value])
    } else {
        Node::standard("Transpose", &[value]).with("perm", order)
    }
}

pub fn merge(patch: &Patch) -> Option<()> {
    let (order, input) = (order_of(patch.node)?, patch.node.input(0)?);
    match through(patch, input, &order) {
        Some((source, order)) if order.is_sorted() || patch.sole_source(input).is_some() => {
            patch.finish(reordering(source, &order))
        }
        _ => patch.finish(map_as_tokens(patch, input, &order)?),
    }
}

/// A map whose pixels are merged, and then moved in front of its channels, is its twin in another shape.
fn map_as_tokens(patch: &Patch, merged: Id, order: &[i64]) -> Option<Node> {
    let map = patch.producer(merged).filter(|node| node.is("Reshape"))?.input(0)?;
    let ([images, channels, ..], twin) = (patch[map].sizes::<4>()?, twin(patch, map)?);
    let [first, groups @ .., _] = patch[merged].shape.as_deref()? else { return None };
    let last = groups.len() as i64 + 1;
    let fits = first.size == *images
        && Size::product(groups.iter().map(|axis| &axis.size))? == *channels
        && order.iter().copied().eq([0, last].into_iter().chain(1..last));
    let sizes = [0, -1]
        .map(Some)
        .into_iter()
        .chain(groups.iter().map(|axis| axis.size.number().filter(|&size| size > 0)));
    Some(Node::standard("Reshape", &[twin, patch.list(&sizes.collect::<Option<Vec<_>>>().filter(|_| fits)?)]))
}

/// The other way: the twin of a map that is made from tokens.
pub fn tokens_as_map(patch: &Patch, map: Id) -> Option<Id> {
    let [planes, sizes] = patch.operands(map, "Reshape")?;
    let tokens = patch.before_transpose(planes, &[0, 2, 1])?;
    let ([images, _, channels], [own @ .., _, _]) = (patch[tokens].sizes()?, patch[map].sizes::<4>()?);
    // A 0 would copy the size of another axis.
    let fits =
        own == [images, channels] && patch.elements(sizes)?[1..].iter().all(|size| size.number() != Some(0));
    fits.then(|| patch.op("Reshape", &[tokens, patch.op("Gather", &[sizes, patch.list(&TO_CHANNELS_LAST)])]))
}

/// ShuffleNet cuts a map's channels into groups, transposes those, and merges them again.
pub fn shuffle(patch: &Patch) -> Option<()> {
    let [shuffled] = patch.node.outputs[..] else { return None };
    let grouped = patch.before_transpose(patch.node.input(0)?, &[0, 2, 1, 3, 4])?;
    let map = patch.before(grouped, "Reshape")?;
    let ([images, groups, each, height, width], twin) = (patch[grouped].sizes()?, twin(patch, map)?);
    let [groups, each] = [groups.number()?, each.number()?];
    let channels = Size::fixed(groups.checked_mul(each).filter(|_| groups.min(each) > 0)?);
    [map, shuffled]
        .iter()
        .all(|&own| patch[own].sizes() == Some([images, &channels, height, width]))
        .then_some(())?;
    (patch[map].dtype == Some(DType::F32)).then_some(())?;
    let parts = parts_of(patch, twin).unwrap_or(vec![Part { map: twin, start: 0, count: groups * each }]);
    finish_moved(
        patch,
        Node { op: "ChannelsLastShuffle".to_owned(), ..joining(&parts) }.with("groups", groups).accepted()?,
    )
}

/// PyTorch traces Unfold as a Gather of lines and one of columns, each by a matrix. On a twin they copy whole pixels,
/// where ORT would pick single values.
pub fn unfold(patch: &Patch) -> Option<()> {
    let by_matrix = |node: &Node, axis| {
        let [input, indices] = node.inputs[..].try_into().ok()?;
        (node.is("Gather") && node.int("axis", 0)? == axis && patch[indices].rank()? == 2)
            .then_some((input, indices))
    };
    let (picked, columns) = by_matrix(patch.node, 4)?;
    let (map, lines) = by_matrix(patch.sole_source(picked)?, 2)?;
    let gather =
        |input, indices, axis: i64| patch.add(Node::standard("Gather", &[input, indices]).with("axis", axis));
    let windows = gather(gather(twin(patch, map)?, lines, 1), columns, 3);
    patch.finish(reordering(windows, &[0, 5, 1, 2, 3, 4]))
}

/// ORT's own Transpose takes one thread for these.
pub fn adopt(patch: &Patch, _: &Context) -> Option<()> {
    let order = order_of(patch.node).filter(|order| *order == MOVED_AXES || *order == TO_CHANNELS_LAST)?;
    let input = patch.node.input(0).filter(|&input| patch[input].dtype == Some(DType::F32))?;
    patch.finish(Node::ours("MoveChannels", &[input]).with("last", order == TO_CHANNELS_LAST))
}
